"""Finding out whether a module is pure: its forward pass neither changes nor depends on changing state in Python.

Only then may its kernels be replayed without its Python, or its copies run in several threads. There are two rules.
1. All that the user's code can name is a constant, a layer, or a function without state. Any doubt means no.
2. So its only state is what those names are bound to, and that must not change: neither in a trial pass, nor later.
"""

import builtins
import inspect
import operator
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from feduq.seeds import seeded

_KNOWN = re.compile(r"(torch|feduq)(\..*)?|math|numpy")  # not numpy.random
_CONSTANTS = (type(None), int, float, str, np.number, torch.dtype, torch.device)
_BUILTINS = (len, range, zip, enumerate, reversed, super, isinstance, sum, min, max, abs, int, float, list, tuple)
# These reach a generator, a file, a tensor's memory or Python's own tables, and a recording would not see it.
_HIDDEN_STATE = re.compile(r"__\w+__|.*seed.*|.*rng.*|Generator|load.*|save.*|from_?file|numpy|tolist|import")


def is_pure(module: nn.Module, x: Tensor) -> bool:
    """Return whether a module follows both rules. It takes a training pass on the rows `x`, so give it a copy."""
    bindings = Bindings(module.train())
    if not bindings.unchanged():
        return False
    versions = [tensor._version for tensor in bindings.tensors]
    with suppress(Exception), seeded(0, device=x.device):  # the engines report what is wrong with a pass
        if bindings.functions:
            module(x)
        return bindings.unchanged() and versions == [tensor._version for tensor in bindings.tensors]
    return False


class Bindings:
    """Watches the attributes, globals and closures that the user's code in a module can name.

    A trial takes only one path through the code. So ask `unchanged` before each replay, which takes microseconds.
    """

    def __init__(self, module: nn.Module) -> None:
        layers = list(module.modules())
        self.functions: set[FunctionType] = set()  # the user's
        self.tensors: list[Tensor] = []  # that are neither weights nor buffers
        self._classes = {own for layer in layers for own in type(layer).__mro__[:-1] if not _is_known(own)}
        self._attributes: list[Mapping[str, Any]] = [*map(vars, [*layers, *self._classes])]
        self._whole = [*self._attributes, *(layer._modules for layer in layers)]
        self._named: list[tuple[Mapping[str, Any], str]] = []
        self._cells: list[CellType] = []
        self._libraries: list[ModuleType] = []  # grows while it is read below
        scripted = any(isinstance(layer, torch.jit.ScriptModule) for layer in layers)
        self._holds = not scripted and all(self._admit(own) for layer in layers for own in self._called_by_torch(layer))
        names = {name for function in self.functions for name in _names(function.__code__)}
        self._holds = self._holds and all(self._admit_named(vars(library), names) for library in self._libraries)
        self._first = self._values()

    def unchanged(self) -> bool:
        """Return whether the first rule holds, and each name has had the same value whenever this was asked."""
        if self._holds and self.functions:
            now = self._values()
            self._holds = len(now) == len(self._first) and all(map(operator.is_, now, self._first))
        return self._holds

    def _values(self) -> list[Any]:
        return [
            *chain.from_iterable(holder.values() for holder in self._whole),
            *(holder.get(name) for holder, name in self._named),
            *map(_content, self._cells),
        ]

    def _called_by_torch(self, layer: nn.Module) -> Iterator[Any]:
        """Yield the layer's hooks, the functions that it holds, and the user's methods that a pass may call."""
        for name, value in (*vars(layer).items(), *vars(nn.modules.module).items()):
            if name.endswith(("ward_hooks", "ward_pre_hooks")):
                yield from value.values()
        yield from filter(callable, vars(layer).values())
        for own in self._classes.intersection(type(layer).__mro__):
            for name, value in vars(own).items():
                inherited = any(hasattr(base, name) for base in own.__mro__ if _is_known(base))
                if callable(value) and inherited and (name == "forward" or (name[0] == "_" and name != "__init__")):
                    yield value

    def _admit(self, value: Any) -> bool:
        """Return whether a value follows the first rule, and watch what it holds."""
        if isinstance(value, tuple):
            return all(map(self._admit, value))
        if isinstance(value, ModuleType):
            self._libraries += [] if value in self._libraries else [value]
            return bool(_KNOWN.fullmatch(value.__name__))
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return type(value) is Tensor and not vars(value)
        if isinstance(value, FunctionType):
            return value in self.functions or _is_known(value) or self._admit_function(value)
        if isinstance(value, type) and (value in self._classes or issubclass(value, Exception)):
            return value in self._classes or value.__module__ == "builtins"
        return isinstance(value, _CONSTANTS) or _is_known(value) or any(value is own for own in _BUILTINS)

    def _admit_named(self, holder: Mapping[str, Any], names: set[str]) -> bool:
        found = [name for name in names if name in holder]
        self._named += [(holder, name) for name in found]
        return all(self._admit(holder[name]) for name in found)

    def _admit_function(self, function: FunctionType) -> bool:
        self.functions.add(function)
        names, cells = _names(function.__code__), function.__closure__ or ()
        bare = _bare(function.__code__, names)
        unbound = bare - function.__globals__.keys()  # builtins, what it imports, and globals that it has yet to assign
        if any(map(_HIDDEN_STATE.fullmatch, names | bare)) or not unbound.isdisjoint(sys.modules):
            return False
        self._whole.append(vars(function))
        self._named += [(function.__globals__, name) for name in unbound]
        self._cells += cells
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        places = [(function.__globals__, bare), (vars(builtins), unbound), *((own, names) for own in self._attributes)]
        held = (*map(_content, cells), *defaults, *vars(function).values())
        return self._admit(held) and all(self._admit_named(*place) for place in places)


def _is_known(value: Any) -> bool:
    """Return whether a function or class is one of a library, and keeps no state."""
    if isinstance(value, np.ufunc):
        return vars(np).get(value.__name__) is value
    if not (inspect.isroutine(value) or isinstance(value, type)) or inspect.ismethod(value):
        return False
    home = str(getattr(value, "__module__", ""))
    # `functools.wraps` copies `__module__`, so a function's globals must agree on whose it is.
    package = str(getattr(value, "__globals__", {}).get("__name__", home)).partition(".")[0]
    hides = _HIDDEN_STATE.fullmatch(getattr(value, "__name__", ""))
    return bool(_KNOWN.fullmatch(home) and _KNOWN.fullmatch(package) and not hides)


def _names(code: CodeType) -> set[str]:
    """Return the names of globals and attributes in some code, and in the functions and comprehensions in it."""
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _bare(code: CodeType, names: set[str]) -> set[str]:
    """Return the names that may be globals, and `import` if the code has one. Without its source, any name may be."""
    try:
        source = inspect.getsource(code)
    except Exception:
        return names
    undotted = set(re.findall(r"(?<![.\w])\w+", source))
    return (names - set(re.findall(r"\.(\w+)", source))) | (undotted & {*names, "import"})


def _content(cell: CellType) -> Any:
    with suppress(ValueError):  # it was never assigned
        return cell.cell_contents
