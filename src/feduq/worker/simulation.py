"""Workers in this process: the simulation."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby
from typing import Any

from torch import Tensor

from feduq.data.rows import Rows
from feduq.federation.dynamic_averaging import has_drifted
from feduq.federation.protocol import EVERYONE, Assignment, LocalTraining, Setup, TrainReply, TrainRequest, Workers
from feduq.federation.queries import Query, Reply, WorkerData
from feduq.models.network import Network
from feduq.models.posterior import Posterior, Sampler
from feduq.models.weight_layout import Layout, State
from feduq.schema.encoded_rows import EncodedRows
from feduq.worker.batched_engine import BatchedEngine
from feduq.worker.dp_sgd import DpSgdEngine
from feduq.worker.engine import Engine, Momentum, UserCode, WorkItem, WorkResult, make_work_item, private_work_item
from feduq.worker.loop_engine import LoopEngine


@dataclass(frozen=True, slots=True)
class _Kept:
    state: State | None = None
    momentum: Momentum | None = None
    reference: Tensor | None = None  # in dynamic averaging, the trainable weights of the last full average

    def tensors(self) -> dict[str, Tensor]:
        reference = {} if self.reference is None else {"reference": self.reference}
        return (
            (self.momentum or {})
            | ({} if self.state is None else {"floats": self.state.floats, "integers": self.state.integers})
            | reference
        )


@dataclass(frozen=True)
class Prepared:
    setup: Setup
    network: Network
    encoded: EncodedRows
    engines: dict[str, Engine]


class LocalWorkers(Workers):
    min_rows = 1  # a simulation withholds nothing

    def __init__(self, worker_rows: Mapping[str, Rows], build: Callable[[Setup], Network], user_code: UserCode) -> None:
        self._worker_rows = dict(sorted(worker_rows.items()))
        self._build, self._user_code = build, user_code
        self._prepared: Prepared | None = None
        self.withheld: list[str] = []
        self.closed: Mapping[str, str] = {}
        self._kept: dict[tuple[str, str, int], _Kept] = {}  # by run, worker and member

    def train(self, request: TrainRequest) -> Iterator[TrainReply]:
        prepared = self._prepare(request.setup)
        if request.fetch:
            yield from self._fetched(request, prepared.network.layout)
            return
        for uploads in (True, False):
            assignments = [assignment for assignment in request.assignments if (assignment.into is not None) == uploads]
            assignments.sort(key=lambda assignment: (assignment.member, assignment.worker))
            # A real site that was absent when the run began has no weights to go on from.
            items = [item for assignment in assignments if (item := self._work_item(request, assignment, prepared))]
            for result in self._run(items, request.plan, prepared):
                if request.optional:
                    yield from self._if_drifted(request, result, prepared.network.layout)
                    continue
                self._keep(request, result, uploads)
                update = _as_update(result.state, result.items) if uploads else None
                yield TrainReply(tuple(item.assignment for item in result.items), result.loss, update, result.variance)
        if request.last:
            self._forget(request.run)

    def replies(self, query: Query[Reply], setup: Any) -> Iterator[tuple[str, Reply]]:
        network, encoded = cache(lambda: self._build(setup)), lambda: self._prepare(setup).encoded
        samplers: dict[int, Sampler] = {}

        def sampler(posterior: Posterior) -> Sampler:
            """All workers share one, since making it tries the network out."""
            return samplers.get(id(posterior)) or samplers.setdefault(id(posterior), Sampler(network(), posterior))

        for name, rows in self._worker_rows.items():
            shared = network, encoded, sampler, self.min_rows, self.withheld, self.closed
            yield name, query.compute(WorkerData(name, rows, query.row_set, *shared))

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
        for assignment, part in parts.items():
            state = State(part.pop("floats"), part.pop("integers")) if "floats" in part else None
            reference = part.pop("reference", None)
            self._kept[assignment] = _Kept(state, part or None, reference)

    def _run(self, items: Sequence[WorkItem], plan: LocalTraining, prepared: Prepared) -> Iterator[WorkResult]:
        if plan.clip and "clipping" not in prepared.engines:
            prepared.engines["clipping"] = DpSgdEngine(prepared.network, prepared.encoded, self._user_code)
        return prepared.engines["clipping" if plan.clip else plan.engine].run(items, plan)

    def _if_drifted(self, request: TrainRequest, result: WorkResult, layout: Layout) -> Iterator[TrainReply]:
        keys = [(request.run, item.assignment.worker, item.assignment.member) for item in result.items]
        references = [self._kept.get(key, _NOTHING).reference for key in keys]
        self._keep(request, result, uploaded=False)
        for place, (item, key, reference) in enumerate(zip(result.items, keys, references, strict=True)):
            reference = (
                item.start.floats[: layout.trainable] if item.assignment.reference or reference is None else reference
            )
            self._kept[key] = replace(self._kept[key], reference=reference)
            drifted = has_drifted(result.state[place], reference, request.plan)
            update = _as_update(result.state[[place]], [item]) if drifted else None
            yield TrainReply((item.assignment,), result.loss[[place]], update)

    def _fetched(self, request: TrainRequest, layout: Layout) -> Iterator[TrainReply]:
        for own in sorted(request.assignments, key=lambda own: (own.member, own.worker)):
            if (state := self._kept.get((request.run, own.worker, own.member), _NOTHING).state) is not None:
                yield TrainReply((own,), state.floats.new_zeros(1), State.stack([layout.completed(state, state)]))

    def _forget(self, run: str) -> None:
        self._kept = {key: kept for key, kept in self._kept.items() if key[0] != run}

    def _prepare(self, setup: Setup) -> Prepared:
        if self._prepared is None or (self._prepared.setup is not setup and self._prepared.setup != setup):
            network = self._build(setup)
            encoded = EncodedRows(self._worker_rows, setup.schema, setup.holdout, network.device)
            engines: dict[str, Engine] = {
                "loop": LoopEngine(network, encoded, self._user_code),
                "batched": BatchedEngine(network, encoded, self._user_code),
            }
            self._prepared = Prepared(setup, network, encoded, engines)
        return self._prepared

    def _work_item(self, request: TrainRequest, assignment: Assignment, prepared: Prepared) -> WorkItem | None:
        kept = self._kept.get((request.run, assignment.worker, assignment.member), _NOTHING)
        start = request.starts[assignment.member]
        if assignment.from_kept:
            if kept.state is None:
                return None
            start = prepared.network.layout.completed(kept.state, start)
        rows = (
            prepared.encoded.all_training
            if assignment.worker == EVERYONE
            else prepared.encoded.training[assignment.worker]
        )
        if request.plan.noise:
            return private_work_item(request.plan, assignment, start, kept.momentum, rows)
        return make_work_item(request, assignment, start, kept.momentum, rows, pairs=bool(prepared.network.batch_norms))

    def _keep(self, request: TrainRequest, result: WorkResult, uploaded: bool) -> None:
        if uploaded and not result.momentum:
            return
        # Momentum that has met NaN would spoil every later round of this worker.
        sound = (result.loss + result.state.floats[:, :1].sum(1)).isfinite().tolist()
        for place, item in enumerate(result.items):
            momentum = result.momentum[place] if result.momentum and sound[place] else None
            key = (request.run, item.assignment.worker, item.assignment.member)
            self._kept[key] = _Kept(None if uploaded else result.state[place], momentum)


def _as_update(trained: State, items: Sequence[WorkItem]) -> State:
    """Subtract, in place, the weights that each worker downloaded."""
    origins = [None if item.assignment.from_kept else item.start for item in items]
    for _, rows in groupby(range(len(items)), lambda row: id(origins[row])):
        first, *rest = rows
        if (origin := origins[first]) is not None:
            trained.floats[first : first + 1 + len(rest)] -= origin.floats
    return trained


_NOTHING = _Kept()
