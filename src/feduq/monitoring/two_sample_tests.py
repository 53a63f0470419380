"""Two-sample tests of new rows against a reference, from sums that add up over the parts of a file.

All sizes are on one scale, on which a mean that moves by one standard deviation has the size 1: Cohen's d for a mean,
Cohen's h for shares, and √2 times the log of the ratio for a spread. A small size is about the square root of the
population stability index.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import bdtr, ndtr, stdtr

from feduq.config.settings import Settings
from feduq.data.rows import Array, Index
from feduq.data.unusual_values import Bounds

LEAST_SIZE = 0.2  # Cohen's "small" effect
_FARTHEST, _ABSURD = 10.0, 1e30  # standard deviations at which values are cut off for the tests, and for the figures
_NARROWEST = 0.1  # of the reference's spread, so that a constant has a finite size
_OUTSIDE_USUAL = 0.05  # of the reference's rows lie at the ends of its usual range, or beyond them
_MARGIN = 0.1  # of that range's width, since its ends are only known to a histogram's cell
_OTHER_UNIT = 2.0  # the size of a shift that suggests one


@dataclass(frozen=True)
class Change:
    """One tested difference from the reference. It is drift if it is both significant and large enough."""

    size: float
    p_value: float
    significant: bool
    text: str

    @property
    def drift(self) -> bool:
        return self.significant and self.size >= LEAST_SIZE


@dataclass(frozen=True)
class Shares:
    """The reference for a choice among K values: their `shares` [K] among that many `rows`."""

    names: list[str]
    shares: Array
    rows: float
    places: Index | None = None  # each value's index among the names, where some values count as one
    declared: bool = False  # only the values are known, and how large the share of the last may be

    def sums(self, values: Index, groups: Index, count: int) -> Array:
        """Count each value in each of `count` groups, [count, K]. `values` and `groups` are indices, [N]."""
        width, values = len(self.names), self.merged(values)
        return np.bincount(groups * width + values, minlength=count * width).reshape(count, width)

    def merged(self, values: Index) -> Index:
        """Return each value's index among the names."""
        return values if self.places is None else self.places[values]

    def count(self, counts: Array) -> int:
        """Return the number of rows in a group's sums."""
        return int(counts.sum())

    def figures(self, counts: Array) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the shares by name, in the reference and in the new rows."""
        found = counts / counts.sum()
        used = np.flatnonzero(self.shares + found)
        before, after = ({"shares": {self.names[k]: float(own[k]) for k in used}} for own in (self.shares, found))
        return {} if self.declared else before, after

    def changes(self, counts: Array, level: float) -> list[Change]:
        """Test each value's share by Fisher's exact test, with Bonferroni's correction.

        The size is taken with all values whose change is not significant joined into one, since with many rare values
        chance alone would make it large.
        """
        from scipy.stats import hypergeom  # it is slow to import

        rows, known = int(counts.sum()), max(1, round(self.rows))
        if self.declared:
            return self._excess(int(counts[-1]), rows, level) if self.shares[-1] < 1 else []
        pooled = counts + np.round(self.shares * known)
        tails = hypergeom.cdf(counts, rows + known, pooled, rows), hypergeom.sf(counts - 1, rows + known, pooled, rows)
        p_values = (np.minimum(*tails) * 2 * (len(counts) if len(counts) > 2 else 1)).clip(max=1)
        found, moved = counts / rows, p_values < level
        before, after = (
            np.append(own[moved], own[~moved].sum()) if moved.any() else own for own in (self.shares, found)
        )
        size = 2 * math.acos(min(1.0, float(np.sqrt(before * after).sum())))
        order = np.lexsort((-np.abs(found - self.shares), ~moved))
        named = order[: min(3, max(1, moved.sum()))] if len(counts) > 2 else [1]
        text = ", ".join(f"{self.names[k]} ({self.shares[k]:.1%} → {found[k]:.1%})" for k in named)
        return [Change(size, float(p_values.min()), bool(moved.any()), text)]

    def _excess(self, count: int, rows: int, level: float) -> list[Change]:
        """Test by the binomial test whether the last value has more than its share."""
        share, allowed = count / rows, float(self.shares[-1])
        p_value = float(bdtr(rows - count, rows, 1 - allowed))
        size = 2 * max(0.0, math.asin(math.sqrt(share)) - math.asin(math.sqrt(allowed)))
        return [Change(size, p_value, p_value < level, f"{self.names[-1]} ({share:.1%})")]


@dataclass(frozen=True)
class Moments:
    """The reference for a number: its mean and standard deviation among that many `rows`."""

    mean: float
    std: float
    rows: float
    usual: tuple[float, ...] = ()  # the range that held 95% of them, if it is known
    limits: tuple[float, float] = (-math.inf, math.inf)  # at which their wild values were cut off
    mostly_one_value: bool = False  # that range was looked for, and has no width
    declared: bool = False  # the mean and the standard deviation are only a scale
    design_effect: float = 1.0  # the rows that tell as much as one independent row, on either side

    def sums(self, values: Array, groups: Index, count: int) -> Array:
        """Return each group's sums over the values that are not NaN, [count, 8].

        They are the rows, two powers of the standardised values, four of those that are cut off, and the rows near or
        beyond the ends of the usual range.
        """
        filled = ~np.isnan(values)
        values, groups = values[filled], groups[filled]
        if len(values) >= (least := Settings().min_rows):  # or the figures would tell a wild one
            values = Bounds.of(values[:, None], least).coarsened(values[:, None])[:, 0]
        z = (values.clip(self.mean - _ABSURD * self.std, self.mean + _ABSURD * self.std) - self.mean) / self.std
        cut = z.clip(*((limit - self.mean) / self.std for limit in self.limits)).clip(-_FARTHEST, _FARTHEST)
        low, high = self.usual or (0.0, 0.0)
        outer = (values <= low + _MARGIN * (high - low)) | (values >= high - _MARGIN * (high - low))
        squares = cut * cut
        terms = None, z, z * z, cut, squares, squares * cut, squares * squares, outer
        return np.column_stack([np.bincount(groups, term, count) for term in terms]).astype(float)

    def count(self, sums: Array) -> int:
        return int(sums[0])

    def figures(self, sums: Array) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the mean and the standard deviation, in the reference and in the new rows."""
        first, second = (sums[1:3] / sums[0]).tolist()
        spread = math.sqrt(max(0.0, second - first**2))
        before = {} if self.declared else {"mean": self.mean, "std": self.std}
        return before, {"mean": self.mean + self.std * first, "std": self.std * spread}

    def changes(self, sums: Array, level: float) -> list[Change]:
        """Test the mean by Welch's test, and the spread.

        A few rows of a column with a long tail often hold none of that tail. So the mean's variance is never taken to
        be below the reference's, and a narrower spread is tested by how few rows reach the ends of the usual range.
        """
        if self.declared:
            return []
        rows, (m1, m2, m3, m4) = int(sums[0]), (sums[3:7] / sums[0]).tolist()
        variance, now = max(0.0, m2 - m1**2), self.figures(sums)[1]
        error = math.sqrt((max(1.0, variance) / rows + 1 / self.rows) * (effect := self.design_effect))
        p_mean = 2 * float(stdtr(rows - 1, -abs(m1) / error)) if rows > 1 else 1.0
        if variance > 1:
            kurtosis = max(3.0, (m4 - 4 * m1 * m3 + 6 * m1**2 * m2 - 3 * m1**4) / variance**2)
            tail = ndtr((1 / variance - 1) / math.sqrt((kurtosis - 1) * effect * (1 / rows + 1 / self.rows)))
        else:
            tail = bdtr(int(sums[7] / effect), math.ceil(rows / effect), _OUTSIDE_USUAL) if self.usual else 1.0
        p_spread, ratio = min(1.0, 2 * float(tail)), max(_NARROWEST, math.sqrt(variance))
        scaled = abs(m1) > _OTHER_UNIT and 0.5 < now["std"] * self.mean / (self.std * now["mean"] or math.inf) < 2
        mean = f"mean {_arrow(self.mean, now['mean'], self.std)}" + (" (another unit?)" if scaled else "")
        spread = f"standard deviation {_arrow(self.std, now['std'], self.std)}"
        return [
            Change(abs(m1), p_mean, p_mean < level / 2, mean),
            Change(math.sqrt(2) * abs(math.log(ratio)), p_spread, p_spread < level / 2, spread),
        ]


def _arrow(before: float, after: float, spread: float) -> str:
    """Return two figures with the decimals that three digits of the spread take."""
    decimals = max(0, 2 - math.floor(math.log10(spread)))
    return " → ".join(f"{value:z,.{decimals}f}" if abs(value) < 1e15 else f"{value:.3g}" for value in (before, after))
