"""The first screen of a report: whether the model is of use, and where its promises fail, in plain sentences.

A site or a subgroup is named only if its shortfall is both large and beyond chance, allowing for how many are tested.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from scipy.stats import norm

from feduq.calibration.confidence_intervals import Z
from feduq.errors import listing
from feduq.evaluation.results import Results
from feduq.evaluation.weaknesses import (
    advice_on_errors,
    clearly_above,
    describe_ok,
    describe_sensitivity,
    missed_classes,
    wrong_when_ok,
)
from feduq.report.parts import Part, coverages, site_parts, subgroup_parts
from feduq.tasks.class_presentation import favours_a_class
from feduq.tasks.task import Task

_LEVEL = 0.05  # over all sites and subgroups together
_SLACK = 0.02  # by which a share may miss its promise, since the thresholds come from a sample too
_LARGE_INTERCEPT = 0.2  # in log-odds, or in standard deviations of the target
_FEWEST_ROWS = 30  # of a site, for it to count in the comparison with training alone
_SMALL_PART = 100  # rows, with which a share is known to about ten points
_MOST_NAMED = 6


class Finding(NamedTuple):
    """One statement of the first screen. `tone` says whether it is good news, bad news or neither."""

    topic: str
    tone: Literal["good", "bad", "plain"]
    text: str


def findings(results: Results) -> list[Finding]:
    """Return the findings on the run that the report is about."""
    if (run := results.subject) is None:
        return []
    config, rows = results.subject_config, "left-out rows" if results.left_out else "test rows"
    task, sites = results.task, site_parts(results)
    parts = sites + subgroup_parts(results)
    found = [_baseline(task, run, config, rows, sites)]
    if sensitivity := describe_sensitivity(run, config):
        positive = run["classes"][run["positive"]]
        short = clearly_above(1 - positive["recall"], positive["rows"], min(1.0, 1 - config["sensitivity"] + _SLACK))
        found.append(Finding("Sensitivity", "bad" if short else "good", sensitivity))
    if missed := missed_classes(run, config, rows):
        found.append(Finding("Missed cases", "bad", missed))
    found += [_against_alone(results, sites), _calibration(results, Part("all rows", run), parts)]
    if "status" not in run:
        return [*found, Finding("Coverage", "plain", "The model has no thresholds, so it promises nothing.")]
    wrong = wrong_when_ok(run, config, rows)
    found += [
        _coverage(task, run, config, parts),
        Finding(
            "Answers marked ok",
            "bad" if wrong or not run["status"]["ok"]["share"] else "plain",
            _ok(task, run, config, rows, parts, bool(wrong)),
        ),
        _alarms(run, config, parts),
    ]
    return found + list(_after_calibrate(results, sites))


def _kinds(parts: Sequence[Part]) -> list[str]:
    """Return which of site and subgroup have figures, so that nothing is said of the other."""
    return sorted({part.kind for part in parts})


def _if_small(parts: Sequence[Part]) -> str:
    """Return a caveat on having found no fault, if most sites and subgroups are too small to show one."""
    small = 2 * sum(part.rows < _SMALL_PART for part in parts) > len(parts)
    return ", but most have too few rows to show any but a large fault" if small else ""


def _baseline(task: Task, run: dict[str, Any], config: dict[str, Any], rows: str, sites: Sequence[Part]) -> Finding:
    """Say whether the model beats the commonest class or the mean, over all rows and at each site."""
    beats, text = task.against_baseline(run, config, rows)
    if run["auroc"] is not None:
        ends = run["intervals"]["auroc"]
        interval = f"95% interval {ends[0]:.3f} to {ends[1]:.3f}" if ends else "with too few rows for an interval"
        own = f"Its AUROC for the outcome is {run['auroc']:.3f} ({interval}), where 0.5 is chance."
        text += f" That has the {interval}." * bool(ends) if favours_a_class(config) else f" {own}"
    name, sign, show = task.headline, 1 if task.higher_is_better else -1, task.show
    behind = [
        f"{site.name} ({show(site.figures[name])} against {show(site.figures['baseline'][name])})"
        for site in sites
        if site.rows >= _FEWEST_ROWS and (ends := site.figures["intervals"].get(name))
        if all(sign * end < sign * site.figures["baseline"][name] for end in ends)
    ]
    if behind := [] if favours_a_class(config) else behind:
        text += f" It loses to the site's own {task.baseline_of(run)} at {listing(behind, 4)}."
    return Finding("Baseline", "bad" if not beats else "plain" if behind else "good", text)


def _against_alone(results: Results, sites: Sequence[Part]) -> Finding:
    """Say at how many sites the model is better than one of the site's own rows."""
    run, task = results.subject or {}, results.task
    key, figure, sign = task.headline, task.headline_title, 1 if task.higher_is_better else -1
    show: Callable[[float], str] = task.show
    if results.left_out and task.ranking:
        key, figure, sign, show = task.ranking, task.ranking.upper(), 1, "{:.2f}".format
    pairs = {name: (own[key], own["alone"]) for name, own in run.get("workers", {}).items() if "alone" in own}
    for site in sites if results.left_out else ():
        if site.rows >= _FEWEST_ROWS and site.figures[key] is not None and site.figures["alone"]:
            pairs[site.name] = site.figures[key], site.figures["alone"][key]
    # In a comparison, a site alone gives its likeliest class, whose accuracy is no measure for another decision.
    if not pairs or (favours_a_class(results.subject_config) and not results.left_out):
        advice = "" if results.left_out or results.config.get("secure") else " feduq validate measures it."
        return Finding("Each site alone", "plain", f"It was not compared with a model of each site's own rows.{advice}")
    gains = {name: sign * (ours - own) * (show(ours) != show(own)) for name, (ours, own) in pairs.items()}
    worse = [
        f"{name} ({show(pairs[name][0])} against {show(pairs[name][1])})"
        for name in sorted(gains, key=gains.__getitem__)
        if gains[name] < 0
    ]
    better = sum(gain > 0 for gain in gains.values())
    text = f"By {figure}, it beats a model of the site's own rows at {better:,} of {len(pairs):,} sites"
    text += f", and is level at {level:,}." if (level := len(pairs) - better - len(worse)) else "."
    text += f" It is behind at {listing(worse, 4)}." if worse else ""
    return Finding("Each site alone", "good" if better > len(worse) else "bad" if worse else "plain", text)


