"""Finding the values that would show through a column's sums: those of a few rows, which outweigh all the others.

A wild value is one, and so is any value of a column that is nearly always the same.
"""

from dataclasses import dataclass

import numpy as np

from feduq.data.rows import Array

_SAMPLE, _LEAST_ROWS, _MOST_ROWS = 2**24, 2**12, 2**16  # the values and the rows from which the bounds are found
_BASE = 3.0
_LARGEST = _BASE**40  # a masked sum holds its square


@dataclass(frozen=True)
class Bounds:
    """For each column, the range that its few outermost values lie beyond, and how far out a value is unusual.

    A value is unusual if its squared offset from the centre is more than those of all others together.
    """

    low: Array
    high: Array
    centre: Array
    reach: Array  # 0 for a column that fewer than `min_rows` rows move
    sparse: Array  # fewer than `min_rows` rows have any value

    @staticmethod
    def of(values: Array, min_rows: int) -> "Bounds":
        """Find the bounds of values [N, columns], with NaN for a missing one. A sample of the rows errs safely."""
        ordered = np.array(values.T, order="C")
        ordered.sort()  # NaN comes last
        filled, columns = len(values) - np.count_nonzero(absent := np.isnan(ordered), 1), np.arange(len(ordered))
        counts = np.maximum(1, filled)

        def ends(beyond: Array) -> tuple[Array, Array]:
            return ordered[columns, beyond], ordered[columns, counts - 1 - beyond]

        constant = (counts >= 2 * min_rows) & np.greater_equal(*ends(np.minimum(counts, min_rows) - 1))
        beyond = np.where(constant, min_rows - 1, np.minimum(counts // 4, min_rows - 1))  # few, and a minority
        low, high = (np.where(filled, end, 0) for end in ends(beyond))
        offsets = np.subtract(ordered.clip(low[:, None], high[:, None], out=ordered), low[:, None], out=ordered)
        offsets[absent] = 0
        shift = offsets.sum(1, dtype=float) / counts
        squares = np.einsum("ij,ij->i", offsets, offsets, dtype=float) - counts * shift**2
        # Cutting the tails off understates the spread by about the share that is cut (Tukey and McLaughlin 1963).
        reach = np.sqrt(squares.clip(min=0)) / (1 - 2 * beyond / counts) if min_rows > 1 else np.inf + squares
        return Bounds(low, high, low + shift, reach, counts < min_rows)

    def is_unusual(self, values: Array) -> Array:
        """Return a mask of the unusual values."""
        return np.abs(values - self.centre) > self.reach

    def has_unusual(self, values: Array) -> bool:
        """Return whether any of the values [N, columns] is unusual."""
        return bool(len(values) and self.is_unusual(np.stack([np.fmin.reduce(values), np.fmax.reduce(values)])).any())

    def cut_off(self, values: Array) -> Array:
        """Return the values with each unusual one moved to the nearest end of the range."""
        if not self.has_unusual(values):
            return values
        return np.where(self.is_unusual(values), values.clip(self.low, self.high), values)

    def coarsened(self, values: Array) -> Array:
        """Return the values with only the rough size left of each unusual one, and none left of a sparse column.

        A value stays on its side of 0.
        """
        values = np.where(self.sparse, np.nan, values) if self.sparse.any() else values
        if not self.has_unusual(values):
            return values
        unusual, largest = self.is_unusual(values), np.maximum(_LARGEST, self.reach)
        rough = self.centre + roughly(np.where(unusual, values - self.centre, 0)).clip(-largest, largest)
        return np.where(unusual, np.where(values < 0, np.minimum(rough, -1e-9), np.maximum(rough, 0)), values)


def roughly(offsets: Array) -> Array:
    """Round to the nearest power of three. So 1 stays 1, and a flag that few rows have is still counted exactly."""
    with np.errstate(divide="ignore"):
        return np.sign(offsets) * _BASE ** np.round(np.log(np.abs(offsets)) / np.log(_BASE))


def sample_step(rows: int, width: int) -> int:
    """Return the step that leaves as many rows of that width as `Bounds.of` takes quickly."""
    return -(-rows // min(_MOST_ROWS, max(_LEAST_ROWS, _SAMPLE // max(1, width)))) or 1
