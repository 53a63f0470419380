"""The one statistic of a job with `epsilon`: sums over the held-out rows, with noise that each worker adds."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from feduq.calibration.private_calibration import (
    SCORE_BINS,
    STRANGENESS_BINS,
    PrivateSums,
    confidence_gaps,
    noise_of,
    novel_counts,
)
from feduq.calibration.scaling import Scaling, logs
from feduq.data.holdout import HELD_OUT
from feduq.federation.protocol import Noise
from feduq.federation.queries import WorkerData, add
from feduq.inference.model_outputs import ModelOutputs
from feduq.models.network import Network
from feduq.secret_random import secret_normal
from feduq.statistics.held_out import CalibratedStatistic


@dataclass(frozen=True)
class PrivateRelease(CalibratedStatistic[PrivateSums]):
    """Sums what calibration needs, as a Gaussian mechanism with the multiplier of `noise`."""

    row_set = HELD_OUT
    noisy = True

    by_class: bool
    noise: Noise  # at the rate 1; its steps are the releases that the job plans

    def zero(self, network: Network) -> PrivateSums:
        return self._of(network, self.no_outputs(network), torch.zeros(0, dtype=torch.int64))

    def of_rows(self, worker: WorkerData) -> PrivateSums:
        """Nothing is withheld and no output is refused, since either would tell of the rows without noise."""
        network, encoded, sampler = worker.get_network(), worker.get_encoded(), worker.sampler(self.posterior)
        total, detector = self.zero(network), self.calibrated.detector
        places = encoded.places(worker.name, HELD_OUT)
        novel = np.zeros((len(places), 3), bool)
        if len(total.novel) and len(places):
            novel = network.schema.novel(worker.rows.x[places - encoded.first[worker.name]])
        for x, targets in encoded.batches(places, sampler.rows_at_once):
            outputs, features, layers = sampler.with_features(x)
            samples, inputs = network.link(outputs).numpy(), network.schema.encoder.distance_inputs
            distances = detector(features, layers, x, inputs).numpy() if detector else None
            answers = ModelOutputs(
                samples, distances, novel[: len(x)], np.zeros((len(x), 1), np.int64), np.zeros(len(x), bool)
            )
            novel = novel[len(x) :]
            # A row whose output is not finite, or whose label the schema does not declare, counts nowhere.
            sound = np.isfinite(samples).all((0, 2)) & (network.schema.task.class_of(targets) >= 0).numpy()
            total = add(total, self._of(network, answers[sound], targets.cpu()[sound]))
        noised = {part: self._noised(part, own, len(total.novel) > 0) for part, own in total.parts.items()}
        return PrivateSums(**noised, workers=1)

    def _noised(self, part: str, sums: Tensor, with_novel: bool) -> Tensor:
        normal = secret_normal(sums.numel()).view(sums.shape)
        return sums + noise_of(part, self.noise.multiplier, 1, with_novel) * normal

    def _of(self, network: Network, outputs: ModelOutputs, targets: Tensor) -> PrivateSums:
        task, samples = network.schema.task, torch.from_numpy(outputs.samples)
        groups = (task.class_of(targets), task.conformal_groups) if self.by_class else (0, 1)
        judged = any(own.possible or own.declared for own in network.schema.features)
        return PrivateSums(
            SCORE_BINS.encode(task.conformal_scores(samples, targets, Scaling()), *groups),
            STRANGENESS_BINS.encode(logs(outputs.strangeness(task, self.calibrated.detector))),
            confidence_gaps(samples.mean(0), targets) if task.scaling_fit == "logistic" else samples.new_zeros(0),
            workers=0,
            novel=novel_counts(torch.from_numpy(outputs.novel)) if judged else samples.new_zeros(0),
        )
