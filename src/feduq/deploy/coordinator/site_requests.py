"""Sending requests to the sites and collecting their replies, with the rules on how long to wait for whom."""

import math
import time
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from torch import Tensor

from feduq.deploy import wire
from feduq.deploy.coordinator.superlink_run import Link, PendingRequest
from feduq.deploy.frozen_weights import FrozenWeightsMissing
from feduq.deploy.wire import SiteReply, SiteRequest
from feduq.errors import FeduqError, Refusal, listing, warn, warn_of_withheld
from feduq.privacy.renyi_filter import RenyiFilter
from feduq.progress import log

_LATE = 10.0  # seconds for which a job's first exchange also waits for sites that are offline
_REMINDER = 60.0
_GRACE = 3.0
_OFFER = 300.0  # seconds for which a site that stays online may take to accept something


class _NotApproved(Exception):
    """Raised for a site whose operator has yet to approve the job. Its text is the job's name there."""


class SiteRequests:
    """Runs a job's exchanges with the sites, and records who was absent and what was withheld.

    An exchange sends one request to each of some sites. It ends once enough of them have replied, and the others are
    offline or past the timeout.

    A site has one request at a time. One that it lost, by a restart for example, is sent again.
    """

    def __init__(self, link: Link, min_workers: int | None, timeout: float | None) -> None:
        self._link, self._timeout = link, timeout or math.inf
        self.enrolled = sorted(link.sites())
        if not self.enrolled:
            raise FeduqError("No site is enrolled. Enrol each with feduq deploy enroll.")
        self._min_workers = min_workers
        self.absent: Counter[str] = Counter()  # exchanges that each site missed
        self.withheld: dict[str, list[str]] = {}
        self._pending_requests: dict[str, PendingRequest] = {}
        self.ceilings: dict[str, RenyiFilter] = {}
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

    def exchange(
        self,
        names: Collection[str],
        request_for: Callable[[str], SiteRequest],
        check: Callable[[str, Any], Any],
        max_bytes: int,
        needed: int,
        frozen: list[Tensor],
    ) -> dict[str, Any]:
        """Send each named site its request, and return the checked content of the replies, in name order.

        At least `needed` sites must reply, each with at most `max_bytes`. `check` takes a site's name and its reply's
        content, and returns the value to keep or raises a `Refusal`. A site that lacks the `frozen` weights gets its
        request again, with them.
        """
        replies: dict[str, Any] = {}
        refusals, lacking = dict[str, str](), set[str]()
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
            for name in pending:
                if name not in self._pending_requests and sites[name].online and waited >= held.get(name, 0):
                    stale.discard(name)
                    request = replace(request_for(name), frozen=frozen if name in lacking else [])
                    self._pending_requests[name] = self._link.send(_encoded(request), sites[name], max_bytes)
            if waited > reminded + _REMINDER and (offline := [name for name in pending if not sites[name].online]):
                reminded = waited
                self._awaited.update(offline)
                log.info(
                    f"Waiting for {listing(offline)}: offline. {needed} of {len(names)} must answer (min_workers)."
                )
            elif waited > max(self._timeout, reminded + _REMINDER):
                reminded = waited
                log.info(
                    f"Waiting for {listing(pending)} past the timeout: {needed} of {len(names)} sites must answer."
                )
            time.sleep(min(1.0, 0.02 + waited / 20))
            for name, outcome in self._link.collect(self._pending_requests).items():
                del self._pending_requests[name]
                if outcome is not None and name not in stale:
                    try:
                        replies[name] = self._opened(name, outcome, check)
                    except FrozenWeightsMissing:
                        if name in lacking:
                            refusals[name] = "It does not take the model's frozen weights."
                        lacking.add(name)
                    except _NotApproved as job:
                        if name not in held:
                            log.info(f"Waiting for {name} to approve the job, with: feduq deploy approve SITE {job}")
                        held[name] = waited + min(30.0, 1 + waited / 10)
                    except Refusal as refusal:
                        refusals[name] = _printable(str(refusal))
        self._first = False
        refusals = dict.fromkeys(held, "Its operator has not approved the job.") | refusals
        self._note_absence(names, replies, refusals, set(expected))
        return {name: replies[name] for name in sorted(replies)}

    def tell(self, names: Collection[str], request_for: Callable[[str], SiteRequest]) -> None:
        """Send a request to the named sites that are online. Wait only briefly, and ignore their replies."""
        sites, end = self._link.sites(), time.monotonic() + 3
        online = [name for name in names if name in sites and sites[name].online]
        requests = {name: self._link.send(_encoded(request_for(name)), sites[name], 2**16) for name in online}
        while requests and time.monotonic() < end:
            time.sleep(0.05)
            for name in self._link.collect(requests):
                del requests[name]

    def offer(self, names: Collection[str], request_for: Callable[[str], SiteRequest], failure: str) -> list[str]:
        """Send a request that the job does not depend on, and return the sites that accepted it.

        Each other site is named in a warning that ends in `failure`. One that is offline is not waited for.
        """
        sites, end = self._link.sites(), time.monotonic() + min(_OFFER, self._timeout)
        online = [name for name in names if name in sites and sites[name].online]
        requests = {name: self._link.send(_encoded(request_for(name)), sites[name], 2**16) for name in online}
        accepted, reasons = [], {}
        while requests and time.monotonic() < end:
            time.sleep(0.02)
            for name, outcome in self._link.collect(requests).items():
                del requests[name]
                try:
                    if outcome is not None:
                        self._opened(name, outcome, lambda name, content: None)
                        accepted.append(name)
                except (Refusal, _NotApproved, FrozenWeightsMissing) as refusal:
                    reasons[name] = f" {_printable(str(refusal))}"
            sites = self._link.sites()
            requests = {name: sent for name, sent in requests.items() if sent.presence == sites.get(name)}
        for name in sorted(set(names) - set(accepted)):
            warn(f"{name} {failure}{reasons.get(name, '')}")
        return accepted

    def _opened(self, name: str, outcome: list[bytes] | Refusal, check: Callable[[str, Any], Any]) -> Any:
        """Decode and check one reply, warn of what the site withheld, and return its content."""
        try:
            if isinstance(outcome, Refusal):
                raise outcome
            reply = wire.decode(outcome, SiteReply)
            content = None if reply.content is None else check(name, reply.content)
        except Refusal as refusal:
            raise Refusal(f"Its reply was rejected. {refusal}") from None
        if reply.refusal is not None:
            raise Refusal(reply.refusal)
        if reply.waiting is not None:
            raise _NotApproved(_printable(reply.waiting))
        if reply.lacks_frozen:
            raise FrozenWeightsMissing
        if reply.ceiling:
            self.ceilings[name] = reply.ceiling
        for what in map(_printable, reply.withheld):
            if what not in self.withheld.setdefault(name, []) and len(self.withheld[name]) < 20:
                self.withheld[name].append(what)
                warn_of_withheld({name: [what]})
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


def _encoded(request: SiteRequest) -> list[bytes]:
    pieces = wire.encode(request)
    if sum(map(len, pieces)) > wire.LARGEST:
        raise FeduqError(
            f"A message to a site may have {wire.LARGEST:,} bytes. Use fewer members or samples, or a smaller model."
        )
    return pieces


def _refused(refusals: dict[str, str]) -> str:
    """Word the sites' refusals as one message, with at most three different reasons."""
    sites: dict[str, list[str]] = {}
    for name, reason in sorted(refusals.items()):
        sites.setdefault(reason, []).append(name)
    return " ".join(f"At {listing(names)}: {reason}" for reason, names in list(sites.items())[:3])


def _printable(text: str) -> str:
    """Cut a site's text short and blank its control characters, so that it is safe to print."""
    return "".join(letter if letter.isprintable() else " " for letter in text[:500])
