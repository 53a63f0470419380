"""Reading the TOML file in which the user declares a schema to be public."""

import math
from dataclasses import dataclass, replace
from datetime import date, time
from pathlib import Path
from typing import Any

import pandas as pd

from feduq.config.config_file import read_toml
from feduq.data.labels import Label, plain, shared_order
from feduq.data.limits import check_limit
from feduq.data.tables.column_names import category, key, tidy
from feduq.encoders.feature import OPEN, Feature
from feduq.encoders.registry import AnyEncoder
from feduq.encoders.table import TableEncoder
from feduq.errors import FeduqError, nearest
from feduq.tasks.classification import Classification
from feduq.tasks.registry import AnyTask
from feduq.tasks.regression import Regression

FORMAT = 1
_KEYS = ("format", "classes", "range", "columns", "mean", "std")


@dataclass(frozen=True)
class Declaration:
    """The checked content of a schema file: the target's classes or scale, and the input's columns or scale."""

    path: Path
    classes: tuple[Label, ...]
    target: tuple[float, float] | None  # its mean and spread, in regression
    features: tuple[Feature, ...]
    mean: tuple[float, ...]  # of an array's channels or columns; one stands for all
    std: tuple[float, ...]

    @property
    def task(self) -> AnyTask | None:
        """The declared task. It is None if the file names no target, and the classes then come from the arrays."""
        if self.target:
            return Regression(
                target_mean=self.target[0], target_std=self.target[1], nonnegative=self.target[0] >= 2 * self.target[1]
            )
        return Classification(classes=self.classes) if self.classes else None

    def encoder(self, found: AnyEncoder, standardise: bool, has_text: bool) -> AnyEncoder:
        """Return the declared encoder. `found` has the kind and the shape of the workers' rows."""
        if found.reads_table and has_text:
            return TableEncoder.with_features(self.features)
        if found.reads_table != bool(self.features):
            problem = "has [columns], but the rows are no table" if self.features else "needs the table's [columns]"
            raise FeduqError(f"{self.path} {problem}.")
        if self.features:
            return TableEncoder.with_features(self.features)
        if not (standardise and self.mean):
            return found
        if {len(self.mean), len(self.std)} - {1, found.shape[0]}:
            raise FeduqError(f"{self.path}: mean and std are one number each, or lists of {found.shape[0]}.")
        return found.standardised(self.mean, self.std)


def read_declaration(path: Path) -> Declaration:
    """Read and check a schema file."""
    values = read_toml(path)
    try:
        if not values:
            raise ValueError("it is empty.")
        if unknown := [name for name in values if name not in _KEYS]:
            raise ValueError(f'there is no key "{unknown[0]}". {nearest(unknown[0], _KEYS)}')
        if values.get("format", FORMAT) != FORMAT:
            raise ValueError(f"it has format {values['format']}, and this feduq reads {FORMAT}. Upgrade feduq.")
        targets = values.keys() & {"classes", "range"}
        if len(targets) > 1 or ("columns" in values and not targets):
            raise ValueError('above [columns], give either classes = ["a", "b"], or the target\'s range = [0, 100].')
        classes = _classes(values["classes"]) if "classes" in values else ()
        target = _scale("range", values["range"]) if "range" in values else None
        return Declaration(path, classes, target, _features(values.get("columns", {})), *_standard(values))
    except ValueError as error:
        raise FeduqError(f"{path}: {error}") from None


def _classes(values: Any) -> tuple[Label, ...]:
    classes = shared_order(_words("classes", values))
    check_limit("classes", len(classes), "classes")
    if len({category(label) for label in classes}) < max(2, len(classes)):
        raise ValueError("classes must list at least two labels that differ in more than case.")
    return classes


def _features(columns: Any) -> tuple[Feature, ...]:
    """Read the [columns] section.

    No worker may tell whether it has missing cells, so every column gets an input for them.
    """
    if not isinstance(columns, dict) or len(set(map(key, columns))) < len(columns):
        raise ValueError("[columns] is a heading, under which each column stands once.")
    check_limit("columns", len(columns), "[columns]")
    features = []
    for name, values in sorted(columns.items(), key=lambda item: key(item[0])):
        pair = isinstance(values, list) and len(values) == 2
        if pair and all(isinstance(value, date) for value in values):
            days = [pd.to_datetime(value, utc=True).timestamp() / 86_400 for value in values]
            features.append(Feature(tidy(name), "date", True, *_scale(name, days)))
        elif pair and all(isinstance(value, time) for value in values):
            seconds = [pd.Timedelta(str(value)).total_seconds() for value in values]
            features.append(Feature(tidy(name), "number", True, *_scale(name, seconds), clock=True))
        elif pair and all(map(_is_number, values)):
            features.append(Feature(tidy(name), "number", True, *_scale(name, values), possible=_possible(*values)))
        else:
            categories = tuple(sorted({category(word) for word in _words(name, values)}))
            check_limit("categories", len(categories), name)
            features.append(Feature(tidy(name), "category", True, categories=categories))
    return tuple(replace(own, declared=True) for own in features)


def _possible(low: float, high: float) -> tuple[tuple[float, float]]:
    """Return a declared range with a quarter of its width more on each side. An end moves at most halfway to 0."""
    below, above = low - (high - low) / 4, high + (high - low) / 4
    return ((max(below, low / 2 if low >= 0 else -OPEN), min(above, high / 2 if high <= 0 else OPEN)),)


def _words(name: str, values: Any) -> list[Label]:
    if not (isinstance(values, list) and values and all(isinstance(value, Label) for value in values)):
        raise ValueError(f'{name} must be a list, such as ["a", "b"] for values or [0, 100] for a range.')
    return [tidy(value) if isinstance(value, str) else plain(value) for value in values]


def _scale(name: str, ends: Any) -> tuple[float, float]:
    """Return a mean and a standard deviation for a range: its middle, and a quarter of its width."""
    two_numbers = isinstance(ends, list) and len(ends) == 2 and all(map(_is_number, ends))
    if not (two_numbers and 0 < ends[1] - ends[0] < math.inf):
        raise ValueError(f"the range of {name} must go from a lower to a higher number, such as [0, 100].")
    return (ends[0] + ends[1]) / 2, (ends[1] - ends[0]) / 4


def _standard(values: dict[str, Any]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Read the `mean` and `std` that standardise an array. Both are empty if the file has none."""
    parts = [values.get(name, []) for name in ("mean", "std")]
    mean, std = (part if isinstance(part, list) else [part] for part in parts)
    finite = all(_is_number(value) and math.isfinite(value) for value in (*mean, *std))
    if bool(mean) != bool(std) or not finite or min(std, default=1) <= 0 or (mean and "columns" in values):
        raise ValueError("mean and std scale an array. They come together, as numbers, and std is above 0.")
    return tuple(map(float, mean)), tuple(map(float, std))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
