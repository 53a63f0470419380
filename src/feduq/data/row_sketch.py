"""Sums over all rows by which a later training notices that rows have been changed, and so have drawn other lots.

Each row adds signs that follow from its lot, so two sets' sums differ as much as they have rows that the other lacks
(Alon, Matias and Szegedy 1996). Each row also adds smooth waves of its inputs (Rahimi and Recht 2007), which rounding
hardly moves. Their means agree better than chance allows only if the two sets share rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy
import torch
from torch import Tensor

from feduq.data.row_keys import mixed
from feduq.data.rows import Array

FEWEST_ROWS = 100  # the sums of fewer would confirm a guess at one of them
_SUMS = 64
_CHANCE = 0.001  # that either test errs
_FLAT = 0.01  # the variance below which a mixture of the waves tells nothing


@dataclass(frozen=True)
class Sketch:
    """The sums that a model keeps."""

    rows: int = 0
    signs: tuple[int, ...] = ()
    waves: tuple[float, ...] = ()

    def stands_apart(self, others: Sequence["Sketch"]) -> bool:
        """Return whether many rows remain in these sums whatever is subtracted of the others. One row would show."""
        if not self.rows:
            return False
        known, signs = np.array([own.signs for own in others if own.rows], float).reshape(-1, _SUMS).T, self.signs
        rest = signs - known @ np.linalg.lstsq(known, signs, rcond=None)[0]
        return not known.size or bool(rest @ rest >= FEWEST_ROWS * max(1, _SUMS - known.shape[1]))


@dataclass(frozen=True)
class SketchSums:
    """The number of rows, how many of them have each sign set, and the sums of their waves and of their products."""

    rows: int
    bits: Tensor
    waves: Tensor
    products: Tensor

    @staticmethod
    def of(lots: Array, inputs: Array) -> "SketchSums":
        """Sum rows with these lots [N] and standardised inputs [N, D]."""
        bits = mixed(lots.view(np.uint64))[:, None] >> np.arange(_SUMS, dtype=np.uint64) & np.uint64(1)
        width = inputs.shape[1]
        draws = (np.random.PCG64(0).random_raw((width + 1, _SUMS)) >> np.uint64(12)) / 2.0**52
        # The products are torch's: numpy has threads of its own, and the two sets would wait for each other's cores.
        phases, rates = torch.from_numpy(2 * np.pi * draws[0]), torch.special.ndtri(torch.from_numpy(draws[1:]))
        x = torch.from_numpy(np.ascontiguousarray(inputs))
        waves = torch.addmm(phases, x, rates, alpha=2 / max(1, width) ** 0.5).cos_()
        return SketchSums(len(lots), torch.from_numpy(bits.sum(0).astype(np.int64)), waves.sum(0), waves.T @ waves)

    @property
    def sketch(self) -> Sketch:
        return Sketch(
            self.rows, tuple((2 * self.bits - self.rows).tolist()), tuple(self.waves.round(decimals=2).tolist())
        )

    def may_have_changed(self, before: Sketch) -> bool:
        """Return whether these rows share some with the earlier ones, while each set has lots that the other lacks."""
        if not (self.rows and before.rows):
            return False
        unshared = np.square(np.subtract(self.sketch.signs, before.signs)).sum()  # times _SUMS
        if unshared <= abs(self.rows - before.rows) * scipy.special.chdtri(
            _SUMS, _CHANCE
        ):  # rows were only added, or only removed
            return False
        if unshared < (self.rows + before.rows) * scipy.special.chdtri(_SUMS, 1 - _CHANCE):
            return True
        mean = self.waves.numpy() / self.rows
        variances, axes = np.linalg.eigh(self.products.numpy() / self.rows - np.outer(mean, mean))
        varied, gap = variances > _FLAT, (mean - np.divide(before.waves, before.rows)) @ axes
        distance = (gap[varied] ** 2 / variances[varied]).sum() / (1 / self.rows + 1 / before.rows)
        return bool(distance < scipy.special.chdtri(varied.sum(), 1 - _CHANCE))
