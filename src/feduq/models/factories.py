"""Turning what the user calls a model into a function that makes one."""

import importlib
import importlib.util
import inspect
import sys
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from feduq.errors import FeduqError, cause, nearest
from feduq.models.architectures import BUILT_IN, ModelSpec
from feduq.models.lora import AdaptedBackbone
from feduq.schema.schema import Schema

Factory = Callable[..., nn.Module]


def own_factory(model: Any) -> Factory | None:
    """Return the user's function that makes the model, or None if `model` names a built-in one.

    A name such as file.py:factory or package.module:factory is imported.
    """
    if isinstance(model, nn.Module):
        raise FeduqError(
            "model must be a function that returns a new nn.Module, such as lambda: Net(), and not the "
            "module itself. To begin from its weights, pass start_from=module.state_dict() as well."
        )
    if callable(model):
        return model
    if isinstance(model, str) and ":" in model:
        return _imported(model)
    known = ["auto", *BUILT_IN]
    if not isinstance(model, str) or model not in known:
        raise FeduqError(
            f'There is no model "{model!s:.60}". {nearest(str(model), known)} Your own is file.py:factory.'
        )
    return None


def bind(spec: ModelSpec, own: Factory | None, schema: Schema) -> Callable[[], nn.Module]:
    """Return a function without arguments that makes a new module for this schema.

    The user's `own` factory gets `input_shape` and `outputs` if it has parameters of those names. Under `lora`, the
    backbone with its adapters comes before what the factory makes.
    """
    encoder = schema.encoder
    if own is None:
        head = partial(BUILT_IN[spec.name], spec, encoder.head_shape, schema.task.outputs)
    else:
        offered, wanted = {"input_shape": encoder.head_shape, "outputs": schema.task.outputs}, inspect.signature(own)
        head = partial(own, **{name: value for name, value in offered.items() if name in wanted.parameters})
    if encoder.pretrained and encoder.pretrained.lora:
        return lambda: nn.Sequential(OrderedDict(backbone=AdaptedBackbone(encoder), head=head()))
    return head


def _imported(reference: str) -> Factory:
    place, _, name = reference.rpartition(":")
    is_file = place.endswith(".py")
    if is_file and not Path(place).is_file():
        raise FeduqError(f"The model's file {place} does not exist.")
    # As when Python runs a script, the user's code may import its neighbours.
    folder = str(Path(place).absolute().parent if is_file else Path.cwd())
    sys.path.insert(0, folder)
    try:
        module = _run_file(Path(place)) if is_file else importlib.import_module(place)
    except Exception as error:
        raise FeduqError(f"Importing {place} failed ({cause(error)}).") from error
    finally:
        with suppress(ValueError):
            sys.path.remove(folder)
    factory = getattr(module, name, None)
    if not callable(factory) or isinstance(factory, nn.Module):
        raise FeduqError(f'{place} has no function or class "{name}" that makes a model.')
    return factory


def _run_file(path: Path) -> Any:
    spec = importlib.util.spec_from_file_location(f"feduq_model_{path.stem}", path)
    assert spec is not None and spec.loader is not None  # noqa: PT018
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def function_name(reference: str) -> str:
    """Return the bare name of the factory in a reference such as file.py:factory.

    Models are matched by it, since a model's file lies elsewhere on each machine.
    """
    return reference.rpartition(":")[2].rpartition(".")[2]
