"""A site's account of the privacy that training has spent, and its own ceiling on ε over all jobs."""

import json
from pathlib import Path

from feduq.atomic_write import write_whole
from feduq.config.settings import DELTA, READING, Settings, parse_settings
from feduq.deploy import wire
from feduq.deploy.folders import FORMAT
from feduq.deploy.wire import SiteReply, SiteRequest
from feduq.errors import FeduqError, Refusal, cause
from feduq.federation.protocol import Noise, TrainRequest
from feduq.privacy.accounting import load_opacus, spent
from feduq.privacy.budget import steps_asked
from feduq.progress import log

_MOST_STEPS = 10**7

_Kind = tuple[str, float, float]  # of a step with noise: its job, rate and multiplier


class Ceiling:
    """Records a site's steps of DP-SGD in spent.json, and refuses requests that would pass its ceiling on ε.

    Steps with noise are always recorded. With `settings.epsilon`, they are all the training that the site does.
    """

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
        """Log how much of the ceiling is spent, if there is one."""
        if self._settings.epsilon:
            used = self._epsilon(self._steps)
            log.info(f"Spent: ε = {used:.3g} of {self._settings.epsilon:g}, at δ = {self._delta:g}.")

    def check(self, request: SiteRequest, approved: bool) -> None:
        """Refuse a request that the ceiling does not allow, or whose plan for private training is malformed.

        A job whose whole plan would not fit is refused before its first step.
        """
        noise, ceiling = request.train and request.train.plan.noise, self._settings.epsilon
        if request.train and noise:
            _check_noise(request.train, noise)
        if not ceiling or not (request.train or request.measure):
            return
        query = request.measure
        if not (noise or (query and query.statistic == "public_facts" and query.setup is None)):
            raise Refusal(f"It has a ceiling of ε = {ceiling:g}, and so takes part only in training with epsilon.")
        reading = parse_settings({name: value for name, value in request.reading.items() if name in READING})
        if "window" in request.reading:
            raise Refusal("It has a ceiling on ε for each row, and so takes no window, of which a row may be in many.")
        if not set(reading.missing) <= set(self._settings.missing):
            raise Refusal("It has a ceiling on ε, and so takes missing only from its own options.")
        if query and reading.positive and query.arguments.get("classes"):
            raise Refusal("It has a ceiling on ε, and so does not tell whether any row is positive.")
        if request.train and noise:
            kind, steps = self._after(request.job, request.train, noise)
            total = self._epsilon(self._steps | {kind: max(steps, noise.steps)})
            if not total <= ceiling:
                reached = f"ε = {total:.3g} at δ = {self._delta:g}"
                raise Refusal(f"This job would bring it to {reached}, past its ceiling of {ceiling:g}.")

    def replayed(self, request: SiteRequest) -> bytes | None:
        """Return the stored reply if this is the request that was charged last, and otherwise None.

        A request that is sent again must get the same reply, since fresh noise would spend again.
        """
        return self._reply.read_bytes() if self._was_charged_last(request) and self._reply.exists() else None

    def charge(self, request: SiteRequest) -> None:
        """Record the request's steps on the disk. Call it before anything that came of them is stored or sent."""
        if request.train is None or request.train.plan.noise is None or request.train.fetch:
            return
        kind, steps = self._after(request.job, request.train, request.train.plan.noise)
        after, last = self._steps | {kind: steps}, wire.digest(request).hex()
        entries = [dict(zip(("job", "rate", "multiplier", "steps"), (*k, n), strict=True)) for k, n in after.items()]
        self._reply.unlink(missing_ok=True)
        write_whole(self._path, json.dumps({"format": FORMAT, "spent": entries, "last": last}).encode())
        self._steps, self._last = after, last

    def remember(self, request: SiteRequest, reply: SiteReply) -> None:
        """Store the reply to the request that was just charged, for `replayed`."""
        if self._was_charged_last(request):
            write_whole(self._reply, b"".join(wire.encode(reply)))

    def _after(self, job: str, train: TrainRequest, noise: Noise) -> tuple[_Kind, int]:
        """Return the kind of the request's steps, and how many of that kind the site has taken after them."""
        kind = job, noise.rate, noise.multiplier
        return kind, self._steps.get(kind, 0) + steps_asked(train).total()

    def _was_charged_last(self, request: SiteRequest) -> bool:
        return _spends(request) and wire.digest(request).hex() == self._last

    def _epsilon(self, steps: dict[_Kind, int]) -> float:
        return spent([Noise(rate, multiplier, count) for (_, rate, multiplier), count in steps.items()], self._delta)


def _check_noise(train: TrainRequest, noise: Noise) -> None:
    plan, setup = train.plan, train.setup
    sound = 1e-9 <= noise.rate <= 1 and 0.01 <= noise.multiplier <= 1e6 and 0 < noise.steps <= _MOST_STEPS
    # One more row would shift which are held out, and an error in the weights of classes would tell which are here.
    plain = not (setup.holdout.share or plan.class_weights) and plan.precision == "float32"
    if not (sound and plain and plan.clip and plan.steps and setup.private):
        raise Refusal("The plan for private training is malformed.")


def _spends(request: SiteRequest) -> bool:
    return bool(request.train and request.train.plan.noise and not request.train.fetch)
