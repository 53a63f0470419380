"""Judging the sums of some new rows against the reference, as monitor.json gives it."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from feduq.encoders.feature import Feature
from feduq.monitoring.groups import Sums
from feduq.monitoring.reference import Parts, Reference
from feduq.monitoring.stuck_columns import Runs, stuck_at_an_end, stuck_throughout
from feduq.monitoring.two_sample_tests import Change, Moments

LEVEL = 0.01  # the chance that any check is significant, for rows that are like the reference
_VARIES = Change(0.0, 1.0, False, "not seen to be empty or stuck")  # all that is checked of a declared number


def verdict(
    reference: Reference, sums: Sums, level: float, number: str, runs: Mapping[tuple[Feature, str], Runs]
) -> dict[str, Any]:
    """Return whether the rows have drifted, with each check's result and the most moved column first.

    All checks share the `level` of significance equally (Bonferroni). `number` says what a predicted number is.
    `runs` is empty for a group, whose rows are not known in their order.
    """
    level /= max(1, sum(map(len, [reference.flagged, reference.predictions, *reference.columns.values()])))
    columns = [
        {"name": feature.name, "kind": feature.kind, **found}
        for feature, parts in reference.columns.items()
        if (found := _check(feature, parts, sums, level, stuck=_stuck(feature, parts, sums, runs, level / 2)))
    ]
    columns.sort(key=lambda column: (not column["drift"], -column["size"]))
    flagged = _check("flagged", reference.flagged, sums, level)
    if flagged:
        del flagged["moved"]
        expected, share = (flagged.pop(own)["shares"].get("unfamiliar", 0.0) for own in ("reference", "new"))
        flagged |= {"share": share, "expected": expected}
        flagged |= {"change": f"{share:.1%} of the rows are unfamiliar, and false_alarms allows {expected:.1%}"}
        if share <= expected:  # only an excess counts
            flagged |= {"drift": False, "size": 0.0, "p_value": 1.0}
    predictions = _check("predictions", reference.predictions, sums, level, f"{number}: ")
    if predictions and "mean" in predictions["new"]:
        predictions["number"] = number
    drift = any(check["drift"] for check in (flagged, predictions, *columns) if check)
    checks = {"flagged": flagged, "predictions": predictions, "columns": columns}
    return {"drift": drift, "rows": int(sums["rows"]), **checks}


def _stuck(
    feature: Feature, parts: Parts, sums: Sums, runs: Mapping[tuple[Feature, str], Runs], level: float
) -> dict[str, Sequence[Change]]:
    """Return for each of a column's parts how it is stuck, if it is."""
    found: dict[str, Sequence[Change]] = {}
    for part, own in parts.items():
        if (key := (feature, part)) in sums and own.count(sums[key]):
            at_an_end = stuck_at_an_end(feature, own, sums[key], runs[key], level) if key in runs else []
            found[part] = at_an_end or stuck_throughout(feature, own, sums[key], level)
    return found


def _check(
    name: Hashable,
    parts: Parts,
    sums: Sums,
    level: float,
    prefix: str = "",
    stuck: Mapping[str, Sequence[Change]] | None = None,
) -> dict[str, Any] | None:
    """Test one thing's parts, and describe its drift or else its surest change. Without rows it gives None."""
    changes: list[Change] = []
    moved: list[str] = []
    before: dict[str, Any] = {}
    after: dict[str, Any] = {}
    for part, own in parts.items():
        if (name, part) not in sums or not sums[name, part].any():
            continue
        lead = prefix * isinstance(own, Moments)
        found = [replace(change, text=lead + change.text) for change in own.changes(sums[name, part], level)]
        found += (stuck or {}).get(part, ())
        changes += found
        moved += [part] * any(change.drift for change in found)
        for whole, figures in zip((before, after), own.figures(sums[name, part]), strict=True):
            whole |= {"gaps": figures["shares"].get("empty", 0.0)} if part == "gaps" and figures else figures
    if not after:
        return None
    drifted = sorted((change for change in changes if change.drift), key=lambda change: -change.size)
    told = drifted or [min(changes, key=lambda change: change.p_value, default=_VARIES)]
    result = {"drift": bool(drifted), "size": told[0].size, "p_value": told[0].p_value, "moved": moved}
    return result | {"change": "; ".join(change.text for change in told), "reference": before, "new": after}
