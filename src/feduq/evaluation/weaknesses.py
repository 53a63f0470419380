"""The weaknesses that a model's figures show, in plain sentences. `fit` warns of them, and so does the report."""

from collections.abc import Mapping
from typing import Any

from scipy.stats import binom

from feduq.errors import listing

Figures = Mapping[str, Any]  # a run of results.json, or a part of one

_FEWEST = 5  # rows of a class, or answers, from which something is said
_LOW_RECALL = 0.25
_LEVEL = 0.05  # of one-sided tests


def weaknesses(run: Figures, config: Mapping[str, Any], rows: str) -> list[str]:
    """Return a sentence for each weakness of a run. `rows` says which rows it was judged on, such as "test rows"."""
    beats, sentence = against_baseline(run, config, rows)
    found = [None if beats else sentence, missed_classes(run, config, rows), wrong_when_ok(run, config, rows)]
    return [text for text in found if text]


def against_baseline(run: Figures, config: Mapping[str, Any], rows: str) -> tuple[bool, str]:
    """Return whether the model beats the commonest class or the mean, and a sentence that says so.

    Accuracy must be higher by McNemar's exact test. A decision that is meant to favour a rare class gives accuracy up,
    so it is judged by its AUROC.
    """
    on = f"on {run['rows']:,} {rows}"
    if "rmse" in run:
        beats = run["rmse"] < run["baseline"]["rmse"]
        figures = f"its RMSE is {run['rmse']:.4g} against {run['baseline']['rmse']:.4g} {on}"
        return beats, f"The model {'beats' if beats else 'does not beat'} always answering the mean: {figures}."
    label, commonest = max(run["classes"].items(), key=lambda item: item[1]["rows"])
    if favours_a_class(config) and run["auroc"] is not None:
        beats = (run["intervals"]["auroc"] or [run["auroc"]])[0] > 0.5
        verb = "beats" if beats else "does not clearly beat"
        return beats, f"The model {verb} guessing: its AUROC is {run['auroc']:.2f} against 0.50 {on}."
    lost = commonest["rows"] - _right(commonest)
    gained = sum(map(_right, run["classes"].values())) - _right(commonest)
    beats = bool(binom.sf(gained - 1, gained + lost, 0.5) < _LEVEL)
    verb = "beats" if beats else "does not clearly beat" if gained > lost else "does not beat"
    figures = f"its accuracy is {run['accuracy']:.1%} against {run['baseline']['accuracy']:.1%} {on}"
    return beats, f'The model {verb} always answering the commonest class, "{label}": {figures}.'


def favours_a_class(config: Mapping[str, Any]) -> bool:
    """Return whether the decision gives accuracy up to find more of a class."""
    return bool(config.get("class_weight") or config.get("sensitivity"))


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


def describe_ok(run: Figures, rows: str) -> str | None:
    """Say how many answers are ok and how often those are wrong, or return None for a run without statuses."""
    if "status" not in run:
        return None
    ok = run["status"]["ok"]
    if not ok["share"]:
        return f"No answer on the {rows} is ok."
    share = f"{ok['share']:.0%} of the answers on the {rows} are ok"
    if "rmse" in run:
        return f"{share}, with an RMSE of {ok['rmse']:.4g}."
    errors = [f'"{k}" {own["ok_error"]:.0%}' for k, own in run["classes"].items() if own["ok_error"] is not None]
    by_class = f" (by predicted class: {listing(errors)})" if len(run["classes"]) <= 4 else ""
    return f"{share}, and {1 - ok['accuracy']:.1%} of those are wrong{by_class}."


def clearly_above(share: float, rows: float, limit: float, level: float = _LEVEL) -> bool:
    """Return whether a share of that many rows exceeds the limit by more than chance, by an exact binomial test."""
    return bool(binom.sf(round(share * rows) - 1, round(rows), limit) < level)


def missed_classes(run: Figures, config: Mapping[str, Any], rows: str) -> str | None:
    """Name the classes that are never predicted or seldom found, or return None."""
    classes = {label: own for label, own in run.get("classes", {}).items() if own["rows"] >= _FEWEST}
    never = [f'"{label}" ({own["rows"]:,} rows)' for label, own in classes.items() if not own["predicted"]]
    seldom = [
        f'"{label}" ({_right(own):,} of {own["rows"]:,} rows)'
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


def _right(own: Figures) -> int:
    """Return the number of a class's rows that were found."""
    return round((own["recall"] or 0) * own["rows"])


def advice_on_errors(run: Figures) -> str:
    """Say how to have fewer wrong answers among those marked ok. A private run cannot take `max_error`."""
    return "For fewer, raise coverage." if "epsilon" in run else "To cap that, set max_error."
