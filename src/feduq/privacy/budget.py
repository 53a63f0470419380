"""The privacy budget, which is charged for every training step before a worker is asked to take it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from feduq.errors import FeduqError, warn
from feduq.federation.protocol import Noise, Setup, TrainReply, TrainRequest, Workers
from feduq.federation.queries import Query, Reply
from feduq.privacy.accounting import least_noise, merged, spent
from feduq.privacy.renyi_filter import RenyiFilter

Ledger = list[tuple[Noise, Counter[str]]]  # each noise as it was planned, and the steps that each worker was asked for

_USELESS = 10  # times the first noise


def steps_asked(request: TrainRequest) -> Counter[str]:
    """Count the steps that a request asks of each worker, over all the members that it trains."""
    steps: Counter[str] = Counter()
    if not request.fetch:
        for assignment in request.assignments:
            steps[assignment.worker] += request.plan.steps or 0
    return steps


def release_noise(releases: int, epsilon: float, delta: float, ceilings: Iterable[tuple[float, float]] = ()) -> Noise:
    """Return the noise with which that many releases on the held-out rows spend the budget together."""
    if (noise := least_noise((), Noise(1.0, 1.0, releases), epsilon, delta)) is None:
        raise FeduqError(
            f"epsilon {epsilon:g} is too small to calibrate with. Raise it, or set calibration_share to 0."
        )
    return _under_ceilings((), noise, epsilon, ceilings)


def _under_ceilings(
    history: Sequence[Noise], noise: Noise, epsilon: float, ceilings: Iterable[tuple[float, float]]
) -> Noise:
    """Add the noise that a site's looser account needs, so that a job fits an unspent ceiling as high as its ε."""
    fitted = [RenyiFilter(*ceiling).fitted(history, noise, epsilon) for ceiling in ceilings if epsilon <= ceiling[0]]
    return max([noise, *fitted], key=lambda own: own.multiplier)


class Budget(Workers):
    """A wrapper around the workers that lets them train only with the budget's noise, and refuses every query.

    `ledger` holds what has been charged so far. `write` saves it before each round.
    """

    def __init__(
        self, workers: Workers, epsilon: float, delta: float, ledger: Ledger, write: Callable[[Ledger], None]
    ) -> None:
        self._workers, self._ledger, self._write = workers, ledger, write
        self.epsilon, self.delta, self.roster = epsilon, delta, workers.roster

    @property
    def history(self) -> tuple[Noise, ...]:
        """The steps charged so far. Each noise has the count of the busiest worker, so no worker has taken more."""
        return merged(replace(noise, steps=max(steps.values(), default=0)) for noise, steps in self._ledger)

    @property
    def spent(self) -> float:
        """An upper bound on the ε that has been spent so far."""
        return spent(self.history, self.delta)

    def allot(self, rate: float, steps: Counter[str]) -> Noise | None:
        """Choose the noise that spreads the rest of the budget over each worker's remaining `steps`.

        `rate` is the sampling rate. The result is None if no steps remain. After a resume less is left, since the steps
        of lost rounds stay charged.
        """
        if not steps:
            return None
        if self._ledger and max((self._ledger[-1][1] + steps).values()) <= self._ledger[-1][0].steps:
            return self._ledger[-1][0]
        noise = least_noise(self.history, Noise(rate, 1.0, max(steps.values())), self.epsilon, self.delta)
        first = self._ledger[0][0].multiplier if self._ledger else None
        if noise is None or (first and noise.multiplier > _USELESS * first):
            why = "Rounds that were lost have used it up." if first else "Raise it, or take fewer steps."
            raise FeduqError(f"epsilon {self.epsilon:g} does not cover {max(steps.values()):,} more steps. {why}")
        noise = _under_ceilings(self.history, noise, self.epsilon, self._workers.ceilings)
        if first:
            warn(f"Lost rounds stay charged, so the noise goes from {first:.3g} to {noise.multiplier:.3g}.")
        self._ledger.append((noise, Counter()))
        return noise

    def train(self, request: TrainRequest) -> Iterator[TrainReply]:
        noise, steps = self._ledger[-1]
        asked = steps + steps_asked(request)
        if request.plan.epochs or not request.plan.clip:
            raise RuntimeError("A private plan needs a number of steps and a clipping norm.")
        if max(asked.values()) > noise.steps:
            raise FeduqError(
                "The method asks for steps that the budget was not spread over. A schedule or posterior of your own "
                "must do the same in every call: take its random numbers from torch or participants.seed."
            )
        self._ledger[-1] = noise, asked
        self._write(self._ledger)
        return self._workers.train(replace(request, plan=replace(request.plan, noise=noise)))

    def replies(self, query: Query[Reply], setup: Setup | None) -> Iterator[tuple[str, Reply]]:
        raise RuntimeError(f"{type(query).__name__} is not private.")
