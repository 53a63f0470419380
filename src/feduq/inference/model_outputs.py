"""A model's outputs for some rows before calibration, from which its answers under any calibration follow."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from feduq.calibration.statuses import STATUSES, Calibrated
from feduq.data.rows import Array, Index
from feduq.tasks.prediction import Prediction, present
from feduq.tasks.task import Task


@dataclass(frozen=True)
class ModelOutputs:
    """All that calibration reads of N rows, apart from their targets."""

    samples: Array  # [S, N, K]
    distances: Array | None  # [N]; None for a model that has no distance
    novel: Array  # [N, 2]: the row has a gap, and a category, that training never saw
    subgroups: Index  # [N, columns], as `memberships` gives them

    def __getitem__(self, rows: Array) -> "ModelOutputs":
        distances = None if self.distances is None else self.distances[rows]
        return ModelOutputs(self.samples[:, rows], distances, self.novel[rows], self.subgroups[rows])

    @staticmethod
    def join(parts: Sequence["ModelOutputs"]) -> "ModelOutputs":
        """Join the outputs of consecutive batches."""
        return ModelOutputs(
            np.concatenate([part.samples for part in parts], 1),
            None if parts[0].distances is None else np.concatenate([present(part.distances) for part in parts]),
            np.concatenate([part.novel for part in parts]),
            np.concatenate([part.subgroups for part in parts]),
        )

    def strangeness(self, task: Task) -> Array:
        """Return the score that `unfamiliar` rests on, [N]: the distance, or without one how unsure the model is."""
        return task.spread(self.samples) if self.distances is None else self.distances

    def answers(self, task: Task, calibrated: Calibrated) -> Prediction:
        """Return the rows' answers, with their sets or intervals and their statuses if there are thresholds."""
        calibration = calibrated.calibration
        thresholds = calibration.thresholds_of(self.subgroups) if calibration else None
        prediction = task.predict(self.samples, calibrated, thresholds)
        if self.distances is not None:
            prediction.scores["distance"] = self.distances
        if calibration is None:
            return prediction
        clear = prediction.sets is None or calibration.is_clear(
            prediction.sets, present(prediction.probabilities), task.predicted_classes(prediction)
        )
        status = np.where(calibration.is_unfamiliar(self.novel, self.strangeness(task)), 2, np.logical_not(clear))
        return replace(prediction, status=np.array(STATUSES)[status])
