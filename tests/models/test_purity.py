import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from samples import PLAIN_SGD, coordinator, fixed, images, sites
from torch import nn

import feduq
from feduq.models.purity import is_pure

SEEN, FACTOR = [], 2.0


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
