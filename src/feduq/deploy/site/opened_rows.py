"""Opening a site's rows for a job: the same rows for as long as it lasts, and apart from them its test rows."""

import hmac
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from feduq.data.held_back import HeldBack
from feduq.data.rows import Array, Rows
from feduq.data.tables.column_names import key
from feduq.data.tables.table import Table
from feduq.deploy.site.approvals import check_columns
from feduq.deploy.site.data_access import SiteData, read_site_data
from feduq.deploy.site.job_rows import JobRows, reading_options
from feduq.deploy.site.kept_state import KeptState
from feduq.deploy.site.pinned_split import PinnedSplit
from feduq.deploy.site.policy import Policy
from feduq.deploy.wire import SiteRequest
from feduq.errors import Refusal, listing
from feduq.federation.protocol import Setup
from feduq.models.network import Network
from feduq.progress import log
from feduq.worker.pinned_worker import PinnedWorker
from feduq.worker.site_worker import SiteWorker


@dataclass(frozen=True)
class Opened:
    """A site's rows, and the workers that compute on them what leaves in the clear and what leaves under masks."""

    data: SiteData
    clear: SiteWorker
    masked: SiteWorker
    name: str  # changes with the rows and with a secret split of them, and never leaves


class OpenedRows:
    """The rows of the job that a site works on. `build` makes the network for a set-up."""

    def __init__(
        self,
        policy: Policy,
        secret: bytes,
        kept: KeptState,
        split: PinnedSplit | None,
        build: Callable[[Setup], Network],
    ) -> None:
        self._policy, self._secret, self._kept, self._split, self._build = policy, secret, kept, split, build
        self._whole: tuple[object, Opened] | None = None
        self._parts: tuple[HeldBack, Opened, Opened | None] | None = None  # its training rows and its test rows

    def read(
        self,
        reading: Mapping[str, Any],
        source: str | None = None,
        epsilon: float | None = None,
        describes: bool = False,
        began: JobRows | None = None,
    ) -> SiteData:
        """Read the training rows, or those of `source`, as far as the policy lets the coordinator say how."""
        policy, source = self._policy, source or self._policy.train
        training = source == policy.train
        data = read_site_data(source, reading, policy.settings, training, policy.guarded, epsilon, describes, began)
        closed = listing((f"{name} ({reason})" for name, reason in data.closed.items()), 40)
        log.info(f"Read {len(data.rows):,} rows of {source}." + (f" Closed columns: {closed}." if closed else ""))
        return data

    def training(self, request: SiteRequest, anew: bool = False) -> Opened:
        """Return the job's rows without those that it holds back. `anew` checks that the file still has them."""
        whole = self._opened(request, anew)
        return self._parted(request, request.held_back, whole)[0] if request.held_back else whole

    def test(self, request: SiteRequest) -> Opened | None:
        """Return the rows that the job holds back, or else those of the test file. Without any it gives None."""
        if request.held_back:
            return self._parted(request, request.held_back, self._opened(request))[1]
        return self._opened_from(request, self._policy.test, False) if self._policy.test else None

    def in_test_file(self, request: SiteRequest) -> int:
        """Return the number of the site's test rows. Its training file, or one of too few rows, counts as none."""
        policy = self._policy
        if not policy.test or Path(policy.test).resolve() == Path(policy.train).resolve():
            return 0
        rows = len(self._opened_from(request, policy.test, False).data.rows)
        return rows if rows >= policy.settings.min_rows else 0

    def still_open(self, request: SiteRequest) -> Opened | None:
        """Return the rows of the request's job if they are in memory."""
        return self._whole[1] if self._whole and self._whole[0] == _key(request) else None

    def close(self) -> None:
        """Free the rows."""
        self._whole = self._parts = None

    def _opened(self, request: SiteRequest, anew: bool = False) -> Opened:
        if not anew and (opened := self.still_open(request)):
            return opened
        self.close()
        # Otherwise the next check would tell whether two ways of reading give the same rows.
        # A job that resumes from format 3 names the stride that it had left to the site.
        ways = request.reading, {name: own for name, own in request.reading.items() if name != "stride"}
        if not any(self._kept.is_unchanged(request.job, "reading", json.dumps(w, sort_keys=True)) for w in ways):
            raise Refusal("The job has changed how it reads the rows. Start it again.")
        opened = self._opened_from(request, self._policy.train, True)
        self._whole = _key(request), opened
        return opened

    def _opened_from(self, request: SiteRequest, source: str, training: bool) -> Opened:
        reading, own, site = request.reading, self._policy.settings, request.site
        describes, job = request.terms.describes, request.job.partition("/")[0]  # all folds have the same rows
        if self._split:
            self._split.check(reading, training, describes)
        began = JobRows(self._kept.home(job) / ("row hashes" if training else "test row hashes"))
        data = self.read(reading, source, epsilon := request.terms.epsilon, describes, began)
        if not self._kept.is_unchanged(job, "options", reading_options(own)):
            raise Refusal(
                "Its worker now has another --target, --columns, --categorical, --missing, --decimal or --date-order "
                "than when the job began. Undo that, or start the job again."
            )
        checksum = began.checksum(data.rows)
        secret = self._split and self._split.pin(reading, training, data.order, describes)
        name = sha256(f"{checksum}{secret}".encode()).hexdigest() if secret else checksum
        if training and not self._kept.is_unchanged(request.job, "rows", name):
            raise Refusal(
                "Its rows have changed since the job began, or its roster or split.json has. Undo that, or start "
                "the job again."
            )
        began.record(checksum)
        if not secret:  # the other sites of a roster that it has not pinned may be the coordinator's own
            clear = masked = SiteWorker(site, data.rows, self._build, own.min_rows, data.closed)
        else:
            masked = PinnedWorker(site, data.rows, self._build, data.closed, data.own, own.min_rows, secret)
            # A job's words for missing choose which cells count, so an open reply would test for any value.
            without = {**reading, "missing": ()}
            plain = self.read(without, source, epsilon, began=began) if reading.get("missing") else data
            clear = SiteWorker(site, plain.rows, self._build, own.min_rows, data.closed)
        # The same after a restart, and another for anything that could move a row to the other side of a secret split.
        split_by = json.dumps(["split", request.job, site, reading, checksum], sort_keys=True)
        masked.secret = hmac.digest(self._secret, split_by.encode(), "sha256")
        return Opened(data, clear, masked, name)

    def _parted(self, request: SiteRequest, rule: HeldBack, whole: Opened) -> tuple[Opened, Opened | None]:
        """Return the training rows and the test rows. If either would be too few, all rows train."""
        if self._parts is None or self._parts[0] != rule:
            marks = self._marks(request, rule, whole)
            if min(marks.sum(), (~marks).sum()) < self._policy.settings.min_rows:
                self._parts = rule, whole, None
            else:
                self._parts = rule, _part(whole, rule, ~marks), _part(whole, rule, marks)
        return self._parts[1:]

    def _marks(self, request: SiteRequest, rule: HeldBack, whole: Opened) -> Array:
        """Return a mask of the rows to hold back, and refuse a rule that the site's policy does not allow."""
        units, data, roster = rule.units, whole.data, self._policy.roster
        if self._policy.settings.epsilon or request.terms.epsilon or (request.setup and request.setup.private):
            raise Refusal("With epsilon it holds no test rows back, since their figures would have no noise.")
        if units.clock:
            data.check_open([units.clock.column])
            check_columns(request, [units.clock.column])
        if not (self._split and roster and isinstance(whole.masked, PinnedWorker)):
            return rule.marks(request.site, data.rows)
        if (group := _group_column(data.rows, units.group)) and key(group) not in data.closed:
            raise Refusal(
                f'Its number of test rows would count the values of "{group}". If that column names people or things, '
                "the site closes it with --ignore."
            )
        whole.masked.clock = self._split.pin_unit(units, request.reading, request.site, roster.sites, tests=True)
        return whole.masked.held_back(units)


def _key(request: SiteRequest) -> object:
    return request.job, request.site, request.reading


def _group_column(rows: Rows, chosen: str) -> str | None:
    return rows.x.cells.settings.group or chosen if isinstance(rows.x, Table) else None


def _part(whole: Opened, rule: HeldBack, marks: Array) -> Opened:
    """Return the marked rows, with workers of their own."""
    places, data = np.flatnonzero(marks), whole.data
    clear = whole.clear.part(places, rule.units)
    masked = clear if whole.masked is whole.clear else whole.masked.part(places, rule.units)
    return Opened(
        replace(data, rows=data.rows.take(places), own=data.own.take(places)), clear, masked, f"{whole.name} part"
    )
