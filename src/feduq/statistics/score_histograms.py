"""Histograms of the held-out rows' conformal scores and distances, from which the thresholds are set."""

from dataclasses import dataclass

import torch

from feduq.calibration.histogram import Histogram
from feduq.calibration.mahalanobis import Distance, as_vectors
from feduq.calibration.temperature import logs
from feduq.federation.queries import Statistic, WorkerData, add
from feduq.models.network import Network
from feduq.models.posterior import Posterior


@dataclass(frozen=True)
class Histograms:
    """A reply to `ScoreHistograms`: the conformal scores, by class or as one group, and the log-distances."""

    scores: Histogram
    distances: Histogram


@dataclass(frozen=True)
class ScoreHistograms(Statistic[Histograms]):
    """Counts the conformal scores and the log-distances of the rows that set the thresholds."""

    row_set = "thresholds"

    posterior: Posterior
    temperature: float
    by_class: bool
    distance: Distance

    def zero(self, network: Network) -> Histograms:
        groups = len(network.schema.classes) if self.by_class else 1
        return Histograms(Histogram.of(torch.zeros(0), groups=groups), Histogram.of(torch.zeros(0)))

    def compute(self, worker: WorkerData) -> Histograms:
        network, sampler = worker.get_network(), worker.sampler(self.posterior)
        schema, total = network.schema, self.zero(network)
        for x, y in worker.get_encoded().batches(worker.places, sampler.rows_at_once):
            outputs, features = sampler.with_features(x)
            scores = schema.task.conformal_scores(network.link(outputs), y.cpu(), self.temperature)
            distances = logs(self.distance(as_vectors(features, x, bool(schema.encoder.distance_inputs))))
            by_class = Histogram.of(scores, y.cpu() if self.by_class else 0, total.scores.groups)
            total = add(total, Histograms(by_class, Histogram.of(distances)))
        return total
