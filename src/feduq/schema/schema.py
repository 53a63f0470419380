"""The schema: the encoder of the inputs and the task, which all workers share."""

from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from pydantic import TypeAdapter
from torch import Tensor

from feduq.data.labels import Label
from feduq.data.row_keys import LABEL, Columns
from feduq.data.rows import Array, Chain, Rows, parts_of
from feduq.data.tables.column_names import key
from feduq.encoders.altered_codes import AlteredCodes
from feduq.encoders.feature import Feature
from feduq.encoders.registry import ENCODERS, AnyEncoder, encoder_for
from feduq.errors import FeduqError, Refusal, warn
from feduq.tasks.registry import TASKS, AnyTask


@dataclass(frozen=True)
class Schema:
    """How inputs and targets are encoded. It is the same at all workers, and is saved with the model."""

    encoder: AnyEncoder
    task: AnyTask

    @property
    def classes(self) -> tuple[Label, ...]:
        return self.task.classes

    @property
    def features(self) -> tuple[Feature, ...]:
        """The input columns of a table. Other kinds of input have none."""
        return self.encoder.table_features

    @property
    def column_kinds(self) -> Columns:
        """What a row's key is made of: each column that the encoder reads, and the label if that is a class."""
        known = {own.name: (own.name, "time" if own.clock else own.kind, own.mean, own.std) for own in self.features}
        columns = tuple(known.get(name, (name, "text", 0.0, 0.0)) for name in self.encoder.columns)
        return (*columns, LABEL) if self.task.label_classes else columns

    def check(self, rows: Rows, strict: bool = True) -> None:
        """Refuse rows that the encoder cannot take. Unless `strict`, `AlteredCodes` only give a warning.

        A real site is not strict, since its refusal would tell the coordinator that some row has a certain code.
        """
        for x in rows.x.sets if isinstance(rows.x, Chain) else [rows.x]:
            if not self.encoder.accepts(x):
                found = encoder_for(x)
                problem = f"holds {found}, but the model is for {self.encoder}."
                wants_image = self.encoder.gives_pixels and not found.gives_pixels
                hint = " Images are uint8, and a single one needs x[None]." if wants_image else ""
                raise Refusal(f"{rows.origin} {problem}{hint}", f"It {problem}")
            for feature in self.features:
                if feature.kind == "category" and (altered := feature.column_in(x).remembered(AlteredCodes(feature))):
                    if strict and altered.certain:
                        raise FeduqError(altered.message)
                    warn(altered.message)
            self.encoder.check_values(x)
        self.task.check_coding(rows, strict)

    def absent_from(self, x: Any) -> list[str]:
        """Return the columns that a table lacks, among those that some worker lacked too."""
        return [own.name for own in self.features if own.optional and key(own.name) not in x.cells.columns]

    def as_cohort(self, rows: Rows) -> Rows:
        """Return all rows of one worker, with their labels as `Task.cohort` gives them."""
        return replace(rows, y=self.task.cohort(rows.labels))

    def novel(self, x: Any) -> Array:
        """Call `Encoder.novel`, on each part if `x` joins several data sets."""
        return np.concatenate([*map(self.novel, x.parts())]) if isinstance(x, Chain) else self.encoder.novel(x)

    def unreadable(self, x: Any) -> Array:
        """Call `Encoder.unreadable`, on each part if `x` joins several data sets."""
        return np.concatenate([*map(self.encoder.unreadable, parts_of(x))])

    def last_known(self, x: Any) -> Array | None:
        """Under `horizon`, return the last known value of each row's target, as `Task.truth` gives it, or NaN: [N]."""
        if "horizon" not in self.encoder.settings:
            return None
        labels = np.concatenate([self.encoder.last_known(part) for part in parts_of(x) if len(part)] or [np.zeros(0)])
        found, known = np.full(len(labels), np.nan), pd.notna(labels)
        found[known] = self.task.truth(labels[known])
        return found

    def store(self, x: Any) -> Tensor:
        """Call `Encoder.store`, on each part if `x` joins several data sets."""
        return torch.cat([*map(self.store, x.parts())]) if isinstance(x, Chain) else self.encoder.store(x)

    def to_json(self) -> dict[str, Any]:
        """Return the fields of the encoder and of the task in one flat dict, as model.json holds them."""
        values = asdict(self.encoder) | {_stored_as(name): own for name, own in asdict(self.task).items()}
        return {"task": values.pop(_stored_as("name"))} | values

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Schema":
        """Rebuild a schema from what `to_json` gave."""
        encoder, task = TypeAdapter(ENCODERS[values["kind"]]), TASKS[values["task"]]
        own = {part.name: values[name] for part in fields(task) if (name := _stored_as(part.name)) in values}
        return cls(encoder.validate_python(values), TypeAdapter(task).validate_python(own | {"name": values["task"]}))


def _stored_as(name: str) -> str:
    """Return the key of a task's field. It has a prefix if any encoder has a field of that name."""
    return f"task_{name}" if any(name in own.__dataclass_fields__ for own in ENCODERS.values()) else name
