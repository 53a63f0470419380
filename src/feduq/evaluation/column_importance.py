"""Permutation importance (Breiman 2001): how much the loss rises when one column of a table is shuffled."""

import numpy as np
import torch
from torch import Tensor

from feduq.data.rows import Rows
from feduq.encoders.table import TableEncoder
from feduq.models.network import Network
from feduq.models.posterior import Posterior, Sampler
from feduq.seeds import stream

_ROWS = 1000  # of each test set or site
_MOST_COLUMNS = 200

Losses = dict[str, Tensor]  # by column, [2]: the summed loss of the rows as they are, and with that column shuffled


def shuffled_losses(network: Network, posterior: Posterior, rows: Rows | None) -> Losses:
    """Sum the first member's loss on a sample of the rows. Without rows the sums are 0, and other input has none."""
    schema, encoder = network.schema, network.schema.encoder
    if not isinstance(encoder, TableEncoder) or len(encoder.features) > _MOST_COLUMNS:
        return {}
    losses = {feature.name: torch.zeros(2, dtype=torch.float64) for feature in encoder.inputs_of}
    if rows is None:
        return losses
    sampler, rng = Sampler(network, Posterior(posterior.members[:1])), stream("importance")
    known = np.flatnonzero(schema.task.class_of(schema.task.encode(rows.labels)) >= 0)
    if not len(rows := rows.take(np.sort(rng.permutation(known)[:_ROWS]))):
        return losses
    x, y = torch.cat(list(sampler.batches(rows.x))), schema.task.encode(rows.labels).to(network.device)

    def loss(x: Tensor) -> float:
        outputs = torch.cat([sampler(part)[0] for part in x.split(sampler.rows_at_once)])
        return float(schema.task.loss(network.standard(outputs).to(x), y).double().sum())

    plain, shuffled = loss(x), x.clone()
    for feature, place in encoder.inputs_of.items():
        shuffled[:, place] = x[:, place][rng.permutation(len(x))]
        losses[feature.name] += torch.tensor([plain, loss(shuffled)], dtype=torch.float64)
        shuffled[:, place] = x[:, place]
    return losses


def importance(losses: Losses) -> dict[str, float]:
    """Return the share by which each column's shuffling raises the loss, the largest first."""
    rises = {name: float(own[1] / own[0] - 1) for name, own in losses.items() if own[0] > 0 and own.isfinite().all()}
    return dict(sorted(rises.items(), key=lambda item: -item[1]))
