"""Recording the kernels that a function launches on the CPU, and replaying them for later inputs of the same shapes.

A small training step spends most of its time in the module's Python, in vmap and in autograd. A replay has none of
these. It calls the same kernels in the same order, and so gives the same numbers.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

Draw = Callable[..., Tensor]
Function = Callable[..., Sequence[Tensor | None]]  # takes a `Draw`, and then tensors

_MOST_RECORDINGS = 1024
_UNREPLAYABLE = {torch.Tag.inplace_view, torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Replayed:
    """Calls a function, and replays its kernels whenever its tensors have shapes and strides that it has seen.

    What the function does must depend on nothing but its tensors, torch's generator, and the tensors that `draw` gives
    it. Tensors that share memory must always lie the same distance apart. A function that reads a value into Python, or
    changes a tensor that it was not given, is called every time.
    """

    def __init__(self, function: Function) -> None:
        self._function = function
        self._recordings: dict[tuple[Any, ...], Function] = {}

    def __call__(self, draw: Draw, *tensors: Tensor) -> Sequence[Tensor | None]:
        key = (*map(Tensor.size, tensors), *map(Tensor.stride, tensors))
        if recording := self._recordings.get(key):
            return recording(draw, *tensors)
        if len(self._recordings) == _MOST_RECORDINGS:
            del self._recordings[next(iter(self._recordings))]
        with _Recorder(draw, tensors) as recorder:
            results = self._function(recorder.draw, *tensors)
        self._recordings[key] = recorder.finish(results) or self._function
        return results


class _Recorder(TorchDispatchMode):
    """A torch mode that writes each kernel's call as a line of Python.

    A tensor is known by its memory, and is found again as one strided view of the tensor that brought that memory. So a
    chain of views takes one line at most. Memory that neither came in nor was made by a kernel holds a constant.
    """

    def __init__(self, draw: Draw, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._draw, self._replayable = draw, True
        self._lines: list[str] = []
        self._constants: dict[str, Any] = {"without_autograd": torch._C._AutoDispatchBelowADInplaceOrView}
        self._owners: dict[int, tuple[str, Tensor]] = {}  # by memory; holding the tensor keeps that from being reused
        self._views: dict[tuple[Any, ...], str] = {}
        self._count = 0
        self._inputs = [self._new_name(tensor) for tensor in inputs]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # to skip it, torch would import it, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if self._replayable and not self._record(func, args, kwargs, result):
            self._replayable = False
        return result

    def draw(self, *args: Any) -> Tensor:
        """Call the caller's `draw`, as every replay will."""
        replayable, self._replayable = self._replayable, False  # its own kernels get no lines
        result, self._replayable = self._draw(*args), replayable
        arguments = self._expression(args)
        self._lines.append(f"{self._new_name(result)} = draw(*{arguments})")
        return result

    def finish(self, results: Sequence[Tensor | None]) -> Function | None:
        """Return a function that replays the lines and gives those results, or None if they cannot be replayed."""
        if not self._replayable:
            return None
        returned = self._expression(results)
        lines = (*self._lines, f"return {returned}")
        exec(_compiled(", ".join(self._inputs), lines), self._constants)
        return self._constants["replay"] if self._replayable else None

    def _record(self, kernel: Any, args: Any, kwargs: dict[str, Any], result: Any) -> bool:
        """Write the line for one call, and return whether it can be replayed."""
        several = isinstance(result, tuple | list)
        outputs = list(result) if several else [result]
        inputs = list(_tensors([*args, *kwargs.values()]))
        made = [output for output in outputs if output is not None]
        if not all(isinstance(t, Tensor) and t.layout == torch.strided for t in made + inputs):
            return False
        by_position = kernel is torch.ops.aten.index.Tensor and all(t.element_size() > 1 for t in inputs[1:])
        if _is_unreplayable(kernel) and not by_position:
            return False
        written = list(_tensors(args[at] if at < len(args) else kwargs.get(name) for at, name in _written(kernel)))
        if any(_memory(tensor) not in self._owners for tensor in written):
            return False
        if made and not written and set(map(_memory, made)) <= set(map(_memory, inputs)):
            return True
        arguments = [*map(self._expression, args), *(f"{k}={self._expression(v)}" for k, v in kwargs.items())]
        targets = "".join(self._new_name(output) + "," * several for output in outputs)
        self._lines.append(f"{targets} = {self._expression(kernel._op)}({', '.join(arguments)})")
        return True

    def _new_name(self, tensor: Tensor | None) -> str:
        """Return a new variable for a tensor. The first tensor in some memory stands for all that share it."""
        self._count += 1
        if tensor is not None:
            self._owners.setdefault(_memory(tensor), (f"t{self._count}", tensor))
        return f"t{self._count}"

    def _expression(self, value: Any) -> str:
        """Return the Python that gives this value in a replay."""
        if isinstance(value, list | tuple) and any(isinstance(item, Tensor) for item in value):
            return f"[{', '.join(map(self._expression, value))}]"
        if not isinstance(value, Tensor) or _memory(value) not in self._owners:
            name = f"c{len(self._constants)}"
            self._constants[name] = value.detach() if isinstance(value, Tensor) and value.requires_grad else value
            return name
        name, owner = self._owners[_memory(value)]
        self._replayable &= value.dtype == owner.dtype and not (value.is_conj() or value.is_neg())
        shift = int(value.storage_offset() - owner.storage_offset())
        if (value.shape, value.stride(), shift) == (owner.shape, owner.stride(), 0):
            return name
        if (view := (name, tuple(value.shape), value.stride(), shift)) not in self._views:
            self._views[view] = self._new_name(None)
            offset = f", {name}.storage_offset() + {shift}" if shift else ""
            self._lines.append(f"{self._views[view]} = {name}.as_strided(*{self._expression(view[1:3])}{offset})")
        return self._views[view]


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    """Yield the tensors among a kernel's arguments, some of which are lists."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


@cache
def _is_unreplayable(kernel: Any) -> bool:
    return bool(_UNREPLAYABLE.intersection(kernel.tags))


@cache
def _written(kernel: Any) -> list[tuple[int, str]]:
    """Return the place and the name of each argument that the kernel changes."""
    return [(at, own.name) for at, own in enumerate(kernel._schema.arguments) if own.is_write]


@lru_cache(64)
def _compiled(inputs: str, lines: tuple[str, ...]) -> Any:
    """Compile a recording. Its numbers are among the constants, so recordings of other shapes share the source.

    Each tensor is dropped after its last use, so that the next finds its memory still in the cache.
    """
    last_uses = {name: at for at, line in enumerate(lines) for name in re.findall(r"\bt\d+\b", line)}
    dropped: list[list[str]] = [[] for _ in lines]
    for name, at in last_uses.items():
        dropped[at].append(name)
    body = (f"{line}; del {', '.join(names)}" if names else line for line, names in zip(lines, dropped, strict=True))
    return compile("\n  ".join([f"def replay(draw, {inputs}):\n with without_autograd():", *body]), "<replay>", "exec")
