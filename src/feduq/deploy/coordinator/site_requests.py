"""Sending requests to the sites and collecting their replies, with the rules on how long to wait for whom."""

import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from feduq.deploy import wire
from feduq.deploy.coordinator.activity import JobNote
from feduq.deploy.coordinator.superlink_control import Presence
from feduq.deploy.coordinator.superlink_run import FlowerRun, PendingRequest
from feduq.deploy.flower_messages import Batch
from feduq.deploy.frozen_weights import FrozenWeightsMissing
from feduq.deploy.large_tensors import PartMissing, part_of
from feduq.deploy.wire import PartName, SiteReply, SiteRequest
from feduq.errors import FeduqError, Refusal, listing, warn
from feduq.federation.protocol import LARGEST_MESSAGE
from feduq.privacy.renyi_filter import RenyiFilter
from feduq.progress import log

_LATE = 10.0  # seconds for which a job's first exchange also waits for sites that are offline
_REMINDER = 60.0
_GRACE = 3.0
_OFFER = 300.0  # seconds for which a site that stays online may take to accept something
_TOLD = 3.0  # seconds for which the end of a job waits for the sites
_TEXT_BYTES = 2**16  # of a reply without content


class _NotApproved(Exception):
    """Raised for a site whose operator has yet to approve the job. Its text is the job's name there."""


@dataclass(frozen=True)
class Ask:
    """What an exchange asks of each site, and what it accepts in reply."""

    request_for: Callable[[str], SiteRequest]
    # Takes a site's name and its reply's content, and returns the value to keep or raises a `Refusal`.
    check: Callable[[str, Any], Any] = lambda name, content: None
    max_bytes: int = _TEXT_BYTES  # of a reply
    frozen: list[Tensor] = field(default_factory=list)  # the weights that the request names by their checksums
    large: Mapping[str, Tensor] = field(default_factory=dict)  # the tensors that it names to be sent in parts


@dataclass
class _Progress:
    """How far one site has come in an exchange: the contents of its replies, and what it lacks for the next."""

    contents: list[Any] = field(default_factory=list)
    lacks_frozen: bool = False
    parts: list[PartName] = field(default_factory=list)  # that it has asked for since it connected
    presence: Presence | None = None

    def requests(self, name: str, presence: Presence, asks: Sequence[Ask]) -> list[SiteRequest]:
        """Return the requests that the site has yet to answer, or only the next with what it lacks for that."""
        if presence != self.presence:  # it may have restarted, and then needs the same parts again
            self.presence, self.parts = presence, []
        rest = asks[len(self.contents) :]
        if not (self.lacks_frozen or self.parts):
            # A site holds the large tensors of one request, so the next would drop the parts that it has of this one.
            return [ask.request_for(name) for ask in (rest[:1] if rest[0].large else rest)]
        part = part_of(rest[0].large, self.parts[-1]) if self.parts else None
        return [replace(rest[0].request_for(name), frozen=rest[0].frozen if self.lacks_frozen else [], part=part)]


