"""A model's outputs for some rows before calibration, from which its answers under any calibration follow."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feduq.calibration.detector import Detector
from feduq.calibration.statuses import Calibrated
from feduq.data.rows import Array, Index
from feduq.tasks.prediction import Prediction
from feduq.tasks.task import Task


@dataclass(frozen=True)
class ModelOutputs:
    """All that calibration reads of N rows, apart from their targets."""

    samples: Array  # [S, N, K]
    distances: Array | None  # [N, 1 + inner layers]; None for a model that has no detector
    novel: Array  # [N, 3]: the row has a gap, a category and a number unlike any in training
    subgroups: Index  # [N, columns], as `memberships` gives them
    unreadable: Array  # [N]
    last_known: Array | None = None  # [N], as `Schema.last_known` gives it

    def __getitem__(self, rows: Array) -> "ModelOutputs":
        fields: dict[str, Any] = {name: own if own is None else own[rows] for name, own in self._by_row.items()}
        return ModelOutputs(self.samples[:, rows], **fields)

    @property
    def _by_row(self) -> dict[str, Array | None]:
        return {name: own for name, own in vars(self).items() if name != "samples"}

    @staticmethod
    def join(parts: Sequence["ModelOutputs"]) -> "ModelOutputs":
        """Join the outputs of consecutive batches."""
        fields: dict[str, Any] = {
            name: own if own is None else np.concatenate([getattr(part, name) for part in parts])
            for name, own in parts[0]._by_row.items()
        }
        return ModelOutputs(np.concatenate([part.samples for part in parts], 1), **fields)

    def strangeness(self, task: Task, detector: Detector | None) -> Tensor:
        """Return the score on which the threshold for `unfamiliar` is set, [N]."""
        distances = None if self.distances is None else torch.from_numpy(self.distances)
        return _strangeness(task, detector, torch.from_numpy(self.samples), distances)

    def answers(self, task: Task, calibrated: Calibrated) -> Prediction:
        """Return the rows' answers, with their sets or intervals and their statuses if there are thresholds."""
        samples, *marks = map(torch.from_numpy, (self.samples, self.novel, self.subgroups, self.unreadable))
        distances = None if self.distances is None else torch.from_numpy(self.distances)
        prediction = task.prediction(whole_answer(task, calibrated, samples, distances, *marks))
        return replace(prediction, _last_known=self.last_known)


def whole_answer(
    task: Task,
    calibrated: Calibrated,
    samples: Tensor,
    distances: Tensor | None,
    novel: Tensor,
    subgroups: Tensor,
    unreadable: Tensor,
) -> dict[str, Tensor]:
    """Return the answer with the detector's scores, and the status as an index into `STATUSES`. Export traces it."""
    calibration = calibrated.calibration
    answer = task.answer(samples, calibrated, calibration.thresholds_of(subgroups) if calibration else None)
    strangeness = _strangeness(task, calibrated.detector, samples, distances)
    if distances is not None:
        answer |= {"distance": distances[:, 0], "ood_score": strangeness}
    if calibration:
        unfamiliar, answer["ood_score"] = calibration.judged(novel, unreadable, strangeness)
        broken = samples.sum(0).sum(1).isnan()  # `predict` refuses such a row, but an exported file cannot
        ambiguous = (~answer.pop("clear")).long() if "clear" in answer else 0
        answer["status"] = torch.where(unfamiliar | broken, 2, ambiguous)
    return answer


def _strangeness(task: Task, detector: Detector | None, samples: Tensor, distances: Tensor | None) -> Tensor:
    """Return the detector's score, or without one how unsure the model is."""
    spread = task.spread(samples)
    return detector.score(distances, spread) if detector and distances is not None else spread
