"""The sizes of a model's errors on a site's test rows, which tell what counts as a large one over all sites."""

from dataclasses import dataclass

import torch

from feduq.calibration.histogram import Histogram
from feduq.calibration.statuses import Calibrated
from feduq.calibration.temperature import logs
from feduq.federation.queries import Statistic, WorkerData
from feduq.inference.batch_prediction import predict_batches
from feduq.models.network import Network
from feduq.models.posterior import Posterior
from feduq.tasks.prediction import joined


@dataclass(frozen=True)
class ErrorHistogram(Statistic[Histogram]):
    """Counts the logarithms of a model's errors on the test rows in a histogram."""

    row_set = "test"

    posterior: Posterior

    def zero(self, network: Network) -> Histogram:
        return Histogram.of(torch.zeros(0))

    def compute(self, worker: WorkerData) -> Histogram:
        schema, rows = worker.get_network().schema, worker.rows
        prediction = joined(predict_batches(worker.sampler(self.posterior), Calibrated(), rows, {}), len(rows))
        return Histogram.of(logs(torch.from_numpy(schema.task.errors(prediction, schema.task.truth(rows.labels)))))
