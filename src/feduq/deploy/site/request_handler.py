"""A site's handling of the coordinator's requests. Everything that leaves a site passes through `Site.respond`."""

import json
import os
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from torch import Tensor

from feduq.atomic_write import sync
from feduq.deploy import wire
from feduq.deploy.folders import FORMAT, SiteFolder
from feduq.deploy.frozen_weights import FrozenWeightsMissing
from feduq.deploy.large_tensors import PartMissing
from feduq.deploy.site import received_models
from feduq.deploy.site.approvals import Approvals, NotApproved
from feduq.deploy.site.connection import Connection
from feduq.deploy.site.data_access import asked_settings
from feduq.deploy.site.epsilon_ceiling import Ceiling
from feduq.deploy.site.kept_state import KeptState
from feduq.deploy.site.masked_replies import Masker
from feduq.deploy.site.pinned_split import PinnedSplit
from feduq.deploy.site.policy import Policy
from feduq.deploy.site.site_work import SiteWork
from feduq.deploy.versions import Release
from feduq.deploy.wire import SiteReply, SiteRequest
from feduq.errors import FeduqError, Refusal, cause
from feduq.locks import exclusive
from feduq.progress import log


class Site:
    """A real site, which checks each request against its policy, carries it out and records it in the audit log."""

    def __init__(self, folder: SiteFolder, policy: Policy) -> None:
        self._folder, self._kept = folder.path, KeptState(folder.path / "kept")
        self._audit, self._ceiling = AuditLog(folder.path / "audit.jsonl"), Ceiling(folder.path, policy.settings)
        self._masker = Masker(folder.key, policy.roster, self._kept)
        self._approvals = Approvals(folder.path, policy.roster is not None) if policy.approve else None
        secret = folder.key.private_numbers().private_value.to_bytes(66)
        self._split = PinnedSplit(folder.path, secret, policy.settings) if policy.roster else None
        self._work = SiteWork(policy, secret, self._kept, self._ceiling, self._split)
        if policy.roster and not policy.settings.target:
            log.info("If the rows are a table, pass --target. Without it, row counts can tell how full a column is.")

    def respond(self, received: wire.Pieces | Refusal) -> wire.Pieces:
        """Return the encoded reply to an encoded request, or to the `Refusal` with which receiving it failed.

        Any error becomes a refusal in the reply. No result leaves unless the audit log has recorded it.
        """
        request = None
        try:
            if isinstance(received, Refusal):
                raise received
            request = wire.decode(received, SiteRequest)
            reply = self._reply_to(request)
        except FrozenWeightsMissing:
            reply = SiteReply(lacks_frozen=True)
        except PartMissing as missing:
            reply = SiteReply(lacks_part=missing.name)
        except NotApproved as job:
            reply = SiteReply(waiting=str(job))
        except Exception as error:  # its text may quote a cell, so it stays here
            log.info(f"Refused a request: {error if isinstance(error, FeduqError) else cause(error)}")
            vague = "It could not do what was asked. The reason may quote its data, and so is only in its worker's log."
            reply = SiteReply(refusal=error.shareable if isinstance(error, Refusal) else vague)
        pieces = wire.encode(reply)
        try:
            self._audit.record(request, reply, pieces)
        except OSError as error:
            log.info(f"Refused a request, since the audit log cannot be written: {error.strerror}.")
            return wire.encode(SiteReply(refusal="It cannot write its audit log."))
        return pieces

    def _reply_to(self, request: SiteRequest) -> SiteReply:
        if request.done:
            self._end(request.job)
            return SiteReply()
        if request.train or request.measure:  # the operator is not asked about what the site must refuse anyway
            self._masker.check_unmasked(request)
            self._ceiling.check_private(request, self._approvals is not None)
        if self._approvals:
            self._approvals.check(request, partial(self._columns, request), self._ceiling.describe)
        if request.model:
            self._take_model(request, request.model)
            return SiteReply()
        if request.masking:
            return SiteReply(self._masker.reply(request, self._work.terms_of_sum), self._work.withheld_from_sum())
        if replayed := self._ceiling.replayed(request):
            return wire.decode([replayed], SiteReply)
        self._ceiling.remember(request, reply := self._work.unmasked(request))
        return replace(reply, ceiling=self._ceiling.filter, pinned=bool(self._split)) if request.public else reply

    def _columns(self, request: SiteRequest) -> str:
        """Word the columns that a job would read, for the operator. Why it cannot is not told before approval."""
        try:
            data = self._work.rows.read(request.reading, describes=request.terms.describes)
            return data.describe_columns(asked_settings(request.reading).ignore)
        except FeduqError as error:
            return f"all that are open. The rows cannot be read as the job asks: {error}"

    def _take_model(self, request: SiteRequest, part: wire.ModelPart) -> None:
        if not self._kept.has_begun(request.job):
            raise Refusal("It took no part in that job.")
        self._work.drop_tensors()
        received_models.receive(part, stage := self._kept.home(request.job) / "model")
        if part.last:
            self._work.keep_model(request, stage, self._folder / "models")

    def _end(self, job: str) -> None:
        self._kept.drop(job)
        self._work.close()
        if self._approvals:
            self._approvals.end(job)
        log.info("The job is done.")
        self._ceiling.report()


class AuditLog:
    """A file with one line of JSON for each request: all that it held and all that left, with tensors by shape."""

    def __init__(self, path: Path) -> None:
        self._path, self._setup = path, None

    def record(self, request: SiteRequest | None, reply: SiteReply, pieces: wire.Pieces) -> None:
        """Append one entry and flush it to the disk. `request` is None if it could not be decoded.

        `pieces` is the encoded reply, whose size and hash are recorded. A set-up that repeats is logged "as before".
        """
        logged = wire.as_json(request, _shape)
        content = logged and (logged["train"] or logged["measure"])
        setup = content["setup"] if content else self._setup
        if content and setup and setup == self._setup:
            content["setup"] = "as before"
        if request and request.masking and request.masking.keys:  # the request for the keys has logged the roster
            logged["masking"] |= {"roster": request.masking.roster.fingerprint, "keys": sorted(request.masking.keys)}
        entry = {"format": FORMAT, "time": datetime.now(UTC).isoformat(timespec="milliseconds"), "asked": logged}
        entry |= {"left": wire.as_json(reply, _shape), "bytes": sum(map(len, pieces))}
        entry["sha256"] = wire.checksum(pieces).hex()
        with self._path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(json.dumps(entry, ensure_ascii=False) + "\n")
            file.flush()
            sync(file.fileno())
        self._setup = setup  # only now does the file hold it


def _shape(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def work(folder: SiteFolder, policy: Policy) -> None:
    """Connect to the coordinator and reply to its requests, until the process is interrupted."""
    os.umask(0o077)  # the folder may be one that others can enter
    with exclusive(folder.path / "worker.lock", f"A worker of {folder.path} runs already."):
        connection = Connection(folder, Site(folder, policy).respond)
        log.info(f"This worker runs {Release.installed()}.")
        connection.serve()
