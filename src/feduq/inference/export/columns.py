"""The columns that an exported table model reads, and their values as its inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa

from feduq.data.codes import paddings
from feduq.data.rows import Array
from feduq.data.tables.cells import Cells
from feduq.data.tables.column_names import category, digest, is_digest, key
from feduq.data.tables.table import Table
from feduq.encoders.feature import Feature
from feduq.errors import FeduqError, listing, warn
from feduq.inference.export.outputs import OUTPUTS, empty_answer, output_keys
from feduq.inference.trained_model import TrainedModel


@dataclass(frozen=True)
class InputColumn:
    """A column that the network or the subgroups read."""

    name: str
    input_name: str  # in the file, where an input cannot have the name of an output
    kind: Literal["number", "date", "category", "text"]
    marks: tuple[str, ...]  # the user's words for a missing cell
    clock: bool = False  # see `Feature`
    optional: bool = False  # the same

    def values(self, table: Table) -> Array:
        """Return the column for all rows of a table's cells, as the file takes it."""
        column, rows = table.cells.column(self.name, self.optional), np.arange(len(table.cells))
        if self.kind in ("number", "date"):
            return column.values(
                "time" if self.clock else "date" if self.kind == "date" else "number", rows, "Correct it."
            )
        words, codes = column.spellings
        return np.array([*map(str, words), ""], object)[codes]


def input_columns(model: TrainedModel) -> dict[str, InputColumn]:
    """Return the columns other than a text, by their `key`. A model of anything but tables has none."""
    found = {key(feature.name): (feature.name, feature.kind) for feature in model.schema.features}
    for own in model.calibrated.subgroups:
        if found.setdefault(key(own.column), (own.column, "number" if own.cuts else "category"))[1] == "date":
            raise FeduqError(f'The model cannot be exported with subgroups by the date "{own.column}". Leave it out.')
    cells = Cells("", [(name, pa.array([""])) for name, _ in found.values()], np.zeros(1, int), model.reading({}))
    outputs = {*OUTPUTS, *output_keys(empty_answer(model))}
    taken, columns = {*outputs, *(name for name, _ in found.values())}, {}
    for own_key, (name, kind) in found.items():
        input_name = name
        while name in outputs and input_name in taken:
            input_name = f"input_{input_name}"
        if input_name != name:
            warn(f'"{name}" is the name of an output, so the input for that column is "{input_name}".')
        clock = any(own.clock and own.name == name for own in model.schema.features)
        optional = any(own.optional and own.name == name for own in model.schema.features)
        marks = tuple(cells.column(name).missing_marks())
        columns[own_key] = InputColumn(name, input_name, kind, marks, clock, optional)
    return columns


def category_names(feature: Feature, table: Table | None) -> list[str | None]:
    """Return the names of a column's categories. One that the model has as a digest is looked for in the table.

    A name that is not found there is None.
    """
    hashed = any(map(is_digest, feature.categories))
    words = feature.column_in(table).spellings[0] if hashed and table is not None else []
    seen = {digest(name): name for word in words for name in paddings(category(word))}
    return [seen.get(name) if is_digest(name) else name for name in feature.categories]


def check_category_names(features: Sequence[Feature], table: Table | None) -> None:
    """Refuse categories that neither the model nor the table names, since the file would answer them wrongly."""
    counts = {own.name: category_names(own, table).count(None) for own in features}
    if not (unnamed := listing(f'{count} of the categories of "{name}"' for name, count in counts.items() if count)):
        return
    how = "by itself" if table is None else f"with {table.cells.origin}, which names too few categories"
    raise FeduqError(
        f"The model cannot be exported {how}: it knows {unnamed} only by a hash, which ONNX cannot compute. "
        "Pass rows that have them all with --data, and the file will name them. If you have no rows, pass a CSV file "
        "with only the columns that have such categories, and under each the values that it can have."
    )
