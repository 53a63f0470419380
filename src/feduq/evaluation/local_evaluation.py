"""Judging a model on test rows and unfamiliar sets that are in this process."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from feduq.calibration.statuses import Calibration
from feduq.data.rows import Rows
from feduq.evaluation.evaluation_sets import EvaluationSets
from feduq.evaluation.fgsm import FGSM_SET, fgsm_attack
from feduq.evaluation.metric_sums import figures, summarise
from feduq.evaluation.metrics.metric import MetricContext
from feduq.inference.trained_model import TrainedModel
from feduq.tasks.prediction import Prediction, joined, subset
from feduq.tasks.task import Task


@dataclass(frozen=True)
class MethodResult:
    """One run of results.json, and the predictions that the report draws from."""

    run: dict[str, Any]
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
    result = judge(model.predict, sets, task, model.calibrated.calibration, **attacked)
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
    calibration: Calibration | None,
    **more_ood: Prediction,
) -> MethodResult:
    """Compute all metrics over the test rows together, and the task's own for each test set and worker."""
    test, truth = joined(map(predict, sets.tests.values()), len(sets)), sets.truth(task)
    ood = {name: predict(rows) for name, rows in sets.ood.items()} | more_ood
    context = MetricContext(task, calibration, task.error_cutoff(test, truth), exact=True, ood=ood)
    run = figures(summarise(test, truth, context), context)
    for key, places in {"tests": sets.places if len(sets.tests) > 1 else {}, "workers": sets.workers}.items():
        for name, at in places.items():
            run.setdefault(key, {})[name] = figures(
                summarise(subset(test, at), truth[at], context, ["quality"]), context
            )
    return MethodResult(run, test, ood)
