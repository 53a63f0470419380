"""The `Workers` protocol over real sites. All of a site's assignments in a round go in one message."""

import json
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from feduq.checkpoints.folder import Checkpoints
from feduq.data.held_back import HeldBack
from feduq.deploy import wire
from feduq.deploy.coordinator.reply_validation import check_reply, largest_size
from feduq.deploy.coordinator.site_requests import Ask, SiteRequests
from feduq.deploy.frozen_weights import FrozenWeightsSender
from feduq.deploy.large_tensors import by_parts
from feduq.deploy.wire import Masking, ModelPart, QueryRequest, SiteReply, SiteRequest, Terms, Upload
from feduq.errors import FeduqError, Refusal, listing, warn
from feduq.federation.protocol import Assignment, Setup, TrainReply, TrainRequest, Workers
from feduq.federation.queries import Query, Reply, Statistic
from feduq.inference.model_files import SHARED_FILES
from feduq.models.network import Network
from feduq.models.weight_layout import State
from feduq.statistics.counts import ThresholdRows, TrainingRows
from feduq.statistics.registry import NAMES

_TEXT_BYTES, _NAME_BYTES = 2**16, 2**26  # that a reply may have beside its tensors, without and with lists of names
_MODEL_PART = 2**25  # bytes


@dataclass(frozen=True)
class _Question:
    """A query that is ready to be sent, with the replies that the job or its checkpoint has for it already."""

    query: Query[Any]
    ask: Ask
    key: str  # the hash of its request
    sets_up: bool  # the schema or the averaging weights rest on its replies, so a checkpoint holds them
    before: dict[str, Any]


