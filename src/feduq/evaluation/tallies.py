"""The figures of a run from sums and histograms, for test rows that stay at their sites.

Sums give their figures exactly. Scores go into the bins of `conformal.histogram`, so rows within about 0.2% of each
other tie in AUROC.
"""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feduq import metrics
from feduq.calibration import conformal
from feduq.calibration.statuses import STATUSES, Calibration
from feduq.calibration.temperature import logs, tempered
from feduq.data.rows import Array
from feduq.evaluation.figures import detection
from feduq.federation.protocol import Statistic
from feduq.federation.sums import total
from feduq.inference.prediction import Prediction, present
from feduq.schema.schema import Schema

BINS = 15  # of confidence
SUMS = ("rows", "known", "right", "nll", "brier", "squared", "absolute", "covered", "size")


def tally(
    prediction: Prediction, truth: Array, schema: Schema, calibration: Calibration | None, largest: float
) -> Statistic:
    """One site's share. In regression, `largest` is the log of the error past which an answer counts as wrong."""
    values: dict[str, Any] = {"rows": np.ones(len(truth))}
    if schema.regression:
        error, std = np.abs(present(prediction.mean) - truth), present(prediction.std)
        sizes = logs(torch.from_numpy(error))
        wrong, quality = (sizes > largest).numpy(), error**2
        values |= {"squared": quality, "absolute": error, "nll": (np.log(2 * np.pi * std**2) + quality / std**2) / 2}
        if calibration:
            values |= {"covered": error <= calibration.half_width * std, "size": std}
        result: Statistic = {"sizes": conformal.histogram(sizes)}
    else:
        p, known = present(prediction.probabilities), truth >= 0
        wrong = p.argmax(1) != truth
        values |= {"known": known, "right": (quality := ~wrong)}
        if known.any():
            values |= {name: known * getattr(metrics, name)(p[known], truth[known]) for name in ("nll", "brier")}
        if prediction.sets is not None:
            values |= {"covered": prediction.sets[np.arange(len(p)), truth] & known, "size": prediction.sets.sum(1)}
        result = _of_classes(p, truth, values.get("covered", wrong & False), calibration)
    marks = [np.zeros(len(truth), bool) if prediction.status is None else prediction.status == s for s in STATUSES]
    groups = torch.from_numpy(wrong).long()
    return result | {
        "sums": _floats([np.sum(values.get(name, 0)) for name in SUMS]),
        "status": _floats([[marked.sum(), quality[marked].sum()] for marked in marks]),
        "scores": {name: _histogram(name, score, schema, groups) for name, score in prediction.scores.items()},
    }


def largest_tenth(tallies: Mapping[str, Statistic]) -> float:
    return float(conformal.thresholds((own["sizes"] for own in tallies.values()), Fraction(9, 10)))


def figures_from(
    tallies: Mapping[str, Statistic], schema: Schema, calibration: Calibration | None, ood: Mapping[str, Prediction]
) -> dict[str, Any]:
    """As `figures.figures` gives for the same rows in one place."""
    parts = list(tallies.values())
    sums = total(
        (name, {k: own[k] for k in ("sums", "status", "bins", "classes") if k in own}) for name, own in tallies.items()
    )
    scores = {name: _unpacked([own["scores"][name] for own in parts]) for name in parts[0]["scores"]}
    result = _quality(sums, schema, calibration)
    result["ood"] = {
        key: {
            name: detection(name, bins, _unpacked([_histogram(name, strange.scores[name], schema)])[0])
            for name, (bins, _) in scores.items()
        }
        for key, strange in ood.items()
    }
    result["errors"] = {
        name: detection(name, bins[wrong == 0], bins[wrong == 1]) for name, (bins, wrong) in scores.items()
    }
    if calibration:
        result["status"] = {}
        for status, (rows, quality) in list(zip(STATUSES, sums["status"].tolist(), strict=True))[
            :: 1 + schema.regression
        ]:
            figure = (
                {"rmse": (quality / rows) ** 0.5 if rows else None}
                if schema.regression
                else {"accuracy": _ratio(quality, rows)}
            )
            result["status"][status] = {"share": rows / result["rows"], **figure}
        result["unfamiliar"] = {key: float(np.mean(strange.status == "unfamiliar")) for key, strange in ood.items()}
    if not schema.regression:
        bins, groups = _unpacked([own["probabilities"] for own in parts])
        result["classes"] = {
            str(label): {
                "rows": int(real),
                "recall": _ratio(both, real),
                "precision": _ratio(both, said),
                "auroc": metrics.auroc(bins[groups == 2 * place], bins[groups == 2 * place + 1]),
                **({"coverage": _ratio(covered, real)} if calibration else {}),
            }
            for place, (label, (real, said, both, covered)) in enumerate(
                zip(schema.classes, sums["classes"].T.tolist(), strict=True)
            )
        }
        if calibration:
            before = float(sums["bins"][1].abs().sum()) / result["rows"]
            result |= {"temperature": float(calibration.temperature), "ece_uncalibrated": before}
    return result | {"workers": {name: _quality(own, schema, calibration) for name, own in tallies.items()}}


