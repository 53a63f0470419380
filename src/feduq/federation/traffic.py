"""Counting the bytes of the tensors that pass between coordinator and workers."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from functools import cache
from typing import Any

from torch import Tensor

from feduq.federation.fixed_point import word_count
from feduq.federation.protocol import Setup, TrainReply, TrainRequest, Workers
from feduq.federation.queries import Query, Reply
from feduq.models.weight_layout import State


@dataclass(frozen=True)
class Cost:
    """The bytes that workers uploaded and downloaded for some work, and the time that it took."""

    bytes_up: int = 0
    bytes_down: int = 0
    seconds: float = 0.0

    def __add__(self, other: "Cost") -> "Cost":
        up, down = self.bytes_up + other.bytes_up, self.bytes_down + other.bytes_down
        return Cost(up, down, self.seconds + other.seconds)


class Metered(Workers):
    """A wrapper around the workers that counts the bytes of the requests and replies that it passes on."""

    def __init__(self, workers: Workers) -> None:
        self._workers, self._began = workers, time.perf_counter()
        self.up, self.down, self.roster = 0, 0, workers.roster

    def train(self, request: TrainRequest) -> Iterator[TrainReply]:
        nbytes = cache(lambda member: request.starts[member].nbytes)
        for reply in self._workers.train(request):
            down = sum(nbytes(assignment.member) for assignment in reply.assignments if not assignment.from_kept)
            variance = reply.variance.cpu().double() if self.roster and reply.variance is not None else reply.variance
            self._count(down, {"update": reply.update, "variance": variance}, bool(self.roster))
            yield reply

    def replies(self, query: Query[Reply], setup: Setup | None) -> Iterator[tuple[str, Reply]]:
        size = _nbytes(query)
        for name, reply in self._workers.replies(query, setup):
            self._count(size, reply, bool(self.roster) and not query.public)
            yield name, reply

    def _count(self, down: int, reply: Any, masked: bool) -> None:
        """Count one reply. A masked sum stands for a request to each of the roster, and its reply in 64-bit words."""
        senders = len(self.roster) if masked else 1
        self.down += senders * down
        self.up += senders * (8 * word_count(reply) if masked else _nbytes(reply))

    @property
    def cost(self) -> Cost:
        """The bytes and the time since the wrapper was made."""
        return Cost(self.up, self.down, time.perf_counter() - self._began)


def _nbytes(value: Any) -> int:
    """Return the bytes of all tensors in a value, which may nest dataclasses, dicts, lists and tuples."""
    if isinstance(value, Tensor | State):
        return value.nbytes
    value = [getattr(value, own.name) for own in fields(value)] if is_dataclass(value) else value
    if isinstance(value, dict):
        value = list(value.values())
    return sum(map(_nbytes, value)) if isinstance(value, list | tuple) else 0
