"""The result of `monitor` in sentences, for the terminal and the top of its report."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from feduq.errors import listing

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


def drift_findings(result: Mapping[str, Any]) -> list[DriftFinding]:
    """Return a line for the flagged rows, the predictions, the most moved columns and groups, and each unmade check."""
    found = [
        DriftFinding(topic, f"{check['change']}. {_judgement(check)}", "bad" if check["drift"] else "good")
        for topic, check in (("Unfamiliar rows", result["flagged"]), ("Predictions", result["predictions"]))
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


def _judgement(check: Mapping[str, Any]) -> str:
    return "That is drift." if check["drift"] else "That is no drift."
