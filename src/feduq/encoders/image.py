"""The encoder for images: uint8 arrays of the shape N×H×W or N×H×W×C, and image files."""

from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from feduq.data.image_files import ImageFiles
from feduq.data.rows import Array, as_given
from feduq.data.torch_datasets import example_array
from feduq.encoders.encoder import Encoder


@dataclass(frozen=True)
class ImageEncoder(Encoder):
    """Encodes images. A network gets N×C×H×W, standardised or else from 0 to 1.

    They are stored as N×H×W×C: in bytes, or in floats on the same scale if any worker's files have deeper pixels.
    """

    kind: Literal["image"]

    gives_pixels = True

    @classmethod
    def of(cls, x: Any) -> Self | None:
        if isinstance(x, ImageFiles):
            return cls("image", x.shape, x.dtype)
        if (first := example_array(x)) is None or first.dtype != np.uint8 or first.ndim not in (3, 4):
            return None
        return cls("image", (first.shape[3] if first.ndim == 4 else 1, *first.shape[1:3]), "uint8")

    def __str__(self) -> str:
        return f"{self.dtype} images of {self.shape[1]}×{self.shape[2]}×{self.shape[0]}"

    def accepts(self, x: Any) -> bool:
        found = self.of(x)
        return found is not None and (found.shape == self.shape or (isinstance(x, ImageFiles) and self.channels <= 4))

    def store(self, x: Any) -> Tensor:
        pixels = (
            x.load(self.shape, self.dtype)
            if isinstance(x, ImageFiles)
            else np.ascontiguousarray(as_given(x), self.dtype)
        )
        return torch.from_numpy(pixels).view(len(x), *self.shape[1:], self.channels)

    def numbers(self, x: Any) -> Array:
        return self.store(x).numpy().reshape(-1, self.channels)

    def feed(self, stored: Tensor) -> Tensor:
        x = stored.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        if not self.mean:
            return x.div_(255)
        mean, std = (x.new_tensor(part) for part in self._scale)
        return x.sub_(mean).div_(std)

    def example_rows(self, rows: int, rng: np.random.Generator) -> Array:
        noise = rng.random((rows, *self.shape[1:], self.channels)) * rng.random((rows, 1, 1, 1))
        return (256 * noise).astype(np.uint8)

    def attack_step(self) -> Tensor:
        return super().attack_step() * (255 if self.std else 1)

    def clamp(self, inputs: Tensor) -> Tensor:
        black, white = (inputs.new_full((1, 1, 1, self.channels), value, dtype=torch.uint8) for value in (0, 255))
        return inputs.clamp(self.feed(black), self.feed(white))

    @property
    def suited_model(self) -> str | None:
        return "cnn" if min(self.shape[1:]) >= 16 else None
