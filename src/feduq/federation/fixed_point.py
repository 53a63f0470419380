"""Writing a reply as 64-bit words whose sum, modulo 2⁶⁴, is the sum of the replies.

An example of the reply decides which numbers are written and how, so the number of words tells nothing of the rows.

| The example's dtype | Words for a number | Step | A worker's largest value |
|---|---|---|---|
| integers | 1 | 1 | 2⁶³ / workers |
| float32 | 1 | 2⁻³⁰ | 2³³ / workers |
| float64 | 6 | 2⁻¹⁴⁴ | 2¹⁴⁴ |
| float64, in a tensor of more than 2¹⁴ | 2 | 2⁻⁴⁸ | 2⁴⁸ |
"""

from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from feduq.calibration.conformal import EDGES, Histogram
from feduq.errors import FeduqError

T = TypeVar("T")

_LIMB = 48  # bits of a float64 in each word. The others take the carries.
MOST_WORKERS = 2 ** (63 - _LIMB)


class Overflow(FeduqError):
    """Raised for a value that is not finite, or so large that the sum could wrap around. The message names it."""


class _Format(NamedTuple):
    limbs: int
    step: float


def to_words(value: T, like: T, workers: int) -> Tensor:
    """Return one worker's reply as words. `like` is the example, and `workers` the number of replies in the sum."""
    words = [torch.zeros(0, dtype=torch.int64)]

    def write(where: str, example: Tensor, numbers: Tensor) -> Tensor:
        if numbers.shape != example.shape:
            raise FeduqError(f"{where} has the shape {list(numbers.shape)}, and not {list(example.shape)}.")
        limbs, step = _format(example)
        numbers = numbers.detach().cpu().flatten()
        bound = step * (2.0**63 / workers if limbs == 1 else 2.0 ** (_LIMB * limbs))
        if len(numbers) and not (largest := float(numbers.abs().max())) < bound:
            raise Overflow(f"{where} holds {largest:g}, and a masked sum takes only sizes below {bound:.3g}.")
        if not example.is_floating_point():
            words.append(numbers.long())
            return example
        rest = numbers.double() / step
        for limb in range(limbs - 1, 0, -1):  # each of these steps is exact
            digits = (rest / 2.0 ** (_LIMB * limb)).trunc_()
            rest = rest - digits * 2.0 ** (_LIMB * limb)
            words.append(digits.long())
        words.append(rest.round_().long())
        return example

    _each_tensor(write, "the reply", like, value)
    return torch.cat(words)


def from_words(words: Tensor, like: T) -> T:
    """Return the reply that a sum of `to_words` stands for."""
    used = 0

    def read(where: str, example: Tensor, _: Tensor) -> Tensor:
        nonlocal used
        limbs, step = _format(example)
        digits = words[used : used + limbs * example.numel()].view(limbs, *example.shape)
        used += digits.numel()
        if not example.is_floating_point():
            return digits[0].to(example)
        total = digits[0].double()
        for limb in digits[1:]:
            total = total * 2.0**_LIMB + limb
        return (total * step).to(example)

    result: T = _each_tensor(read, "", like, like)
    return result


def word_count(like: Any) -> int:
    """Return the number of words that a reply like this example takes."""
    counts = []

    def count(where: str, example: Tensor, _: Tensor) -> Tensor:
        counts.append(_format(example).limbs * example.numel())
        return example

    _each_tensor(count, "", like, like)
    return sum(counts)


def _format(example: Tensor) -> _Format:
    if example.dtype != torch.float64:
        return _Format(1, 2.0**-30 if example.is_floating_point() else 1.0)
    # Small sums may be of raw values, such as the squares of time stamps. Large ones are of a network's features.
    limbs = 6 if example.numel() <= 2**14 else 2
    return _Format(limbs, 2.0 ** (-_LIMB * limbs // 2))


def _each_tensor(change: Callable[[str, Tensor, Tensor], Tensor], where: str, like: Any, value: Any) -> Any:
    """Copy the example, with `change(name, its numbers, the value's numbers)` in place of each of its numbers."""
    if isinstance(like, Tensor):
        return change(where, like, value)
    if isinstance(like, int | float):
        dtype = torch.int64 if isinstance(like, int) else torch.float64
        return change(where, torch.tensor(like, dtype=dtype), torch.tensor(value, dtype=dtype)).item()
    if isinstance(like, Histogram):  # the bins that are filled would tell the scores
        empty = like.filled.new_zeros(like.groups * len(EDGES))
        counts = change(where, empty, empty.index_put((value.filled[0],), value.filled[1]))
        return Histogram(torch.stack([bins := counts.nonzero()[:, 0], counts[bins]]), like.groups, like.one)
    if is_dataclass(like):
        return like.__class__(**_each_tensor(change, where, vars(like), vars(value)))
    if isinstance(like, dict):
        return {key: _each_tensor(change, f"{key} of {where}", part, value[key]) for key, part in like.items()}
    if like is None:
        return None
    raise TypeError(f"{where} is a {type(like).__name__}, which cannot be summed.")
