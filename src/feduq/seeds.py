"""Random streams that depend on what they are for, and never on what ran before them."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from hashlib import blake2b, shake_128

import numpy as np
import torch
from numpy.typing import NDArray


def derive(*parts: int | str) -> int:
    """Hash the parts into a 63-bit seed that is the same on every machine."""
    return int.from_bytes(blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def stream(*parts: int | str) -> np.random.Generator:
    """Return a numpy generator whose seed is derived from the parts."""
    return np.random.default_rng(derive(*parts))


def shuffled(count: int, *parts: int | str) -> NDArray[np.int64]:
    """Return a permutation of `range(count)` that depends only on the parts.

    Every assignment needs one, and for a few rows, making a generator costs more than hashing.
    """
    if count <= 256:
        return np.frombuffer(shake_128(repr(parts).encode()).digest(8 * count), "<u8").argsort()
    return torch.randperm(count, generator=torch.Generator().manual_seed(derive(*parts))).numpy()


@contextmanager
def seeded(*parts: int | str, device: torch.device | None = None) -> Iterator[Callable[..., None]]:
    """Seed the global generators for the block, and give the caller's states back afterwards.

    It yields a function that seeds them again from other parts, which costs less than another block.
    """
    generators = [torch.default_generator]
    if device is not None and device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index or 0])
    states = [generator.get_state() for generator in generators]
    python, numpy = random.getstate(), np.random.get_state(legacy=False)  # noqa: NPY002

    def reseed(*parts: int | str) -> None:
        seed = derive(*parts)
        for generator in generators:
            generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)  # noqa: NPY002

    reseed(*parts)
    try:
        yield reseed
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002
