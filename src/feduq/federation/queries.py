"""The interface of the queries that the coordinator asks about the workers' rows, and the sum of their replies."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, TypeVar, get_type_hints

import numpy as np

from feduq.data.holdout import HELD_OUT, Range, RowSet, fold
from feduq.data.labels import group_keys
from feduq.data.rows import Array, Index, Rows
from feduq.data.unusual_values import Bounds, sample_places, sample_step
from feduq.models.network import Network
from feduq.models.posterior import Posterior, Sampler
from feduq.models.weight_layout import State
from feduq.schema.encoded_rows import EncodedRows

if TYPE_CHECKING:
    from feduq.federation.protocol import AloneTraining

Reply = TypeVar("Reply")
# Some of the encoded rows; or all rows before there is a schema or with it, those of a worker that was left out, or its
# test rows.
Source = RowSet | Literal["all", "all_with_schema", "left_out", "test"]


@dataclass(frozen=True)
class Crowd:
    """All rows of one process, among which an unusual row must not stand out: a real site's, or a simulation's."""

    rows: Mapping[str, Rows]  # by worker
    min_rows: int
    exact_scales: bool = False  # for a job whose weights are made for those: see `Rules`
    is_site: bool = False  # what is summed over these rows leaves the process
    _bounds: dict[object, Bounds] = field(default_factory=dict)
    _latest: dict[object, Any] = field(default_factory=dict)

    @property
    def first(self) -> str:
        return next(iter(self.rows))

    @property
    def size(self) -> int:
        return sum(map(len, self.rows.values()))

    def bounds(self, name: object, width: int, values: Callable[[Rows], Array]) -> Bounds:
        """Return the bounds of all rows' `values`, of which a row has `width`. They are found once for each name."""
        if name not in self._bounds:
            step = sample_step(self.size, width)
            parts = [
                values(own if step == 1 else own.take(sample_places(len(own), step))) for own in self.rows.values()
            ]
            few = (self.min_rows - 1) * max(1, width // parts[0].shape[1])  # a signal has many values in a channel
            self._bounds[name] = Bounds.of(np.concatenate(parts, dtype=float), 1 if self.exact_scales else few + 1)
        return self._bounds[name]

    def latest(self, name: object, make: Callable[[], Reply]) -> Reply:
        """Return what `make` gives. It is kept until another name is asked for, for the steps of one iteration."""
        if name not in self._latest:
            self._latest.clear()
            self._latest[name] = make()
        return self._latest[name]


@dataclass(frozen=True)
class WorkerData:
    """One worker's rows while it answers one query. The network and the encoded rows are made when first used."""

    name: str
    rows: Rows  # as they were read
    row_set: Source
    get_network: Callable[[], Network]
    get_encoded: Callable[[], EncodedRows]
    sampler: Callable[[Posterior], Sampler]
    min_rows: int  # a real site withholds what stands for fewer
    withheld: list[str]  # in words that may leave the site
    closed: Mapping[str, str]  # by key, the columns that a real site tells nothing about, with the reason
    # Trains a network on each of several selections of the encoded rows. It starts from the state, or afresh.
    # The weights stay with the worker.
    train_alone: Callable[["AloneTraining", Sequence[Index], State | None], list[State]]
    crowd: Crowd
    zero: Callable[["Statistic[Any]"], Any]  # a statistic's, which all workers of the process share
    pooled: bool = False  # see `Query`
    fold: Range | None = None  # with it, the rows are those of one fold, as a term of a sum over all folds

    @cached_property
    def places(self) -> Index:
        """The places of the encoded rows that the query stands for, or none if they are too few to share."""
        assert isinstance(self.row_set, RowSet)
        summed = self._places(HELD_OUT, (0, 1)) if self.fold else self.all_places
        return self.all_places[: None if self.may_share(len(summed), f"its {self.row_set.use}") else 0]

    @property
    def all_places(self) -> Index:
        """The same, however few they are."""
        assert isinstance(self.row_set, RowSet)
        return self._places(HELD_OUT if self.fold else self.row_set, self.fold)

    def _places(self, row_set: RowSet, held_out: Range | None) -> Index:
        places = self.get_encoded().places(None if self.pooled else self.name, row_set, held_out)
        return places[:0] if self.pooled and self.name != self.crowd.first else places

    def folds(self, count: int) -> list["WorkerData"]:
        """Return the worker once for each fold."""
        return [replace(self, fold=fold(number, count)) for number in range(count)]

    @property
    def chosen_rows(self) -> Rows:
        """The rows at `places`, as they were read."""
        return self.rows.take(self.places - self.get_encoded().first[self.name])

    def units(self, places: Index) -> Index | None:
        """Number the group or worker of each of these rows, [N], or return None if rows or times are held out."""
        encoded = self.get_encoded()
        if encoded.holdout.by == "worker":
            return np.zeros(len(places), np.int64)
        if encoded.holdout.by != "group" or self.rows.groups is None:
            return None
        keys, codes = group_keys(self.rows.groups[places - encoded.first[self.name]])
        return np.unique(keys, return_inverse=True)[1][codes]

    def may_share(self, rows: int, what: str) -> bool:
        """Return whether a value over that many rows may leave. If not, `what` is noted as withheld."""
        if too_few := 0 < rows < self.min_rows:
            self.withhold(what, self.min_rows)
        return not too_few

    def withhold(self, what: str, min_rows: int) -> None:
        """Note that `what` was withheld."""
        self.withheld.append(f"{what}, over fewer than {min_rows} rows")


class Query(ABC, Generic[Reply]):
    """A question to every worker. A subclass is a frozen dataclass whose fields are the question's arguments.

    Arguments and replies are made of tensors, JSON values and dataclasses of those, so that they can travel.
    """

    row_set: ClassVar[Source] = "all"  # the rows that a reply stands for
    public: ClassVar[bool] = False  # the reply holds only names and row counts, and so is never masked
    begins_job: ClassVar[bool] = False  # a site reads its rows anew for it, and the reply shows if they have changed
    noisy: ClassVar[bool] = False  # the reply is differentially private, and so a private job may ask for it
    pooled: ClassVar[bool] = False  # the first worker of a process sums everyone's encoded rows, and the others none
    has_min_rows: ClassVar[bool] = False  # it asks for the names that have its own `min_rows` rows

    def reply_type(self) -> Any:
        """Return the type that a site's reply is read as."""
        return get_type_hints(self.compute)["return"]

    @abstractmethod
    def compute(self, worker: WorkerData) -> Reply:
        """Return one worker's reply. Real sites' replies are checked against the annotated return type."""

    @property
    def reads_columns(self) -> Sequence[str]:
        """The table columns that the query names. A real site refuses the query if it has closed one of them."""
        return ()

    @property
    def needs_masks(self) -> bool:
        """Whether the reply hides less, since it is to leave only in a sum. A real site refuses it without masks."""
        return False


class Statistic(Query[Reply]):
    """A query whose replies add up: their sum is the reply that one worker with all the rows would give."""

    @abstractmethod
    def zero(self, network: Any) -> Reply:
        """Return the reply for no rows, which has the shapes of every reply.

        Before there is a schema, `network` is None.
        """

    def dense(self, ask: Callable[[Query[Any]], dict[str, Any]]) -> "Statistic[Reply]":
        """Return the statistic in a form whose replies all have the keys of `zero`, as a masked sum needs.

        `ask` gives each worker's reply to a public query, from which the keys can be agreed.
        """
        return self


def add(first: Reply, second: Any) -> Reply:
    """Return the sum of two replies: field by field for a dataclass, and key by key for a dict."""
    total: Any
    if isinstance(first, dict):
        total = first | {key: add(first[key], value) if key in first else value for key, value in second.items()}
    elif hasattr(first, "__add__"):
        total = first + second
    else:
        total = type(first)(**add(vars(first), vars(second)))
    return total
