"""A simulation in which some workers are attackers."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from feduq.config.settings import Settings
from feduq.data.rows import Rows
from feduq.errors import FeduqError
from feduq.federation.protocol import Plan, Setup
from feduq.models.network import Network
from feduq.seeds import stream
from feduq.worker.local import LocalWorkers, Ready
from feduq.worker.tasks import Extensions, Outcome, Task

_BOOST = 10


class PoisonedWorkers(LocalWorkers):
    def __init__(
        self,
        holdings: Mapping[str, Rows],
        build: Callable[[Setup], Network],
        extensions: Extensions,
        settings: Settings,
    ) -> None:
        super().__init__(holdings, build, extensions)
        names, count = sorted(holdings), settings.poisoned_workers
        if count >= len(names):
            raise FeduqError(f"poisoned_workers is {count:,}, which leaves none of the {len(names):,} workers honest.")
        self.poisoned = sorted(names[at] for at in stream(settings.seed, "poison").permutation(len(names))[:count])
        self._poison = settings.poison

    def _prepare(self, setup: Setup) -> Ready:
        before, ready = self._ready, super()._prepare(setup)
        for name in self.poisoned if ready is not before and self._poison == "labels" else ():
            y = ready.pool.targets(rows := ready.pool.training[name])
            ready.pool.relabel(rows, -y if setup.schema.regression else (y + 1) % setup.schema.outputs)
        return ready

    def _run(self, tasks: Sequence[Task], plan: Plan, ready: Ready) -> Iterator[Outcome]:
        trainable = ready.network.layout.trainable
        for outcome in super()._run(tasks, plan, ready):
            for place, task in enumerate(outcome.tasks):
                if self._poison == "weights" and task.job.worker in self.poisoned:
                    start, weights = task.start.floats[:trainable], outcome.state.floats[place, :trainable]
                    weights.copy_(start - _BOOST * (weights - start))
            yield outcome
