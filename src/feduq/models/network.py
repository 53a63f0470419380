"""The network of a job: a checked module together with the layout of its weights."""

import copy
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from feduq.errors import FeduqError, calling_user_code, cause, listing, warn
from feduq.models.architectures import ModelSpec
from feduq.models.calling_conventions import Link, adapt_input, adapt_output, standard_outputs
from feduq.models.factories import Factory, bind
from feduq.models.inner_layers import InnerLayer, find_inner_layers
from feduq.models.last_layer import find_head
from feduq.models.module_changes import matching_names, pin_frozen_batch_norms, without_wrappers
from feduq.models.purity import is_pure
from feduq.models.weight_layout import Entry, Layout, State
from feduq.schema.schema import Schema
from feduq.seeds import seeded

# A network's module is scratch space, which predictors may share, and so is torch's global generator.
RUNNING = threading.RLock()
# Up to this many frozen weights may differ from member to member, as those of a randomised prior do.
_MOST_OWN_FROZEN = 1_000_000
_GPU_PRODUCTS = 1_000_000  # for a row


@dataclass(frozen=True)
class Work:
    """The cost of one row in a forward pass."""

    values: int  # in the input and all layers' outputs
    products: int  # multiplications by weights


class Network:
    """A module that is checked against the schema, with the layout of its weights and its last layer.

    The module is scratch space: whoever runs it writes their own state into it first.
    """

    def __init__(
        self, spec: ModelSpec, own: Factory | None, schema: Schema, device: torch.device, link: Link | None = None
    ) -> None:
        """Build the module and try it out. `own` is the user's factory, or None for the built-in one in `spec`."""
        # glibc returns a freed block to the system unless it has freed a larger one before, up to 32 MiB.
        # Without this block, faulting the activations' pages in again can take half of every step.
        torch.empty(31 * 2**20, dtype=torch.uint8)
        self.schema, self.device, self._spec, self._factory = schema, device, spec, bind(spec, own, schema)
        self._is_mlp = own is None and spec.name == "mlp"
        self.own_link, self._pinned = link, list[str]()
        self.module = self._build(0, 0).to(device)
        self.layout = Layout(self.module, self._pinned)
        if not self.layout.trainable:
            raise FeduqError("The model has no trainable weights.")
        self.sample_state = self.layout.read(self.module, frozen=True)  # sound weights to try the network out with
        with torch.no_grad(), seeded(0, device=device):
            self.head = find_head(self.module, spec.head, self.example(3))
            self.sample_outputs = self.module(self.example(3))
            self.link(self.sample_outputs)  # a mistake in the user's link shows before training

    def copy(self) -> nn.Module:
        """Return a copy of the module that shares no tensor with it."""
        return _own_copy(self.module)

    def initial(self, seed: int, members: Iterable[int]) -> dict[int, State]:
        """Return each member's first state, from a call of the factory with a seed of its own."""
        first = cache(lambda: self._read(self._build(seed, 0)))
        states = {}
        for member in members:
            states[member] = state = self._read(self._build(seed, member)) if member else first()
            if self._spec.frozen_base and len(state.frozen) > _MOST_OWN_FROZEN:
                if not state.frozen.equal(first().frozen):
                    warn(
                        "The factory's frozen weights differ from call to call. They are many, "
                        "so all members share those of the first."
                    )
                states[member] = replace(state, frozen=first().frozen)
        return states

    def shared(self, state: State) -> State:
        """Return the state on the device, without a copy of frozen weights that the network has anyway."""
        state, own = state.to(self.device), self.sample_state.frozen
        return replace(state, frozen=own) if state.frozen.equal(own) else state

    def example(self, rows: int) -> Tensor:
        """Return made-up input on the device, [rows, ...], to try the network out with."""
        return self.schema.encoder.example(rows).to(self.device)

    def link(self, outputs: Tensor) -> Tensor:
        """Return the samples that outputs [..., K] stand for, in float64 on the CPU."""
        return self.schema.task.link(self.standard(outputs).cpu())

    def standard(self, outputs: Tensor) -> Tensor:
        """Return outputs [..., K] as the task reads them: logits, or a mean and a log-variance.

        They change only where the user's method has a link of its own.
        """
        return standard_outputs(self.own_link, outputs, self.schema.task) if self.own_link else outputs

    def state_dict(self, state: State) -> dict[str, Tensor]:
        """Return a state as the module's ordinary `state_dict`, copied to the CPU."""
        self.layout.write(self.module, state)
        return {k: v.detach().to("cpu", copy=True) for k, v in self.module.state_dict().items() if torch.is_tensor(v)}

    def adopt(self, state_dict: Mapping[str, Any], origin: str) -> State:
        """Return the state that a state_dict describes, or refuse one that does not fit the module.

        Of a tied tensor's names, one is enough. `origin` names the state_dict in the error.
        """
        module = self._build(0, 0)
        own = module.state_dict(keep_vars=True)
        state_dict = {match: state_dict[name] for name, match in matching_names(state_dict, own).items()}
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
        return self._read(module)

    @property
    def looks_up(self) -> bool:
        """Whether this is the `mlp`, and `outputs` lets its first layer look a table's many bins up."""
        return self._is_mlp and self.device.type == "cpu" and self.schema.encoder.look_up is not None

    def outputs(self, x: Tensor) -> Tensor:
        """Return the module's outputs for the network's input."""
        if not (self.looks_up and (look_up := self.schema.encoder.look_up)):
            return cast(Tensor, self.module(x))
        _, first, *others = self.module.children()
        return cast(Tensor, nn.Sequential(*others)(look_up(x, *first.parameters())))

    @cached_property
    def batch_norms(self) -> dict[str, _BatchNorm]:
        """The BatchNorm layers that train, by name. Others are frozen, or kept so by the user's `train`."""
        return {name: m for name, m in self.module.train().named_modules() if isinstance(m, _BatchNorm) and m.training}

    @cached_property
    def pure(self) -> bool:
        """Whether the module's steps may be replayed, and its copies may run in threads."""
        return is_pure(self.copy(), self.example(3))

    @property
    def least_rows(self) -> int:
        """The fewest rows that a worker can train on. BatchNorm cannot normalise one."""
        return 2 if self.batch_norms else 1

    @cached_property
    def head_entries(self) -> list[Entry]:
        """The last linear layer's weight and bias, if the output comes straight from it and they are its own."""
        if self.head is None or not self.head.is_last:
            return []
        own = [tensor for tensor in (self.head.layer.weight, self.head.layer.bias) if tensor is not None]
        names = [[n for n, w in self.module.named_parameters(remove_duplicate=False) if w is tensor] for tensor in own]
        return [self.layout.entries[found[0]] for found in names] if all(len(found) == 1 for found in names) else []

    @cached_property
    def inner_layers(self) -> list[InnerLayer]:
        """The layers whose input `ood_score` reads. A table has its columns instead, and a backbone its features."""
        if self.schema.encoder.distance_inputs or self.schema.encoder.pretrained:
            return []
        with RUNNING, torch.no_grad(), seeded(0, device=self.device):
            head = self.head.layer if self.head else None
            return find_inner_layers(self.module, head, [self.example(2), self.example(3)])

    @cached_property
    def work(self) -> Work:
        """The cost of one row, as counted in a forward pass."""
        both = self._counted(self.module, 2)
        return Work(both.values // 2, max(self.layout.trainable, both.products // 2))

    @cached_property
    def values_in_outputs(self) -> int:
        """The values that one more row adds to a call of `outputs`. A look-up makes far fewer than the module does."""
        if not self.looks_up:
            return self.work.values
        return self._counted(self.outputs, 3).values - self._counted(self.outputs, 2).values

    def _counted(self, forward: Callable[[Tensor], Any], rows: int) -> Work:
        x = self.example(rows)
        with RUNNING, torch.no_grad(), seeded(0, device=self.device), _WorkCounter() as counter:
            self.module.eval()
            forward(x)
        return Work(x.numel() + counter.values, counter.products)

    def _read(self, module: nn.Module) -> State:
        return self.shared(self.layout.read(module, frozen=True))

    def _build(self, seed: int, member: int) -> nn.Module:
        """Call the factory under the member's seed, and return a checked float32 copy of its module on the CPU."""
        with seeded(seed, "start", member):
            with calling_user_code("The model's factory failed"):
                made = self._factory()
            if not isinstance(made, nn.Module):
                raise FeduqError(f"The model's factory must return an nn.Module, not {type(made).__name__}.")
            module = without_wrappers(_own_copy(made)).to("cpu").float()
            adapt_input(module, self.schema.encoder)
            self._pinned = pin_frozen_batch_norms(module) if self._spec.frozen_base else []
            self._try_out(module.eval())
        return module

    def _try_out(self, module: nn.Module) -> None:
        """Check the output's shape. The pass also gives lazy layers their weights."""
        schema, rows = self.schema, 3
        try:
            with torch.no_grad():
                output = module(schema.encoder.example(rows))
                if adapt_output(module, output, rows, len(schema.classes)):
                    output = module(schema.encoder.example(rows))
        except Exception as error:
            shape = "×".join(map(str, schema.encoder.head_shape))
            how = "" if schema.encoder.field_names else f", which it gets as a tensor of shape N×{shape}"
            raise FeduqError(f"The model cannot take {schema.encoder}{how} ({cause(error)}).") from error
        if not isinstance(output, Tensor):
            raise FeduqError(
                f"The model must return a tensor of logits, or an object with .logits, not {type(output).__name__}."
            )
        if output.shape != (rows, schema.task.outputs):
            raise FeduqError(
                f"The model's output has shape {list(output.shape)} for {rows} rows, but it must be "
                f"{[rows, schema.task.outputs]}: {schema.task.output_meaning}."
            )
        if any(isinstance(layer, _BatchNorm) and not layer.track_running_stats for layer in module.modules()):
            warn("A BatchNorm layer keeps no running statistics, so a row's answer depends on the rows beside it.")
        if output.min() >= 0 and torch.allclose(output.sum(1), torch.ones(rows), atol=1e-5):
            warn("The model's outputs sum to 1. feduq needs logits: remove the last softmax.")


class _WorkCounter(TorchFunctionMode):
    """A torch mode that counts the values and the multiplications by weights of the calls made under it."""

    values = products = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        output = result[0] if isinstance(result, tuple) and result else result
        if isinstance(output, Tensor) and output._base is None and not (args and output is args[0]):
            self.values += output.numel()
        if func in (F.linear, F.conv1d, F.conv2d, F.conv3d) and len(args) > 1:
            self.products += output.numel() * args[1][0].numel()
        if func is F.multi_head_attention_forward:  # the weights of all pairs, before and after the softmax
            self.values += 2 * args[4] * args[0][..., 0].numel() * len(args[1]) + 4 * output.numel()
        return result


def _own_copy(module: nn.Module) -> nn.Module:
    """Return a deep copy of a module, with the gradient hooks of its weights.

    A factory may hand out layers that the user still holds, such as a pretrained body.
    """
    # weight_norm and pruning leave computed tensors on a module, which deepcopy refuses.
    attributes = (value for layer in module.modules() for value in vars(layer).values())
    memo = {id(t): t.detach().clone() for t in attributes if isinstance(t, Tensor) and not t.is_leaf}
    own = copy.deepcopy(module, memo)
    for weight, twin in zip(module.parameters(), own.parameters(), strict=True):
        for hook in (weight._backward_hooks or {}).values():  # deepcopy drops them
            twin.register_hook(hook)
    return own


def network_on(device: str, spec: ModelSpec, own: Factory | None, schema: Schema, link: Link | None = None) -> Network:
    """Build the network on the named device.

    Under `auto` a small network for flat rows stays on the CPU, since a GPU would spend its time launching kernels.
    """
    encoder, chosen = schema.encoder, choose_device(device)
    if device == "auto" and chosen.type != "cpu" and len(encoder.shape) == 1 and not encoder.pretrained:
        small = Network(spec, own, schema, torch.device("cpu"), link)
        if small.work.products < _GPU_PRODUCTS:
            return small
    return Network(spec, own, schema, chosen, link)


def choose_device(name: str) -> torch.device:
    """Return the named device, after checking that it works. `auto` takes CUDA where there is one."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name).add(1).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise FeduqError(
            f'The device "{name}" cannot be used ({cause(error)}). Set device to cpu, or install a torch that has it.'
        ) from error
