"""Workers whose replies arrive only as their sum, as under secure aggregation.

The sum is passed on as the reply of one worker, `EVERYONE`, so rounds and methods need no code of their own for it.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from feduq.errors import FeduqError
from feduq.federation.fixed_point import MOST_WORKERS, from_words
from feduq.federation.protocol import EVERYONE, Assignment, Setup, TrainReply, TrainRequest, Workers
from feduq.federation.queries import Query, Reply, Statistic
from feduq.models.network import Network
from feduq.models.weight_layout import State

LEAST_WORKERS = 3  # of two, each would find the other's part in the sum


@dataclass(frozen=True)
class UpdateSums:
    """The sums over the workers for one member, where w is each worker's weight in the average.

    They are on the CPU, since not every device has float64.
    """

    weight: int  # Σ w
    loss: Tensor  # Σ w × loss
    delta: Tensor  # Σ w × delta, [floats]
    counted: Tensor  # Σ w × what the integer buffers have counted in this round
    variance: Tensor | None  # Σ w² σ², [trainable]

    @staticmethod
    def zero(request: TrainRequest, network: Network) -> "UpdateSums":
        """Return the sums of no workers, which show the shapes and how finely each is written."""
        state = network.sample_state
        double = torch.zeros((), dtype=torch.float64)
        variance = double.expand(network.layout.trainable) if request.plan.moments else None
        delta, counted = (torch.zeros_like(own, device="cpu") for own in (state.floats, state.integers))
        return UpdateSums(0, double, delta, counted, variance)

    @staticmethod
    def of(reply: TrainReply, row: int, start: State, weight: int) -> "UpdateSums":
        """Return one worker's terms, from that row of its reply."""
        assert reply.update is not None
        update, variance = reply.update[row], None if reply.variance is None else reply.variance[row].cpu().double()
        return UpdateSums(
            weight,
            weight * reply.loss[row].cpu().double(),
            weight * update.floats.cpu().double(),
            weight * (update.integers - start.integers).cpu(),
            None if variance is None else weight**2 * variance,
        )

    def mean(self, member: int, start: State) -> TrainReply:
        """Return the weighted mean as one worker's reply, on the device of `start`."""
        if self.weight <= 0:
            raise FeduqError("No worker has rows to train on.")
        device = start.floats.device
        counted = self.counted.div(self.weight, rounding_mode="floor").to(device)
        update = State((self.delta / self.weight).to(device), start.integers + counted)
        variance = None if self.variance is None else (self.variance / self.weight**2).float()[None].to(device)
        loss = (self.loss / self.weight).float()[None].to(device)
        return TrainReply((Assignment(EVERYONE, member, member),), loss, update[None], variance)


class SummedWorkers(Workers):
    """A wrapper that passes public queries on to the workers, and gets all else as a sum over the whole roster."""

    def __init__(self, workers: Workers, roster: Sequence[str], build: Callable[[Setup], Network]) -> None:
        if not LEAST_WORKERS <= len(roster) <= MOST_WORKERS:
            raise FeduqError(
                f"secure needs between {LEAST_WORKERS} and {MOST_WORKERS:,} workers, and there are {len(roster):,}. "
                "Of two, each could take its own part from the sum, and so find the other's."
            )
        self._workers, self.roster, self._build = workers, tuple(roster), build
        self._trainers = set(roster)
        self._of_rows: dict[Query[Any], Any] = {}  # the sums from before there was a schema, which need no asking twice

    @abstractmethod
    def _sum_updates(self, request: TrainRequest, like: dict[str, UpdateSums]) -> Tensor:
        """Return the sum of the workers' words for a round. `like` has an entry for each member."""

    @abstractmethod
    def _sum_statistic(self, statistic: Statistic[Reply], setup: Setup | None, like: Reply) -> Tensor:
        """Return the sum of the workers' words for a statistic."""

    def train(self, request: TrainRequest) -> Iterator[TrainReply]:
        members = sorted({assignment.member for assignment in request.assignments})
        if {Assignment(worker, m, m) for worker in self._trainers for m in members} != set(request.assignments):
            raise FeduqError(
                "With secure, every worker is in every sum. So in each round of a schedule all workers must train the "
                "same members, and report to the member that they started from."
            )
        like = {member_key(member): UpdateSums.zero(request, self._build(request.setup)) for member in members}
        sums = _total(self._sum_updates(request, like), like)
        return (sums[member_key(member)].mean(member, request.starts[member]) for member in members)

    def ask_ahead(self, queries: Sequence[Query[Any]], setup: Setup | None = None) -> None:
        """Pass on the public queries, and those that agree on the keys of a sum.

        Sums go one at a time, since a real site can repeat only its last masked reply.
        """
        public = [query for query in queries if query.public]

        def note(query: Query[Any]) -> dict[str, Any]:
            public.append(query)
            return {}

        for query in queries:
            if isinstance(query, Statistic):
                query.dense(note)
        self._workers.ask_ahead(public, setup)

    def replies(self, query: Query[Reply], setup: Setup | None) -> Iterator[tuple[str, Reply]]:
        if query.public:
            replies = dict(self._workers.replies(query, setup))
            self._trainers &= replies.keys()  # a site that has not pinned the roster may withhold all its rows
            return iter(replies.items())
        if not isinstance(query, Statistic):
            raise RuntimeError(f"{type(query).__name__} is no sum.")
        if setup is None and query in self._of_rows:
            return iter([(EVERYONE, self._of_rows[query])])
        statistic = query.dense(self._workers.by_worker)
        like = statistic.zero(setup and self._build(setup))
        total = _total(self._sum_statistic(statistic, setup, like), like)
        if setup is None:
            self._of_rows[query] = total
        return iter([(EVERYONE, total)])

    @property
    def remarks(self) -> dict[str, Any]:
        return self._workers.remarks

    @property
    def ceilings(self) -> set[tuple[float, float]]:
        return self._workers.ceilings

    def kept(self, run: str) -> dict[str, Tensor]:
        return self._workers.kept(run)

    def restore(self, run: str, tensors: Mapping[str, Tensor]) -> None:
        self._workers.restore(run, tensors)


def member_key(member: int) -> str:
    """Return the key of a member's `UpdateSums` in a round's reply."""
    return f"member {member}"


def _total(words: Tensor, like: Reply) -> Reply:
    try:
        return from_words(words, like)
    except ValueError as error:
        raise FeduqError(f"A site sent wrong numbers: in the sum, {error}.") from error
