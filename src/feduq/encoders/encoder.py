"""The interface of an encoder. `x` is always rows as they were read: an array, a table, image files or a Dataset."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from feduq.data.rows import Array
from feduq.pretrained.backbone import Backbone

if TYPE_CHECKING:
    from feduq.encoders.feature import Feature
    from feduq.encoders.terms import Term

_CHUNK = 2**18  # values that are held in float64 at a time


@dataclass(frozen=True)
class Encoder(ABC):
    """Turns one kind of input into a network's input, by what was learnt from the rows.

    Encoding has two steps: `store` gives a compact form, and `feed` expands a batch of that. The fields are saved in
    model.json.
    """

    kind: str
    shape: tuple[int, ...]  # of one row, as a network gets it
    dtype: str  # of the stored rows
    mean: tuple[float, ...] = ()  # of each channel or column of an array; empty where it is not standardised
    std: tuple[float, ...] = ()

    reads_table: ClassVar[bool] = False  # its rows have named columns
    gives_pixels: ClassVar[bool] = False  # the network's input is images, with their channels first

    @classmethod
    @abstractmethod
    def of(cls, x: Any) -> Self | None:
        """Return an encoder for `x` that has learnt nothing yet, or None if `x` is another kind of input."""

    @abstractmethod
    def __str__(self) -> str:
        """Describe the input in words, for messages."""

    @abstractmethod
    def accepts(self, x: Any) -> bool:
        """Whether `x` is of the right kind and shape."""

    @abstractmethod
    def store(self, x: Any) -> Tensor:
        """Return the rows in the compact form that training keeps in memory, [N, ...]."""

    @abstractmethod
    def numbers(self, x: Any) -> Array:
        """Return the values that scaling is learnt from, [values, channels or columns], with NaN for a missing one."""

    def check_values(self, x: Any) -> None:  # noqa: B027
        """Refuse values that cannot be encoded, and warn of those that training never saw."""

    def warn_of_shifts(self, x: Any) -> None:  # noqa: B027
        """Warn if the rows as a whole seem to be in another unit than those of training."""

    def views(self, parts: Sequence[Any], device: torch.device) -> Callable[[Tensor], Tensor] | None:
        """Return a function from indices into the parts, end to end, to their stored rows, if those share values."""
        return None

    def feed(self, stored: Tensor) -> Tensor:
        """Turn stored rows into the network's input, [N, *shape]."""
        return stored

    def expand(self, x: Tensor) -> Tensor:
        """Turn the network's input into what its module gets, [N, *module_shape].

        Distances, attacks and a column's importance are taken on the input before this step.
        """
        return x

    @property
    def look_up(self) -> Callable[[Tensor, Tensor, Tensor], Tensor] | None:
        """A quicker way from the input, a weight and a bias to a linear layer's output on what `expand` gives."""
        return None

    def backbone_features(self, x: Tensor, module: Any) -> Tensor:
        """Under `lora`, turn what the module gets into what its head gets, by running `module` as the backbone."""
        raise NotImplementedError

    def winsorised(self, x: Tensor) -> Tensor:
        """Return the network's input as the distance is fitted on it, so that a wild value cannot distort that."""
        return x

    def example(self, rows: int) -> Tensor:
        """Return made-up input with which to try a network out, [rows, *shape]."""
        return torch.from_numpy(np.random.default_rng(0).random((rows, *self.shape), np.float32))

    def example_rows(self, rows: int, rng: np.random.Generator) -> Array:
        """Return made-up rows as a user would give them, unless it `reads_table`."""
        x = self.example(rows).numpy()  # a user's module may take only some values, and has taken these
        return self._scale[0] + self._scale[1] * rng.normal(size=x.shape) if self.mean else x

    def example_columns(self, rows: int, rng: np.random.Generator) -> dict[str, Sequence[Any]]:
        """Return made-up values for the columns that it reads beside its `table_features`."""
        return {}

    def standardised(self, mean: Sequence[float], std: Sequence[float]) -> Self:
        """Return a copy that standardises each channel or column by this mean and standard deviation."""
        return replace(self, mean=tuple(mean), std=tuple(std))

    def novel(self, x: Any) -> Array:
        """Return a mask [N, 3] of the rows with a gap, a category and a number unlike any in training."""
        return np.zeros((len(x), 3), bool)

    def unreadable(self, x: Any) -> Array:
        """Return a mask [N] of the rows whose content is lost in encoding. They are always unfamiliar."""
        return np.zeros(len(x), bool)

    def why_unreadable(self, x: Any) -> list[str]:
        """Return the reason for each of those rows, or "" where the columns that are `novel` tell it."""
        return [""] * len(x)

    def last_known(self, x: Any) -> Array:
        """Under `horizon`, return the latest label that each row's input has, or NaN: [N]."""
        raise NotImplementedError

    def complete(self, x: Any) -> Array:
        """Return a mask [N] of the rows that have all the earlier rows that their input is made of."""
        return np.ones(len(x), bool)

    def series_numbers(self, x: Any) -> Array | None:
        """Return a number for each row's series, such as its machine, [N], or None if rows stand alone."""
        return None

    def describe(self, quoted: Callable[[str], str]) -> list[str]:
        """Say in sentences what it expects of the rows together, such as their order and rate."""
        return []

    def attack_step(self) -> Tensor:
        """Return how far an FGSM step of size 1 moves each of the network's inputs.

        It is 0 for those that cannot move.
        """
        return 1 / torch.from_numpy(self._scale[1]).float() if self.std else torch.ones(())

    def clamp(self, inputs: Tensor) -> Tensor:
        """Return the nearest network input that a real row could give, [N, *shape]."""
        return inputs

    def chunks(self, x: Any) -> Iterator[Any]:
        """Yield `x` in chunks whose `numbers` take little memory."""
        step = max(1, _CHUNK // max(1, self.channels, math.prod(self.shape)))
        return (x[start : start + step] for start in range(0, len(x), step))

    def unpack(self, x: Tensor) -> dict[str, Tensor] | tuple[Tensor, ...]:
        """Return the network's input as the dict or the tuple that `field_names` names."""
        return (x,)

    def without_bins(self) -> Self:
        """Return the encoder that gives a module standardised numbers and categories alone."""
        return self

    def with_revised(self, features: Sequence["Feature"]) -> Self:
        """Return the encoder with these in place of its features of the same names, whose inputs they must keep."""
        return self

    def with_series(self, series: tuple[str, ...]) -> Self:
        """Return the encoder whose windows, if it has any, end where one of these columns changes."""
        return self

    @property
    def settings(self) -> dict[str, Any]:
        """Those of the settings `numbers`, `text`, `window` and `horizon` that its fields fix."""
        return {}

    @property
    def suited_model(self) -> str | None:
        """The built-in model that is made for this input, if one is."""
        return None

    @property
    def field_names(self) -> list[str]:
        """The keys or places of the tensors that a module gets, if it gets a dict or a tuple."""
        return []

    @property
    def table_features(self) -> tuple["Feature", ...]:
        """The numbers, dates and categories that it reads from a table."""
        return ()

    @property
    def terms(self) -> list["Term"]:
        """The terms that coefficients are fitted on. There are none unless the input is plain columns alone."""
        return []

    def term_values(self, x: Any) -> Array:
        """Return the values of the `terms` in their own units, [N, terms]. A missing number is NaN."""
        return self.numbers(x)

    @cached_property
    def inputs_of(self) -> dict["Feature", slice]:
        """The place in the network's input of each column of a table."""
        return {}

    @property
    def expands(self) -> bool:
        """Whether `expand` does anything."""
        return False

    @property
    def module_shape(self) -> tuple[int, ...]:
        """The shape of one row after `expand`."""
        return self.shape

    @property
    def summarised_channels(self) -> int | None:
        """How many of the module's first channels are numbers, if `cnn1d` is to take summaries of them."""
        return None

    @property
    def head_shape(self) -> tuple[int, ...]:
        """The shape of one row for the built-in or the user's model, which under `lora` follows the backbone."""
        return self.module_shape

    @property
    def pretrained(self) -> Backbone | None:
        """The backbone that reads the rows, if any does."""
        return None

    def suits_relative_distance(self, classes: int) -> bool:
        """Whether the relative Mahalanobis distance finds more on these features.

        It sees only the directions in which the classes differ, and so needs enough of them.
        """
        return False

    @property
    def channel_names(self) -> list[str]:
        """The names of the columns of `numbers`, if they have any."""
        return []

    @property
    def channels(self) -> int:
        """How many channels or columns `numbers` has."""
        return self.shape[0] if len(self.shape) in (1, 3) else 1

    @property
    def columns(self) -> list[str]:
        """The names of the table columns that it reads."""
        return []

    @property
    def distance_inputs(self) -> int:
        """How many of the network's first inputs count in the Mahalanobis distance.

        All do if they are standardised columns, and otherwise none.
        """
        return self.shape[0] if len(self.shape) == 1 and self.mean else 0

    @property
    def input_scales(self) -> list[float]:
        """The size of a step of 1 in each of the `distance_inputs`, in its column's own unit."""
        return np.resize(self.std, self.distance_inputs).tolist()

    def columns_at(self, inputs: Sequence[int]) -> list[str]:
        """Return the names of the columns that have these of the `distance_inputs`."""
        return [f"x[{at}]" for at in inputs]

    @property
    def category_spans(self) -> list[tuple[int, int]]:
        """The start and the end of each one-hot column in the network's input."""
        return []

    @cached_property
    def _scale(self) -> tuple[Array, Array]:
        shape = (-1,) + (1,) * (len(self.shape) - 1)
        return np.reshape(self.mean, shape), np.reshape(self.std, shape)
