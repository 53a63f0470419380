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


def secret_uniform(count: int) -> Tensor:
    """Draw `count` uniform numbers in (0, 1), of 52 bits each, in float64."""
    words = np.empty(count + 2, np.int64)  # the cipher wants a block to spare
    cipher = Cipher(algorithms.AES(secrets.token_bytes(32)), modes.CTR(bytes(16)))
    cipher.encryptor().update_into(bytes(8 * count), words.view(np.uint8).data)
    # With the exponent of 1, the bits are a number in [1, 2).
    bits = torch.from_numpy(words[:count]).bitwise_and_(2**52 - 1).bitwise_or_(1023 << 52)
    return bits.view(torch.float64).sub_(1 - 2**-53)


def add_secret_noise(values: Tensor, deviation: float) -> Tensor:
    """Add Gaussian noise to a contiguous tensor in place, and return it.

    The noise is drawn by the Box-Muller transform and added in float64. Only the sum is rounded.
    """
    for part in values.view(-1).split(_BLOCK):
        half = -(-len(part) // 2)
        first, second = secret_uniform(2 * half).view(2, half)
        radius, angle = first.log_().neg_().sqrt_(), second.mul_(2 * math.pi)
        sums, rest, scale = part.cpu().double(), len(part) - half, deviation * math.sqrt(2)
        sums[:half].addcmul_(radius, angle.sin(), value=scale)
        sums[half:].addcmul_(radius[:rest], angle[:rest].cos_(), value=scale)
        part.copy_(sums)
    return values


def secret_normal(count: int) -> Tensor:
    """Draw `count` standard normal numbers in float64."""
    return add_secret_noise(torch.zeros(count, dtype=torch.float64), 1.0)
