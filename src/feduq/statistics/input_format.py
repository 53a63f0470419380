"""The number and format of a worker's rows. They are all that a private job asks for, and count as public there."""

import math
from dataclasses import dataclass
from itertools import compress

import numpy as np

from feduq.data.image_files import ImageFiles
from feduq.data.labels import Label, distinct, shared_order
from feduq.data.limits import LIMITS
from feduq.data.rows import Rows
from feduq.data.tables.table import Table
from feduq.encoders.fields import Field, FieldsEncoder
from feduq.encoders.registry import DERIVED_KINDS, ENCODERS, AnyEncoder, encoder_for, make_encoder
from feduq.federation.queries import Query, WorkerData

_DTYPES = ("bool", "float16", "float32", "float64", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)))


@dataclass(frozen=True)
class InputFormat:
    """The number of a worker's rows, and the kind, shape and dtype of their encoder."""

    rows: int
    kind: str
    shape: tuple[int, ...]
    dtype: str
    resizes: bool  # the rows are image files, which can take any shape
    fields: tuple[Field, ...] = ()  # of a dict or a tuple

    def __post_init__(self) -> None:
        """Raise ValueError for a format that no worker's rows can have, so that a site's reply is rejected."""
        shaped = self.kind == "table" or (
            0 < len(self.shape) <= 8 and min(self.shape) > 0 and math.prod(self.shape) <= LIMITS["pixels"]
        )
        if (
            not (self.rows > 0 and self.kind in ENCODERS and self.dtype in _DTYPES and shaped)
            or self.kind in DERIVED_KINDS
            or (self.kind == "fields") != bool(self.fields)
        ):
            raise ValueError("the rows are of no known kind, or too large")

    @staticmethod
    def of(rows: Rows) -> "InputFormat":
        found = encoder_for(rows.x)
        fields = found.fields if isinstance(found, FieldsEncoder) else ()
        return InputFormat(len(rows), found.kind, found.shape, found.dtype, isinstance(rows.x, ImageFiles), fields)

    @property
    def encoder(self) -> AnyEncoder:
        """An encoder for rows of this format, which has learnt nothing yet."""
        return make_encoder(self.kind, self.shape, self.dtype, self.fields)


@dataclass(frozen=True)
class PublicFacts(Query[tuple[InputFormat, list[Label]]]):
    """Asks for the format of the rows and, if `classes` is set and the rows are no table, for the labels that occur."""

    public = begins_job = True

    classes: bool

    def compute(self, worker: WorkerData) -> tuple[InputFormat, list[Label]]:
        rows, labels = worker.rows, []
        if self.classes and not isinstance(rows.x, Table):
            found, codes = distinct(rows.labels)
            if len(found) <= LIMITS["classes"] and not any(isinstance(label, float) for label in found):
                # Sorted, since in the order of the rows they would tell the first row's.
                labels = list(shared_order(compress(found, np.bincount(codes) >= worker.min_rows)))
        return InputFormat.of(rows), labels