def _of_classes(p: Array, truth: Array, covered: Array, calibration: Calibration | None) -> Statistic:
    classes, said, probabilities = p.shape[1], p.argmax(1), torch.from_numpy(p)
    right, edges = said == truth, np.linspace(0, 1, BINS + 1)[1:-1]
    before = tempered(probabilities, 1 / float(calibration.temperature)).numpy() if calibration else p
    gaps = [np.bincount(np.searchsorted(edges, sure), sure - right, BINS) for sure in (p.max(1), before.max(1))]
    counts = [np.bincount(rows, minlength=classes) for rows in (truth[truth >= 0], said, said[right], truth[covered])]
    groups = 2 * torch.arange(classes) + (torch.from_numpy(truth)[:, None] == torch.arange(classes))
    odds = conformal.histogram(-conformal.label_scores(probabilities).ravel(), groups.ravel())
    return {"bins": _floats(gaps), "classes": _floats(counts), "probabilities": odds}


def _quality(own: Statistic, schema: Schema, calibration: Calibration | None) -> dict[str, Any]:
    sums = dict(zip(SUMS, own["sums"].tolist(), strict=True))
    mean = {name: value / sums["rows"] for name, value in sums.items()}
    result: dict[str, Any] = {"rows": int(sums["rows"])}
    if schema.regression:
        result |= {"rmse": mean["squared"] ** 0.5, "mae": mean["absolute"], "nll": mean["nll"]}
        result |= dict.fromkeys(("accuracy", "ece", "brier"))
    else:
        result |= {"accuracy": mean["right"], "ece": float(own["bins"][0].abs().sum()) / sums["rows"]}
        result |= {name: _ratio(sums[name], sums["known"]) for name in ("nll", "brier")}
    if calibration and schema.regression:
        width = 2 * calibration.half_width * mean["size"]
        result |= {"coverage": mean["covered"], "interval_width": width if math.isfinite(width) else None}
    elif calibration:
        result |= {"coverage": mean["covered"], "set_size": mean["size"]}
    return result


def _histogram(name: str, score: Array, schema: Schema, groups: Tensor | None = None) -> Tensor:
    values = torch.from_numpy(score)
    if name != "entropy":
        values = logs(values)
    elif not schema.regression:  # wrong answers crowd below the largest entropy, as right ones do above 0
        values = logs(values) - logs(math.log(schema.outputs) - values)
    return conformal.histogram(values, groups)


def _unpacked(histograms: list[Tensor]) -> tuple[Array, Array]:
    """Each row's bin and group."""
    groups, bins = np.divmod(np.repeat(*torch.cat(histograms, 1).numpy()), len(conformal.EDGES))
    return bins, groups


def _floats(values: Any) -> Tensor:
    return torch.from_numpy(np.array(values, float))


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None
