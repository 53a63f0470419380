"""The likelihoods whose coefficients a paper reports: logistic, least squares, and proportional hazards.

Each is a generalised linear model with J intercepts, so a row has the predictors α_j + x·β, [N, J].
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import scipy

from feduq.data.rows import Array

_MOST_LOG_EVENTS = 20.0  # that a row is expected to have, so that a step that overshoots cannot overflow a masked sum


@dataclass(frozen=True)
class PlainLikelihood(ABC):
    """The likelihood of a task's `truth`, with no weights and no robustness, as statistics packages have it."""

    title: ClassVar[str]  # of one coefficient as it is shown
    is_ratio: ClassVar[bool] = True  # it is shown as exp(estimate)
    has_dispersion: ClassVar[bool] = False  # the errors' variance is estimated too
    separated_below: ClassVar[float] = -math.inf  # a summed loss that only a perfect separation reaches

    @property
    def intercepts(self) -> int:
        return 1

    @property
    def unit(self) -> tuple[float, float] | None:
        """The origin and the unit of a predictor, or None where the intercepts are a baseline that is not shown."""
        return 0.0, 1.0

    @abstractmethod
    def meaning(self, outcome: str | None) -> str:
        """Say what a coefficient is. `outcome` names the labels that `positive` has joined."""

    def heading(self, outcome: str | None) -> str:
        """Say in a few words what an estimate is."""
        return f"{'log ' * self.is_ratio}{self.title.lower()}"

    @abstractmethod
    def derivatives(self, predictors: Array, truth: Array) -> tuple[Array, Array, Array]:
        """Return the negative log-likelihood, and its first and second derivatives in the predictors, each [N, J]."""

    def known(self, truth: Array) -> Array:
        """Return a mask [N] of the rows that have an outcome."""
        return np.ones(len(truth), bool)

    def observations(self, truth: Array) -> int:
        """Return the number of terms that the likelihood of these rows has."""
        return len(truth)

    def marks(self, truth: Array) -> Array:
        """Return the outcome, and all else in the truth by which the sums set rows apart: [N, columns]."""
        return truth[:, None].astype(float)


@dataclass(frozen=True)
class Logistic(PlainLikelihood):
    """Logistic regression for the second of two classes."""

    label: str

    title, separated_below = "Odds ratio", math.log(2)

    def meaning(self, outcome: str | None) -> str:
        return f'Odds ratios of "{outcome or self.label}", by logistic regression'

    def heading(self, outcome: str | None) -> str:
        return f'log odds ratio of "{outcome or self.label}"'

    def derivatives(self, predictors: Array, truth: Array) -> tuple[Array, Array, Array]:
        signs = 1 - 2 * truth[:, None]
        wrong = scipy.special.expit(against := signs * predictors)
        return np.logaddexp(0, against), signs * wrong, wrong * scipy.special.expit(-against)

    def known(self, truth: Array) -> Array:
        return truth >= 0


@dataclass(frozen=True)
class LeastSquares(PlainLikelihood):
    """Ordinary least squares."""

    mean: float
    std: float

    title, is_ratio, has_dispersion = "Slope", False, True

    @property
    def unit(self) -> tuple[float, float]:
        return self.mean, self.std

    def meaning(self, outcome: str | None) -> str:
        return "Slopes in the target's own unit, by least squares"

    def derivatives(self, predictors: Array, truth: Array) -> tuple[Array, Array, Array]:
        errors = predictors - (truth[:, None] - self.mean) / self.std
        return errors**2 / 2, errors, np.ones_like(errors)


@dataclass(frozen=True)
class ProportionalHazards(PlainLikelihood):
    """The piecewise-exponential model, which is a Poisson model of the events in each interval (Holford 1980).

    The last interval has no end, so that all follow-up counts. An intercept is relative to its interval's `log_rates`.
    """

    cuts: tuple[float, ...]
    log_rates: tuple[float, ...]

    title = "Hazard ratio"

    @property
    def intercepts(self) -> int:
        return len(self.log_rates)

    @property
    def unit(self) -> None:
        return None

    def meaning(self, outcome: str | None) -> str:
        starts = ", ".join(f"{own:g}" for own in self.cuts[:-1])
        return f"Hazard ratios, by proportional hazards with a constant baseline from each of the times {starts}"

    def derivatives(self, predictors: Array, truth: Array) -> tuple[Array, Array, Array]:
        spent = self._spent(truth)
        events = truth["event"][:, None] & (np.arange(1, self.intercepts + 1) == (spent > 0).sum(1, keepdims=True))
        with np.errstate(divide="ignore"):
            expected = np.exp((predictors + self.log_rates + np.log(spent)).clip(max=_MOST_LOG_EVENTS))
        return expected - events * predictors, expected - events, expected

    def observations(self, truth: Array) -> int:
        return int((self._spent(truth) > 0).sum())

    def marks(self, truth: Array) -> Array:
        return np.column_stack([truth["event"], (self._spent(truth) / np.diff(self.cuts)).clip(max=1)])

    def _spent(self, truth: Array) -> Array:
        """Return the time that each row spent in each interval, [N, J]."""
        return np.asarray(truth["time"][:, None].clip(self.cuts[:-1], [*self.cuts[1:-1], np.inf]) - self.cuts[:-1])
