"""The Rényi filter (Feldman and Zrnic 2021), which bounds ε over jobs that are chosen in the light of earlier ones.

The tight accountant of a single job holds only for a plan that is fixed beforehand. Rényi divergences of one fixed
order add up even for a plan that is not, so a site may go on until their sum reaches a bound.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from feduq.federation.protocol import Noise
from feduq.privacy.accounting import Split, load_opacus

_ORDERS = range(2, 1025)


@dataclass(frozen=True)
class RenyiFilter:
    """The filter for a ceiling of (`epsilon`, `delta`). Its order follows from those two alone."""

    epsilon: float
    delta: float

    def __post_init__(self) -> None:
        """Raise ValueError for a ceiling that no site can have, so that its reply is rejected."""
        if not (self.epsilon > 0 and 0 < self.delta < 1):
            raise ValueError("the ceiling is out of range")

    @property
    def order(self) -> int:
        """The order at which the ceiling allows the least Gaussian noise."""
        return _best_order(self.epsilon, self.delta)

    def spent(self, splits: Iterable[Split]) -> float:
        """Return the ε that the splits have reached. Of each, the side with the larger divergence counts."""
        total = sum(max(map(self._divergence, split)) for split in splits)
        return max(0.0, total + _conversion(self.order, self.delta)) if total else 0.0

    def fitted(self, history: Sequence[Noise], planned: Noise, epsilon: float) -> Noise:
        """Return `planned` with the noise at which it and `history` cost no more than a job of `epsilon` should.

        That is the divergence of one Gaussian release that a ceiling of `epsilon` would just allow. If ten times the
        noise would not do, it is left as it is, and the site decides.
        """
        own = _best_order(epsilon, self.delta)
        allowed = (epsilon - _conversion(own, self.delta)) * self.order / own * (1 - 1e-9)
        for factor in (1.005**step for step in range(462)):
            noise = replace(planned, multiplier=planned.multiplier * factor)
            if self._divergence([*history, noise]) <= allowed:
                return noise
        return planned

    def _divergence(self, steps: Sequence[Noise]) -> float:
        return sum(noise.steps * _step_divergence(noise.rate, noise.multiplier, self.order) for noise in steps)


@lru_cache(64)
def _best_order(epsilon: float, delta: float) -> int:
    return max(_ORDERS, key=lambda order: (epsilon - _conversion(order, delta)) / order)


def _conversion(order: int, delta: float) -> float:
    """Return what is added to a Rényi divergence to make it an ε (Balle et al. 2020)."""
    return math.log(1 - 1 / order) - math.log(delta * order) / (order - 1)


@lru_cache(1024)
def _step_divergence(rate: float, multiplier: float, order: int) -> float:
    load_opacus()
    from opacus.accountants.analysis.rdp import compute_rdp

    return float(compute_rdp(q=rate, noise_multiplier=multiplier, steps=1, orders=[order])[0])
