"""A stand-in for a GPU: tensors that say they are on torch's meta device, and keep real values on the CPU.

As CUDA does, it refuses a kernel that mixes its tensors with the CPU's, other than numbers and indices.
"""

from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
META = torch.device("meta")
TAKE_INDICES = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class Elsewhere(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    has_float64 = True

    def __new__(cls, held):
        if held.dtype == torch.float64 and not cls.has_float64:
            raise TypeError("this device has no float64")
        geometry = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        tensor = torch.Tensor._make_wrapper_subclass(cls, held.shape, dtype=held.dtype, device=META, **geometry)
        tensor.held = held
        return tensor

    def __repr__(self):
        return f"Elsewhere({self.held})"

    @classmethod
    def __torch_dispatch__(cls, kernel, types, args=(), kwargs=None):
        return run(kernel, args, kwargs or {})


def run(kernel, args, kwargs):
    checked = [args[0], args[2:]] if kernel.overloadpacket in TAKE_INDICES else [args, kwargs]
    there = {id(t.held): t for t in tree_leaves([args, kwargs]) if isinstance(t, Elsewhere)}
    stray = [t for t in tree_leaves(checked) if isinstance(t, torch.Tensor) and t.is_cpu and t.ndim]
    if there and stray and kernel.overloadpacket is not aten.copy_:
        raise RuntimeError(f"{kernel} got tensors on two devices")
    moves = kwargs.get("device") == META if kwargs.get("device") else bool(there)
    if kernel.overloadpacket is aten.copy_:
        moves = isinstance(args[0], Elsewhere)
    args, kwargs = tree_map(lambda t: t.held if isinstance(t, Elsewhere) else t, (args, kwargs))
    result = kernel(*args, **kwargs | ({"device": "cpu"} if kwargs.get("device") else {}))

    def back(value):
        if not moves or not isinstance(value, torch.Tensor):
            return value
        return there[id(value)] if kernel._schema.is_mutable and id(value) in there else Elsewhere(value)

    return tree_map(back, result)


class Kernels(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        return run(kernel, args, kwargs or {})


class Lists(TorchFunctionMode):
    """Converts to and from Python's values, which torch does without a kernel."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        ours = bool(args) and isinstance(args[0], Elsewhere)
        if function is torch.Tensor.tolist and ours:
            return args[0].held.tolist()
        if function is torch.Tensor.new_tensor and ours:
            return Elsewhere(args[0].held.new_tensor(*args[1:], **kwargs))
        if function in (torch.tensor, torch.as_tensor) and str(kwargs.get("device")) == "meta":
            return function(*args, **kwargs | {"device": "cpu"}).to(META)
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and ours:
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = tuple(torch.as_tensor(at) if isinstance(at, list) or hasattr(at, "flags") else at for at in index)
            args = (args[0], index, *args[2:])
        return function(*args, **kwargs)


@contextmanager
def other_device(float64=True):
    """Inside the block, the device meta computes. Without `float64`, it lacks that type, as Apple's MPS does."""
    autocast = patch("torch.autocast", lambda *_, **__: nullcontext())  # meta has none
    with Lists(), Kernels(), autocast, patch.object(Elsewhere, "has_float64", float64):
        yield "meta"
