"""What a site has spent of its rows' privacy, and its own ceiling on that."""

import json
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

from feduq.atomic_write import write_whole
from feduq.config.settings import DELTA, READING, Settings, parse_settings
from feduq.deploy import wire
from feduq.deploy.folders import FORMAT
from feduq.deploy.wire import SiteRequest
from feduq.errors import FeduqError, Refusal, cause
from feduq.federation.protocol import Noise, TrainRequest
from feduq.privacy.accounting import load_opacus, spent
from feduq.privacy.budget import steps_asked
from feduq.progress import log

_MOST_STEPS = 10**7
# These decide which lines are rows, so the public number of rows would answer any question about them.
_SELECTING = ("missing", "ood_classes")

_Kind = tuple[str, float, float]  # of a step with noise: its job, rate and multiplier


class Ceiling:
    """Steps with noise are always recorded. With `settings.epsilon`, they are all that the site does."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        self._path, self._reply = folder / "spent.json", folder / "kept" / "reply"
        self._settings, self._delta = settings, settings.delta or DELTA
        self._steps: dict[_Kind, int] = {}
        self._last = ""  # the hash of the request that was charged last
        try:
            if self._path.exists():
                stored = json.loads(self._path.read_text(encoding="utf-8"))
                if stored["format"] != FORMAT:
                    raise ValueError(f"it has format {stored['format']}, and this feduq reads {FORMAT}")
                self._steps = {(e["job"], e["rate"], e["multiplier"]): int(e["steps"]) for e in stored["spent"]}
                self._last = stored["last"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise FeduqError(
                f"{self._path} is damaged ({cause(error)}). Restore it: it holds what is spent."
            ) from error
        if settings.epsilon:
            load_opacus()
            self.report()

    def report(self) -> None:
        if self._settings.epsilon:
            used = self._epsilon(self._steps)
            log.info(f"Spent: ε = {used:.3g} of {self._settings.epsilon:g}, at δ = {self._delta:g}.")

    def check(self, ask: SiteRequest) -> None:
        """Refuses before the first step a job whose plan would not fit."""
        noise, ceiling = ask.train and ask.train.plan.noise, self._settings.epsilon
        if ask.train and noise:
            _check_noise(ask.train, noise)
        if not ceiling or not (ask.train or ask.measure):
            return
        if not (noise or (ask.measure and ask.measure.statistic == "public_facts" and ask.measure.setup is None)):
            raise Refusal(f"It has a ceiling of ε = {ceiling:g}, and so takes part only in training with epsilon.")
        asked = parse_settings({name: value for name, value in ask.reading.items() if name in READING})
        for name in _SELECTING:
            if not set(getattr(asked, name)) <= set(getattr(self._settings, name)):
                raise Refusal(f"It has a ceiling on ε, and so takes {name} only from its own options.")
        if ask.measure and asked.positive and ask.measure.arguments.get("classes"):
            raise Refusal("It has a ceiling on ε, and so does not tell whether any row is positive.")
        if ask.train and noise:
            kind, steps = self._after(ask.job, ask.train, noise)
            total = self._epsilon(self._steps | {kind: max(steps, noise.steps)})
            if not total <= ceiling:
                reached = f"ε = {total:.3g} at δ = {self._delta:g}"
                raise Refusal(f"This job would bring it to {reached}, past its ceiling of {ceiling:g}.")

    def replayed(self, ask: SiteRequest) -> bytes | None:
        """A request that is sent again gets the same reply, since fresh noise would spend again."""
        return self._reply.read_bytes() if self._was_charged_last(ask) and self._reply.exists() else None

    def charge(self, ask: SiteRequest) -> None:
        """Before anything that came of the steps is stored or sent."""
        if ask.train is None or ask.train.plan.noise is None or ask.train.fetch:
            return
        kind, steps = self._after(ask.job, ask.train, ask.train.plan.noise)
        after, last = self._steps | {kind: steps}, _hash(ask)
        entries = [dict(zip(("job", "rate", "multiplier", "steps"), (*k, n), strict=True)) for k, n in after.items()]
        self._reply.unlink(missing_ok=True)
        write_whole(self._path, json.dumps({"format": FORMAT, "spent": entries, "last": last}).encode())
        self._steps, self._last = after, last

    def remember(self, ask: SiteRequest, reply: list[bytes]) -> None:
        if self._was_charged_last(ask):
            write_whole(self._reply, b"".join(reply))

    def _after(self, job: str, request: TrainRequest, noise: Noise) -> tuple[_Kind, int]:
        kind = job, noise.rate, noise.multiplier
        return kind, self._steps.get(kind, 0) + steps_asked(request).total()

    def _was_charged_last(self, ask: SiteRequest) -> bool:
        return _spends(ask) and _hash(ask) == self._last

    def _epsilon(self, steps: dict[_Kind, int]) -> float:
        return spent([Noise(rate, multiplier, count) for (_, rate, multiplier), count in steps.items()], self._delta)


def _check_noise(request: TrainRequest, noise: Noise) -> None:
    plan, setup = request.plan, request.setup
    sound = 1e-9 <= noise.rate <= 1 and 0.01 <= noise.multiplier <= 1e6 and 0 < noise.steps <= _MOST_STEPS
    # One more row would shift which are held out, and an error in the weights of classes would tell which are here.
    plain = not (setup.holdout.share or plan.class_weights) and plan.precision == "float32"
    if not (sound and plain and plan.clip and plan.steps and setup.private):
        raise Refusal("The plan for private training is malformed.")


def _spends(ask: SiteRequest) -> bool:
    return bool(ask.train and ask.train.plan.noise and not ask.train.fetch)


def _hash(ask: SiteRequest) -> str:
    return sha256(b"".join(wire.encode(replace(ask, frozen=[])))).hexdigest()
