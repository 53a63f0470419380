"""Dropout masks for networks that train side by side, each from a stream of its own."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor


class DropoutStreams:
    """Draws each network's masks from its own seed, so that they do not depend on its neighbours.

    Sixteen bits an element are also several times faster than torch's Bernoulli draws.
    """

    def __init__(self, seeds: Sequence[int]) -> None:
        self._seeds = seeds

    def __call__(self, networks: int, count: int, p: float) -> Tensor:
        """Return the next masks of the first `networks`, as uint8 [networks, count]. A share `p` of them is 0."""
        words = -(-count // 4)
        bits = np.empty((networks, words), np.uint64)
        for row, source in zip(bits, self._sources, strict=False):
            row[:] = source.random_raw(words)
            source.advance(2**40 - words)  # the next mask starts at a place that padding cannot move
        return torch.from_numpy((bits.view(np.uint16)[:, :count] >= int(p * 2**16)).view(np.uint8))

    @cached_property
    def _sources(self) -> list[np.random.PCG64]:
        return [np.random.PCG64(seed) for seed in self._seeds]