class SiteRequests:
    """Runs a job's exchanges with the sites, and records who was absent and what was withheld.

    An exchange sends each of some sites one message, with one request or several. It ends once enough of them have
    replied to all, and the others are offline or past the timeout.

    A site has one message at a time. One that it lost, by a restart for example, is sent again.
    """

    def __init__(self, link: FlowerRun, min_workers: int | None, timeout: float | None, note: JobNote) -> None:
        self._link, self._timeout, self.note = link, timeout or math.inf, note
        self._unapproved: dict[str, str] = {}  # the job's name at each site that has yet to approve it
        self.enrolled = sorted(link.sites())
        if not self.enrolled:
            raise FeduqError("No site is enrolled. Enrol each with feduq deploy enroll.")
        self._min_workers = min_workers
        self.absent: Counter[str] = Counter()  # exchanges that each site missed
        self.withheld: dict[str, list[str]] = {}
        self._pending_requests: dict[str, PendingRequest] = {}
        self.ceilings: dict[str, RenyiFilter] = {}
        self.pinned: set[str] = set()  # the sites that have a roster of their own
        self._away: set[str] = set()
        self._awaited: set[str] = set()
        self._first = True

    def may_be_absent(self, sites: int) -> int:
        """Return how many sites may fail to reply, when the given number of sites take part.

        Without `min_workers`, a majority must reply if there is a timeout, and otherwise all.
        """
        least = self._min_workers or (sites // 2 + 1 if math.isfinite(self._timeout) else sites)
        if least > sites:
            raise FeduqError(f"min_workers is {least}, but only {sites} sites take part.")
        return sites - least

    def exchange(self, names: Collection[str], asks: Sequence[Ask], needed: int) -> list[dict[str, Any]]:
        """Send each named site its requests, and return for each ask the checked content of the replies, by name.

        At least `needed` sites must reply. A site that lacks tensors which a request names gets it again, with them.
        """
        replies: dict[str, list[Any]] = {}
        refusals, progress = dict[str, str](), {name: _Progress() for name in names}
        held: dict[str, float] = {}  # when to ask again a site that waits for approval
        stale, began, reminded = set(self._pending_requests), time.monotonic(), 5 - _REMINDER
        while True:
            sites, waited = self._link.sites(), time.monotonic() - began
            self._pending_requests = {
                name: sent for name, sent in self._pending_requests.items() if sent.presence == sites.get(name)
            }
            refusals |= {name: "Its key is revoked." for name in names if name not in sites and name not in replies}
            pending = [name for name in names if name not in replies and name not in refusals]
            # The others' refusals are likely to follow at once, and show that it is not one site's fault.
            if len(replies) + len(pending) < needed and (
                waited > _GRACE or not self._pending_requests.keys() & set(pending)
            ):
                raise FeduqError(_refused(refusals))
            expected = [name for name in pending if sites[name].online or (self._first and waited < _LATE)]
            if len(replies) >= needed and (not expected or waited > self._timeout):
                break
            idle = (name for name in pending if name not in self._pending_requests and sites[name].online)
            due = {
                name: progress[name].requests(name, sites[name], asks) for name in idle if waited >= held.get(name, 0)
            }
            stale -= due.keys()
            self._pending_requests |= self._send(due, sites, sum(ask.max_bytes for ask in asks))
            if waited > reminded + _REMINDER and (offline := [name for name in pending if not sites[name].online]):
                reminded = waited
                self._awaited.update(offline)
                log.info(
                    f"Waiting for {listing(offline)}: offline. {needed} of {len(names)} sites must answer, and the job "
                    "goes on by itself once they do."
                )
            elif waited > max(self._timeout, reminded + _REMINDER):
                reminded = waited
                log.info(
                    f"Waiting for {listing(pending)} past the timeout: {needed} of {len(names)} sites must answer."
                )
            for name, outcome in self._collect(self._pending_requests, waited).items():
                if outcome is not None and name not in stale:
                    try:
                        self._unapproved.pop(name, None)
                        self._advance(name, outcome, asks, progress[name])
                        if len(progress[name].contents) == len(asks):
                            replies[name] = progress[name].contents
                    except _NotApproved as job:
                        if name not in held:
                            log.info(f"Waiting for {name} to approve the job, with: feduq deploy approve SITE {job}")
                        held[name], self._unapproved[name] = waited + min(30.0, 1 + waited / 10), str(job)
                    except Refusal as refusal:
                        refusals[name] = _printable(str(refusal))
            self.note.update(waiting=self._unapproved)
            if len(replies) == len(names) >= needed:
                break
        self._first = False
        refusals = dict.fromkeys(held, "Its operator has not approved the job.") | refusals
        self._note_absence(names, replies, refusals, set(expected))
        return [{name: replies[name][at] for name in sorted(replies)} for at in range(len(asks))]

    def tell(self, names: Collection[str], request_for: Callable[[str], SiteRequest]) -> None:
        """Send a request to the named sites that are online. Wait only briefly, and ignore their replies."""
        self._send_once(names, [Ask(request_for)], _TOLD)

    def offer(self, names: Collection[str], asks: Sequence[Ask], failure: str) -> list[str]:
        """Send requests that the job does not depend on, and return the sites that accepted them all.

        Each other site is named in a warning that ends in `failure`. One that is offline is not waited for.
        """
        accepted, reasons = [], {}
        for name, outcome in self._send_once(names, asks, min(_OFFER, self._timeout)).items():
            try:
                self._advance(name, outcome, asks, progress := _Progress())
                accepted += [name] if len(progress.contents) == len(asks) else []
            except (Refusal, _NotApproved) as refusal:
                reasons[name] = f" {_printable(str(refusal))}"
        for name in sorted(set(names) - set(accepted)):
            warn(f"{name} {failure}{reasons.get(name, '')}")
        return accepted

    def _send_once(self, names: Collection[str], asks: Sequence[Ask], seconds: float) -> dict[str, Batch | Refusal]:
        """Send requests to the named sites that are online, and return the replies that come within that time."""
        sites, began, outcomes = self._link.sites(), time.monotonic(), dict[str, Batch | Refusal]()
        online = {
            name: [ask.request_for(name) for ask in asks] for name in names if name in sites and sites[name].online
        }
        pending = self._send(online, sites, sum(ask.max_bytes for ask in asks))
        while pending and (waited := time.monotonic() - began) < seconds:
            outcomes |= {name: own for name, own in self._collect(pending, waited).items() if own is not None}
            sites = self._link.sites() if pending else sites
            pending = {name: sent for name, sent in pending.items() if sent.presence == sites.get(name)}
        return outcomes

    def _send(
        self, requests: Mapping[str, list[SiteRequest]], sites: Mapping[str, Presence], max_bytes: int
    ) -> dict[str, PendingRequest]:
        encoded = iter(wire.encode_all(request for own in requests.values() for request in own))
        batches = {name: [next(encoded) for _ in own] for name, own in requests.items()}
        if any(sum(len(piece) for pieces in batch for piece in pieces) > LARGEST_MESSAGE for batch in batches.values()):
            raise FeduqError(
                f"A message to a site may have {LARGEST_MESSAGE:,} bytes. Use fewer members, or a smaller model."
            )
        return self._link.send(batches, sites, max_bytes)

    def _collect(self, pending: dict[str, PendingRequest], waited: float) -> dict[str, Batch | Refusal | None]:
        """Remove the pending requests that have ended, and return their outcomes. If none has, pause a little."""
        if not (ended := self._link.collect(pending)):
            time.sleep(min(1.0, 0.01 + waited / 20))
        for name in ended:
            del pending[name]
        return ended

    def _advance(self, name: str, outcome: Batch | Refusal, asks: Sequence[Ask], progress: _Progress) -> None:
        """Add a site's replies to its progress, up to the first for which it lacks something."""
        replies: Sequence[wire.Pieces | Refusal] = [outcome] if isinstance(outcome, Refusal) else outcome
        for reply, ask in zip(replies, asks[len(progress.contents) :], strict=False):
            try:
                progress.contents.append(self._opened(name, reply, ask))
                progress.lacks_frozen, progress.parts = False, []
            except FrozenWeightsMissing:
                if progress.lacks_frozen:
                    raise Refusal("It does not take the model's frozen weights.") from None
                progress.lacks_frozen = True
                return
            except PartMissing as missing:
                part_of(ask.large, missing.name)
                if missing.name in progress.parts:
                    raise Refusal("It does not take the parts of the weights.") from None
                progress.parts.append(missing.name)
                return

    def _opened(self, name: str, outcome: wire.Pieces | Refusal, ask: Ask) -> Any:
        """Decode and check one reply, note what the site withheld, and return its content."""
        try:
            if isinstance(outcome, Refusal):
                raise outcome
            if sum(map(len, outcome)) > ask.max_bytes:
                raise Refusal(f"The message is larger than the {ask.max_bytes:,} bytes that it may have.")
            reply = wire.decode(outcome, SiteReply)
            content = None if reply.content is None else ask.check(name, reply.content)
        except Refusal as refusal:
            raise Refusal(f"Its reply was rejected. {refusal}") from None
        if reply.refusal is not None:
            raise Refusal(reply.refusal)
        if reply.waiting is not None:
            raise _NotApproved(_printable(reply.waiting))
        if reply.lacks_frozen:
            raise FrozenWeightsMissing
        if reply.lacks_part:
            raise PartMissing(reply.lacks_part)
        if reply.pinned:
            self.pinned.add(name)
        if reply.ceiling:
            self.ceilings[name] = reply.ceiling
        for what in map(_printable, reply.withheld):
            if what not in self.withheld.setdefault(name, []) and len(self.withheld[name]) < 20:
                self.withheld[name].append(what)
        return content

    def _note_absence(
        self, names: Collection[str], replies: Collection[str], refusals: dict[str, str], slow: set[str]
    ) -> None:
        """Count the sites that did not reply, and log those that have just dropped out or come back."""
        for name in sorted((self._away | self._awaited).intersection(replies)):
            log.info(f"{name} is back.")
        self._awaited.clear()
        self._away.difference_update(replies)
        for name in names:
            if name not in replies:
                self.absent[name] += 1
                if name not in self._away:
                    why = f"It took more than {self._timeout:g} s." if name in slow else "It is offline."
                    warn(f"{name} is absent, and the run goes on without it. {refusals.get(name, why)}")
                self._away.add(name)


def _refused(refusals: dict[str, str]) -> str:
    """Word the sites' refusals as one message, with at most three different reasons."""
    sites: dict[str, list[str]] = {}
    for name, reason in sorted(refusals.items()):
        sites.setdefault(reason, []).append(name)
    return " ".join(f"At {listing(names)}: {reason}" for reason, names in list(sites.items())[:3])


def _printable(text: str) -> str:
    """Cut a site's text short and blank its control characters, so that it is safe to print."""
    return "".join(letter if letter.isprintable() else " " for letter in text[:500])
