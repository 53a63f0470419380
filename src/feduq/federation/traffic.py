"""Counting the bytes of the tensors that pass between coordinator and workers."""

from collections.abc import Iterator
from dataclasses import dataclass, is_dataclass
from typing import Any

from torch import Tensor

from feduq.federation.protocol import MeasureRequest, Statistic, TrainReply, TrainRequest, Workers
from feduq.models.weight_layout import State


@dataclass(frozen=True)
class Cost:
    bytes_up: int = 0
    bytes_down: int = 0
    seconds: float = 0.0

    def __add__(self, other: "Cost") -> "Cost":
        up, down = self.bytes_up + other.bytes_up, self.bytes_down + other.bytes_down
        return Cost(up, down, self.seconds + other.seconds)


class Metered:
    """Workers that count what they pass on."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self.up = self.down = 0

    def train(self, request: TrainRequest) -> Iterator[TrainReply]:
        sizes = {member: state.nbytes for member, state in request.starts.items()}
        for reply in self._workers.train(request):
            self.down += sum(sizes[assignment.member] for assignment in reply.assignments if not assignment.from_kept)
            self.up += _nbytes([reply.state, reply.variance])
            yield reply

    def measure(self, request: MeasureRequest) -> Iterator[tuple[str, Statistic]]:
        size = _nbytes(request.arguments)
        for name, statistic in self._workers.measure(request):
            self.down += size
            self.up += _nbytes(statistic)
            yield name, statistic


def _nbytes(value: Any) -> int:
    if isinstance(value, Tensor | State):
        return value.nbytes
    value = vars(value) if is_dataclass(value) else value
    if isinstance(value, dict):
        value = list(value.values())
    return sum(map(_nbytes, value)) if isinstance(value, list) else 0
