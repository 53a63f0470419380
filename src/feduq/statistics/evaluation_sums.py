"""The summaries of a model's answers on a worker's test rows or held-out rows, from which its figures follow."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from feduq.calibration.conformal import Histogram
from feduq.calibration.scaling import logs
from feduq.calibration.statuses import Calibrated
from feduq.data.holdout import HELD_OUT
from feduq.data.rows import Array
from feduq.evaluation.metric_sums import METRICS, OF_A_PART, Summary, summarise
from feduq.evaluation.metrics.metric import MetricContext
from feduq.evaluation.run_sums import RunSums, shuffled_losses
from feduq.federation.queries import Query, WorkerData
from feduq.inference.batch_prediction import all_outputs
from feduq.inference.model_outputs import ModelOutputs
from feduq.models.network import Network
from feduq.statistics.held_out import CalibratedStatistic
from feduq.statistics.moments import shareable_labels
from feduq.tasks.task import Task


@dataclass(frozen=True)
class EvaluationSums(CalibratedStatistic[RunSums]):
    """Predicts the test rows, and summarises the answers in a form that adds up over sites."""

    row_set = "test"

    error_cutoff: float  # past which an answer counts as wrong

    def zero(self, network: Network) -> RunSums:
        return self.summarise(network, self.no_outputs(network), None)

    def of_rows(self, worker: WorkerData) -> RunSums:
        outputs = all_outputs(worker.sampler(self.posterior), self.calibrated.detector, self.subgroups, worker.rows)
        return self.summarise(worker.get_network(), outputs, worker)

    def summarise(
        self, network: Network, outputs: ModelOutputs, worker: WorkerData | None, metrics: Iterable[str] = METRICS
    ) -> RunSums:
        """Summarise the outputs for all rows of the worker, or without one for no rows."""
        task, (rows, may_share) = network.schema.task, (worker.rows, worker.may_share) if worker else (None, None)
        context = MetricContext(task, self.calibrated, self.error_cutoff, exact=False)
        answers = outputs.answers(task, self.calibrated), task.truth(rows.labels if rows else np.zeros(0))
        losses = shuffled_losses(network, self.posterior, rows)
        return RunSums.of(*answers, outputs.subgroups, losses, context, metrics, may_share)


@dataclass(frozen=True)
class TestFileRows(Query[int]):
    """Asks a real site for the number of rows in its test file. A worker in a simulation has none."""

    public = True

    def compute(self, worker: WorkerData) -> int:
        return 0


@dataclass(frozen=True)
class HeldOutSums(CalibratedStatistic[Summary]):
    """Summarises the answers on the held-out rows, by which `fit` tells a model's weaknesses."""

    row_set = HELD_OUT

    def zero(self, network: Network) -> Summary:
        return self._of(network.schema.task, self.no_outputs(network), np.zeros(0))

    def of_rows(self, worker: WorkerData) -> Summary:
        outputs = ModelOutputs.join([own for own, _ in self.batches(worker)])
        return self._of(worker.get_network().schema.task, outputs, shareable_labels(worker))

    def _of(self, task: Task, outputs: ModelOutputs, labels: Array) -> Summary:
        summary = part_summary(task, outputs, labels, self.calibrated)
        summary["quality"] = {name: own for name, own in summary["quality"].items() if name not in task.revealing_sums}
        for sums in summary.values():
            if "products" in sums:  # a bin with one row would hold its target, and only their total is needed
                observed: Any = sums["observed"]
                observed[0], observed[1:] = observed.sum(), 0
        return summary


def part_summary(
    task: Task, outputs: ModelOutputs, labels: Array, calibrated: Calibrated, by_rank: bool = False
) -> Summary:
    """Return the sums of the metrics that are given for a part of the rows, such as one worker's."""
    context = MetricContext(task, calibrated, 0.0, exact=False, by_rank=by_rank)
    return summarise(outputs.answers(task, calibrated), task.truth(labels), context, OF_A_PART)


@dataclass(frozen=True)
class ErrorHistogram(CalibratedStatistic[Histogram]):
    """Counts the logarithms of a model's errors on the test rows in a histogram."""

    row_set = "test"

    def zero(self, network: Network) -> Histogram:
        return Histogram.of(torch.zeros(0))

    def of_rows(self, worker: WorkerData) -> Histogram:
        schema, rows = worker.get_network().schema, worker.rows
        prediction = schema.task.predict(
            all_outputs(worker.sampler(self.posterior), None, (), rows).samples, self.calibrated
        )
        return Histogram.of(logs(torch.from_numpy(schema.task.errors(prediction, schema.task.truth(rows.labels)))))
