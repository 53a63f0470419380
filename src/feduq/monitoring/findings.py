"""The result of `monitor` in sentences, for the terminal and the top of its report."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from feduq.errors import listing
from feduq.monitoring.two_sample_tests import LEAST_SIZE

_MOST_COLUMNS, _MOST_GROUPS = 5, 8


class DriftFinding(NamedTuple):
    """One line of the summary. Its `tone` is good, bad or plain."""

    topic: str
    text: str
    tone: str


def headline(result: Mapping[str, Any]) -> str:
    """Return the verdict with the number of rows."""
    rows = f"{result['rows']:,} row{'s' * (result['rows'] != 1)}"
    if not (result["flagged"] or result["predictions"] or result["columns"]):
        return f"Nothing could be checked in {rows}."
    return f"{'Drift' if result['drift'] else 'No drift'} was found. Checked: {rows}."


def subject(result: Mapping[str, Any]) -> str:
    """Return a sentence that says which rows and model were checked, when, and against which reference."""
    model = f'the model of "{result["target"]}"' if result["target"] else "the model"
    reference = "the site's rows that it was calibrated on" if result["reference"] == "site" else "its training rows"
    return f"On {result['date']}, {result['data'] or 'the input'} was checked for {model}, against {reference}."


def drift_findings(result: Mapping[str, Any]) -> list[DriftFinding]:
    """Return a line for the flagged rows, the predictions, the most moved columns and groups, and each unmade check."""
    found = [
        DriftFinding(topic, describe(check), "bad" if check["drift"] else "good")
        for topic, describe, check in (
            ("Unfamiliar rows", _flagged, result["flagged"]),
            ("Predictions", _predictions, result["predictions"]),
        )
        if check
    ]
    if columns := result["columns"]:
        moved = [column for column in columns if column["drift"]]
        text = f"{len(moved):,} of {len(columns):,} moved" + f": {listing(own['name'] for own in moved)}" * bool(moved)
        found.append(DriftFinding("Columns", f"{text}.", "bad" if moved else "good"))
        found += [DriftFinding(own["name"], f"{own['change']}.", "bad") for own in moved[:_MOST_COLUMNS]]
    if groups := result["groups"]:
        drifted = [f"{group_name(own)} ({listing(causes(own), 3)})" for own in groups if own["drift"]]
        text = f"{len(drifted):,} of {len(groups):,} drifted" + f": {listing(drifted, _MOST_GROUPS)}" * bool(drifted)
        found.append(DriftFinding(groups_title(result), f"{text}.", "bad" if drifted else "good"))
    return found + [DriftFinding("Not checked", text, "plain") for text in result["left_out"]]


def groups_title(result: Mapping[str, Any]) -> str:
    """Return what the rows are grouped by, as a heading."""
    return "By " + " of ".join(filter(None, (result["period"], result["by"])))


def group_name(group: Mapping[str, Any]) -> str:
    """Return a group's name, or a word for the rows that have none."""
    return "(empty)" if group["name"] is None else str(group["name"])


def causes(group: Mapping[str, Any]) -> list[str]:
    """Return the names of all that has drifted in a group, the columns first."""
    checks = {"unfamiliar rows": group["flagged"], "predictions": group["predictions"]}
    named = [*((own["name"], own) for own in group["columns"]), *checks.items()]
    return [name for name, check in named if check and check["drift"]]


def _flagged(check: Mapping[str, Any]) -> str:
    if check["drift"]:
        return f"{check['change']}. That is drift."
    if check["share"] <= check["expected"]:
        return f"{check['change']}. That is no drift."
    why = (
        "is too small to count" if check["size"] < LEAST_SIZE else "may be chance among so few rows, and does not count"
    )
    return f"{check['change']}. The excess {why} as drift."


def _predictions(check: Mapping[str, Any]) -> str:
    if check["drift"]:
        return f"{check['change']}. That is drift."
    why = "Any change is too small to count as drift."
    if check["size"] >= LEAST_SIZE:
        why = "The change may be chance among so few rows, and does not count as drift."
    if "number" not in check:
        return why
    now, before = (
        format(check[side]["mean"], ".1%" if "shares" in check["new"] else ",.6g") for side in ("new", "reference")
    )
    return f"The mean {check['number']} is {now}, against {before} in the reference. {why}"
