"""The schema: the encoder of the inputs and the task, which all workers share."""

from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feduq.data.labels import Label
from feduq.data.rows import Array, Chain, Rows
from feduq.encoders.fields import Field
from feduq.encoders.registry import ENCODERS, AnyEncoder, encoder_for
from feduq.encoders.table import Feature, TableEncoder
from feduq.errors import Refusal
from feduq.pretrained.backbone import Backbone
from feduq.tasks.registry import TASKS, AnyTask

# model.json has these keys whatever the input and the task, in this order.
_BLANK: dict[str, Any] = {"kind": "", "shape": (), "dtype": "", "classes": (), "mean": (), "std": (), "features": ()}
_BLANK |= {"target_mean": 0.0, "target_std": 1.0}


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
        return self.encoder.features if isinstance(self.encoder, TableEncoder) else ()

    def check(self, rows: Rows) -> None:
        """Refuse rows that the encoder cannot take."""
        for x in rows.x.sets if isinstance(rows.x, Chain) else [rows.x]:
            if not self.encoder.accepts(x):
                found = encoder_for(x)
                problem = f"holds {found}, but the model is for {self.encoder}."
                wants_image = self.encoder.kind == "image" and found.kind != "image"
                hint = " Images are uint8, and a single one needs x[None]." if wants_image else ""
                raise Refusal(f"{rows.origin} {problem}{hint}", f"It {problem}")
            self.encoder.check_values(x)

    def novel(self, x: Any) -> Array:
        """Call `Encoder.novel`, on each part if `x` joins several data sets."""
        return np.concatenate([*map(self.novel, x.parts())]) if isinstance(x, Chain) else self.encoder.novel(x)

    def store(self, x: Any) -> Tensor:
        """Call `Encoder.store`, on each part if `x` joins several data sets."""
        return torch.cat([*map(self.store, x.parts())]) if isinstance(x, Chain) else self.encoder.store(x)

    def to_json(self) -> dict[str, Any]:
        """Return the fields of the encoder and of the task in one flat dict, as model.json holds them."""
        values = _BLANK | asdict(self.encoder) | asdict(self.task)
        return {"task": values.pop("name")} | values

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Schema":
        """Rebuild a schema from what `to_json` gave. Where no task is named, the classes tell it."""
        values = _with_tuples(values | {"features": [*map(_feature, values["features"])]})
        values["fields"] = tuple(Field(**_with_tuples(own)) for own in values.get("fields", ()))
        for name, part in (("text", _feature), ("backbone", Backbone.from_json)):
            values |= {name: part(values[name])} if name in values else {}
        values["name"] = values.get("task") or ("classification" if values["classes"] else "regression")
        parts: Any = ENCODERS[values["kind"]], TASKS[values["name"]]
        return cls(
            *(part(**{own.name: values[own.name] for own in fields(part) if own.name in values}) for part in parts)
        )

    def __repr__(self) -> str:
        """Return the schema as text. A checkpoint holds a hash of this text, so its form must stay."""
        values = _BLANK | vars(self.encoder) | vars(self.task)
        backbone = self.encoder.pretrained.identity if self.encoder.pretrained else ""
        return f"Schema({', '.join(f'{name}={values[name]!r}' for name in _BLANK)}){backbone}"


def _feature(values: dict[str, Any]) -> Feature:
    return Feature(**_with_tuples(values | {"parts": [*map(_feature, values.get("parts", ()))]}))


def _with_tuples(values: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}
