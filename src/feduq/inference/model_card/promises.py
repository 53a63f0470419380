"""The model card's sections on what the model promises, what it does not, and its privacy budget."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from feduq.calibration.conformal import RISK
from feduq.calibration.statuses import Calibrated, Thresholds
from feduq.calibration.subgroups import MISSING, OTHER, subgroup_names
from feduq.errors import listing
from feduq.inference.model_card.markdown import bullets, percent, quoted, table, text
from feduq.inference.trained_model import Record

_CONFIDENCE = f"with {percent(1 - RISK)} confidence"


def promises_section(record: Record, calibrated: Calibrated) -> list[str]:
    """Say what each status means and what calibration promises, or why it promises nothing."""
    if (calibration := calibrated.calibration) is None:
        return ["**Nothing.** The model was not calibrated on held-out rows, so it has no sets, intervals or statuses."]
    config, task, doubts = record.config, record.setup.schema.task, _doubts(record)
    by_class = ", for each class by itself" if calibration.thresholds.shape[1] > 1 else ""
    items = [f"{task.promise} at least {percent(config['coverage'])} of the time{by_class}."]
    if columns := [quoted(own.column) for own in calibration.subgroups]:
        items.append(f"That also holds within each subgroup of {listing(columns, 30)}, which the input must have.")
    items.append(f"It is marked `unfamiliar` at most {percent(config['false_alarms'])} of the time.")
    if cap := config.get("max_error"):
        items.append(f"The `ok` answers of each class are wrong at most {percent(cap)} of the time, {_CONFIDENCE}.")
    if share := config.get("sensitivity"):
        label = quoted(record.remarks.get("positive", "positive"))
        items.append(f"At least {percent(share)} of the class {label} are found, {_CONFIDENCE}.")
    like = "the rows of the site that calibrated it" if _recalibrated(record) else "the training rows"
    opening = "These are therefore only aims, for" if doubts else "For"
    sure = "the model is sure enough" if cap else "its set holds just the predicted label"
    if calibration.default_cap is not None:
        sure += f", at a confidence where held-out answers were wrong at most {_limit(record)} of the time"
    meanings = {
        "ok": "The row is familiar" + f", and {sure}" * ("ambiguous" in task.statuses),
        "ambiguous": "The row is familiar, but the answer is unclear. Hand it to a person",
        "unfamiliar": "The row is unlike the training rows. Do not use the answer, and check the input",
    }
    return [
        *doubts,
        f"{opening} {new_rows(config, like, quoted)}:",
        bullets(items),
        *_empty_promises(record, calibration),
        *_warnings(record.promise_warnings.get("shortfall", ())),
        table(("Status of an answer", "Meaning"), [(f"`{status}`", meanings[status]) for status in task.statuses]),
    ]


def new_rows(config: Mapping[str, Any], like: str, quote: Callable[[str], str]) -> str:
    """Say for which new rows the promises hold. `like` names the rows that calibrated the model."""
    return {
        "group": f"a row of a new {quote(config.get('group', ''))} from the same population as those in {like}",
        "worker": f"a row from a new site, if it comes from the same population as the sites that gave {like}",
        "time": f"a row from the period that follows {like}, if the data drifts no faster than it did within them",
    }.get(config.get("holdout_by", "row"), f"a new row that is drawn like {like}")


def limits_section(record: Record, calibrated: Calibrated) -> list[str]:
    """Say what a reader might take to be promised, and is not."""
    config, task = record.config, record.setup.schema.task
    items = ["That the model is accurate, or fit for any purpose. Judge it on new rows, with `feduq evaluate`."]
    items += task.limits
    if (calibration := calibrated.calibration) is None:
        return [bullets([*items, "That its probabilities or standard deviations match how often it errs."])]
    named = (
        " that is not named above, or for a crossing of two" if calibration.subgroups else ", such as women or the old"
    )
    site = "one site" if record.setup.holdout.by == "worker" else "a new site, at one training site"
    items += [
        "Anything for a single row. The promises are averages over new rows, and over which rows were held out. With "
        "few of those, this model's own coverage can be several points off.",
        f"Anything at {site} by itself, or after the data has changed. A site can set the thresholds on its own rows, "
        "with `feduq calibrate`.",
        f"Anything for a subgroup{named}.",
        "That strange input is caught. It is promised only that ordinary input is rarely flagged.",
    ]
    if calibration.default_cap is not None:
        items.append(f"That at most {_limit(record)} of `ok` answers are wrong. It is estimated, with a small margin.")
    elif "max_error" in task.decisions and not config.get("max_error"):
        items.append("That `ok` answers are right. No cap on their errors was set.")
    if calibration.thresholds.shape[1] < task.conformal_groups:
        items.append("The coverage of each class. A rare one may hardly be covered at all.")
    if dependence(record):
        items.append(f"That the promises are exact. {dependence(record)}")
    if "epsilon" in config and not _recalibrated(record):
        items.append("That the promises are exact. The thresholds come from noisy counts, moved to the safe side.")
    return [bullets(items)]


def privacy_section(record: Record) -> list[str]:
    """Give the budget that training spent and what it does not cover, or say that there is none."""
    remarks = record.remarks
    if "epsilon" not in remarks:
        sentences = [
            "None. The model was trained without differential privacy, so its weights and the statistics in its files "
            "may reveal something of the training rows."
        ]
    else:
        spent = math.ceil(round(1000 * remarks["epsilon"], 6)) / 1000  # a bound is rounded up
        sentences = [
            f"The model was trained with differential privacy, and spent ε = {spent:g} at δ = {remarks['delta']:g}.",
            "That protects a row, and not a person with many rows. The workers' row counts, the classes, the columns "
            "and the settings are taken as public.",
        ]
        if "window" in record.config:
            sentences.append("A row here is one window, and a row of the table lies in several if they overlap.")
        if remarks["delta"] * (rows := sum(record.workers.values())) >= 1:
            sentences.append(f"**That δ allows some of the {rows:,} rows to leak whole.**")
        outside = {"start_from": "the earlier model", "partition": "the split of the rows by their labels"}
        excluded = [words for name, words in outside.items() if name in remarks.get("epsilon_excludes", "")]
        excluded += ["the rows that it was later calibrated on"] if _recalibrated(record) else []
        sentences += [f"**The budget does not cover {' or '.join(excluded)}.**"] if excluded else []
    if record.config.get("secure"):
        sentences.append("Under secure aggregation, the coordinator got only sums over all workers.")
    return [" ".join(sentences)]


def _limit(record: Record) -> str:
    return percent(1 - record.config["coverage"])


def _recalibrated(record: Record) -> bool:
    return "recalibrated_on" in record.remarks


def dependence(record: Record) -> str:
    """Return a sentence on the rows that belong together, or nothing if each stands alone."""
    if group := record.config.get("group"):
        return f"Rows with the same {quoted(group)} are not independent."
    if (by := record.setup.holdout.by) in ("worker", "time") and "window" not in record.config:
        return f"Rows {'of one worker' if by == 'worker' else 'that are close in time'} are not independent."
    return "The windows of one series are not independent." if "window" in record.config else ""


def seen_row_doubts(record: Record) -> list[str]:
    """Return the reasons why the rows that calibrated the model may also have trained it."""
    if recorded := record.promise_warnings.get("seen_rows"):
        return recorded
    if (holdout := record.setup.holdout).share and holdout.doubt and not _recalibrated(record):
        return [f"The guarantee needs rows that the earlier model never saw, and {holdout.doubt}."]
    return []


def _doubts(record: Record) -> list[str]:
    """Return a paragraph for each reason why the guarantee may not hold."""
    others = record.promise_warnings.get("doubt", ())
    return _warnings([record.remarks.get("no_guarantee", ""), *seen_row_doubts(record), *others])


def _warnings(sentences: Iterable[str]) -> list[str]:
    return [f"**Warning.** {text(sentence)}" for sentence in sentences if sentence]


def _empty_promises(record: Record, calibration: Thresholds) -> list[str]:
    """Return a paragraph on the promises that too few held-out rows keep only by giving no clear answer."""
    classes, sentences = record.setup.schema.classes, []
    subgroups = subgroup_names(calibration.subgroups) or [("", "")]
    for (column, name), infinite in zip(subgroups, calibration.thresholds.isposinf().tolist(), strict=True):
        if any(infinite) and name not in (OTHER, MISSING):
            labels = [quoted(label) for label, own in zip(classes, infinite, strict=False) if own]
            outcome = record.setup.schema.task.unbounded if all(infinite) else f"every set holds {listing(labels)}"
            sentences.append(f"{outcome} where {quoted(column)} is {quoted(name)}" if column else outcome)
    if calibration.familiar.isposinf():
        sentences.append("no row is `unfamiliar` for lying far from the training rows")
    if never := [quoted(classes[k]) for k in calibration.never_ok]:
        sentences.append(f"no answer {listing(never)} is ever `ok`")
    if not sentences:
        return []
    return ["**Warning.** The held-out rows are too few or too unclear for some of this, so that:", bullets(sentences)]
