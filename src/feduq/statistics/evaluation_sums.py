"""The summary of a model's answers on a site's test rows, from which all metrics follow."""

from dataclasses import dataclass

import numpy as np

from feduq.calibration.statuses import Calibrated
from feduq.data.rows import Array
from feduq.evaluation.metric_sums import Summary, summarise
from feduq.evaluation.metrics.metric import MetricContext
from feduq.federation.queries import Statistic, WorkerData
from feduq.inference.batch_prediction import empty_prediction, predict_batches
from feduq.models.network import Network
from feduq.models.posterior import Posterior, Sampler
from feduq.tasks.prediction import Prediction, joined


@dataclass(frozen=True)
class EvaluationSums(Statistic[Summary]):
    """Predicts the test rows, and summarises the answers in a form that adds up over sites."""

    row_set = "test"

    posterior: Posterior
    calibrated: Calibrated
    error_cutoff: float  # past which an answer counts as wrong

    def zero(self, network: Network) -> Summary:
        return self._summary(network, empty_prediction(Sampler(network, self.posterior), self.calibrated), np.zeros(0))

    def compute(self, worker: WorkerData) -> Summary:
        network, rows = worker.get_network(), worker.rows
        prediction = joined(predict_batches(worker.sampler(self.posterior), self.calibrated, rows, {}), len(rows))
        return self._summary(network, prediction, rows.labels)

    def _summary(self, network: Network, prediction: Prediction, labels: Array) -> Summary:
        task = network.schema.task
        context = MetricContext(task, self.calibrated.calibration, self.error_cutoff, exact=False)
        return summarise(prediction, task.truth(labels), context)
