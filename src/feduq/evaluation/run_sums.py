"""The sums from which all figures of a run follow: those of all rows, of each subgroup, and of column importance."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from feduq.calibration.subgroups import subgroup_names
from feduq.data.rows import Array, Index
from feduq.evaluation.column_importance import Losses, importance
from feduq.evaluation.metric_sums import Summary, figures, row_count, summarise
from feduq.evaluation.metrics.metric import MetricContext
from feduq.evaluation.metrics.registry import METRICS
from feduq.tasks.prediction import Prediction, subset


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
