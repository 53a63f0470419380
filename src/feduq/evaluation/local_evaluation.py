"""Judging a model on test rows, on unfamiliar sets and under attack, all in this process."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
from torch import Tensor

from feduq.calibration.statuses import Calibrated
from feduq.calibration.subgroups import memberships
from feduq.data.rows import Rows
from feduq.errors import FeduqError
from feduq.evaluation.evaluation_sets import EvaluationSets
from feduq.evaluation.metric_sums import OF_A_PART, part_figures, summarise
from feduq.evaluation.metrics.metric import MetricContext
from feduq.evaluation.run_sums import Losses, RunSums, shuffled_losses
from feduq.federation.queries import add
from feduq.inference.batch_prediction import Attack
from feduq.inference.trained_model import TrainedModel
from feduq.models.posterior import Sampler
from feduq.schema.schema import Schema
from feduq.tasks.prediction import Prediction, joined, subset
from feduq.tasks.task import Task

FGSM_SET = "fgsm"


def check_attack(schema: Schema, sets: EvaluationSets, size: float) -> None:
    """Refuse an attack whose step is too large, whose name is taken, or that could move no input."""
    if schema.encoder.gives_pixels and size > 1:
        raise FeduqError(f"For fgsm, pixels go from 0 to 1. A step of {size:g} in bytes is {size / 255:.3g}.")
    if FGSM_SET in sets.ood:
        raise FeduqError(f'The attacked rows are the unfamiliar set "{FGSM_SET}". Give yours another name.')
    if schema.encoder.pretrained:
        raise FeduqError("fgsm does not reach through a backbone.")
    if not schema.encoder.attack_step().any():
        raise FeduqError("fgsm moves pixels, floats or a table's numbers, and these rows have none.")


def fgsm_attack(sampler: Sampler, targets: Tensor, size: float) -> Attack:
    """Return an attack: one step on the network's input that makes the true answer less likely, or the error larger."""
    task, encoder = sampler.network.schema.task, sampler.network.schema.encoder

    def attack(x: Tensor, rows: slice) -> Tensor:
        slopes = task.attack_gradient(sampler.network.standard(sampler(x)).double(), targets[rows].to(x.device)).to(
            x.dtype
        )
        direction = sampler.gradient(x, slopes).nan_to_num().sign()
        return encoder.clamp(x + size * encoder.attack_step().to(x.device) * direction)

    return attack


_MOST_IN_FULL = 200  # workers; more get only the task's own figures, since all would take longer than training


@dataclass(frozen=True)
class Judged:
    """One run of results.json. It is all that rows which stay at their sites give."""

    run: dict[str, Any]


@dataclass(frozen=True)
class MethodResult(Judged):
    """A run with the predictions that the report draws from."""

    test: Prediction
    ood: dict[str, Prediction]


def evaluate_model(model: TrainedModel, sets: EvaluationSets, fgsm: float | None = None) -> MethodResult:
    """Judge a trained model. With `fgsm`, the test rows are also attacked by a step of that size."""
    task, attacked, under_attack = model.schema.task, {}, {}
    if fgsm:
        parts = (
            model.predict(rows, fgsm_attack(model.sampler, task.encode(rows.labels), fgsm))
            for rows in sets.tests.values()
        )
        attacked[FGSM_SET] = joined(parts, len(sets))
        under_attack[f"fgsm_{task.headline}"] = task.quality_of(attacked[FGSM_SET], sets.truth(task))
    losses = reduce(add, (shuffled_losses(model.network, model.posterior, rows) for rows in sets.tests.values()))
    result = judge(model.predict, sets, task, model.calibrated, losses, **attacked)
    return replace(result, run=as_run(model, result.run | under_attack))


def as_run(model: TrainedModel, measured: dict[str, Any]) -> dict[str, Any]:
    """Return a run of results.json: the measured figures, between the method's name and what its training cost."""
    record, cost = model.record, model.record.cost
    traffic = {"bytes_up": cost.bytes_up, "bytes_down": cost.bytes_down, "train_seconds": cost.seconds}
    traffic["calibration_bytes"] = model.calibrated.bytes
    return {"method": record.method, "seed": record.config["seed"]} | measured | traffic | record.remarks


def judge(
    predict: Callable[[Rows], Prediction],
    sets: EvaluationSets,
    task: Task,
    calibrated: Calibrated,
    losses: Losses,
    **more_ood: Prediction,
) -> MethodResult:
    """Compute all metrics over the test rows together and in each subgroup, and some for each test set and worker."""
    test, truth = joined(map(predict, sets.tests.values()), len(sets)), sets.truth(task)
    ood = {name: predict(rows) for name, rows in sets.ood.items()} | more_ood
    context = MetricContext(task, calibrated, task.error_cutoff(test, truth), exact=True, ood=ood)
    members = np.concatenate([memberships(calibrated.subgroups, rows.x) for rows in sets.tests.values()])
    run = RunSums.of(test, truth, members, losses, context).figures(context)
    for key, places in {"tests": sets.places if len(sets.tests) > 1 else {}, "workers": sets.workers}.items():
        metrics = OF_A_PART if len(places) <= _MOST_IN_FULL else ["quality"]
        for name, at in places.items():
            run.setdefault(key, {})[name] = part_figures(
                summarise(subset(test, at), truth[at], context, metrics), context
            )
    return MethodResult(run, test, ood)
