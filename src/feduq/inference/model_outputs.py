"""A model's outputs for some rows before calibration, from which its answers under any calibration follow."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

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
    unreadable: Array  # [N]

    def __getitem__(self, rows: Array) -> "ModelOutputs":
        distances = None if self.distances is None else self.distances[rows]
        return ModelOutputs(
            self.samples[:, rows], distances, self.novel[rows], self.subgroups[rows], self.unreadable[rows]
        )

    @staticmethod
    def join(parts: Sequence["ModelOutputs"]) -> "ModelOutputs":
        """Join the outputs of consecutive batches."""
        return ModelOutputs(
            np.concatenate([part.samples for part in parts], 1),
            None if parts[0].distances is None else np.concatenate([present(part.distances) for part in parts]),
            np.concatenate([part.novel for part in parts]),
            np.concatenate([part.subgroups for part in parts]),
            np.concatenate([part.unreadable for part in parts]),
        )

    def strangeness(self, task: Task) -> Array:
        """Return the score that `unfamiliar` rests on, [N]: the distance, or without one how unsure the model is."""
        return task.spread(torch.from_numpy(self.samples)).numpy() if self.distances is None else self.distances

    def answers(self, task: Task, calibrated: Calibrated) -> Prediction:
        """Return the rows' answers, with their sets or intervals and their statuses if there are thresholds."""
        samples, novel, subgroups = map(torch.from_numpy, (self.samples, self.novel, self.subgroups))
        distances = None if self.distances is None else torch.from_numpy(self.distances)
        answer = whole_answer(task, calibrated, samples, distances, novel, subgroups)
        if "status" in answer:
            answer["status"][torch.from_numpy(self.unreadable)] = STATUSES.index("unfamiliar")
        return task.prediction(answer)


def whole_answer(
    task: Task, calibrated: Calibrated, samples: Tensor, distances: Tensor | None, novel: Tensor, subgroups: Tensor
) -> dict[str, Tensor]:
    """Return the task's answer with the distance, and with the status as an index into `STATUSES`. Export traces it."""
    calibration = calibrated.calibration
    answer = task.answer(samples, calibrated, calibration.thresholds_of(subgroups) if calibration else None)
    if distances is not None:
        answer["distance"] = distances
    if calibration:
        unfamiliar = calibration.is_unfamiliar(novel, task.spread(samples) if distances is None else distances)
        broken = samples.sum(0).sum(1).isnan()  # `predict` refuses such a row, but an exported file cannot
        ambiguous = (~answer.pop("clear")).long() if "clear" in answer else 0
        answer["status"] = torch.where(unfamiliar | broken, 2, ambiguous)
    return answer
