"""`secure` in a simulation: the same fixed-point arithmetic as across real sites, without the masks that cancel."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from feduq.errors import Diverged
from feduq.federation.fixed_point import Overflow, to_words, word_count
from feduq.federation.protocol import Setup, TrainRequest
from feduq.federation.queries import Reply, Statistic
from feduq.federation.summed_workers import SummedWorkers, UpdateSums, member_key
from feduq.models.network import Network
from feduq.worker.local_workers import LocalWorkers


class SimulatedSums(SummedWorkers):
    """Workers in this process, of which the coordinator gets only sums. `by_size` weights them by their rows."""

    def __init__(self, workers: LocalWorkers, build: Callable[[Setup], Network], by_size: bool) -> None:
        super().__init__(workers, workers.names, build)
        self._local, self._by_size = workers, by_size

    def _sum_updates(self, request: TrainRequest, like: dict[str, UpdateSums]) -> Tensor:
        totals = {key: torch.zeros(word_count(example), dtype=torch.int64) for key, example in like.items()}
        rows = {own: self._local.weight(request, own) for own in request.assignments}
        able = tuple(own for own in request.assignments if rows[own] >= self._build(request.setup).least_rows)
        for reply in self._local.train(replace(request, assignments=able)):
            for row, (worker, member, *_) in enumerate(reply.assignments):
                weight = rows[reply.assignments[row]] if self._by_size else 1
                terms, key = UpdateSums.of(reply, row, request.starts[member], weight), member_key(member)
                try:
                    totals[key] += to_words(terms, like[key], len(self.roster))
                except Overflow as error:
                    raise Diverged(
                        f"Training diverged at {worker} in round {request.round + 1}: {error} Try a lower lr."
                    ) from error
        return torch.cat(list(totals.values()))

    def _sum_statistic(self, statistic: Statistic[Reply], setup: Setup | None, like: Reply) -> Tensor:
        total = torch.zeros(word_count(like), dtype=torch.int64)
        for worker, reply in self._local.replies(statistic, setup):
            try:
                total += to_words(reply, like, len(self.roster))
            except Overflow as error:
                raise Overflow(f"At {worker}, in {type(statistic).__name__}: {error}") from error
        return total
