"""Privacy accounting with Opacus: the ε that steps of DP-SGD spend, and the noise that a given ε needs."""

import logging
import math
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from importlib import import_module
from typing import NamedTuple

from feduq.errors import need_extra
from feduq.federation.protocol import Noise

_AIM = 0.995  # of a budget, so that a search which misses a little stays inside
_ERROR = 0.002  # of the numerical accountant, as a share of ε. It is added to the result
_FINEST = 2**21  # points in its grid
_ORDERS = (1.25, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 11, 16, 23, 32, 45, 64, 128, 256, 512, 1024)
_MULTIPLIERS = 0.1, 1e5


class Split(NamedTuple):
    """The noisy steps on the training rows, and the noisy releases on the held-out rows, of one secret split."""

    training: Sequence[Noise]
    held_out: Sequence[Noise] = ()


def load_opacus() -> None:
    """Import Opacus without letting it configure the root logger, which it does unless that has a handler."""
    need_extra("privacy", "opacus", "epsilon and clip need")
    logging.root.addHandler(handler := logging.NullHandler())
    try:
        import_module("opacus")
    finally:
        logging.root.removeHandler(handler)


def merged(history: Iterable[Noise]) -> tuple[Noise, ...]:
    """Add up the steps that have the same sampling rate and noise multiplier, and leave out entries with no steps."""
    steps = Counter[tuple[float, float]]()
    for noise in history:
        steps[noise.rate, noise.multiplier] += noise.steps
    return tuple(Noise(*kind, count) for kind, count in steps.items() if count)


def spent(history: Iterable[Noise], delta: float) -> float:
    """Return an upper bound on the ε of all the steps together, for adding or removing one row."""
    return _spent(merged(history), delta)


@lru_cache(256)
def least_noise(history: tuple[Noise, ...], planned: Noise, epsilon: float, delta: float) -> Noise | None:
    """Return `planned` with the noise multiplier at which it and `history` together spend just under `epsilon`.

    The result is None if no multiplier is large enough.
    """
    from scipy.optimize import brentq

    def excess(log: float) -> float:
        return spent([*history, replace(planned, multiplier=math.exp(log))], delta) - aim

    before = spent(history, delta)
    aim = max(_AIM * epsilon, (before + epsilon) / 2)
    (least, most), high = map(math.log, _MULTIPLIERS), 1.0
    while excess(high) > 0:
        if (high := high + 1) > most:
            return None
    low = high - 1
    while low > least and excess(low) <= 0:
        low, high = low - 1, low
    log = brentq(excess, low, high, xtol=5e-4) if excess(low) > 0 else low
    while excess(log) + aim > epsilon:
        log = min(high, log + 0.002)
    return replace(planned, multiplier=math.exp(log))


@lru_cache(1024)
def _spent(history: tuple[Noise, ...], delta: float) -> float:
    """Compute ε from the privacy-loss distribution (Gopi et al.), which is tight.

    The Rényi bound sets the grid of that computation, and is returned where it fails.
    """
    load_opacus()
    from opacus.accountants import PRVAccountant, RDPAccountant

    if not history:
        return 0.0
    if all(noise.rate == 1 for noise in history):
        return _gaussian(math.sqrt(sum(noise.steps / noise.multiplier**2 for noise in history)), delta)
    loose, tight = RDPAccountant(), PRVAccountant()
    loose.history = tight.history = [(noise.multiplier, noise.rate, noise.steps) for noise in history]
    with warnings.catch_warnings(action="ignore"):  # of a best order at the end of the list, and of log 0 at rate 1
        bound = max(0.0, float(loose.get_epsilon(delta, alphas=_ORDERS)))
        # Opacus's grid spans some ε on both sides, in steps that shrink with the root of the number of steps.
        reach = 2 * (2 * bound + 4) * math.sqrt(sum(noise.steps for noise in history) * math.log(12_000 / delta) / 2)
        if not 0 < bound < 100:
            return bound
        try:
            exact = float(tight.get_epsilon(delta, eps_error=max(_ERROR * bound, reach / _FINEST)))
        except (ValueError, RuntimeError):  # it refuses a δ below its rounding error
            return bound
    return exact if 0 < exact < bound else bound


def spent_on_splits(splits: Sequence[Split], delta: float) -> float:
    """Return an upper bound on the ε of all that was done under these splits.

    Under one split a row is on one side only, so the costlier side counts. Under several, all is added up.
    """
    if len(splits) == 1:
        return max(spent(side, delta) for side in splits[0])
    return spent([noise for split in splits for side in split for noise in side], delta)


def _gaussian(ratio: float, delta: float) -> float:
    """Return the exact ε of releases without sampling, from their ratio of signal to noise (Balle and Wang)."""
    from scipy.optimize import brentq
    from scipy.special import log_ndtr

    def excess(epsilon: float) -> float:
        low, high = (log_ndtr(side * ratio / 2 - epsilon / ratio) for side in (-1, 1))
        return math.exp(high) - math.exp(epsilon + low) - delta

    return float(brentq(excess, 0, ratio * (ratio / 2 + 40))) + 1e-9 if excess(0) > 0 else 0.0
