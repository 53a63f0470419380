"""A site's account of the privacy that jobs have spent, and its own ceiling on ε over all of them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from feduq.atomic_write import write_whole
from feduq.config.settings import DELTA, Settings
from feduq.deploy import wire
from feduq.deploy.folders import FORMAT
from feduq.deploy.site.data_access import asked_settings
from feduq.deploy.site.request_validation import noise_asked
from feduq.deploy.wire import SiteReply, SiteRequest
from feduq.errors import FeduqError, Refusal, cause
from feduq.federation.protocol import Noise
from feduq.privacy.accounting import Split, load_opacus, spent_on_splits
from feduq.privacy.budget import steps_asked
from feduq.privacy.renyi_filter import RenyiFilter
from feduq.progress import log


class _Kind(NamedTuple):
    """What the steps in one entry of the account have in common."""

    job: str
    rate: float
    multiplier: float
    split: str = ""  # names the choice of the held-out rows; entries of feduq 0.1 have none
    held_out: bool = False  # they are releases on those rows, and no steps of training


class Ceiling:
    """Records a site's noisy steps and releases in spent.json, and refuses requests that would pass its ceiling on ε.

    They are always recorded. With `settings.epsilon`, they are all that the site computes from its training rows.
    """

    def __init__(self, folder: Path, settings: Settings) -> None:
        self._path, self._reply, self._settings = folder / "spent.json", folder / "kept" / "reply", settings
        self.filter = RenyiFilter(settings.epsilon, settings.delta or DELTA) if settings.epsilon else None
        self._steps: dict[_Kind, int] = {}
        self._last = ""  # the hash of the request that was charged last
        try:
            if self._path.exists():
                stored = json.loads(self._path.read_text(encoding="utf-8"))
                if stored["format"] != FORMAT:
                    raise ValueError(f"it has format {stored['format']}, and this feduq reads {FORMAT}")
                for entry in stored["spent"]:
                    steps = int(entry.pop("steps"))
                    self._steps[_Kind(**entry)] = steps
                self._last = stored["last"]
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise FeduqError(
                f"{self._path} is damaged ({cause(error)}). Restore it: it holds what is spent."
            ) from error
        if self.filter:
            load_opacus()
            self.report()
        elif self._steps:
            log.info("This site has done private jobs, but has no ceiling now. To keep one, pass --epsilon.")

    def describe(self) -> str:
        """Say how much of the ceiling is spent. Without a ceiling the text is empty."""
        own = self.filter
        return f"ε = {own.spent(_splits(self._steps)):.3g} of {own.epsilon:g}, at δ = {own.delta:g}" if own else ""

    def report(self) -> None:
        """Log how much of the ceiling is spent, if there is one."""
        if self.filter:
            log.info(f"Spent: {self.describe()}.")

    def check_private(self, request: SiteRequest, approved: bool) -> None:
        """Refuse all but public facts and noisy sums, under a ceiling or in a job that was `approved` with epsilon."""
        noise, query = noise_asked(request), request.measure
        if self.filter:
            why = f"It has a ceiling of ε = {self.filter.epsilon:g}, and so"
        elif approved and request.terms.epsilon:
            why = f"The job names ε = {request.terms.epsilon:g} for approval, and so the site"
        else:
            return
        if not (noise or (query and query.statistic == "public_facts" and query.setup is None)):
            raise Refusal(f"{why} takes part only in training with epsilon.")
        reading = asked_settings(request.reading)
        if reading.window or (request.setup and "window" in request.setup.schema.encoder.settings):
            raise Refusal(f"{why} takes no window, of which a row may be in many.")
        if self.filter and not set(reading.missing) <= set(self._settings.missing):
            raise Refusal(f"{why} takes missing only from its own options.")
        if query and query.arguments.get("classes"):
            raise Refusal(f"{why} names no label. Declare the classes with --schema, and pass epsilon.")

    def check_fits(self, request: SiteRequest, split: str, approved: bool) -> None:
        """Refuse a request whose job would pass the ceiling, or the ε that it was `approved` with.

        It is refused before its first step if its whole plan would not fit. `split` names its held-out rows.
        """
        if (noise := noise_asked(request)) is None:
            return
        kind, steps = self._after(request, split, noise)
        planned = self._steps | {kind: max(steps, noise.steps)}
        if own := self.filter:
            total = own.spent(_splits(planned)) if kind.split else spent_on_splits(_splits(planned), own.delta)
            if not total <= own.epsilon:
                reached = f"ε = {total:.3g} at δ = {own.delta:g}"
                raise Refusal(f"This job would bring it to {reached}, past its ceiling of {own.epsilon:g}.")
        if approved and (promised := request.terms.epsilon):
            job = request.job.partition("/")[0]
            of_job = {kind: count for kind, count in planned.items() if kind.job.partition("/")[0] == job}
            if not spent_on_splits(_splits(of_job), request.terms.delta or DELTA) <= promised:
                raise Refusal(f"This job would spend more than the ε = {promised:g} that it was approved with.")

    def replayed(self, request: SiteRequest) -> bytes | None:
        """Return the stored reply if this is the request that was charged last, and otherwise None.

        A request that is sent again must get the same reply, since fresh noise would spend again.
        """
        return self._reply.read_bytes() if self._was_charged_last(request) and self._reply.exists() else None

    def charge(self, request: SiteRequest, split: str) -> None:
        """Record the request's steps on the disk. Call it before anything that came of them is stored or sent."""
        if (noise := noise_asked(request)) is None or not _steps_asked(request):
            return
        kind, steps = self._after(request, split, noise)
        after, last = self._steps | {kind: steps}, wire.digest(request).hex()
        entries = [kind._asdict() | {"steps": count} for kind, count in after.items()]
        self._reply.unlink(missing_ok=True)
        write_whole(self._path, json.dumps({"format": FORMAT, "spent": entries, "last": last}).encode())
        self._steps, self._last = after, last

    def remember(self, request: SiteRequest, reply: SiteReply) -> None:
        """Store the reply to the request that was just charged, for `replayed`."""
        if self._was_charged_last(request):
            write_whole(self._reply, b"".join(wire.encode(reply)))

    def _after(self, request: SiteRequest, split: str, noise: Noise) -> tuple[_Kind, int]:
        """Return the kind of the request's steps, and how many of that kind the site has taken after them."""
        # A site's first job, if it began under feduq 0.1, ends under the accountant that its noise was chosen with.
        began_before = {(kind.job, kind.split) for kind in self._steps} == {(request.job, "")}
        if began_before and request.setup and not request.setup.holdout.share:
            split = ""
        kind = _Kind(request.job, noise.rate, noise.multiplier, split, request.train is None)
        return kind, self._steps.get(kind, 0) + _steps_asked(request)

    def _was_charged_last(self, request: SiteRequest) -> bool:
        return bool(noise_asked(request)) and wire.digest(request).hex() == self._last


def _steps_asked(request: SiteRequest) -> int:
    return steps_asked(request.train).total() if request.train else 1


def _splits(steps: Mapping[_Kind, int]) -> list[Split]:
    sides: dict[tuple[str, str], tuple[list[Noise], list[Noise]]] = {}
    for kind, count in steps.items():
        sides.setdefault((kind.job, kind.split), ([], []))[kind.held_out].append(
            Noise(kind.rate, kind.multiplier, count)
        )
    return [Split(*pair) for pair in sides.values()]
