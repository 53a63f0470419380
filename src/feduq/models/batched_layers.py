"""The common layers for W networks side by side, as single kernels that are faster than vmap's own.

Every tensor here has the networks first, [W, ...], whatever its order in memory. Images come out as
[rows, W, channels, height, width], which in memory is one channels-last image of W × channels channels.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply weight [W, out, in] and bias [W, out] to x [W, ..., in], giving [W, ..., out]."""
    flat = x if x.ndim == 3 else x.reshape(len(x), -1, x.shape[-1])
    y = torch.bmm(flat, weight.mT) if bias is None else torch.baddbmm(bias.unsqueeze(1), flat, weight.mT)
    return y if x.ndim == 3 else _alias(y, (*x.shape[:-1], -1))


def embedding(x: Tensor, weight: Tensor, padding: int | None) -> Tensor:
    """Look the indices x [W, ...] up in weight [W, entries, size]. The entry `padding` gets no gradient."""
    index = x.reshape(len(x), -1, 1).long()
    y = weight.gather(1, index.expand(-1, -1, weight.shape[2]))
    if padding is not None:
        y = torch.where(index == padding % weight.shape[1], y.detach(), y)
    return _alias(y, (*x.shape, -1))


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """Convolve x [W, rows, channels, height, width] with each network's weights, as one grouped convolution."""
    y = F.conv2d(_merged(x), weight.flatten(0, 1), _flat(bias), stride, padding, dilation, groups * len(x))
    return _split(y, len(x))


def channelwise(function: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Apply pooling, or any function that treats each channel of an image by itself, to all networks at once."""
    y = function(_merged(x), *args, **kwargs)
    if y.requires_grad:  # after a flatten the gradient comes back in another order, and the kernel would follow it
        y.register_hook(lambda gradient: gradient.contiguous(memory_format=torch.channels_last))
    return _split(y, len(x))


def batch_norm(
    x: Tensor, mean: Tensor | None, variance: Tensor | None, weight: Tensor | None, bias: Tensor | None, **options: Any
) -> Tensor:
    """Apply BatchNorm to x [W, rows, channels, ...], giving [rows, W, channels, ...].

    In training, the running statistics are updated in place.
    """
    if options["training"]:  # a view, since the update must reach the tensors that were passed
        mean, variance = (None if t is None else t.view(-1) for t in (mean, variance))
    return _split(F.batch_norm(_merged(x), _flat(mean), _flat(variance), _flat(weight), _flat(bias), **options), len(x))


def group_norm(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """Apply GroupNorm to x [W, rows, channels, ...], giving [rows, W, channels, ...]."""
    return _split(F.group_norm(_merged(x), groups * len(x), _flat(weight), _flat(bias), eps), len(x))


def padded_batch_norm(
    x: Tensor,
    mean: Tensor | None,
    variance: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    real: Tensor,
    momentum: float,
    eps: float,
) -> Tensor:
    """Apply BatchNorm in training mode, with statistics over only the rows that `real` [W, rows] marks with 1."""
    kind, x = x.dtype, x.transpose(0, 1).float()  # [rows, W, channels, ...]
    spread = (1,) * (x.ndim - 3)
    count = real.sum(1, keepdim=True) * x[0, 0, 0].numel()  # [W, 1]

    def average(values: Tensor) -> Tensor:
        per_row = values.sum(tuple(range(3, x.ndim))) if spread else values
        return (per_row * real.T.unsqueeze(2)).sum(0) / count

    def along(values: Tensor) -> Tensor:
        return values.view(*values.shape, *spread)

    centre = average(x)
    centred = x - along(centre)
    square = average(centred.square())
    if mean is not None and variance is not None:
        mean.lerp_(centre.detach(), momentum)
        variance.lerp_(square.detach() * count / (count - 1), momentum)
    scale = (square + eps).rsqrt()
    y = centred * along(scale if weight is None else scale * weight)
    return (y if bias is None else y + along(bias)).to(kind)


def _flat(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.flatten()


def _merged(x: Tensor) -> Tensor:
    """Turn [W, rows, channels, ...] into [rows, W × channels, ...]. Images are made channels-last."""
    if x.ndim != 5:
        return x.transpose(0, 1).flatten(1, 2)
    return x.permute(1, 3, 4, 0, 2).flatten(3).contiguous().permute(0, 3, 1, 2)


def _split(y: Tensor, networks: int) -> Tensor:
    """Turn [rows, W × channels, ...] into [rows, W, channels, ...]."""
    return _alias(y, (len(y), networks, -1, *y.shape[2:]))


def _alias(y: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Reshape to a view that autograd takes for a tensor of its own.

    After a true view, an in-place ReLU costs several copies.
    """
    return torch.ops.aten._unsafe_view.default(y, shape)
