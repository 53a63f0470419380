"""The encoded rows of all workers in one process, side by side so that one lookup gathers a step's batches."""

from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from feduq.data.rows import Index, Rows, joined
from feduq.data.schema import Schema


class Pool:
    def __init__(self, holdings: Mapping[str, Rows], schema: Schema, device: torch.device) -> None:
        self._schema, self._device = schema, device
        self.training: dict[str, Index] = {}  # each worker's places in the pool
        first = next(iter(holdings.values()))
        sample = schema.store(first.x[:1])
        self._x = sample.new_empty((sum(map(len, holdings.values())), *sample.shape[1:]), device=device)
        start = 0
        for name, rows in holdings.items():
            schema.check(rows)
            self._x[start : start + len(rows)] = schema.store(rows.x)
            self.training[name] = np.arange(start, start + len(rows))
            start += len(rows)
        self._y = schema.targets(joined([rows.labels for rows in holdings.values()])).to(device)

    @cached_property
    def all_training(self) -> Index:
        return np.concatenate(list(self.training.values()))

    def batch(self, places: Index) -> tuple[Tensor, Tensor]:
        """The network's input and the targets."""
        index = torch.from_numpy(places).to(self._device)
        return self._schema.feed(self._x.index_select(0, index)), self._y.index_select(0, index)

    def batches(self, places: Index, most: int) -> Iterator[tuple[Tensor, Tensor]]:
        """In batches of even size."""
        if len(places):
            for part in np.array_split(places, -(-len(places) // most)):
                yield self.batch(part)
