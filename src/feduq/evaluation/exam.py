"""The rows on which every method of one repeat is judged."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from feduq.data.labels import Label, positions
from feduq.data.rows import Array, Index, Rows
from feduq.data.schema import Schema
from feduq.errors import FeduqError, listing, warn


@dataclass(frozen=True)
class Exam:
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

    def truth(self, classes: Sequence[Label]) -> Array:
        """Each test row's place in `classes`, or -1."""
        return np.concatenate([positions(rows.labels, classes) for rows in self.tests.values()])

    def check(self, schema: Schema) -> None:
        for rows in (*self.tests.values(), *self.ood.values()):
            schema.check(rows)
        self.check_labels(schema.classes)

    def check_labels(self, classes: Sequence[Label]) -> None:
        for rows in self.tests.values():
            strange = rows.labels[positions(rows.labels, classes) < 0]
            labels = listing(sorted({str(label) for label in strange}))
            if len(strange) == len(rows):
                raise FeduqError(
                    f"No label of {rows.origin} is a class of the model. It has {labels}, and the model has "
                    f"{listing(classes)}."
                )
            if len(strange):
                warn(
                    f"{len(strange):,} rows of {rows.origin} have labels that training never saw ({labels}). "
                    "They count as wrong answers, and are left out of NLL and Brier."
                )
