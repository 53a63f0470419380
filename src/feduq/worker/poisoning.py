"""A simulation in which some workers are attackers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from feduq.config.settings import Settings
from feduq.data.holdout import TRAINING
from feduq.data.rows import Rows
from feduq.errors import FeduqError
from feduq.federation.protocol import LocalTraining, Setup
from feduq.models.network import Network
from feduq.seeds import stream
from feduq.worker.engine import UserCode, WorkItem, WorkResult
from feduq.worker.local_workers import LocalWorkers, Prepared

_BOOST = 10


class PoisonedWorkers(LocalWorkers):
    """Simulated workers of which some, chosen by the seed, are attackers.

    They either train on corrupted labels, or send their update reversed and ten times as large.
    """

    def __init__(
        self,
        worker_rows: Mapping[str, Rows],
        build: Callable[[Setup], Network],
        user_code: UserCode,
        settings: Settings,
    ) -> None:
        super().__init__(worker_rows, build, user_code)
        names, count = sorted(worker_rows), settings.poisoned_workers
        if count >= len(names):
            raise FeduqError(f"poisoned_workers is {count:,}, which leaves none of the {len(names):,} workers honest.")
        self.poisoned = sorted(names[at] for at in stream(settings.seed, "poison").permutation(len(names))[:count])
        self._poison = settings.poison

    @property
    def remarks(self) -> dict[str, Any]:
        return {"poisoned": self.poisoned}

    def _prepare(self, setup: Setup) -> Prepared:
        prepared = super()._prepare(setup)
        if self._poison == "labels":
            for name in self.poisoned:
                rows = prepared.encoded.places(name, TRAINING)
                prepared.encoded.relabel(rows, setup.schema.task.corrupt(prepared.encoded.targets(rows)))
        return prepared

    def _run(self, items: Sequence[WorkItem], plan: LocalTraining, prepared: Prepared) -> Iterator[WorkResult]:
        trainable = prepared.network.layout.trainable
        for result in super()._run(items, plan, prepared):
            for place, item in enumerate(result.items):
                if self._poison == "weights" and item.assignment.worker in self.poisoned:
                    start, weights = item.start.floats[:trainable], result.state.floats[place, :trainable]
                    weights.copy_(start - _BOOST * (weights - start))
            yield result
