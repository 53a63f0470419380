"""Mean and spread over repeats, and what may be concluded from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

Path = tuple[str, ...]  # the keys that lead to a figure in a run


@dataclass(frozen=True)
class Spread:
    mean: float
    std: float | None  # the sample standard deviation; None for one repeat


def lookup(run: dict[str, Any], path: Path) -> Any:
    value: Any = run
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def methods(runs: Sequence[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(run["method"] for run in runs))


def part_names(runs: Sequence[dict[str, Any]], key: str, having: str | None = None) -> list[str]:
    """The names of the classes, workers or test sets under `key`; with `having`, of those that have that figure."""
    names = (name for run in runs for name, part in run.get(key, {}).items() if having is None or having in part)
    return list(dict.fromkeys(names))


def spreads(runs: Sequence[dict[str, Any]], path: Path) -> dict[str, Spread]:
    """For each method that has the figure. A rival's function is not trained anew, so it may show no spread."""
    values: dict[str, list[float]] = {}
    for run in runs:
        if (value := lookup(run, path)) is not None:
            values.setdefault(run["method"], []).append(value)
    rivals = {run["method"] for run in runs if run.get("train_seconds", 0) is None}
    return {
        name: Spread(fmean(v), stdev(v) if len(set(v) if name in rivals else v) > 1 else None)
        for name, v in values.items()
    }


def winner(figures: dict[str, Spread], higher: bool = True, chance: float | None = None) -> str | None:
    """The federated method whose lead over every other exceeds the two spreads together, if there is one."""
    rivals = {name: spread for name, spread in figures.items() if name != "pooled"}
    if len(rivals) < 2:
        return None
    best = (max if higher else min)(rivals, key=lambda name: rivals[name].mean)
    top = rivals.pop(best)
    if top.std is None or (chance is not None and top.mean <= chance):
        return None
    return best if all(abs(top.mean - other.mean) > top.std + (other.std or 0) for other in rivals.values()) else None


def flatten(run: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in run.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
