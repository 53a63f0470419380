"""Workers whose rows are in this process. They make up a simulation, and a real site runs one of them."""

import hmac
import json
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from itertools import groupby
from typing import Any

from torch import Tensor

from feduq.data.holdout import TRAINING, Holdout, draw_lots
from feduq.data.rows import Array, Index, Rows
from feduq.federation.dynamic_averaging import has_drifted
from feduq.federation.protocol import (
    EVERYONE,
    AloneTraining,
    Assignment,
    LocalTraining,
    Setup,
    TrainReply,
    TrainRequest,
    Workers,
)
from feduq.federation.queries import Crowd, Query, Reply, Statistic, WorkerData
from feduq.models.network import Network
from feduq.models.posterior import Posterior, Sampler
from feduq.models.weight_layout import Layout, State
from feduq.schema.encoded_rows import EncodedRows
from feduq.seeds import derive, shuffled
from feduq.worker.batch_sampling import make_work_item, private_work_item
from feduq.worker.batched_dp_sgd import BatchedDpSgdEngine
from feduq.worker.batched_engine import BatchedEngine
from feduq.worker.dp_sgd import DpSgdEngine
from feduq.worker.engine import Engine, Momentum, UserCode, WorkItem, WorkResult
from feduq.worker.loop_engine import LoopEngine

_ENGINES: dict[str, Callable[..., Engine]] = {
    "loop": LoopEngine,
    "batched": BatchedEngine,
    "clipped loop": DpSgdEngine,
    "clipped batched": BatchedDpSgdEngine,
}
_LONG_EPOCH = 2000  # rows, from which an epoch's order is worth keeping


@dataclass(frozen=True, slots=True)
class _Kept:
    """The state that a worker keeps for one member from one round to the next."""

    state: State | None = None
    momentum: Momentum | None = None
    reference: Tensor | None = None  # in dynamic averaging, the trainable weights of the last full average

    def tensors(self) -> dict[str, Tensor]:
        tensors = dict(self.momentum or {})
        if self.state is not None:
            tensors |= {"floats": self.state.floats, "integers": self.state.integers}
        if self.reference is not None:
            tensors["reference"] = self.reference
        return tensors


_NOTHING = _Kept()


@dataclass(frozen=True)
class Prepared:
    """The network, the encoded rows and the engines that are built for one set-up."""

    setup: Setup
    network: Network
    encoded: EncodedRows
    engines: dict[str, Engine]  # each is made when it is first needed


