"""The `Workers` protocol, which is the one door to private data, and its requests and replies.

Requests and replies hold only tensors and JSON values.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

from torch import Tensor

from feduq.data.holdout import Holdout, Range, fold
from feduq.federation.queries import Query, Reply, Statistic, add
from feduq.models.architectures import ModelSpec
from feduq.models.weight_layout import State
from feduq.schema.schema import Schema

EVERYONE = "(all workers)"  # the name of `pooled`'s one worker, and of the sender of a masked sum
LARGEST_MESSAGE = 2**30  # bytes, to or from a real site
LARGEST_POSTERIOR = 2**34  # bytes; it reaches a real site in parts


@dataclass(frozen=True)
class Setup:
    """The description from which a worker encodes its rows and builds the network."""

    schema: Schema
    model: ModelSpec
    holdout: Holdout
    private: bool = False  # nothing may depend on a row but through its clipped and noised gradient


@dataclass(frozen=True)
class Noise:
    """Steps of DP-SGD: each takes every row with probability `rate`, and adds `multiplier` × clip of Gaussian noise."""

    rate: float
    multiplier: float
    steps: int  # taken; or in a plan, the most that any worker is to take with this noise in the whole job


@dataclass(frozen=True)
class LocalTraining:
    """The plan of a worker's local training in one round."""

    epochs: int | None
    steps: int | None  # used where epochs is None
    batch_size: int
    optimizer: str
    lr: float
    lr_factor: float  # apart from lr, so that it can scale the rate of the user's own optimiser
    momentum: float
    keep_momentum: bool
    weight_decay: float
    proximal: float
    class_weights: tuple[float, ...] | None
    augment: tuple[str, ...]
    engine: str
    precision: str
    moments: bool = False  # reply with the mean and variance of the weights over the steps
    sync_threshold: float | None = None  # keep the weights, and upload them only past this distance from the reference
    clip: float | None = None  # the norm of each row's gradient, at most
    noise: Noise | None = None  # with it, a round has `steps` and no epochs
    cross_folds: int = 0  # with it, each member leaves out its own fold, and not the set-up's held-out rows

    def left_out(self, member: int) -> Range | None:
        return fold(member, self.cross_folds) if self.cross_folds else None


@dataclass(frozen=True)
class AloneTraining:
    """The plan by which a worker trains a model of its own rows alone, to be compared with the federation's."""

    plan: LocalTraining
    rates: tuple[float, ...]  # each round's share of the plan's rate
    calibration_share: float
    seed: int

    def __post_init__(self) -> None:
        """Raise ValueError for a plan that no job makes, so that a site rejects a request with it."""
        sound = 0 < self.calibration_share < 1 and all(0 <= rate <= 1 for rate in self.rates)
        if self.plan.noise or self.plan.cross_folds or not sound:
            raise ValueError("the noise, the share or a rate is out of range")


class Assignment(NamedTuple):
    """One worker's part in a round."""

    worker: str
    member: int  # the member that it starts from
    into: int | None  # the member that it is averaged into; with None the worker keeps the weights
    from_kept: bool = False  # start from the weights that the worker kept, and download nothing
    reference: bool = False  # in dynamic averaging, the downloaded weights are the new reference


@dataclass(frozen=True)
class TrainRequest:
    """The coordinator's request for one round: its assignments, their plan, and the weights to start from."""

    setup: Setup
    plan: LocalTraining
    run: str  # with the worker and the member, the key of kept state
    seed: int
    round: int
    last: bool  # kept state is not needed after this round
    starts: dict[int, State]  # by member
    assignments: tuple[Assignment, ...]
    fetch: bool = False  # train nothing, and upload the weights that were kept from this round

    @property
    def optional(self) -> bool:
        """Whether a worker decides by itself if it uploads."""
        return self.plan.sync_threshold is not None and not (self.last or self.fetch)


@dataclass(frozen=True)
class TrainReply:
    """The outcome of some of a request's assignments. Either all of them upload or none does.

    An update's floats are a delta: the worker's weights minus those that it downloaded in this round. A worker that
    went on from kept weights downloaded none, and so sends its weights as they are. Integer buffers are never deltas.
    """

    assignments: tuple[Assignment, ...]
    loss: Tensor  # [assignments], the mean over the rows of all steps
    update: State | None = None  # [assignments]; with moments, it leads to the mean of the weights over the steps
    variance: Tensor | None = None  # [assignments, trainable]

    def select(self, rows: Sequence[int]) -> "TrainReply":
        """Return the reply for the assignments at those places, which are in rising order."""
        if len(rows) == len(self.assignments):
            return self
        parts: Any = (None if part is None else part[rows] for part in (self.loss, self.update, self.variance))
        return TrainReply(tuple(self.assignments[row] for row in rows), *parts)


class Workers(ABC):
    """All workers of a job. The coordinator's code uses three verbs: `train`, `total` and `by_worker`.

    Replies come as a stream, so that memory need not grow with the number of workers. Their order depends on the
    request alone, which makes sums over them repeatable. A worker that does not answer is simply not among them.
    """

    roster: tuple[str, ...] = ()  # under secure aggregation, the workers whose replies arrive as one from `EVERYONE`

    @abstractmethod
    def train(self, request: TrainRequest) -> Iterator[TrainReply]:
        """Run one round's assignments, and yield their outcomes."""

    def total(self, statistic: Statistic[Reply], setup: Setup | None = None) -> Reply:
        """Return the statistic of all workers' rows together. `setup` is None until there is a schema."""
        return reduce(add, (reply for _, reply in self.replies(statistic, setup)))

    def by_worker(self, query: Query[Reply], setup: Setup | None = None) -> dict[str, Reply]:
        """Return each worker's own reply, in name order. It is for facts that are per worker, such as row counts."""
        return dict(self.replies(query, setup))

    def ask_ahead(self, queries: Sequence[Query[Any]], setup: Setup | None = None) -> None:  # noqa: B027
        """Announce queries that are about to be asked, and of which none depends on another's reply.

        Real sites then answer them all in one exchange.
        """

    @abstractmethod
    def replies(self, query: Query[Reply], setup: Setup | None) -> Iterator[tuple[str, Reply]]:
        """Yield each worker's name and reply. Only the two verbs above, and workers that wrap others, call it."""

    @property
    def remarks(self) -> dict[str, Any]:
        """The entries that these workers add to a run in results.json, such as who was absent."""
        return {}

    @property
    def ceilings(self) -> set[tuple[float, float]]:
        """The ceilings (ε, δ) that real sites have named, so that a job's noise can be chosen to fit them."""
        return set()

    def kept(self, run: str) -> dict[str, Tensor]:
        """Return the state that the workers keep between the rounds of a run, where a checkpoint must hold it."""
        return {}

    def restore(self, run: str, tensors: Mapping[str, Tensor]) -> None:  # noqa: B027
        """Give the workers back the state that `kept` returned."""
