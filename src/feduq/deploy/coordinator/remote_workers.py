"""The `Workers` protocol over real sites. All of a site's jobs in a round go in one message."""

import json
import secrets
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from hashlib import sha256
from typing import Any, Protocol

import torch
from torch import Tensor

from feduq.deploy import wire
from feduq.deploy.coordinator.reply_validation import Form
from feduq.deploy.coordinator.site_requests import SiteRequests
from feduq.deploy.wire import SiteReply, SiteRequest
from feduq.errors import FeduqError, Refusal, listing, warn, warn_of_withheld
from feduq.federation.protocol import Assignment, MeasureRequest, Setup, Statistic, TrainReply, TrainRequest
from feduq.models.network import Network
from feduq.models.weight_layout import State

# The schema and the averaging weights rest on these, so a checkpoint holds them.
_SET_UP = ("outline", "profile", "summary", "split")
_FIRST = {"outline": "rows", "profile": "fingerprint"}  # those that a run begins with, and what shows a change in them


class CheckpointStore(Protocol):
    def write(self, name: str, tensors: Mapping[str, Tensor], facts: Mapping[str, Any]) -> None: ...

    def read(self, name: str, device: torch.device) -> tuple[dict[str, Tensor], dict[str, Any]] | None: ...


class RemoteWorkers:
    def __init__(
        self,
        exchanges: SiteRequests,
        reading: dict[str, Any],
        build: Callable[[Setup], Network],
        checkpoints: CheckpointStore | None = None,
    ) -> None:
        self._exchanges, self._reading, self._build, self._checkpoints = exchanges, reading, build, checkpoints
        self._job, self._roster = secrets.token_hex(16), list(exchanges.enrolled)
        self._able: int | None = None  # how many sites have rows to train on
        self._agreed: dict[str, bytes] = {}  # the replies to each request of the set-up
        if checkpoints and (found := checkpoints.read("sites", torch.device("cpu"))):
            self._agreed = {name: tensor.numpy().tobytes() for name, tensor in found[0].items()}
            self._job, self._roster, exchanges.withheld = (found[1][key] for key in ("job", "roster", "withheld"))
            exchanges.absent.update(found[1]["absent"])
            warn_of_withheld(exchanges.withheld)
        self._saved: object = None

    @property
    def remarks(self) -> dict[str, Any]:
        withheld = {name: list(what) for name, what in self._exchanges.withheld.items()}
        return {"absent": dict(self._exchanges.absent), "withheld": withheld}

    def train(self, request: TrainRequest) -> Iterator[TrainReply]:
        self._save()
        network, assignments = self._build(request.setup), dict[str, dict[int, Assignment]]()
        for job in request.assignments:
            assignments.setdefault(job.worker, {})[job.member] = job
        form = Form(request, network)

        def ask(name: str) -> SiteRequest:
            own = tuple(assignments[name].values())
            starts = {job.member: request.starts[job.member] for job in own if not job.from_kept}
            return SiteRequest(self._job, name, self._reading, train=replace(request, starts=starts, assignments=own))

        def check(name: str, content: Any) -> list[TrainReply]:
            parts = wire.checked(content, form.kind)
            members = [part["member"] for part in parts]
            if len(set(members)) < len(members) or not set(members) <= assignments[name].keys():
                raise Refusal("It answers jobs that it was not given.")
            return [_reply(request, assignments[name][part["member"]], part, network.device) for part in parts]

        # Where only some sites are asked, as many may be absent as of all. A round can do without a fetch.
        needed = max(
            int(not request.fetch), len(assignments) - self._exchanges.may_be_absent(self._able or len(self._roster))
        )
        answers = self._exchanges.ask(assignments, ask, check, form.size, needed)
        self._save()
        replies = [reply for own in answers.values() for reply in own or ()]
        return iter(sorted(replies, key=lambda reply: (reply.assignments[0].member, reply.assignments[0].worker)))

    def measure(self, request: MeasureRequest) -> Iterator[tuple[str, Statistic]]:
        form = Form(request, self._build(request.setup) if request.setup else None)
        key = sha256(b"".join(wire.encode(request))).hexdigest() if request.statistic in _SET_UP else None
        before = wire.decode([self._agreed[key]], SiteReply).content if key in self._agreed else None
        mark = _FIRST.get(request.statistic)

        def check(name: str, content: Any) -> Statistic:
            statistic = wire.checked(content, form.kind)
            if before and mark and statistic[mark] != before[name][mark]:
                raise FeduqError(f"Cannot resume: the rows at {name} have changed. Undo that, or start again.")
            return dict(statistic)

        def ask(name: str) -> SiteRequest:
            return SiteRequest(self._job, name, self._reading, measure=request)

        needed = len(self._roster) - self._exchanges.may_be_absent(len(self._roster))
        answers = self._exchanges.ask(self._roster, ask, check, form.size, needed) if mark or before is None else {}
        given = before or {name: statistic for name, statistic in answers.items() if statistic is not None}
        if mark and before is None:
            self._settle(list(given), list(answers))
        elif request.statistic == "summary" and (silent := set(self._roster) - given.keys()):
            raise FeduqError(f"{listing(sorted(silent))} stopped taking part while the run was set up. Start it again.")
        if request.statistic == "split":
            self._able = sum(split["training"] > 0 for split in given.values())
        if key:
            self._agreed[key] = b"".join(wire.encode(SiteReply(given)))
        if request.statistic == "batch_norm" and request.setup:  # it goes into the weights
            device = self._build(request.setup).device
            given = {name: {layer: sums.to(device) for layer, sums in own.items()} for name, own in given.items()}
        return iter(given.items())

    def kept(self, run: str) -> dict[str, Tensor]:
        """Nothing: each site has its own on disk."""
        return {}

    def restore(self, run: str, tensors: Mapping[str, Tensor]) -> None:
        pass

    def release(self) -> None:
        """Tell the sites that are online that the job is done."""
        self._exchanges.tell(self._roster, lambda name: SiteRequest(self._job, name, {}))

    def _settle(self, taking_part: list[str], answered: list[str]) -> None:
        if not taking_part:
            raise FeduqError("Every site withheld its rows, since none has as many as its --min-rows.")
        if late := [name for name in self._roster if name not in answered]:
            warn(f"The columns and classes are agreed without {listing(late)}, which cannot join this run later.")
        self._roster = taking_part

    def _save(self) -> None:
        """Not before training, so that a mistake in the settings leaves no checkpoint."""
        facts = {"job": self._job, "roster": self._roster, **self.remarks}
        if self._checkpoints and (now := json.dumps([facts, list(self._agreed)])) != self._saved:
            tensors = {k: torch.frombuffer(bytearray(v), dtype=torch.uint8) for k, v in self._agreed.items()}
            self._checkpoints.write("sites", tensors, facts)
            self._saved = now


def _reply(request: TrainRequest, job: Assignment, part: dict[str, Any], device: torch.device) -> TrainReply:
    state, variance = part["state"], part["variance"]
    as_asked = (state is None) == (job.into is None) or (state is None and request.optional)
    if not as_asked or (variance is None) == request.plan.moments:
        raise Refusal("It lacks weights that were asked for, or has some that were not.")
    weights = None if state is None else State(**state)[None].to(device)
    return TrainReply(
        (job,), part["loss"][None].to(device), weights, None if variance is None else variance[None].to(device)
    )
