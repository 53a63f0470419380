"""Finding out whether a module is pure: its forward pass neither changes nor depends on state that Python holds.

Only then may its kernels be replayed without its Python, or its copies run in several threads. A trial could not show
that, since a counter may matter only after a thousand steps. So the user's code is read, and any doubt means no.
"""

import builtins
import dis
from collections.abc import Iterator
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

_KNOWN_PACKAGES = ("torch", "feduq", "math")
_CONSTANTS = (type(None), int, float, str, Tensor, torch.dtype, torch.device)
_BUILTINS = (len, range, zip, enumerate, reversed, super, isinstance, sum, min, max, abs, int, float, list, tuple)
_WRITES = ("STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME")


def is_pure(module: nn.Module) -> bool:
    """Return whether the user's code in a module reaches only constants, layers and torch, and assigns only locals."""
    attributes: dict[str, list[Any]] = {}
    pending: list[Any] = []
    for layer in module.modules():
        if isinstance(layer, torch.jit.ScriptModule):
            return False
        classes = [own for own in type(layer).__mro__[:-1] if not _is_known(own)]
        for name, value in (item for holder in (layer, *classes) for item in vars(holder).items()):
            attributes.setdefault(name, []).append(value)
            if callable(value) and (name in vars(layer) or _is_called_by_torch(name, layer)):
                pending.append(value)
        for hooks in (layer._forward_pre_hooks, layer._forward_hooks, layer._backward_pre_hooks, layer._backward_hooks):
            pending += hooks.values()
    read: set[FunctionType] = set()
    while pending:
        value = pending.pop()
        if isinstance(value, tuple):
            pending += value
        elif isinstance(value, FunctionType) and not _is_known(value):
            if value not in read:
                read.add(value)
                if _assigns_outside(value):
                    return False
                pending += _reached(value, attributes)
        elif not _is_constant(value):
            return False
    return True


def _is_called_by_torch(method: str, layer: nn.Module) -> bool:
    """Return whether a pass may call the user's method of that name, even if none of the user's code does."""
    overrides = any(method in vars(base) for base in type(layer).__mro__ if _is_known(base))
    return method == "forward" or (overrides and method.startswith("_") and method != "__init__")


def _is_known(value: Any) -> bool:
    """Return whether a function, class or Python module belongs to a package whose code keeps no such state."""
    if not isinstance(value, FunctionType | BuiltinFunctionType | type | ModuleType):
        return False
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return str(name).partition(".")[0] in _KNOWN_PACKAGES


def _is_constant(value: Any) -> bool:
    if isinstance(value, type) and issubclass(value, nn.Module | Exception):  # as `super()` and `raise` need them
        return True
    return isinstance(value, _CONSTANTS) or _is_known(value) or any(value is own for own in _BUILTINS)


def _assigns_outside(function: FunctionType) -> bool:
    """Return whether the function assigns to an attribute, a global, or a variable of an enclosing function."""
    return any(
        step.opname in _WRITES
        or step.argval in ("__dict__", "__setattr__")
        or (step.opname == "STORE_DEREF" and step.argval in function.__code__.co_freevars)
        for step in _instructions(function.__code__)
    )


def _reached(function: FunctionType, attributes: dict[str, list[Any]]) -> Iterator[Any]:
    """Yield the values that the function can name: its defaults, closure and globals, and the layers' attributes."""
    yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    yield from (cell.cell_contents for cell in function.__closure__ or () if cell != CellType())  # or never assigned
    for step in _instructions(function.__code__):
        if step.opname == "LOAD_GLOBAL":
            yield function.__globals__.get(step.argval, getattr(builtins, step.argval, None))
        elif step.opcode in dis.hasname:
            yield from attributes.get(step.argval, ())


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of some code, with those of the functions and comprehensions in it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