class RemoteWorkers(Workers):
    """The workers of a job that runs across real sites. Every reply is checked before it is used.

    With `checkpoints`, it stores the job's id, the sites that take part and their replies to the set-up, so that a
    resumed job goes on with the same ones. With `chosen`, only those of the enrolled sites take part.
    """

    def __init__(
        self,
        exchanges: SiteRequests,
        reading: dict[str, Any],
        terms: Terms,
        build: Callable[[Setup], Network],
        checkpoints: Checkpoints | None = None,
        chosen: list[str] | None = None,
    ) -> None:
        self._exchanges, self._reading, self._build, self._checkpoints = exchanges, reading, build, checkpoints
        self._terms = terms
        self._job, self._sites = secrets.token_hex(16), chosen or list(exchanges.enrolled)
        self._sites_with_rows: int | None = None  # how many sites have rows to train on
        self._of_all = 0  # the number of sites that these were chosen from, if they were
        self._agreed: dict[str, bytes] = {}  # the replies to each request of the set-up
        self._ahead: dict[str, dict[str, Any]] = {}  # the replies to the queries that were announced last
        self._all_needed, self._frozen = False, FrozenWeightsSender()
        if checkpoints and (found := checkpoints.read("sites", torch.device("cpu"))):
            replies, facts = found
            self._job, self._sites, exchanges.withheld = facts["job"], facts["roster"], facts["withheld"]
            if chosen and not set(self._sites) <= set(chosen):
                raise FeduqError("Cannot resume: the roster has changed. Undo that, or start again.")
            exchanges.absent.update(facts["absent"])
            # Another protocol stored other replies, so every site must reply to the set-up again.
            self._all_needed = facts.get("version") != wire.VERSION
            if not self._all_needed:
                self._agreed = {key: text.numpy().tobytes() for key, text in replies.items()}
        self._saved: object = None
        self._held_back: HeldBack | None = None

    @property
    def taking_part(self) -> list[str]:
        """The names of the job's sites."""
        return self._sites

    @property
    def remarks(self) -> dict[str, Any]:
        withheld = {name: list(what) for name, what in self._exchanges.withheld.items()}
        pinned = {"pinned": sorted(self._exchanges.pinned)} if self._exchanges.pinned else {}
        return {"absent": dict(self._exchanges.absent), "withheld": withheld} | pinned

    @property
    def ceilings(self) -> set[tuple[float, float]]:
        return {(own.epsilon, own.delta) for own in self._exchanges.ceilings.values()}

    def train(self, request: TrainRequest) -> Iterator[TrainReply]:
        self._save()
        network, assignments = self._build(request.setup), dict[str, dict[int, Assignment]]()
        for own in request.assignments:
            assignments.setdefault(own.worker, {})[own.member] = own
        sample, (request, frozen) = network.sample_state, self._frozen.by_checksum(request)
        variance = sample.floats[: network.layout.trainable] if request.plan.moments else None
        like = Upload(0, torch.zeros(()), State(sample.floats, sample.integers), variance)

        nothing = torch.zeros(0)

        def request_for(name: str) -> SiteRequest:
            own = tuple(assignments[name].values())
            starts = {}
            for part in own:
                start = request.starts[part.member]
                starts[part.member] = replace(start, floats=nothing) if part.from_kept else start
            return self._request(name, train=replace(request, starts=starts, assignments=own))

        def check(name: str, content: Any) -> list[TrainReply]:
            parts = wire.checked(content, list[Upload])
            members = [part.member for part in parts]
            if len(set(members)) < len(members) or not set(members) <= assignments[name].keys():
                raise Refusal("It replies to assignments that it was not given.")
            return [_reply(request, assignments[name][part.member], part, like, network.device) for part in parts]

        # Where only some sites are asked, as many may be absent as of all. A round can do without a fetch.
        spare = self._spare(self._sites_with_rows or len(self._sites))
        needed = max(0 if request.fetch else 1, len(assignments) - spare)
        max_bytes = _TEXT_BYTES + max(map(len, assignments.values())) * largest_size(like)
        (by_site,) = self._exchanges.exchange(assignments, [Ask(request_for, check, max_bytes, frozen)], needed)
        self._save()
        replies = [reply for own in by_site.values() for reply in own or ()]
        return iter(sorted(replies, key=lambda reply: (reply.assignments[0].member, reply.assignments[0].worker)))

    def ask_ahead(self, queries: Sequence[Query[Any]], setup: Setup | None = None) -> None:
        questions = [own for query in queries if not (own := self._question(query, setup)).before]
        self._ahead = dict(zip((own.key for own in questions), self._exchange(questions), strict=True))

    def replies(self, query: Query[Reply], setup: Setup | None) -> Iterator[tuple[str, Reply]]:
        question = self._question(query, setup)
        first, before, by_site = query.begins_job, question.before, {}
        if question.key in self._ahead:
            by_site = self._ahead.pop(question.key)
        elif first or not before:
            (by_site,) = self._exchange([question])
        given = before or {name: reply for name, reply in by_site.items() if reply is not None}
        if first and not before:
            self._settle(list(given), list(by_site))
        elif setup is None and (silent := set(self._sites) - given.keys()):
            raise FeduqError(f"{listing(sorted(silent))} stopped taking part while the run was set up. Start it again.")
        if not given and query.row_set != "left_out":
            raise FeduqError("No site has enough test rows. Each site gives its worker --test.")
        if isinstance(query, TrainingRows):
            self._sites_with_rows = sum(map(bool, given.values()))
        if question.sets_up:
            self._agreed[question.key] = b"".join(wire.encode(SiteReply(given)))
        return iter(given.items())

    def ask_alike(
        self,
        operation: TrainRequest | QueryRequest | None,
        masking: Masking,
        check: Callable[[str, Any], Any],
        size: int,
    ) -> dict[str, Any]:
        """Send each site of the roster the same bytes, and wait for all. A reply has `size` bytes of tensors."""
        if trains := isinstance(operation, TrainRequest):
            self._save()
        part, frozen = self._frozen.by_checksum(operation)
        part, large = by_parts(part) if isinstance(part, QueryRequest) else (part, {})
        request = self._request("", masking=masking, **{"train" if trains else "measure": part})
        ask, names = Ask(lambda _: request, check, _TEXT_BYTES + size, frozen, large), masking.roster.sites
        return self._exchanges.exchange(names, [ask], len(names))[0]

    @contextmanager
    def among(self, names: Sequence[str]) -> Iterator["RemoteWorkers"]:
        """Yield some of the sites as the workers of a job of their own, which shares nothing with this one."""
        part = RemoteWorkers(self._exchanges, self._reading, self._terms, self._build)
        part._job = f"{self._job}/{part._job}"
        part._sites, part._of_all = sorted(names), len(self._sites)
        yield part
        part.release()

    def hold_back(self, rule: HeldBack | None) -> None:
        """From now on, have the sites keep these rows out of everything but the statistics of test rows."""
        self._held_back = rule

    def release(self) -> None:
        """Tell the sites that are online that the job is done."""
        self._exchanges.tell(self._sites, lambda name: SiteRequest(self._job, name, {}))

    def deliver(self, files: Iterable[Path]) -> None:
        """Send the files of the finished model to the sites that are online. One that does not get it is named."""
        sites, asks = list(self._sites), list[Ask]()
        for path in files:
            size = path.stat().st_size
            for offset in range(0, size, _MODEL_PART):
                content = torch.from_numpy(np.fromfile(path, np.uint8, _MODEL_PART, offset=offset))
                last = path.name == SHARED_FILES[-1] and offset + len(content) == size
                asks.append(Ask(partial(self._request, model=ModelPart(path.name, offset, content, last))))
                if last or len(content) == _MODEL_PART:  # the end of a file waits for the next
                    sites = self._exchanges.offer(sites, asks, "did not get the model. Send it the saved folder.")
                    asks = []

    def _question(self, query: Query[Any], setup: Setup | None) -> _Question:
        request, frozen = self._frozen.by_checksum(QueryRequest(NAMES[type(query)], vars(query), setup))
        request, large = by_parts(request)
        asked = [request, self._held_back] if self._held_back else request
        kind, key = query.reply_type(), wire.checksum(wire.encode(asked)).hex()
        like = query.zero(setup and self._build(setup)) if isinstance(query, Statistic) else None
        stored = wire.decode([self._agreed[key]], SiteReply).content if key in self._agreed else {}
        before = {name: wire.checked(content, kind) for name, content in stored.items()}

        def check(name: str, content: Any) -> Any:
            check_reply(reply := wire.checked(content, kind), like)
            if before and reply != before[name]:
                raise FeduqError(
                    f"Cannot resume: the rows at {name} have changed, or its key has. Restore the rows, or start "
                    "again with --overwrite."
                )
            return reply

        max_bytes = largest_size(like) + (_TEXT_BYTES if setup else _NAME_BYTES)
        ask = Ask(partial(self._request, measure=request), check, max_bytes, frozen, large)
        return _Question(query, ask, key, setup is None or isinstance(query, TrainingRows | ThresholdRows), before)

    def _exchange(self, questions: Sequence[_Question]) -> list[dict[str, Any]]:
        """Ask the sites these questions in one exchange, and return the replies to each."""
        if not questions:
            return []
        spare = 0 if self._all_needed and any(own.sets_up for own in questions) else self._spare(len(self._sites))
        if all(own.query.row_set == "left_out" for own in questions):  # each site's figures stand by themselves
            spare = len(self._sites)
        return self._exchanges.exchange(self._sites, [own.ask for own in questions], len(self._sites) - spare)

    def _request(self, site: str, **asked: Any) -> SiteRequest:
        return SiteRequest(self._job, site, self._reading, terms=self._terms, held_back=self._held_back, **asked)

    def _spare(self, sites: int) -> int:
        """Return how many of that many sites may be absent. Among only some sites, as many may be as among all."""
        return min(sites - 1, self._exchanges.may_be_absent(self._of_all or sites))

    def _settle(self, taking_part: list[str], replied: list[str]) -> None:
        """Fix the sites that take part in the job: those that gave their data's description in the first exchange."""
        if not taking_part:
            raise FeduqError("Every site withheld its rows, since none has as many as its --min-rows.")
        if late := [name for name in self._sites if name not in replied]:
            warn(f"The columns and classes are agreed without {listing(late)}, which cannot join this run later.")
        self._sites = taking_part
        if not self._of_all:
            self._exchanges.note.update(taking_part)

    def _save(self) -> None:
        """Write the sites' part of the checkpoint, if it has changed.

        It is not called before training, so that a mistake in the settings leaves no checkpoint.
        """
        facts = {"version": wire.VERSION, "job": self._job, "roster": self._sites, **self.remarks}
        if self._checkpoints and (now := json.dumps([facts, list(self._agreed)])) != self._saved:
            tensors = {k: torch.frombuffer(bytearray(v), dtype=torch.uint8) for k, v in self._agreed.items()}
            self._checkpoints.write("sites", tensors, facts)
            self._saved = now


def _reply(
    request: TrainRequest, assignment: Assignment, part: Upload, like: Upload, device: torch.device
) -> TrainReply:
    """Check one upload against the example `like`, and turn it into a `TrainReply` on the device.

    Weights that are not finite pass here. Averaging names their worker, and leaves them out.
    """
    state, variance = part.state, part.variance
    as_asked = (state is None) == (assignment.into is None) or (state is None and request.optional)
    if not as_asked or (variance is None) == request.plan.moments:
        raise Refusal("It lacks weights that were asked for, or has some that were not.")
    check_reply(part, replace(like, state=None) if state is None else like, finite=False)
    if variance is not None and (variance < 0).any():
        raise Refusal("Its variance holds a negative value.")
    weights = None if state is None else state[None].to(device)
    return TrainReply(
        (assignment,), part.loss[None].to(device), weights, None if variance is None else variance[None].to(device)
    )
