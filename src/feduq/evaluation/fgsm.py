"""The fast gradient sign method (Goodfellow et al.), against the mean of all of a predictor's samples."""

import torch
import torch.nn.functional as F
from torch import Tensor

from feduq.errors import FeduqError
from feduq.evaluation.datasets import EvaluationSets
from feduq.models.posterior import Sampler
from feduq.schema.schema import Schema

KEY = "fgsm"


def check_attack(schema: Schema, sets: EvaluationSets, size: float) -> None:
    if schema.kind == "image" and size > 1:
        raise FeduqError(f"For fgsm, pixels go from 0 to 1. A step of {size:g} in bytes is {size / 255:.3g}.")
    if KEY in sets.ood:
        raise FeduqError(f'The attacked rows are the unfamiliar set "{KEY}". Give yours another name.')
    if schema.kind == "integer" or not _units(schema).any():
        raise FeduqError("fgsm moves pixels, floats or a table's numbers, and these rows have none.")


def attacked(sampler: Sampler, x: Tensor, y: Tensor, size: float) -> Tensor:
    """A network's input after one step that makes the true answer less likely, or the error larger."""
    schema = sampler.network.schema
    pulls = _pulls(sampler(x).double(), y.to(x.device), schema).to(x.dtype)
    moved = x + size * _units(schema).to(x.device) * sampler.gradient(x, pulls).nan_to_num().sign()
    if schema.kind != "image":
        return moved
    black, white = (torch.full((1, 1, 1, schema.shape[0]), value, dtype=torch.uint8) for value in (0, 255))
    return moved.clamp(schema.feed(black).to(x.device), schema.feed(white).to(x.device))


def _pulls(outputs: Tensor, y: Tensor, schema: Schema) -> Tensor:
    """The gradient of the loss in the outputs [S, N, K], up to a positive factor for each row."""
    if schema.regression:
        away = torch.where(outputs[..., 0].mean(0) >= y, 1.0, -1.0).expand(len(outputs), -1)
        return torch.stack([away, torch.zeros_like(away)], 2)
    # That of the mean probability of the true class. Its own term is the sum of the others', so that it does not
    # round to zero where the model is sure.
    logs = outputs.log_softmax(2)
    true = F.one_hot(torch.where(y >= 0, y, logs.logsumexp(0).argmax(1)), schema.outputs).bool()
    others = (logs + logs[:, true][..., None]).masked_fill(true, -torch.inf)
    others = (others - others.amax((0, 2), keepdim=True)).exp()
    return others - true * others.sum(2, keepdim=True)


def _units(schema: Schema) -> Tensor:
    """A step of 1 in the network's input: an image's whole range, a float's 1, a column's standard deviation."""
    if schema.kind == "table":
        plain = [feature for feature in schema.features if feature.kind != "category"]
        units = [float(place == 0) for feature in plain for place in range(feature.width)]
        return F.pad(torch.tensor(units), (0, schema.shape[0] - len(units)))
    if not schema.std:
        return torch.ones(())
    std = torch.tensor(schema.std).view(-1, *[1] * (len(schema.shape) - 1))
    return (255 if schema.kind == "image" else 1) / std