def _calibration(results: Results, overall: Part, parts: Sequence[Part]) -> Finding:
    """Name the sites and subgroups whose mean prediction is off."""
    task = results.task

    def means(part: Part) -> str:
        return " against ".join(task.show(part.figures["calibration"][name]) for name in ("predicted", "observed"))

    off = _miscalibrated(parts, task)
    is_off = bool(_miscalibrated([overall], task))
    text = f"Over all rows, the mean predicted {task.outcome_name} is {means(overall)} observed"
    text += ", which is miscalibrated." if is_off else "."
    if off:
        text += (
            f" The model is miscalibrated for {listing((f'{own.name} ({means(own)})' for own in off), _MOST_NAMED)}."
        )
    elif parts:
        text += f" No {' or '.join(_kinds(parts))} is clearly miscalibrated{_if_small(parts)}."
    return Finding("Calibration", "bad" if off or is_off else "good", text)


def _miscalibrated(parts: Sequence[Part], task: Task) -> list[Part]:
    """Return the parts whose calibration intercept is large and beyond chance, the clearest first."""
    scored = []
    for part in (part for part in parts if part.rows >= 10):
        intercept, ends = part.figures["calibration"]["intercept"], part.figures["intervals"]["intercept"]
        unit = task.intercept_unit(part.figures)
        if ends and ends[1] > intercept and abs(intercept) >= _LARGE_INTERCEPT * unit:
            scored.append((abs(intercept) / (ends[1] - intercept) * Z, part))
        elif intercept is None and 0 < (risk := part.figures["calibration"]["predicted"]) < 1:  # all have one outcome
            scored.append(
                (abs(risk - part.figures["calibration"]["observed"]) / math.sqrt(risk * (1 - risk) / part.rows), part)
            )
    return [part for z, part in sorted(scored, key=lambda own: -own[0]) if 2 * norm.sf(z) < _LEVEL / len(parts)]


def _coverage(task: Task, run: dict[str, Any], config: dict[str, Any], parts: Sequence[Part]) -> Finding:
    """Say where sets or intervals hold the truth less often than was asked."""
    what = task.regions[1]
    text = f"{what} are to hold the truth for {config['coverage']:.0%} of rows, and do for {run['coverage']:.1%}"
    label, lowest, _ = min(coverages(run, config["coverage_by"] == "class"), key=lambda own: own[1])
    text += "." if label is None else f' (the lowest class, "{label}": {lowest:.1%}).'
    if doubt := run.get("no_guarantee"):
        text += f" {doubt}"
    short = _undercovered([Part("all rows", run)], config) + _undercovered(parts, config)
    if short:
        text += f" That promise fails for {listing(short, _MOST_NAMED)}."
    else:
        kinds = ["class"] * (task.conformal_groups > 1) + _kinds(parts)
        text += f" No {' or '.join(kinds)} is clearly below that{_if_small(parts)}." if kinds else ""
    return Finding("Coverage", "bad" if short or doubt else "good", text)


