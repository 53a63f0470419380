"""The interface of a task. Below, N counts rows, S predictions for each row, and K a network's outputs."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from feduq.calibration.scaling import Scaling
from feduq.calibration.statuses import STATUSES, UNCALIBRATED, Calibrated
from feduq.data.labels import Label, positions
from feduq.data.rows import Array, Index
from feduq.tasks.prediction import Prediction, present


class Targets(Protocol):
    """What a task may ask about the targets of all workers together."""

    def classes(self) -> tuple[Label, ...]:
        """Return the labels that occur, sorted."""

    def mean_and_std(self) -> tuple[float, float]:
        """Return the mean and the standard deviation of targets that are numbers."""


@dataclass(frozen=True)
class Task(ABC):
    """A kind of target, with what was learnt about it from the rows. Its fields are saved in model.json."""

    name: str
    classes: tuple[Label, ...] = ()  # empty where the target has none

    output_meaning: ClassVar[str]  # for error messages
    headline: ClassVar[str]  # the key of the figure that stands for a model's quality
    higher_is_better: ClassVar[bool]
    statuses: ClassVar[tuple[str, ...]]  # those that its answers can have
    # Where errors have a size, answers past this quantile of them count as wrong.
    wrong_quantile: ClassVar[float | None] = None

    @classmethod
    @abstractmethod
    def from_targets(cls, targets: Targets) -> Self:
        """Return the task with the classes or the scale of the workers' targets."""

    @property
    @abstractmethod
    def outputs(self) -> int:
        """K, the number of outputs that a network must have."""

    @abstractmethod
    def truth(self, y: Array) -> Array:
        """Convert labels as they were read, [N], to the form that predictions are compared with."""

    @abstractmethod
    def encode(self, y: Array) -> Tensor:
        """Convert labels as they were read, [N], to the targets of the loss."""

    @abstractmethod
    def corrupt(self, targets: Tensor) -> Tensor:
        """Return the wrong targets that a simulated attacker trains on, [N]."""

    @abstractmethod
    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return each row's training loss, [N], from outputs [N, K]."""

    def bulk_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the same as `loss`, in the way that is fastest for the rows of many workers at once."""
        return self.loss(outputs, targets)

    @abstractmethod
    def link(self, outputs: Tensor) -> Tensor:
        """Convert outputs [..., K] to the parameters of predictive distributions, in float64. These are the samples."""

    @abstractmethod
    def fisher_information(self, outputs: Tensor) -> Tensor:
        """Return the likelihood's Fisher information in outputs [N, K], summed over the rows: [K, K]."""

    @abstractmethod
    def attack_gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the gradient of the mixture's loss in outputs [S, N, K], up to a positive factor for each row."""

    @abstractmethod
    def spread(self, samples: Tensor) -> Tensor:
        """Return how unsure each uncalibrated answer is, [N], as a positive number without a unit."""

    @abstractmethod
    def conformal_scores(self, samples: Tensor, targets: Tensor, scaling: Scaling) -> Tensor:
        """Return how badly each row's target fits its samples [S, N, K], as a logarithm: [N]."""

    @abstractmethod
    def answer(self, samples: Tensor, calibrated: Calibrated, thresholds: Tensor | None) -> dict[str, Tensor]:
        """Return the calibrated mixture of the samples [S, N, K], with its scores, as tensors with N rows.

        A key is a field of `Prediction`, where `labels` are indices into `classes`, or the name of a score. With each
        row's `thresholds` on the conformal score, [N, classes or 1], there are also sets or intervals, and there may be
        `clear`: a mask of the answers that are not ambiguous.

        Export traces this method, `link` and `spread`. So they use only torch, and branch on neither values nor N.
        """

    @abstractmethod
    def recalibrate(self, samples: Tensor, targets: Tensor, start: Scaling, weight: float) -> Scaling:
        """Return the scaling that fits the samples [S, N, K] to their targets, pulled toward `start`.

        Each row counts as `weight` independent ones.
        """

    @abstractmethod
    def errors(self, prediction: Prediction, truth: Array) -> Array:
        """Return the size of each row's error, [N]."""

    @abstractmethod
    def doubt(self, prediction: Prediction) -> Array:
        """Return how unsure each answer is, [N], as a logarithm that is near 0 for a guess."""

    @abstractmethod
    def quality(self, squared_errors: float, rows: float) -> float:
        """Return the headline metric, from the sum of the squares of `errors` over that many rows."""

    @abstractmethod
    def metric_sums(self, prediction: Prediction, truth: Array) -> dict[str, Any]:
        """Return the sums over the rows, as numbers or arrays, from which `metrics` follows."""

    @abstractmethod
    def metrics(self, sums: Mapping[str, Array], rows: int) -> dict[str, float | None]:
        """Return the task's metrics other than the headline, under their keys in results.json."""

    def predict(self, samples: Array, calibrated: Calibrated = UNCALIBRATED) -> Prediction:
        """Return the `answer` for the samples [S, N, K], without sets or intervals."""
        return self.prediction(self.answer(torch.from_numpy(samples), calibrated, None))

    def prediction(self, answer: Mapping[str, Tensor]) -> Prediction:
        """Return an answer as numpy arrays, with labels and statuses in place of their indices."""
        arrays: dict[str, Any] = {name: values.numpy() for name, values in answer.items()}
        arrays |= {name: np.array(words)[arrays[name]] for name, words in self.words.items() if name in arrays}
        scores = {name: arrays.pop(name) for name in answer if name not in Prediction.__dataclass_fields__}
        return Prediction(scores=scores, **arrays)

    @property
    def words(self) -> dict[str, tuple[Label, ...]]:
        """What the indices in an answer stand for, by their key."""
        return {"labels": self.classes, "status": STATUSES}

    def unit(self, name: str) -> tuple[float, float]:
        """Return the origin and the unit in which one figure of an answer is about 1 in size."""
        return 0.0, 1.0

    def class_of(self, targets: Tensor) -> Tensor:
        """Return each row's class, [N], on the CPU. Without classes, all rows are in class 0."""
        return targets.cpu() if self.classes else torch.zeros(len(targets), dtype=torch.int64)

    def predicted_classes(self, prediction: Prediction) -> Index:
        """Return each answer's index in `classes`, [N]. It need not be the likeliest class."""
        return positions(present(prediction.labels), self.classes)

    def error_cutoff(self, prediction: Prediction, truth: Array) -> float:
        """Return the size of error past which one of these answers counts as wrong."""
        return float(np.quantile(self.errors(prediction, truth), self.wrong_quantile)) if self.wrong_quantile else 0.0

    def mistakes(self, prediction: Prediction, truth: Array) -> Array:
        """Return a mask [N] of the answers that count as wrong."""
        return self.errors(prediction, truth) > self.error_cutoff(prediction, truth)

    def quality_of(self, prediction: Prediction, truth: Array) -> float:
        """Return the headline metric on these rows."""
        return self.quality(float(np.square(self.errors(prediction, truth)).sum()), len(truth))


def ratio(part: Any, whole: Any) -> float | None:
    """Return `part / whole`, or None if `whole` is 0: a share or a mean over no rows is undefined."""
    return float(part / whole) if whole else None
