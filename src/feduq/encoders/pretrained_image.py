"""The encoder for images that a pretrained backbone reads. They may have any size."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from feduq.data.image_files import ImageFiles
from feduq.data.rows import Array, as_given
from feduq.encoders.encoder import Encoder
from feduq.encoders.image import ImageEncoder
from feduq.errors import Refusal
from feduq.pretrained.backbone import Backbone
from feduq.pretrained.features import image_features
from feduq.pretrained.hugging_face import ImageModel


@dataclass(frozen=True)
class PretrainedImageEncoder(Encoder):
    """Gives a network the frozen backbone's features, scaled to a mean square of 1, or under `lora` the pixels."""

    kind: Literal["pretrained-image"]
    _: KW_ONLY
    backbone: Backbone
    side: int | None = None  # of the square that images are resized to, in place of the backbone's own sizing

    @classmethod
    def of(cls, x: Any) -> None:
        return None

    @classmethod
    def reading_with(cls, backbone: Backbone, side: int | None) -> Self:
        """Return the encoder for that backbone."""
        pixels = _image_model(backbone).pixels([Image.new("RGB", (32, 32))], side)
        shape, dtype = (tuple(pixels.shape[1:]), "uint8") if backbone.lora else ((backbone.width,), "float32")
        return cls("pretrained-image", shape, dtype, backbone=backbone, side=side)

    def __str__(self) -> str:
        return "images"

    def accepts(self, x: Any) -> bool:
        return (found := ImageEncoder.of(x)) is not None and found.channels <= 4

    def suits_relative_distance(self, classes: int) -> bool:
        return classes >= 8

    def store(self, x: Any) -> Tensor:
        if isinstance(x, ImageFiles):
            contents, image_at = x.contents(), x.in_colour
        else:
            pixels = np.ascontiguousarray(as_given(x))
            contents = (repr(own.shape).encode() + own.tobytes() for own in pixels)

            def image_at(place: int) -> Image.Image:
                own = pixels[place]
                return Image.fromarray(own[..., 0] if own.shape[2:] == (1,) else own).convert("RGB")

        if self.backbone.lora:
            return _image_model(self.backbone).pixels([*map(image_at, range(len(x)))], self.side)
        return image_features(self.backbone, contents, image_at, self.side) * math.sqrt(self.backbone.width)

    def numbers(self, x: Any) -> Array:
        raise NotImplementedError("a backbone brings its own scaling")

    def feed(self, stored: Tensor) -> Tensor:
        return stored.float()

    def example_rows(self, rows: int, rng: np.random.Generator) -> Array:
        return ImageEncoder("image", (3, 32, 32), "uint8").example_rows(rows, rng)

    def attack_step(self) -> Tensor:
        return torch.zeros(())

    def backbone_features(self, x: Tensor, module: Any) -> Tensor:
        model = _image_model(self.backbone)
        return model.features(model.inputs(x), module) * math.sqrt(self.backbone.width)

    @property
    def head_shape(self) -> tuple[int, ...]:
        return (self.backbone.width,)

    @property
    def pretrained(self) -> Backbone:
        return self.backbone


def _image_model(backbone: Backbone) -> ImageModel:
    if not isinstance(model := backbone.model, ImageModel):
        raise Refusal(f"The backbone {backbone.name:.100} is for text. Name the column that holds it with text.")
    return model