def _undercovered(parts: Sequence[Part], config: dict[str, Any]) -> list[str]:
    """Describe each part and class whose coverage is clearly too low, those with the most missed rows first."""
    cells = [(part, *own) for part in parts for own in coverages(part.figures, config["coverage_by"] == "class")]
    limit = min(1.0, 1 - config["coverage"] + _SLACK)
    low = [cell for cell in cells if clearly_above(1 - cell[2], cell[3], limit, _LEVEL / len(cells))]
    low.sort(key=lambda cell: (cell[2] - config["coverage"]) * cell[3])
    return [
        f"""{part.name} ({share:.0%}{f' of "{label}"' * (label is not None)} covered)"""
        for part, label, share, _ in low
    ]


def _ok(
    task: Task, run: dict[str, Any], config: dict[str, Any], rows: str, parts: Sequence[Part], too_often: bool
) -> str:
    """Say how often ok answers are wrong, and where that is clearly more often than `max_error` or than elsewhere."""
    text, cap, ok = describe_ok(task, run, rows) or "", config.get("max_error"), run["status"]["ok"]
    if too_often:
        text += f" That is above the max_error of {cap:.0%}." if cap else f" {advice_on_errors(run)}"
    elif cap:
        text += f" The max_error is {cap:.0%}."
    if ok.get("accuracy") is None:
        return text
    limit, high = cap or min(1.0, 1 - ok["accuracy"] + _SLACK), []
    for part in parts:
        own = part.figures["status"]["ok"]
        if own["share"] and clearly_above(1 - own["accuracy"], own["share"] * part.rows, limit, _LEVEL / len(parts)):
            high.append(f"{part.name} ({1 - own['accuracy']:.0%})")
    return text + (f" They are wrong more often for {listing(high, _MOST_NAMED)}." if high else "")


def _alarms(run: dict[str, Any], config: dict[str, Any], parts: Sequence[Part]) -> Finding:
    """Say how many rows are marked unfamiliar, and where that is clearly more than `false_alarms`."""

    def flagged(part: Part) -> float:
        return float(part.figures["status"]["unfamiliar"]["share"])

    def is_high(part: Part, tests: int) -> bool:
        return clearly_above(flagged(part), part.rows, min(1.0, config["false_alarms"] + _SLACK), _LEVEL / tests)

    overall = Part("all rows", run)
    text = f"{flagged(overall):.1%} of rows are marked unfamiliar, where {config['false_alarms']:.0%} was allowed."
    if high := sorted((part for part in parts if is_high(part, len(parts))), key=flagged, reverse=True):
        named = listing((f"{own.name} ({flagged(own):.0%})" for own in high), _MOST_NAMED)
        text += f" The share is clearly above that for {named}."
    return Finding("Unfamiliar rows", "bad" if is_high(overall, 1) else "plain", text)


def _after_calibrate(results: Results, sites: Sequence[Part]) -> Iterator[Finding]:
    """Say what is left of the sites' faults once each has calibrated the model on its own rows."""
    mended = [Part(site.name, site.figures["recalibrated"]) for site in sites if site.figures.get("recalibrated")]
    if not mended or not (overall := (results.subject or {})["recalibrated"]):
        return
    config, rows = results.config, "sites' rows"
    faults = {
        "the coverage still fails for": _undercovered(mended, config),
        "the model is still miscalibrated for": [part.name for part in _miscalibrated(mended, results.task)],
        "ok answers are often wrong for": [part.name for part in mended if wrong_when_ok(part.figures, config, rows)],
        "no answer is ok for": [part.name for part in mended if not part.figures["status"]["ok"]["share"]],
    }
    left = "; ".join(f"{fault} {listing(names, 4)}" for fault, names in faults.items() if names)
    kept = "" if any(list(faults.values())[:2]) else "none clearly misses the coverage or is miscalibrated"
    text = f"Once each of {len(mended):,} sites has run feduq calibrate, {', but '.join(filter(None, (kept, left)))}."
    yield Finding(
        "After calibrate",
        "bad" if not kept else "plain" if left else "good",
        f"{text} {describe_ok(results.task, overall, rows)}",
    )
