"""A checked module together with the layout of its weights."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from feduq.data.schema import Schema, describe
from feduq.errors import FeduqError, cause, listing
from feduq.models.layout import Layout, State
from feduq.seeds import seeded


@dataclass(frozen=True)
class Work:
    """What one row costs in a forward pass."""

    values: int  # in the input and all layers' outputs
    products: int  # multiplications by weights


class Network:
    """The module is scratch space: whoever runs it writes their own state into it first."""

    def __init__(self, factory: Callable[[], nn.Module], schema: Schema, device: torch.device) -> None:
        self.schema, self.device, self._factory = schema, device, factory
        self.module = self._build(0, 0).to(device)
        self.layout = Layout(self.module)
        if not self.layout.trainable:
            raise FeduqError("The model has no trainable weights.")
        self.sample_state = self.layout.read(self.module)  # sound weights for trials

    def copy(self) -> nn.Module:
        return _own_copy(self.module)

    def initial(self, seed: int, member: int) -> State:
        return self.layout.read(self._build(seed, member)).to(self.device)

    def example(self, rows: int) -> Tensor:
        return self.schema.example(rows).to(self.device)

    def state_dict(self, state: State) -> dict[str, Tensor]:
        self.layout.write(self.module, state)
        return {k: v.detach().to("cpu", copy=True) for k, v in self.module.state_dict().items() if torch.is_tensor(v)}

    def adopt(self, state_dict: Mapping[str, Any], origin: str) -> State:
        """The state that a state_dict describes. Of a tied tensor's names, one is enough."""
        module = self._build(0, 0)
        own = module.state_dict(keep_vars=True)
        given = {id(own[name]) for name in state_dict if name in own}
        problems = [f"{name} is missing" for name, tensor in own.items() if id(tensor) not in given]
        for name, tensor in state_dict.items():
            if name not in own or not torch.is_tensor(tensor):
                problems.append(f"{name} is not a tensor of the model")
            elif tensor.shape != own[name].shape:
                problems.append(f"{name} has shape {list(tensor.shape)}, not {list(own[name].shape)}")
            elif tensor.isnan().any():
                problems.append(f"{name} holds NaN")
        if problems:
            raise FeduqError(f"{origin} does not fit the model: {listing(problems, 4)}.")
        module.load_state_dict(state_dict, strict=False)
        return self.layout.read(module).to(self.device)

    @cached_property
    def batch_norms(self) -> dict[str, _BatchNorm]:
        return {name: m for name, m in self.module.named_modules() if isinstance(m, _BatchNorm)}

    @cached_property
    def work(self) -> Work:
        x = self.example(2)
        values, products = x.numel(), 2 * self.layout.trainable

        def count(layer: nn.Module, inputs: Any, output: Any) -> None:
            nonlocal values, products
            output = output[0] if isinstance(output, tuple) else output
            if isinstance(output, Tensor):
                values += output.numel()
                if isinstance(layer, nn.Linear | nn.modules.conv._ConvNd):
                    products += max(0, output.numel() * layer.weight[0].numel() - 2 * layer.weight.numel())

        leaves = [m for m in self.module.modules() if not [*m.children()]]
        hooks = [m.register_forward_hook(count) for m in leaves if not isinstance(m, torch.jit.ScriptModule)]
        with torch.no_grad(), seeded(0, device=self.device):
            self.module.eval()(x)
        for hook in hooks:
            hook.remove()
        return Work(values // 2, products // 2)

    def _build(self, seed: int, member: int) -> nn.Module:
        with seeded(seed, "start", member):
            try:
                made = self._factory()
            except FeduqError:
                raise
            except Exception as error:
                raise FeduqError(f"The model's factory failed ({cause(error)}).") from error
            if not isinstance(made, nn.Module):
                raise FeduqError(f"The model's factory must return an nn.Module, not {type(made).__name__}.")
            module = _own_copy(made).to("cpu").float().eval()
            self._try_out(module)
        return module

    def _try_out(self, module: nn.Module) -> None:
        """Check the output's shape. The pass also gives lazy layers their weights."""
        schema, rows = self.schema, 3
        try:
            with torch.no_grad():
                output = module(schema.example(rows))
        except Exception as error:
            raise FeduqError(
                f"The model cannot take {describe(schema.kind, schema.shape)}, which it gets as a tensor of "
                f"shape {['N', *schema.shape]} ({cause(error)})."
            ) from error
        if not isinstance(output, Tensor):
            raise FeduqError(f"The model must return a tensor of logits, not {type(output).__name__}.")
        if output.shape != (rows, schema.outputs):
            raise FeduqError(
                f"The model's output has shape {list(output.shape)} for {rows} rows, but it must be "
                f"{[rows, schema.outputs]}: one logit for each of the {schema.outputs} classes."
            )


def _own_copy(module: nn.Module) -> nn.Module:
    """A factory may hand out layers that the user still holds, such as a pretrained body."""
    # weight_norm and pruning leave computed tensors on a module, which deepcopy refuses.
    attributes = (value for layer in module.modules() for value in vars(layer).values())
    memo = {id(t): t.detach().clone() for t in attributes if isinstance(t, Tensor) and not t.is_leaf}
    return copy.deepcopy(module, memo)


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name).add(1).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise FeduqError(f'The device "{name}" cannot be used ({cause(error)}).') from error
