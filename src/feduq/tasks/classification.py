"""Classification: one logit for each class, cross-entropy, and prediction sets."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from feduq.calibration.conformal import label_scores
from feduq.calibration.scaling import Scaling, double, log_loss, logs, recalibrate_probabilities
from feduq.calibration.statuses import STATUSES, Calibrated, log_odds
from feduq.data.labels import positions
from feduq.data.rows import Array
from feduq.errors import FeduqError
from feduq.metrics import brier, nll
from feduq.tasks.class_presentation import ClassPresentation
from feduq.tasks.plain_likelihoods import Logistic
from feduq.tasks.prediction import Prediction, present
from feduq.tasks.task import Targets, Task, ratio

_CONFIDENCE_BINS = 15

SOFTENING = 4.0  # a temperature at which the entropy depends on all logits, and not only on the largest two


@dataclass(frozen=True)
class Classification(ClassPresentation, Task):
    """The task of predicting one of K classes.

    Its samples are probabilities. Its targets are indices into `classes`, or -1 for an unknown label.
    """

    name: Literal["classification"] = "classification"

    output_meaning = "a logit for each class"
    target_dtype, labels_are, closed_form = torch.int64, "classes", "discriminant"
    statuses, decisions, scaling_fit, keeps_scores = STATUSES, ("max_error", "sensitivity"), "logistic", True
    own_metrics = "by_class", "uncalibrated_ece", "risk_calibration", "confusion", "by_threshold"

    @classmethod
    def from_targets(cls, targets: Targets) -> Self:
        return cls(classes=targets.classes())

    @property
    def outputs(self) -> int:
        return len(self.classes)

    @property
    def plain_likelihood(self) -> Logistic:
        if len(self.classes) != 2:
            raise FeduqError(
                f"Odds ratios need two classes, and the target has {len(self.classes):,}. Fit again with positive, "
                "which sets the classes that it names against all others."
            )
        return Logistic(str(self.classes[1]))

    def truth(self, y: Array) -> Array:
        return positions(y, self.classes)

    def encode(self, y: Array) -> Tensor:
        return torch.from_numpy(self.truth(y))

    def corrupt(self, targets: Tensor) -> Tensor:
        return (targets + 1) % self.outputs

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(outputs, targets, reduction="none")

    def bulk_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if outputs.shape[1] >= 16:
            return self.loss(outputs, targets)
        # So few classes do not fill a CPU's vector register. With the classes first, the softmax runs across rows.
        return F.cross_entropy(outputs.T[None], targets[None], reduction="none").view(-1)

    def held_out_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the Brier score."""
        return (outputs.softmax(1) - F.one_hot(targets, self.outputs)).square().sum(1).nan_to_num(2.0)

    def link(self, outputs: Tensor) -> Tensor:
        return outputs.double().softmax(-1)

    def fisher_information(self, outputs: Tensor) -> Tensor:
        p = outputs.softmax(1)
        return torch.diag(p.sum(0)) - p.T @ p

    def attack_gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        # The true class's term is the sum of the others', so that it does not round to zero where the model is sure.
        log_p = outputs.log_softmax(2)
        true = F.one_hot(torch.where(targets >= 0, targets, log_p.logsumexp(0).argmax(1)), self.outputs).bool()
        others = (log_p + log_p[:, true][..., None]).masked_fill(true, -torch.inf)
        others = (others - others.amax((0, 2), keepdim=True)).exp()
        return others - true * others.sum(2, keepdim=True)

    def spread(self, samples: Tensor) -> Tensor:
        """It is the odds of the entropy against its largest value, after a high temperature (Liang et al. 2018)."""
        softened = samples.mean(0) ** (1 / SOFTENING)
        entropy = _entropy(softened / softened.sum(1, keepdim=True))
        return entropy / (double(math.log(self.outputs)) - entropy).clamp(min=1e-12)

    def conformal_scores(self, samples: Tensor, targets: Tensor, scaling: Scaling) -> Tensor:
        return label_scores(scaling.logits(samples.mean(0)).softmax(1)).gather(1, targets[:, None])[:, 0]

    def answer(self, samples: Tensor, calibrated: Calibrated, thresholds: Tensor | None) -> dict[str, Tensor]:
        mean = samples.mean(0)
        logits = calibrated.scaling.logits(mean)
        labels = (logits + double(calibrated.decision or 0)).argmax(1)
        probabilities = mean if calibrated.scaling == Scaling() else logits.softmax(1)
        answer = {"labels": labels, "probabilities": probabilities, "entropy": _entropy(mean)}
        if len(samples) > 1:
            answer["variance"] = (samples - mean).square().mean(0).amax(1)
            answer["mutual_information"] = (answer["entropy"] - _entropy(samples).mean(0)).clamp(min=0)
        if (calibration := calibrated.calibration) and thresholds is not None:
            sets = label_scores(calibration.scaling.logits(mean).softmax(1)) <= thresholds
            answer |= {"sets": sets, "clear": calibration.is_clear(sets, probabilities, labels)}
        return answer

    def recalibrate(self, samples: Tensor, targets: Tensor, start: Scaling, weight: float) -> Scaling:
        return recalibrated(self, samples, targets, start, weight)

    def errors(self, prediction: Prediction, truth: Array) -> Array:
        return (self.predicted_classes(prediction) != truth).astype(float)

    def doubt(self, prediction: Prediction) -> Array:
        return -log_odds(present(prediction.probabilities), self.predicted_classes(prediction)).numpy()

    def entropy_position(self, entropy: Tensor) -> Tensor:
        """Wrong answers crowd below the largest entropy, as right ones do above 0."""
        return logs(entropy) - logs(math.log(self.outputs) - entropy)

    def quality(self, squared_errors: float, rows: float) -> float:
        return (rows - squared_errors) / rows

    def metric_sums(self, prediction: Prediction, truth: Array) -> dict[str, Any]:
        p, known, sets = present(prediction.probabilities), truth >= 0, prediction.sets
        sums = {"known": known.sum(), "nll": 0.0, "brier": 0.0, "gaps": confidence_gaps(p, truth)}
        if known.any():
            sums["nll"] = known.sum() * nll(p[known], truth[known])
            sums["brier"] = known.sum() * brier(p[known], truth[known])
        if sets is not None:
            sums |= {"coverage": (sets[np.arange(len(p)), truth] & known).sum(), "set_size": sets.sum()}
        return sums

    def metrics(self, sums: Mapping[str, Array], rows: int) -> dict[str, float | None]:
        return {
            "nll": ratio(sums["nll"], sums["known"]),
            "ece": ratio(np.abs(sums["gaps"]).sum(), rows),
            "brier": ratio(sums["brier"], sums["known"]),
            **{name: ratio(sums[name], rows) for name in ("coverage", "set_size") if name in sums},
        }

    @property
    def conformal_groups(self) -> int:
        return len(self.classes)

    def class_of(self, targets: Tensor) -> Tensor:
        return targets.cpu()

    def ignoring_unknown(self, loss: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
        return lambda outputs, y: loss(outputs, y.clamp(min=0)) * (y >= 0)

    def unknown_labels(self, y: Array, origin: str) -> Array:
        return y[self.truth(y) < 0]

    def checked_samples(self, samples: Array, source: str) -> Array:
        if samples.shape[2] != self.outputs:
            raise FeduqError(f"{source} gives {samples.shape[2]} probabilities for {self.outputs} classes.")
        if not (samples.min() >= 0 and np.allclose(samples.sum(2), 1, atol=0.02)):
            raise FeduqError(f"{source} must give probabilities that sum to 1. Apply a softmax to logits.")
        return samples / samples.sum(2, keepdims=True)

    def unlink(self, linked: Tensor, checked: bool) -> Tensor:
        if checked and ((linked < 0).any() or ((linked.sum(-1) - 1).abs() > 1e-3).any()):
            raise FeduqError("The link must give probabilities: no value below 0, and a sum of 1 in each row.")
        return logs(linked)


def recalibrated(task: Task, samples: Tensor, targets: Tensor, start: Scaling, weight: float) -> Scaling:
    """Do `recalibrate` for any task with classes."""
    mean, classes, weights = task.class_probabilities(samples), task.class_of(targets), task.weights_of(targets)
    return recalibrate_probabilities(
        lambda own: replace(log_loss(own.logits(mean), classes, weights), independent=weight * len(targets)), start
    )


def confidence_gaps(probabilities: Array, truth: Array, weights: Array | int = 1) -> Array:
    """Return, for each bin of confidence, the summed confidence minus the number of right answers: [bins].

    ECE is the sum of their absolute values, divided by the number of rows.
    """
    confidence, edges = probabilities.max(1), np.linspace(0, 1, _CONFIDENCE_BINS + 1)[1:-1]
    gaps = weights * (confidence - (probabilities.argmax(1) == truth))
    return np.bincount(np.searchsorted(edges, confidence), gaps, _CONFIDENCE_BINS).astype(float)


def _entropy(p: Tensor) -> Tensor:
    return (p * logs(p)).sum(-1).abs()
