"""The weaknesses that a model's figures show, in plain sentences. `fit` warns of them, and so does the report."""

from collections.abc import Mapping
from typing import Any

from scipy.stats import binom

from feduq.errors import listing
from feduq.tasks.class_presentation import favours_a_class, rows_found
from feduq.tasks.presentation import Figures
from feduq.tasks.task import Task

_FEWEST = 5  # rows of a class, or answers, from which something is said
_LOW_RECALL = 0.25
_LEVEL = 0.05  # of one-sided tests


def weaknesses(task: Task, run: Figures, config: Mapping[str, Any], rows: str) -> list[str]:
    """Return a sentence for each weakness of a run. `rows` says which rows it was judged on, such as "test rows"."""
    beats, sentence = task.against_baseline(run, config, rows)
    found = [None if beats else sentence, missed_classes(run, config, rows), wrong_when_ok(run, config, rows)]
    return [text for text in found if text]


def describe_sensitivity(run: Figures, config: Mapping[str, Any]) -> str | None:
    """Say how much of the positive class is found, and at what cost. Return None if no sensitivity was asked for."""
    if not config.get("sensitivity") or len(run["classes"]) != 2 or run.get("positive") not in run["classes"]:
        return None
    label, recalls = run["positive"], {label: own["recall"] for label, own in run["classes"].items()}
    found, (other,) = recalls.pop(label), recalls.values()
    if found is None or other is None:
        return None
    return (
        f'The model finds {found:.0%} of "{label}", where at least {config["sensitivity"]:.0%} was asked for. '
        f'It also answers "{label}" for {1 - other:.0%} of the other rows.'
    )


def describe_ok(task: Task, run: Figures, rows: str) -> str | None:
    """Say how many answers are ok and how often those are wrong, or return None for a run without statuses."""
    if "status" not in run:
        return None
    ok = run["status"]["ok"]
    if not ok["share"]:
        return f"No answer on the {rows} is ok."
    return f"{ok['share']:.0%} of the answers on the {rows} are ok, {task.describe_errors_when_ok(run)}."


def clearly_above(share: float, rows: float, limit: float, level: float = _LEVEL) -> bool:
    """Return whether a share of that many rows exceeds the limit by more than chance, by an exact binomial test."""
    return bool(binom.sf(round(share * rows) - 1, round(rows), limit) < level)


def missed_classes(run: Figures, config: Mapping[str, Any], rows: str) -> str | None:
    """Name the classes that are never predicted or seldom found, or return None."""
    classes = {label: own for label, own in run.get("classes", {}).items() if own["rows"] >= _FEWEST}
    never = [f'"{label}" ({own["rows"]:,} rows)' for label, own in classes.items() if not own["predicted"]]
    seldom = [
        f'"{label}" ({rows_found(own):,} of {own["rows"]:,} rows)'
        for label, own in classes.items()
        if own["predicted"] and own["recall"] < _LOW_RECALL
    ]
    parts = [f"{verb} {listing(own, 4)}" for verb, own in (("never predicts", never), ("seldom finds", seldom)) if own]
    if not parts:
        return None
    remedy = "sensitivity or class_weight" if len(run["classes"]) == 2 else "class_weight"
    advice = "" if favours_a_class(config) else f" To find more, set {remedy}."
    return f"Among the {rows}, the model {'. It '.join(parts)}.{advice}"


def wrong_when_ok(run: Figures, config: Mapping[str, Any], rows: str) -> str | None:
    """Name the classes whose ok answers are wrong more often than `max_error`, or else than 1 − `coverage`."""
    if "status" not in run or "classes" not in run:
        return None
    cap = config.get("max_error")
    limit, level = cap or 1 - config["coverage"], _LEVEL / len(run["classes"])
    high = [
        f'{own["ok_error"]:.0%} for "{label}"'
        for label, own in run["classes"].items()
        if own["ok_share"] and clearly_above(own["ok_error"], own["ok_share"] * run["rows"], limit, level)
    ]
    ok = run["status"]["ok"]
    if not (high or cap) and ok["share"] and clearly_above(1 - ok["accuracy"], ok["share"] * run["rows"], limit):
        high = [f"{1 - ok['accuracy']:.0%} in all"]
    if not high:
        return None
    advice = f"That is above the max_error of {cap:.0%}." if cap else advice_on_errors(run)
    return f"Answers marked ok are often wrong on the {rows}: {listing(high, 4)}. {advice}"


def advice_on_errors(run: Figures) -> str:
    """Say how to have fewer wrong answers among those marked ok. A private run cannot take `max_error`."""
    return "For fewer, raise coverage." if "epsilon" in run else "To cap that, set max_error."
