"""Random numbers that no seed gives again, for the samples and the noise of differential privacy.

They are the key stream of AES-256 in counter mode, under a fresh key from the operating system for every call. That is
several times faster than the system's own generator, and lets other threads run meanwhile.
"""

import math
import secrets

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torch import Tensor

_BLOCK = 2**16  # numbers that are drawn at a time, so that they stay in the cache
_ZEROS = memoryview(bytes(8 * _BLOCK))
_BELOW_ONE = 1 - 2**-53


class _KeyStream:
    """Draws blocks of numbers under one fresh key."""

    def __init__(self) -> None:
        self._cipher = Cipher(algorithms.AES(secrets.token_bytes(32)), modes.CTR(bytes(16))).encryptor()
        self._words = np.empty(_BLOCK + 2, np.int64)  # the cipher wants room to spare

    def draw(self, count: int) -> Tensor:
        """Return up to `_BLOCK` uniform numbers in [1, 2), of 52 bits each. The next draw overwrites them."""
        self._cipher.update_into(_ZEROS[: 8 * count], self._words.view(np.uint8).data)
        fractions = torch.from_numpy(self._words[:count]).bitwise_and_(2**52 - 1)
        return fractions.bitwise_or_(1023 << 52).view(torch.float64)  # with the exponent of 1


def secret_uniform(count: int) -> Tensor:
    """Draw `count` uniform numbers in (0, 1), of 52 bits each, in float64."""
    stream, numbers = _KeyStream(), torch.empty(count, dtype=torch.float64)
    for part in numbers.split(_BLOCK):
        torch.sub(stream.draw(len(part)), _BELOW_ONE, out=part)
    return numbers


def add_secret_noise(values: Tensor, deviation: float) -> Tensor:
    """Add Gaussian noise to a contiguous tensor in place, and return it.

    The noise is drawn by the Box-Muller transform and added in float64. Only the sum is rounded.
    """
    stream = _KeyStream()
    for part in values.view(-1).split(_BLOCK):
        half = -(-len(part) // 2)
        first, second = stream.draw(2 * half).view(2, half)
        radius, angle = first.sub_(_BELOW_ONE).log_().neg_().sqrt_(), second.mul_(2 * math.pi)
        sums, rest, scale = part.cpu().double(), len(part) - half, deviation * math.sqrt(2)
        sums[:half].addcmul_(radius, angle.sin(), value=scale)
        sums[half:].addcmul_(radius[:rest], angle[:rest].cos_(), value=scale)
        part.copy_(sums)
    return values


def secret_normal(count: int) -> Tensor:
    """Draw `count` standard normal numbers in float64."""
    return add_secret_noise(torch.zeros(count, dtype=torch.float64), 1.0)
