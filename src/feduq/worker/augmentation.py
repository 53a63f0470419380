"""Random crops, flips and cutouts for a whole batch of images at once, on its device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from feduq.data.rows import Array
from feduq.errors import FeduqError
from feduq.schema.schema import Schema
from feduq.seeds import stream


def check_augment(augment: Sequence[str], schema: Schema) -> None:
    """Raise an error if the rows are not channels-first images, or are too small for a crop or cutout."""
    shape = schema.encoder.shape
    if schema.encoder.pretrained and not schema.encoder.pretrained.lora:
        raise FeduqError(
            "A frozen backbone reads each row once, so augment cannot change it. Leave it out, or set lora."
        )
    if len(shape) != 3:
        raise FeduqError("augment changes images: image files, uint8 arrays, or float arrays of the shape N×C×H×W.")
    if not schema.encoder.gives_pixels and shape[2] <= 4 < shape[0]:
        raise FeduqError(
            f"augment needs the channels of a float array first, but its rows have the shape {shape}. "
            "Pass x.transpose(0, 3, 1, 2), or the images as uint8."
        )
    for kind, size in _pixels_by_kind(augment).items():
        if size >= max(shape[1:]):
            raise FeduqError(f"{kind}:{size} must be smaller than the images, which are {shape[1]}×{shape[2]}.")


def draw_moves(rows: int, *key: int | str) -> Array:
    """Draw the random numbers that decide each row's augmentation, as [rows, 5] in [0, 1).

    The columns are the shift down, the shift across, the flip, and the two coordinates of the cutout's centre.
    """
    return stream(*key).random((rows, 5), np.float32)


def augmented(x: Tensor, moves: Array, augment: Sequence[str]) -> Tensor:
    """Return the images x [N, C, H, W] cropped, flipped and cut out as `moves` [N, 5] decides.

    `augment` may hold flip, crop and cutout, the last two with or without a size in pixels, as in crop:4.
    """
    pixels = _pixels_by_kind(augment)
    draws, side = torch.from_numpy(moves).to(x.device), min(x.shape[2:])
    inside = []
    for axis in (0, 1):
        length = x.shape[2 + axis]
        source = places = torch.arange(length, device=x.device).expand(len(x), -1)
        if "crop" in pixels:
            reach = min(pixels["crop"] or max(1, side // 8), length - 1)
            shifted = places + (draws[:, axis, None] * (2 * reach + 1)).long() - reach
            source = length - 1 - (length - 1 - shifted.abs()).abs()  # mirrored at the edges
        if "flip" in pixels and axis == 1:
            source = torch.where(draws[:, 2, None] < 0.5, source.flip(1), source)
        if source is not places:
            x = x.gather(2 + axis, source[:, None].unsqueeze(3 - axis).expand_as(x))
        if "cutout" in pixels:
            size = pixels["cutout"] or max(1, 3 * side // 8)
            first = (draws[:, 3 + axis, None] * length).long() - size // 2
            inside.append((first <= places) & (places < first + size))
    return x.masked_fill((inside[0][:, :, None] & inside[1][:, None, :])[:, None], 0) if inside else x


def _pixels_by_kind(augment: Sequence[str]) -> dict[str, int]:
    """Return the size in pixels of each kind of augmentation, which is 0 where none is given."""
    return {kind: int(size or 0) for kind, _, size in (step.partition(":") for step in augment)}
