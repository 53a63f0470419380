"""The mean and spread of a figure over repeats, and which method may be called the best.

A run here is one method's figures in one repeat, as a dict of results.json.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

Path = tuple[str, ...]  # the keys that lead to a figure in a run


@dataclass(frozen=True)
class Spread:
    """The mean and the standard deviation of one method's figure over the repeats."""

    mean: float
    std: float | None  # the sample standard deviation; None for one repeat


def lookup(run: dict[str, Any], path: Path) -> Any:
    """Return the figure that the keys in `path` lead to, or None if the run lacks it."""
    value: Any = run
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def methods(runs: Sequence[dict[str, Any]]) -> list[str]:
    """Return the names of the methods, in the order in which they first appear."""
    return list(dict.fromkeys(run["method"] for run in runs))


def part_names(runs: Sequence[dict[str, Any]], key: str, having: str | None = None) -> list[str]:
    """Return the names of the classes, workers or test sets under `key`, or only of those `having` that figure."""
    names = (name for run in runs for name, part in run.get(key, {}).items() if having is None or having in part)
    return list(dict.fromkeys(names))


def spreads(runs: Sequence[dict[str, Any]], path: Path) -> dict[str, Spread]:
    """Return a figure's mean and spread for each method that has it.

    A prediction function that the user passed is not trained anew, so it shows no spread if its values are all equal.
    """
    values: dict[str, list[float]] = {}
    for run in runs:
        if (value := lookup(run, path)) is not None:
            values.setdefault(run["method"], []).append(value)
    external = {run["method"] for run in runs if run.get("train_seconds", 0) is None}
    return {
        name: Spread(fmean(v), stdev(v) if len(set(v) if name in external else v) > 1 else None)
        for name, v in values.items()
    }


def winner(figures: dict[str, Spread], higher: bool = True, chance: float | None = None) -> str | None:
    """Return the federated method whose lead over every other exceeds the two spreads together, or None.

    `higher` says which way is better. A method whose mean is not above `chance` never wins.
    """
    federated = {name: spread for name, spread in figures.items() if name != "pooled"}
    if len(federated) < 2:
        return None
    best = (max if higher else min)(federated, key=lambda name: federated[name].mean)
    top = federated.pop(best)
    if top.std is None or (chance is not None and top.mean <= chance):
        return None
    return (
        best if all(abs(top.mean - other.mean) > top.std + (other.std or 0) for other in federated.values()) else None
    )


def flatten(run: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn nested dicts into one, with keys such as errors.entropy.auroc."""
    flat: dict[str, Any] = {}
    for key, value in run.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
