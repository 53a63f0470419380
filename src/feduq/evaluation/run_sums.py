"""The sums from which all figures of a run follow: those of all rows, of each subgroup, and of column importance."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feduq.calibration.subgroups import subgroup_names
from feduq.data.rows import Array, Index, Rows
from feduq.evaluation.metric_sums import METRICS, Summary, figures, row_count, summarise
from feduq.evaluation.metrics.metric import MetricContext
from feduq.models.network import Network
from feduq.models.posterior import Posterior, Sampler
from feduq.seeds import stream
from feduq.tasks.prediction import Prediction, subset

_ROWS = 1000  # of each test set or site
_MOST_COLUMNS = 200

Losses = dict[str, Tensor]  # by column, [2]: the summed loss of the rows as they are, and with that column shuffled


def shuffled_losses(network: Network, posterior: Posterior, rows: Rows | None) -> Losses:
    """Sum the first member's loss on a sample of the rows. Without rows the sums are 0, and other input has none."""
    schema, encoder = network.schema, network.schema.encoder
    if not encoder.inputs_of or len(encoder.table_features) > _MOST_COLUMNS:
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


@dataclass(frozen=True)
class RunSums:
    """The summaries of some rows. They add up over sites unless the context was `exact`."""

    overall: Summary
    subgroups: dict[str, dict[str, Summary]]  # by column and name
    losses: Losses

    @staticmethod
    def of(
        prediction: Prediction,
        truth: Array,
        memberships: Index,
        losses: Losses,
        context: MetricContext,
        metrics: Iterable[str] = METRICS,
        may_share: Callable[[int, str], bool] | None = None,
    ) -> "RunSums":
        """Summarise the answers. A subgroup whose rows may not be shared is given as having none."""
        subgroups: dict[str, dict[str, Summary]] = {}
        for number, (column, name) in enumerate(subgroup_names(context.calibrated.subgroups)):
            at = np.flatnonzero((memberships == number).any(1))
            at = at if may_share is None or may_share(len(at), f"the figures of subgroups of {column}") else at[:0]
            subgroups.setdefault(column, {})[name] = summarise(subset(prediction, at), truth[at], context, metrics)
        return RunSums(summarise(prediction, truth, context, metrics), subgroups, losses)

    def figures(self, context: MetricContext) -> dict[str, Any]:
        """Return the entries of a run in results.json. Subgroups without rows are left out."""
        run = figures(self.overall, context)
        if self.subgroups:
            run["subgroups"] = {
                column: {name: figures(summary, context) for name, summary in own.items() if row_count(summary)}
                for column, own in self.subgroups.items()
            }
        return run | ({"importance": importance(self.losses)} if self.losses else {})
