"""Krum (Blanchard et al. 2017) as an aggregator of your own, against two poisoned workers among ten."""

import torch
from sklearn.datasets import load_digits

import feduq

ATTACKERS = 2


def krum(updates, weights):
    """The update that lies closest to its W - ATTACKERS - 2 nearest neighbours. `updates` is [W, P]."""
    distances = torch.cdist(updates, updates).square().sort(1).values[:, 1:]  # without each one's own zero
    return updates[distances[:, : len(updates) - ATTACKERS - 2].sum(1).argmin()]


# Methods that differ only in their settings share one table. The plain mean is expected to fail.
comparison = feduq.compare(
    "mlp",
    load_digits(return_X_y=True),
    methods=["global", feduq.Method("median", aggregator="median"), feduq.Method("krum", aggregator=krum)],
    workers=10,
    poisoned_workers=ATTACKERS,
    poison="weights",
    rounds=40,
)
print(comparison.to_frame().set_index("method")[["accuracy", "nll"]].round(3))
for failure in comparison.failures:
    print(f"{failure['method']} failed: {failure['error']}")
