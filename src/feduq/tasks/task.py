"""The interface of a task: its likelihood, its conformal answer and its metrics. `Presentation` has the rest.

Below, N counts rows, S predictions for each row, and K a network's outputs.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from feduq.calibration.scaling import Scaling
from feduq.calibration.statuses import STATUSES, UNCALIBRATED, Calibrated
from feduq.config.settings import DataSettings
from feduq.data.codes import is_padded
from feduq.data.labels import Label, distinct
from feduq.data.rows import Array, Rows
from feduq.errors import FeduqError
from feduq.tasks.plain_likelihoods import PlainLikelihood
from feduq.tasks.prediction import Prediction
from feduq.tasks.presentation import Presentation


class Targets(Protocol):
    """What a task may ask about the targets of all workers together."""

    def classes(self) -> tuple[Label, ...]:
        """Return the labels that occur, sorted."""

    def mean_and_std(self) -> tuple[float, float]:
        """Return the mean and the standard deviation of targets that are numbers."""

    def histogram(self, edges: Array) -> Array:
        """Count such targets between rising edges, [edges + 1]. A value that equals an edge counts above it."""

    def words(self, column: str) -> tuple[dict[str, list[str]], set[str]]:
        """Return each worker's common values of a column, and the digests of those that are common only in all."""

    @property
    def settings(self) -> DataSettings:
        """The job's settings."""


class InputColumn(NamedTuple):
    """A table's column of numbers, dates or numbered categories, [N], with NaN for a missing cell."""

    name: str
    kind: str
    values: Array


