"""The parts of the rows that a report's first pages are about: each site, and each subgroup."""

from dataclasses import dataclass
from typing import Any

from feduq.evaluation.results import Results


@dataclass(frozen=True)
class Part:
    """A site or a subgroup, with its figures as results.json holds them."""

    name: str
    figures: dict[str, Any]
    kind: str = "site"

    @property
    def rows(self) -> int:
        return int(self.figures["rows"])


def site_parts(results: Results) -> list[Part]:
    """Return the workers that have figures of their own, or else the test sets, the largest first."""
    run = results.subject or {}
    by_worker = {own["worker"]: own for own in results.left_out} or run.get("workers", {})
    by_worker = {name: own for name, own in by_worker.items() if "calibration" in own} or run.get("tests", {})
    parts = (Part(name, own) for name, own in by_worker.items() if "calibration" in own)
    return sorted(parts, key=lambda part: -part.rows)


def subgroup_parts(results: Results) -> list[Part]:
    """Return the subgroups, each named by its column and its value."""
    columns = (results.subject or {}).get("subgroups", {})
    return [
        Part(f"{column} {name}", own, "subgroup")
        for column, subgroups in columns.items()
        for name, own in subgroups.items()
        if "calibration" in own
    ]


def coverages(figures: dict[str, Any], by_class: bool = True) -> list[tuple[str | None, float, int]]:
    """Return each promised coverage with its class and its number of rows. The class is None for one of all rows."""
    if "coverage" not in figures:
        return []
    parts = figures.get("classes", {}) if by_class else {}
    found = [(label, own["coverage"], own["rows"]) for label, own in parts.items() if own["rows"]]
    return found or [(None, figures["coverage"], figures["rows"])]
