"""A user's own model with frozen weights, for the samples. It uses only public names, so any release can run it."""

import numpy as np
import torch
from torch import nn

import feduq

X = np.sin(np.arange(180)).reshape(60, 3).astype("f")


def partly_frozen():
    """Its frozen layer is drawn anew for each member, and its frozen BatchNorm is in evaluation mode."""
    body = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)).requires_grad_(False).eval()
    return nn.Sequential(body, nn.Tanh(), nn.Linear(4, 2))


partly_frozen.__module__ = "own_model"  # a checkpoint names it, however this file is imported


def frozen_ensemble(**more):
    settings = {"method": "local-ensemble", "workers": 2, "rounds": 4, "lr": 0.1, "calibration_share": 0}
    return feduq.fit(partly_frozen, (torch.from_numpy(X), X[:, 0] > 0), **settings, **more)


class TokensAndSize(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.out = nn.Embedding(5, 2), nn.Linear(3, 1)

    def forward(self, tokens, size):
        return self.out(torch.cat([self.words(tokens).mean(1), size], 1))


def site_rows(name):
    x = X[{"a": slice(0, 25), "b": slice(25, 60)}[name]]
    return {"x": x, "y": x[:, 0] > 0}


def at_sites(**more):
    return feduq.fit("linear", federation="fed", rounds=4, lr=0.1, engine="loop", calibration_share=0.2, **more)
