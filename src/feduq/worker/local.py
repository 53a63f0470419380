"""Workers in this process: the simulation."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from feduq.data.rows import Rows
from feduq.federation.dynamic import has_drifted
from feduq.federation.protocol import (
    EVERYONE,
    Job,
    MeasureRequest,
    Plan,
    Setup,
    Statistic,
    TrainReply,
    TrainRequest,
)
from feduq.models.layout import Layout, State
from feduq.models.network import Network
from feduq.worker.batched import Batched
from feduq.worker.loop import Loop
from feduq.worker.pool import Pool
from feduq.worker.private import Clipping
from feduq.worker.profiles import RAW_STATISTICS
from feduq.worker.statistics import STATISTICS
from feduq.worker.tasks import Engine, Extensions, Momentum, Outcome, Task, make_task, private_task


@dataclass(frozen=True, slots=True)
class _Kept:
    state: State | None = None
    momentum: Momentum | None = None
    reference: Tensor | None = None  # in dynamic averaging, the trainable weights of the last full average

    def tensors(self) -> dict[str, Tensor]:
        reference = {} if self.reference is None else {"reference": self.reference}
        return (self.momentum or {}) | ({} if self.state is None else vars(self.state)) | reference


@dataclass(frozen=True)
class Ready:
    setup: Setup
    network: Network
    pool: Pool
    engines: dict[str, Engine]


class LocalWorkers:
    def __init__(self, holdings: Mapping[str, Rows], build: Callable[[Setup], Network], extensions: Extensions) -> None:
        self._holdings = dict(sorted(holdings.items()))
        self._build, self._extensions = build, extensions
        self._ready: Ready | None = None
        self._kept: dict[tuple[str, str, int], _Kept] = {}  # by run, worker and member

    def train(self, request: TrainRequest) -> Iterator[TrainReply]:
        ready = self._prepare(request.setup)
        moving = ready.network.layout.moving
        if request.fetch:
            yield from self._fetched(request, moving)
            return
        for uploads in (True, False):
            jobs = [job for job in request.jobs if (job.into is not None) == uploads]
            jobs.sort(key=lambda job: (job.member, job.worker))
            # A real site that was absent when the run began has no weights to go on from.
            tasks = [task for job in jobs if (task := self._task(request, job, ready))]
            for outcome in self._run(tasks, request.plan, ready):
                if request.optional:
                    yield from self._if_drifted(request, outcome, ready.network.layout)
                    continue
                self._keep(request, outcome, uploads)
                state = _upload(outcome.state, moving) if uploads else None
                yield TrainReply(tuple(task.job for task in outcome.tasks), outcome.loss, state, outcome.variance)
        if request.last:
            self._forget(request.run)

    def measure(self, request: MeasureRequest) -> Iterator[tuple[str, Statistic]]:
        if request.setup is None:
            raw = RAW_STATISTICS[request.statistic]
            return ((name, raw(rows, **request.arguments)) for name, rows in self._holdings.items())
        ready = self._prepare(request.setup)
        measure = STATISTICS[request.statistic](ready.network, self._pool(request, ready), **request.arguments)
        return ((name, measure(name)) for name in self._holdings)

    def kept(self, run: str) -> dict[str, Tensor]:
        """What the workers keep between the rounds of a run, for a checkpoint."""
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
        for job, part in parts.items():
            state = State(part.pop("floats"), part.pop("integers")) if "floats" in part else None
            reference = part.pop("reference", None)
            self._kept[job] = _Kept(state, part or None, reference)

    def _run(self, tasks: Sequence[Task], plan: Plan, ready: Ready) -> Iterator[Outcome]:
        if plan.clip and "clipping" not in ready.engines:
            ready.engines["clipping"] = Clipping(ready.network, ready.pool, self._extensions)
        return ready.engines["clipping" if plan.clip else plan.engine].run(tasks, plan)

    def _if_drifted(self, request: TrainRequest, outcome: Outcome, layout: Layout) -> Iterator[TrainReply]:
        assert request.plan.sync_threshold is not None
        keys = [(request.run, task.job.worker, task.job.member) for task in outcome.tasks]
        references = [self._kept.get(key, _NOTHING).reference for key in keys]
        self._keep(request, outcome, uploaded=False)
        for place, (task, key, reference) in enumerate(zip(outcome.tasks, keys, references, strict=True)):
            reference = task.start.floats[: layout.trainable] if task.job.reference or reference is None else reference
            self._kept[key] = replace(self._kept[key], reference=reference)
            drifted = has_drifted(outcome.state[place], reference, request.plan.sync_threshold)
            state = _upload(outcome.state[place][None], layout.moving) if drifted else None
            yield TrainReply((task.job,), outcome.loss[place][None], state)

    def _fetched(self, request: TrainRequest, moving: int) -> Iterator[TrainReply]:
        for job in sorted(request.jobs, key=lambda job: (job.member, job.worker)):
            if (state := self._kept.get((request.run, job.worker, job.member), _NOTHING).state) is not None:
                yield TrainReply((job,), state.floats.new_zeros(1), _upload(state[None], moving))

    def _forget(self, run: str) -> None:
        self._kept = {key: kept for key, kept in self._kept.items() if key[0] != run}

    def _pool(self, request: MeasureRequest, ready: Ready) -> Pool:
        return ready.pool

    def _prepare(self, setup: Setup) -> Ready:
        if self._ready is None or (self._ready.setup is not setup and self._ready.setup != setup):
            network = self._build(setup)
            pool = Pool(self._holdings, setup.schema, setup.holdout, network.device)
            engines: dict[str, Engine] = {
                "loop": Loop(network, pool, self._extensions),
                "batched": Batched(network, pool, self._extensions),
            }
            self._ready = Ready(setup, network, pool, engines)
        return self._ready

    def _task(self, request: TrainRequest, job: Job, ready: Ready) -> Task | None:
        kept = self._kept.get((request.run, job.worker, job.member), _NOTHING)
        start = kept.state if job.from_kept else request.starts[job.member]
        if start is None:
            return None
        rows = ready.pool.all_training if job.worker == EVERYONE else ready.pool.training[job.worker]
        if request.plan.noise:
            return private_task(request.plan, job, start, kept.momentum, rows)
        return make_task(request, job, start, kept.momentum, rows, pairs=bool(ready.network.batch_norms))

    def _keep(self, request: TrainRequest, outcome: Outcome, uploaded: bool) -> None:
        if uploaded and not outcome.momentum:
            return
        # Momentum that has met NaN would spoil every later round of this worker.
        sound = (outcome.loss + outcome.state.floats[:, :1].sum(1)).isfinite().tolist()
        for place, task in enumerate(outcome.tasks):
            momentum = outcome.momentum[place] if outcome.momentum and sound[place] else None
            key = (request.run, task.job.worker, task.job.member)
            self._kept[key] = _Kept(None if uploaded else outcome.state[place], momentum)


def _upload(states: State, moving: int) -> State:
    return State(states.floats[:, :moving], states.integers)


_NOTHING = _Kept()
