"""The sizes of a model's errors on a site's test rows, which tell what counts as a large one over all sites."""

from dataclasses import dataclass

import torch

from feduq.calibration.histogram import Histogram
from feduq.calibration.temperature import logs
from feduq.federation.queries import WorkerData
from feduq.inference.batch_prediction import all_outputs
from feduq.models.network import Network
from feduq.statistics.calibrated_statistic import CalibratedStatistic


@dataclass(frozen=True)
class ErrorHistogram(CalibratedStatistic[Histogram]):
    """Counts the logarithms of a model's errors on the test rows in a histogram."""

    row_set = "test"

    def zero(self, network: Network) -> Histogram:
        return Histogram.of(torch.zeros(0))

    def compute(self, worker: WorkerData) -> Histogram:
        schema, rows = worker.get_network().schema, worker.rows
        prediction = schema.task.predict(
            all_outputs(worker.sampler(self.posterior), None, (), rows).samples, self.calibrated
        )
        return Histogram.of(logs(torch.from_numpy(schema.task.errors(prediction, schema.task.truth(rows.labels)))))
