"""The model card's section with the figures on the held-out rows."""

from collections.abc import Mapping, Sequence
from typing import Any

from feduq.calibration.statuses import Calibrated
from feduq.inference.model_card.markdown import bullets, table, text
from feduq.inference.model_card.promises import dependence, seen_row_doubts
from feduq.inference.trained_model import Record
from feduq.tasks.task import Task

_SHARE = ".1%"
_MOST_CLASSES = 30  # in the table
_OVERALL = {
    "accuracy": ("Accuracy", _SHARE),
    "auroc": ("AUROC, where 0.5 is guessing and 1 is perfect", ".3f"),
    "ece": ("Calibration error (ECE), the mean gap between confidence and accuracy", _SHARE),
    "rmse": ("Root mean squared error (RMSE)", ".4g"),
    "mae": ("Mean absolute error", ".4g"),
    "coverage": ("Coverage, how often the set or interval holds the truth", _SHARE),
}
_BY_CLASS = {
    "recall": "Found (recall)",
    "precision": "Right when predicted (precision)",
    "coverage": "Coverage",
    "ok_error": "Wrong when predicted and `ok`",
}


def figures_section(record: Record, calibrated: Calibrated) -> list[str]:
    """Give the figures and the weaknesses that they show, or say why there are none."""
    if not (run := record.held_out):
        if calibrated.calibration is None:
            why = "no rows were held out"
        elif "epsilon" in record.config and "recalibrated_on" not in record.remarks:
            why = "they would be outside the privacy budget"
        else:
            why = "too few rows were held out, or the model was not judged on them"
        return [f"There are none, since {why}. `feduq evaluate` gives figures on test rows."]
    whose = "rows of the site that calibrated it" if "recalibrated_on" in record.remarks else "of the workers' rows"
    seen = "which were held out of training"
    if "folds" in record.remarks and "recalibrated_on" not in record.remarks:
        seen = "each scored by the member that never saw it"
    if seen_row_doubts(record):
        seen = "which may have trained the model. If they did, the figures are too good"
    opening = (
        f"These are from {run['rows']:,} {whose}, {seen}. The same rows calibrated the model, "
        "so the coverage, the statuses and the calibration error are no independent test."
    )
    columns = 3
    if together := dependence(record):
        opening += f" {together} So the figures are far less sure than that many rows suggest, and have no intervals."
        columns = 2
    return [
        opening,
        bullets(f"**Warning.** {text(sentence)}" for sentence in run["weaknesses"]),
        table(
            ("Figure", "Value", "95% interval")[:columns],
            (row[:columns] for row in _overall(record.setup.schema.task, run)),
        ),
        _by_class(run.get("classes", {})),
        *_risks(record.setup.schema.task, run.get("risks", [])),
    ]


def _risks(task: Task, bands: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return a table of the predicted against the observed risk, if the model has kept one."""
    rows = [(f"{own['rows']:,}", _shown(own["predicted"], _SHARE), _shown(own["observed"], _SHARE)) for own in bands]
    opening = f"The {text(task.mean_name)}, in bands from the lowest to the highest, against how often it came true:"
    return [opening, table(("Rows", "Predicted", "Observed"), rows)] if rows else []


def _overall(task: Task, run: Mapping[str, Any]) -> list[tuple[str, str, str]]:
    """Return a row for each figure over all rows, with the baseline's after the model's."""
    rows, headline = [], (task.headline_title.capitalize(), task.mean_format)
    more = {name: (title, ".3f") for name, (_, title, _) in task.own_figures.items()}
    for name, (title, form) in ({task.headline: headline} | more | _OVERALL).items():
        if run.get(name) is not None:
            ends = run.get("intervals", {}).get(name) or ()
            rows.append((title, _shown(run[name], form), " to ".join(_shown(end, form) for end in ends)))
        if name == task.headline and name in run.get("baseline", {}):
            answer = task.baseline_of(run)
            rows.append((f"The same for always answering the {answer}", _shown(run["baseline"][name], form), ""))
    for status, own in run.get("status", {}).items():
        if status in task.statuses:
            rows.append((f"Answers that are {text(status)}", _shown(own["share"], _SHARE), ""))
        if status == "ok" and own.get("accuracy") is not None:
            rows.append(("Wrong among the ok answers", _shown(1 - own["accuracy"], _SHARE), ""))
    return rows


def _by_class(classes: Mapping[str, Mapping[str, Any]]) -> str:
    """Return a table of the classes, or of those that are found least often if they are many."""
    shown = list(classes.items())
    if len(shown) > _MOST_CLASSES:
        shown = sorted(shown, key=lambda item: 1 if item[1]["recall"] is None else item[1]["recall"])[:_MOST_CLASSES]
    rows = [
        (text(label), f"{own['rows']:,}", *(_shown(own.get(name), _SHARE) for name in _BY_CLASS))
        for label, own in shown
    ]
    title = "Class" if len(shown) == len(classes) else f"The {len(shown)} classes that are found least"
    return table((title, "Rows", *_BY_CLASS.values()), rows) if rows else ""


def _shown(value: float | None, form: str) -> str:
    return "undefined" if value is None else format(value, form)
