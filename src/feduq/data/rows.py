"""One data set, as read and before any encoding."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feduq.errors import FeduqError

Array = NDArray[Any]
Index = NDArray[np.int64]


def joined(parts: list[Array]) -> Array:
    """Labels or groups end to end. numpy alone would turn numbers beside text into other text."""
    return np.concatenate(parts, dtype=object if len({part.dtype.kind for part in parts}) > 1 else None)


@dataclass(frozen=True)
class Rows:
    origin: str  # what messages call it
    x: Array
    y: Array | None = None
    groups: Array | None = None
    tensors: bool = False  # the user gave tensors, so their own functions get tensors back

    def __len__(self) -> int:
        return len(self.x)

    @property
    def labels(self) -> Array:
        assert self.y is not None, "the readers refuse rows without labels wherever labels are needed"
        return self.y

    def take(self, index: Index) -> "Rows":
        y, groups = (None if values is None else values[index] for values in (self.y, self.groups))
        return replace(self, x=self.x[index], y=y, groups=groups)

    @staticmethod
    def join(origin: str, parts: "list[Rows]") -> "Rows":
        """Labelled rows, end to end."""
        first = parts[0]
        for part in parts:
            if part.x.shape[1:] != first.x.shape[1:]:
                raise FeduqError(
                    f"The rows differ in shape: {first.x.shape[1:]} in {first.origin}, but {part.x.shape[1:]} in "
                    f"{part.origin}."
                )
        y = joined([part.labels for part in parts])
        return Rows(origin, np.concatenate([part.x for part in parts]), y, None, first.tensors)
