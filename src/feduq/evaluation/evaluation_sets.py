"""The rows on which every method of one repeat is judged."""

from dataclasses import dataclass, field

import numpy as np

from feduq.data.rows import Array, Index, Rows, concatenate_labels
from feduq.errors import FeduqError, listing, warn
from feduq.schema.schema import Schema
from feduq.tasks.task import Task

_COUNT_AS_WRONG = "They count as wrong answers, and are left out of NLL and Brier."


@dataclass(frozen=True)
class EvaluationSets:
    """The test sets and the unfamiliar sets, by name. Its length is the number of test rows."""

    tests: dict[str, Rows]
    ood: dict[str, Rows]
    workers: dict[str, Index] = field(default_factory=dict)  # each worker's places among the test rows

    def __len__(self) -> int:
        return sum(map(len, self.tests.values()))

    @property
    def places(self) -> dict[str, Index]:
        """Each test set's places among the test rows."""
        ends = np.cumsum([len(rows) for rows in self.tests.values()])
        return dict(zip(self.tests, np.split(np.arange(len(self)), ends[:-1]), strict=True))

    def truth(self, task: Task) -> Array:
        """Return the true answers for all test rows, end to end."""
        labels = concatenate_labels([rows.labels for rows in self.tests.values()])
        parts = [*(self.workers or self.places).values()]  # each is a cohort, and they lie end to end
        return task.truth(np.concatenate([task.cohort(labels[places]) for places in parts]))

    def check(self, schema: Schema, if_unknown: str = _COUNT_AS_WRONG) -> None:
        """Refuse sets that do not fit the schema, and warn of input that seems to be scaled otherwise.

        `if_unknown` says what becomes of rows whose label is no class.
        """
        if not self.tests:
            raise FeduqError("There are no test rows to judge the model on.")
        for rows in (*self.tests.values(), *self.ood.values()):
            schema.check(rows)
            arrays = schema.encoder.mean and not schema.encoder.gives_pixels
            if arrays and (distance := float(schema.store(rows.x[:256]).abs().mean())) > 20:
                warn(f"{rows.origin} lies {distance:,.0f} standard deviations from training. Is it scaled alike?")
        for rows in self.tests.values():
            strange = schema.task.unknown_labels(rows.labels, rows.origin)
            labels = listing(sorted({str(label) for label in strange}))
            if len(strange) == len(rows):
                raise FeduqError(
                    f"No label of {rows.origin} is a class of the model. It has {labels}, and the model has "
                    f"{listing(schema.classes)}."
                )
            if len(strange):
                warn(
                    f"{len(strange):,} rows of {rows.origin} have labels that training never saw ({labels}). "
                    f"{if_unknown}"
                )
        schema.task.check_judged(self.truth(schema.task), listing(rows.origin for rows in self.tests.values()))
