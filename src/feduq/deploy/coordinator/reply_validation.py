"""Checking a site's reply: its types, its keys, the shapes of its tensors, and the range of its values."""

from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor

from feduq.calibration.conformal import EDGES, Histogram
from feduq.data.limits import LIMITS
from feduq.errors import Refusal
from feduq.evaluation.metric_sums import row_count
from feduq.evaluation.run_sums import RunSums

_MOST_ROWS, _LONGEST_TEXT = 10 * LIMITS["rows"], 10_000


def check_reply(reply: Any, like: Any, finite: bool = True, where: str | int = "its top") -> None:
    """Refuse a reply that is not shaped `like` the example. None, and an empty dict, allow any shape.

    Whole numbers are counts, and so must not be negative, unless they stand in a list, as labels do.
    """
    if problem := _problem(reply, like, finite, where):
        raise Refusal(f"The message is malformed at {where!s:.40}: {problem}.")
    if not isinstance(reply, Histogram):
        examples = _parts(like)
        for name, part in _parts(reply).items():
            check_reply(part, examples.get(name), finite, name)
    if isinstance(reply, RunSums) and not row_count(reply.overall):
        raise Refusal("Its figures stand for no rows.")


def largest_size(like: Any) -> int:
    """Return the most bytes that the tensors of a reply shaped like this example can take."""
    if isinstance(like, Histogram):
        return 512 + 16 * like.groups * len(EDGES)
    return 512 + like.nbytes if isinstance(like, Tensor) else sum(map(largest_size, _parts(like).values()))


def _problem(reply: Any, like: Any, finite: bool, where: str | int) -> str | None:
    if like is not None and type(reply) is not type(like):
        return f"it is no {type(like).__name__}"
    if isinstance(reply, Histogram):
        return _histogram_problem(reply, like.groups, like.one)
    if isinstance(reply, Tensor):
        if (reply.shape, reply.dtype) != (like.shape, like.dtype):
            return f"it is {reply.dtype} of shape {list(reply.shape)}, not {like.dtype} of {list(like.shape)}"
        if finite and not reply.isfinite().all():
            return "it holds NaN or infinity"
        if where == "squared_errors" and (reply < 0).any():
            return "a sum of squares is negative"
        holds_counts = finite and not reply.is_floating_point()
        if holds_counts and ((reply < 0) | (reply > _MOST_ROWS * LIMITS["pixels"])).any():
            return "a count is out of range"
    if isinstance(reply, dict) and like and reply.keys() != like.keys():
        return f"it lacks or adds {min(reply.keys() ^ like.keys()):.40}"
    if isinstance(reply, dict) and any(len(key) > _LONGEST_TEXT for key in reply):
        return "a name is too long"
    if isinstance(reply, list) and len(reply) > max(LIMITS["classes"], LIMITS["categories"]):
        return "it lists too many labels or categories"
    if isinstance(reply, int) and not (isinstance(where, int) or 0 <= reply <= _MOST_ROWS):
        return "a count is out of range"
    return "a text is too long" if isinstance(reply, str) and len(reply) > _LONGEST_TEXT else None


def _histogram_problem(histogram: Histogram, groups: int, one: int) -> str | None:
    filled = histogram.filled
    if (
        filled.dtype != torch.int64
        or filled.ndim != 2
        or len(filled) != 2
        or (histogram.groups, histogram.one) != (groups, one)
    ):
        return "it is no histogram"
    if (filled < 0).any() or (filled[0] >= groups * len(EDGES)).any() or (filled[0].diff() <= 0).any():
        return "a bin or a count is out of range"
    return "it counts too many rows" if filled[1].double().sum() > _MOST_ROWS * one else None


def _parts(value: Any) -> dict[Any, Any]:
    """Return the items of a list, dataclass or dict by index or name. Any other value has none."""
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return vars(value) if is_dataclass(value) else value if isinstance(value, dict) else {}