@dataclass(frozen=True)
class Likelihood(ABC):
    """What training needs of a task: its targets, its loss, and the distributions that outputs stand for."""

    name: str
    classes: tuple[Label, ...] = ()  # empty where the target has none

    output_meaning: ClassVar[str]  # for error messages
    target_dtype: ClassVar[torch.dtype] = torch.float32  # of what `encode` gives
    # What a label is. A quantity is scaled, and a wild one is hidden. Classes are counted. A task reads others itself.
    labels_are: ClassVar[Literal["quantities", "classes", "other"]] = "quantities"
    closed_form: ClassVar[Literal["discriminant", "ridge"] | None] = None  # how `one-round` solves the last layer
    labels_are_times: ClassVar[bool] = False  # but for their sign, so that sites must agree on their unit
    input_findings: ClassVar[int] = 0  # the kinds of fault that `judge_inputs` looks for

    @classmethod
    @abstractmethod
    def from_targets(cls, targets: Targets) -> Self:
        """Return the task with the classes or the scale of the workers' targets."""

    @property
    @abstractmethod
    def outputs(self) -> int:
        """K, the number of outputs that a network must have."""

    @property
    def label_classes(self) -> tuple[Label, ...]:
        """The `classes`, if a row's label is one of them."""
        return self.classes if self.labels_are == "classes" else ()

    def cohort(self, y: Array) -> Array:
        """Return all labels of one worker [N] in a form that may be split, if a row's target depends on the others."""
        return y

    @abstractmethod
    def truth(self, y: Array) -> Array:
        """Convert labels as they were read, [N], to the form that predictions are compared with."""

    @abstractmethod
    def encode(self, y: Array) -> Tensor:
        """Convert labels as they were read, [N], to the targets of the loss: [N], or [N, columns]."""

    @abstractmethod
    def corrupt(self, targets: Tensor) -> Tensor:
        """Return the wrong targets that a simulated attacker trains on, [N]."""

    @abstractmethod
    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return each row's training loss, [N], from outputs [N, K]."""

    def bulk_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the same as `loss`, in the way that is fastest for the rows of many workers at once."""
        return self.loss(outputs, targets)

    def held_out_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return each row's loss for early stopping, [N], which is at least 0.

        It should not punish a confidence that calibration will correct.
        """
        return self.loss(outputs, targets).abs()

    @abstractmethod
    def link(self, outputs: Tensor) -> Tensor:
        """Convert outputs [..., K] to the parameters of predictive distributions, in float64. These are the samples."""

    @abstractmethod
    def fisher_information(self, outputs: Tensor) -> Tensor:
        """Return the likelihood's Fisher information in outputs [N, K], summed over the rows: [K, K]."""

    @abstractmethod
    def attack_gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the gradient of the mixture's loss in outputs [S, N, K], up to a positive factor for each row."""

    def ignoring_unknown(self, loss: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
        """Return the loss under which a row with an unknown target takes the same path, and has no gradient."""
        return loss

    def unknown_labels(self, y: Array, origin: str) -> Array:
        """Return those of the labels [N] that training never saw, and refuse labels of the wrong type."""
        if any(isinstance(label, str) and not is_padded(label) for label in distinct(y)[0]):
            raise FeduqError(f"The model predicts a number, but the targets of {origin} are words.")
        return y[:0]

    def check_coding(self, rows: Rows, strict: bool) -> None:  # noqa: B027
        """Refuse rows whose labels were read from other codes than in training. See `Schema.check` for `strict`."""

    def judge_inputs(self, y: Array, columns: Sequence[InputColumn], apart: Array) -> Array:
        """Return a mask [columns, `input_findings`] for rows with the labels y. `apart` has one row of each group."""
        return np.zeros((len(columns), 0), bool)

    def unfit_inputs(self, names: Sequence[str], found: Array) -> dict[str, str]:
        """Given the workers' findings, return the columns to drop with the reason, or refuse the job."""
        return {}

    def admitting(self, y: Array) -> Self:
        """Return the task without any bound on its answers that these labels [N] lie beyond."""
        return self

    def on_linear_scale(self) -> Self:
        """Return the task that learns the target as it is, and not its logarithm."""
        return self

    def checked_samples(self, samples: Array, source: str) -> Array:
        """Return the samples [S, N, K] that a user's function gave, or refuse them. `source` names it."""
        if samples.shape[2] != self.outputs or not np.isfinite(samples).all():
            raise FeduqError(f"{source} must give [S, N, {self.outputs}] finite numbers.")
        return samples

    def unlink(self, linked: Tensor, checked: bool) -> Tensor:
        """Return the outputs [..., K] that stand for what a user's own link gave. If `checked`, refuse bad values."""
        raise FeduqError(f"The task {self.name} takes no link of your own. Leave link out.")

    @property
    def plain_likelihood(self) -> PlainLikelihood:
        """The likelihood that coefficients are fitted by. A task that has none raises the error which says why."""
        raise FeduqError(f"The task {self.name} has no coefficients.")

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that its fields fix, other than `task`."""
        return {}


class Conformal(Likelihood):
    """What calibration and `predict` need of a task: its answer, and the score that thresholds are set on."""

    statuses: ClassVar[tuple[str, ...]] = ("ok", "unfamiliar")  # those that its answers can have
    decisions: ClassVar[tuple[str, ...]] = ()  # which of `max_error` and `sensitivity` it can promise
    # What is fitted on held-out rows before the thresholds are set. With None, the answers stay as they are.
    scaling_fit: ClassVar[Literal["logistic", "stretch"] | None] = None
    # Whether a new scaling leaves the conformal scores as they were, so that the same rows can fit it and set the
    # thresholds. Otherwise they are divided.
    keeps_scores: ClassVar[bool] = False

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

    @property
    def conformal_groups(self) -> int:
        """The number of groups of targets that can each have a threshold of their own."""
        return 1

    def class_of(self, targets: Tensor) -> Tensor:
        """Return each row's conformal group, [N], on the CPU. It is -1 for a target that the task does not know."""
        return torch.zeros(len(targets), dtype=torch.int64)

    def weights_of(self, targets: Tensor) -> Tensor:
        """Return what each row counts for in calibration, [N] in float64 on the CPU."""
        return torch.ones(len(targets), dtype=torch.float64)

    def class_probabilities(self, samples: Tensor) -> Tensor:
        """For a task with classes, return their probabilities before calibration, [N, classes]."""
        return samples.mean(0)

    def predict(self, samples: Array, calibrated: Calibrated = UNCALIBRATED) -> Prediction:
        """Return the `answer` for the samples [S, N, K], without sets or intervals."""
        return self.prediction(self.answer(torch.from_numpy(samples), calibrated, None))

    def prediction(self, answer: Mapping[str, Tensor]) -> Prediction:
        """Return an answer as numpy arrays, with labels and statuses in place of their indices."""
        arrays: dict[str, Any] = {name: values.numpy() for name, values in answer.items()}
        arrays |= {name: np.array(words)[arrays[name]] for name, words in self.words.items() if name in arrays}
        scores = {name: arrays.pop(name) for name in answer if name not in Prediction.__dataclass_fields__}
        return Prediction(scores=scores, **arrays, **self.axes)

    @property
    def axes(self) -> dict[str, Any]:
        """The fields of a `Prediction` that are the same for all rows."""
        return {}

    @property
    def words(self) -> dict[str, tuple[Label, ...]]:
        """What the indices in an answer stand for, by their key."""
        return {"labels": self.classes, "status": STATUSES}

    def unit(self, name: str) -> tuple[float, float]:
        """Return the origin and the unit in which one figure of an answer is about 1 in size."""
        return 0.0, 1.0


@dataclass(frozen=True)
class Task(Conformal, Presentation):
    """A kind of target, with what was learnt about it from the rows. Its fields are saved in model.json."""

    # Which of the `listed` metrics it has. One must give `calibration`, on which a report's first screen rests.
    own_metrics: ClassVar[tuple[str, ...]]
    # Those of its `metric_sums` that show single rows' targets. They leave a site only when it is asked to evaluate.
    revealing_sums: ClassVar[tuple[str, ...]] = ()
    # Where errors have a size, answers past this quantile of them count as wrong.
    wrong_quantile: ClassVar[float | None] = None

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
    def metrics(self, sums: Mapping[str, Any], rows: int) -> Mapping[str, Any]:
        """Return the task's metrics other than the headline, under their keys in results.json."""

    def outcome(self, truth: Array) -> Array:
        """For a task with classes, return the index of each row's true one, [N]."""
        return truth

    def truth_weights(self, truth: Array) -> Array:
        """Return what each row counts for in the figures, [N]. It is 0 where the truth is not known."""
        return np.ones(len(truth), np.int64)

    def check_judged(self, truth: Array, origin: str) -> None:
        """Refuse rows of which none counts for anything."""

    def mean_position(self, mean: Array) -> Array:
        """Return a rising function of the predicted means [N] that is about 1 in size, by which they are binned."""
        return np.arcsinh(mean)

    def entropy_position(self, entropy: Tensor) -> Tensor:
        """Return a rising function of the entropies [N] that spreads them over the bins of a histogram."""
        return entropy

    def error_cutoff(self, prediction: Prediction, truth: Array) -> float:
        """Return the size of error past which one of these answers counts as wrong."""
        return float(np.quantile(self.errors(prediction, truth), self.wrong_quantile)) if self.wrong_quantile else 0.0

    def mistakes(self, prediction: Prediction, truth: Array) -> Array:
        """Return a mask [N] of the answers that count as wrong."""
        return self.errors(prediction, truth) > self.error_cutoff(prediction, truth)

    def quality_of(self, prediction: Prediction, truth: Array) -> float:
        """Return the headline metric on these rows."""
        weights = self.truth_weights(truth)
        return self.quality(float(weights @ np.square(self.errors(prediction, truth))), float(weights.sum()) or 1)


def ratio(part: Any, whole: Any) -> float | None:
    """Return `part / whole`, or None if `whole` is 0: a share or a mean over no rows is undefined."""
    return float(part / whole) if whole else None