class LocalWorkers(Workers):
    """The `Workers` protocol over rows in memory. `build` makes the network for a set-up."""

    min_rows = 1  # a simulation withholds nothing
    is_site = False

    def __init__(self, worker_rows: Mapping[str, Rows], build: Callable[[Setup], Network], user_code: UserCode) -> None:
        self._worker_rows = dict(sorted(worker_rows.items()))
        self.crowd = Crowd(self._worker_rows, 1)
        self._build, self._user_code = build, user_code
        self._prepared: Prepared | None = None
        self.secret = secrets.token_bytes(32)  # a job that may resume puts in one that lasts
        self.withheld: list[str] = []
        self.closed: Mapping[str, str] = {}
        self._kept: dict[tuple[str, str, int], _Kept] = {}  # by run, worker and member
        self._shuffles = defaultdict[tuple[str, int], Callable[..., Index]](lambda: lru_cache(1)(shuffled))

    @property
    def names(self) -> list[str]:
        """The workers' names, sorted."""
        return list(self._worker_rows)

    def hide_among(self, min_rows: int, exact_scales: bool = False) -> None:
        """Let no mean, spread or covariance over all these rows stand for fewer than that many."""
        self.crowd = Crowd(self._worker_rows, min_rows, exact_scales, self.is_site)

    def split_key(self, holdout: Holdout) -> str:
        """Return the key from which a secret split is drawn. Another share or seed gives an independent split."""
        return hmac.new(self.secret, f"{holdout.share!r} {holdout.seed}".encode(), "sha256").hexdigest()

    def weight(self, request: TrainRequest, assignment: Assignment) -> int:
        """Return an assignment's weight by size: its training rows, or in a private job the public number of rows."""
        if request.setup.private:
            return len(self._worker_rows[assignment.worker])
        return len(self._training_rows(request, assignment))

    def _training_rows(self, request: TrainRequest, assignment: Assignment) -> Index:
        worker, left_out = assignment.worker, request.plan.left_out(assignment.member)
        return self._prepared_for(request.setup).encoded.places(
            None if worker == EVERYONE else worker, TRAINING, left_out
        )

    def train(self, request: TrainRequest) -> Iterator[TrainReply]:
        prepared = self._prepared_for(request.setup)
        ordered = sorted(request.assignments, key=lambda assignment: (assignment.member, assignment.worker))
        if request.fetch:
            for assignment in ordered:
                if (state := self._kept.get(_key(request, assignment), _NOTHING).state) is not None:
                    weights = State.stack([prepared.network.layout.completed(state, state)])
                    yield TrainReply((assignment,), state.floats.new_zeros(1), weights)
            return
        for uploads in (True, False):
            assignments = [assignment for assignment in ordered if (assignment.into is not None) == uploads]
            # A real site that was absent when the run began has no weights to go on from.
            items = [item for assignment in assignments if (item := self._work_item(request, assignment, prepared))]
            for result in self._run(items, request.plan, prepared) if items else ():
                if request.optional:
                    yield from self._if_drifted(request, result, prepared.network.layout)
                    continue
                self._keep(request, result, uploads)
                update = _as_update(result.state, result.items) if uploads else None
                yield TrainReply(tuple(item.assignment for item in result.items), result.loss, update, result.variance)
        if request.last:
            self._forget(request.run)

    def replies(self, query: Query[Reply], setup: Any) -> Iterator[tuple[str, Reply]]:
        network, encoded = cache(lambda: self._build(setup)), lambda: self._prepared_for(setup).encoded
        samplers: dict[int, Sampler] = {}  # each keeps its posterior, and so its id

        def sampler(posterior: Posterior) -> Sampler:
            """All workers share one, since making it tries the network out."""
            return samplers.get(id(posterior)) or samplers.setdefault(id(posterior), Sampler(network(), posterior))

        zeros: list[tuple[Statistic[Any], Any]] = []

        def zero(statistic: Statistic[Any]) -> Any:
            if not zeros or zeros[0][0] is not statistic:
                zeros[:] = [(statistic, statistic.zero(network()))]
            return zeros[0][1]

        for name, rows in self._worker_rows.items():
            shared = network, encoded, sampler, self.min_rows, self.withheld, self.closed
            train_alone = partial(self._train_alone, name, setup)
            rows = setup.schema.as_cohort(setup.holdout.grouped(rows)) if setup else rows
            worker = WorkerData(name, rows, query.row_set, *shared, train_alone, self.crowd, zero, query.pooled)
            yield name, query.compute(worker)

    def kept(self, run: str) -> dict[str, Tensor]:
        return {
            json.dumps([worker, member, name]): tensor
            for (name_of_run, worker, member), kept in self._kept.items()
            if name_of_run == run
            for name, tensor in kept.tensors().items()
        }

    def restore(self, run: str, tensors: Mapping[str, Tensor]) -> None:
        self._forget(run)
        parts: dict[tuple[str, str, int], dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            worker, member, name = json.loads(key)
            parts.setdefault((run, worker, member), {})[name] = tensor
        for kept_key, part in parts.items():
            state = State(part.pop("floats"), part.pop("integers")) if "floats" in part else None
            reference = part.pop("reference", None)
            self._kept[kept_key] = _Kept(state, part or None, reference)

    def _train_alone(
        self, worker: str, setup: Setup, alone: AloneTraining, parts: Sequence[Index], start: State | None
    ) -> list[State]:
        """Train one network on each part of a worker's rows, side by side, and return their states."""
        prepared = self._prepared_for(setup)
        start = prepared.network.initial(alone.seed, [0])[0] if start is None else start
        pairs = bool(prepared.network.batch_norms)
        kept: list[tuple[State, Momentum | None]] = [(start, None)] * len(parts)
        for number, rate in enumerate(alone.rates):
            request = TrainRequest(setup, replace(alone.plan, lr_factor=rate), "", alone.seed, number, False, {}, ())
            items = [
                make_work_item(request, Assignment(worker, part, None), *kept[part], rows, pairs)
                for part, rows in enumerate(parts)
            ]
            for result in self._run(items, request.plan, prepared):
                for place, item in enumerate(result.items):
                    state = prepared.network.layout.completed(result.state[place], start)
                    kept[item.assignment.member] = state, result.momentum[place] if result.momentum else None
        return [state for state, _ in kept]

    def _run(self, items: Sequence[WorkItem], plan: LocalTraining, prepared: Prepared) -> Iterator[WorkResult]:
        name = f"clipped {plan.engine}" if plan.clip else plan.engine
        if name not in prepared.engines:
            prepared.engines[name] = _ENGINES[name](prepared.network, prepared.encoded, self._user_code)
        return prepared.engines[name].run(items, plan)

    def _if_drifted(self, request: TrainRequest, result: WorkResult, layout: Layout) -> Iterator[TrainReply]:
        """Keep the weights for dynamic averaging, and upload only those that have drifted from their reference."""
        keys = [_key(request, item.assignment) for item in result.items]
        references = [self._kept.get(key, _NOTHING).reference for key in keys]
        self._keep(request, result, uploaded=False)
        for place, (item, key, reference) in enumerate(zip(result.items, keys, references, strict=True)):
            if item.assignment.reference or reference is None:
                reference = item.start.floats[: layout.trainable]
            self._kept[key] = replace(self._kept[key], reference=reference)
            drifted = has_drifted(result.state[place], reference, request.plan)
            update = _as_update(result.state[[place]], [item]) if drifted else None
            yield TrainReply((item.assignment,), result.loss[[place]], update)

    def _forget(self, run: str) -> None:
        self._kept = {key: kept for key, kept in self._kept.items() if key[0] != run}

    def _prepared_for(self, setup: Setup) -> Prepared:
        if self._prepared is None or (self._prepared.setup is not setup and self._prepared.setup != setup):
            self._prepared = self._prepare(setup)
        return self._prepared

    def _prepare(self, setup: Setup) -> Prepared:
        """Build the network and encode the rows. It runs once for each new set-up, and subclasses extend it."""
        network = self._build(setup)
        holdout = setup.holdout
        if holdout.secret:
            holdout = replace(holdout, seed=derive(holdout.seed, self.split_key(holdout)))
        encoded = EncodedRows(self._worker_rows, setup.schema, holdout, network.device, self._draw_lots(setup))
        return Prepared(setup, network, encoded, {})

    def _draw_lots(self, setup: Setup) -> Callable[[str, Rows, Holdout], Array]:
        """Return the function that gives a worker's rows their lots."""
        return draw_lots

    def _work_item(self, request: TrainRequest, assignment: Assignment, prepared: Prepared) -> WorkItem | None:
        """Make an assignment's work item. Return None if it goes on from kept weights that the worker lacks."""
        kept, start = self._kept.get(_key(request, assignment), _NOTHING), request.starts[assignment.member]
        if assignment.from_kept:
            if kept.state is None:
                return None
            start = prepared.network.layout.completed(kept.state, start)
        rows = self._training_rows(request, assignment)
        if request.plan.noise:
            # How many rows are held out is a secret, so a step is divided by what the public count leads one to expect.
            names = self.names if assignment.worker == EVERYONE else [assignment.worker]
            expected = sum(len(self._worker_rows[name]) for name in names) * (1 - request.setup.holdout.share)
            return private_work_item(request.plan, assignment, start, kept.momentum, rows, expected)
        shuffle = self._shuffles[assignment.worker, assignment.member] if len(rows) >= _LONG_EPOCH else shuffled
        pairs = bool(prepared.network.batch_norms)
        return make_work_item(request, assignment, start, kept.momentum, rows, pairs, shuffle)

    def _keep(self, request: TrainRequest, result: WorkResult, uploaded: bool) -> None:
        """Store what the workers need in the next round: their momentum, and weights that they did not upload."""
        if uploaded and not result.momentum:
            return
        # Momentum that has met NaN would spoil every later round of this worker.
        sound = (result.loss + result.state.floats[:, :1].sum(1)).isfinite().tolist()
        for place, item in enumerate(result.items):
            momentum = result.momentum[place] if result.momentum and sound[place] else None
            self._kept[_key(request, item.assignment)] = _Kept(None if uploaded else result.state[place], momentum)


def _key(request: TrainRequest, assignment: Assignment) -> tuple[str, str, int]:
    return request.run, assignment.worker, assignment.member


def _as_update(trained: State, items: Sequence[WorkItem]) -> State:
    """Turn trained states into deltas, by subtracting in place the weights that each worker downloaded."""
    origins = [None if item.assignment.from_kept else item.start for item in items]
    for _, rows in groupby(range(len(items)), lambda row: id(origins[row])):
        first, *rest = rows
        if (origin := origins[first]) is not None:
            trained.floats[first : first + 1 + len(rest)] -= origin.floats
    return trained
