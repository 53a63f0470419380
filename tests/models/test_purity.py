import functools
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from samples import PLAIN_SGD, coordinator, fixed, images, sites
from torch import nn

import feduq
from feduq.models import purity
from feduq.worker import replay
from feduq.worker.batched_optimizer import BatchedOptimizer

SEEN, FACTOR, CALLS, STEPS = [], 2.0, 0, torch.zeros(())
sizes = [2, 2]  # has the name of an attribute


def is_pure(module):
    return purity.is_pure(module, torch.ones(3, 4))


def swish(x):
    return x * torch.sigmoid(x)


def noted(x):
    SEEN.append(len(x))
    return x


def with_forward(forward, **attributes):
    module = type("Own", (nn.Linear,), {"forward": forward, "__module__": __name__})(4, 4)
    vars(module).update(attributes)
    return nn.Sequential(nn.ReLU(), module)


def counting(self, x):
    self.calls += 1
    return x


class Residual(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.sizes, self.unread = (2, 2), []

    def init_weights(self):
        self.weight.data = torch.eye(4)

    def forward(self, x):
        if x.ndim != 2:
            raise ValueError("it takes rows")
        parts = [swish(part) for part in x.split(self.sizes, 1)]
        return x + F.relu(super().forward(torch.cat(parts, 1))) * FACTOR / math.sqrt(len(parts))


def test_modules_of_layers_constants_and_functions_are_pure():
    def scaled(asked):
        if asked:
            factor = 2.0
        return with_forward(lambda self, x: x * factor if asked else x)

    assert is_pure(Residual())
    assert is_pure(scaled(False))
    assert is_pure(nn.TransformerEncoderLayer(4, 2))
    assert is_pure(with_forward(lambda self, x: x.view(len(x), -1) * np.pi / np.sqrt(2)))
    assert is_pure(with_forward(eval("lambda self, x: x + F.relu(x)")))  # without a source
    assert all(coordinator(name, [images(20)]).network.pure for name in ("linear", "kernel", "mlp", "cnn", "resnet9"))


def test_a_module_that_can_reach_state_is_not():
    hooked, shared = nn.Linear(4, 4), nn.Linear(4, 4)
    hooked.register_forward_hook(lambda *_: SEEN.append(1))
    own_function = type("Own", (torch.autograd.Function,), {"__module__": __name__}).apply
    modules = [
        with_forward(lambda self, x: own_function(x)),
        with_forward(lambda self, x: self.__dict__.update(last=x)),
        with_forward(lambda self, x: torch.rand(1, generator=self.source), source=torch.Generator()),
        hooked,
        with_forward(counting, calls=0),
        with_forward(lambda self, x: x * self.state["step"], state={"step": 0}),
        with_forward(lambda self, x: x * self.rng.random(), rng=np.random.default_rng(0)),
        with_forward(lambda self, x: x * random.random()),
        with_forward(lambda self, x: [noted(part) for part in x]),
        with_forward(lambda self, x: shared(x)),
        nn.TransformerEncoderLayer(4, 2, activation=noted),
    ]
    assert list(map(is_pure, modules)) == [False] * len(modules)


def in_an_attribute_under_wraps():
    @functools.wraps(nn.Linear.forward)
    def forward(self, x):
        self.calls += 1
        return x

    return forward


def in_a_wrapper():
    @functools.wraps(F.relu)
    def counted(x):
        counted.calls += 1
        return x

    counted.calls = 0
    return lambda self, x: counted(x)


def in_a_closure():
    calls = 0

    def forward(self, x):
        nonlocal calls
        calls += 1
        return x

    return forward


def in_a_global(self, x):
    global CALLS
    CALLS += 1
    return x


def draw(library):
    return library.random.rand()


def importing(self, x):
    from secrets import randbelow

    return x * randbelow(9)


FORWARDS = {
    "counter under wraps": in_an_attribute_under_wraps(),
    "counter on a wrapper": in_a_wrapper(),
    "counter under torch's decorator": torch.enable_grad()(counting),
    "counter in a closure": in_a_closure(),
    "counter in a global": in_a_global,
    "counter in a list": lambda self, x, calls=[]: calls.append(1) or x,
    "counter in a global tensor": lambda self, x: x * STEPS.add_(1),
    "counter in a tensor's memory": lambda self, x: STEPS.numpy().fill(1) or x,
    "numpy's generator": lambda self, x: x * np.random.rand(),  # noqa: NPY002
    "a new generator": lambda self, x: x * np.random.default_rng().random(),
    "a generator on a path that the trial misses": lambda self, x: x * random.random() if len(x) > 9 else x,
    "a generator that another function finds": lambda self, x: x * draw(np),
    "an import": importing,
    "seeding": lambda self, x: torch.manual_seed(0) and x,
    "switching the mode": lambda self, x: self.train(not self.training) and x,
}


@pytest.mark.parametrize("name", FORWARDS)
def test_state_is_found_wherever_it_is_kept(name):
    assert not is_pure(with_forward(FORWARDS[name], calls=0))


def test_a_hook_on_all_modules_counts():
    with nn.modules.module.register_module_forward_hook(lambda *_: SEEN.append(1)):
        assert not is_pure(nn.Linear(4, 4))


class Ordinary(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 3)

    def forward(self, x):
        x = F.relu(self.first(x))
        return self.head(x + F.relu(self.second(x)) / np.sqrt(2))


class CountsFullBatches(Ordinary):
    """No trial has a batch of this size."""

    full = 0

    def forward(self, x):
        if self.training and len(x) == 16:
            self.full += 1
        return super().forward(x) / (1 + self.full)


class ReadsAGlobal(Ordinary):
    def forward(self, x):
        return super().forward(x) * FACTOR


def trained(model, monkeypatch, replays):
    """Return the head after a fit in which `FACTOR` changes between two steps, and whether any step was replayed."""
    steps, record, step = [], replay.Replayed.__call__, BatchedOptimizer.step

    def counted(*arguments):
        steps.append(1)
        patch.setitem(globals(), "FACTOR", 2.0 if len(steps) < 5 else 0.5)
        return step(*arguments)

    def call(self, *arguments):
        replayed.append(any(own != self._function for own in self._recordings.values()))
        return (functools.partial(record, self) if replays else self._function)(*arguments)

    with monkeypatch.context() as patch:
        replayed = []
        patch.setattr(BatchedOptimizer, "step", counted)
        patch.setattr(replay.Replayed, "__call__", call)
        fitted = feduq.fit(fixed(model), sites(64, 64), rounds=4, batch_size=16, engine="batched", lr=0.1, **PLAIN_SGD)
    return fitted.state_dicts()[0]["head.weight"], any(replayed)


@pytest.mark.parametrize(("model", "replayed"), [(Ordinary, True), (CountsFullBatches, False), (ReadsAGlobal, True)])
def test_steps_are_replayed_until_state_changes_and_give_what_python_gives(model, replayed, monkeypatch):
    (got, was_replayed), (wanted, _) = (trained(model, monkeypatch, replays) for replays in (True, False))
    assert got.equal(wanted)
    assert was_replayed == replayed


class WarmsUp(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head, self.state = nn.Linear(4, 8), nn.Linear(8, 3), {"step": 0}

    def forward(self, x):
        self.state["step"] += self.training
        return self.head(self.body(x).detach() if self.state["step"] < 30 else self.body(x))


@pytest.mark.parametrize("engine", ["auto", "loop"])
def test_a_body_that_begins_to_learn_after_thirty_steps_learns(engine):
    factory = fixed(WarmsUp)
    model = feduq.fit(factory, sites(64, 64), rounds=15, batch_size=16, engine=engine, lr=0.1, **PLAIN_SGD)
    assert (model.state_dicts()[0]["body.weight"] - factory().body.weight).norm() > 0.1
