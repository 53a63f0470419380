"""Warnings about a site whose rows do not look like the others'."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain

import numpy as np

from feduq.config.settings import DataSettings
from feduq.data.labels import Label
from feduq.encoders.table import Feature, TableEncoder
from feduq.errors import listing, warn_of_data
from feduq.federation.protocol import Workers
from feduq.schema.schema import Schema
from feduq.statistics.category_counts import WITHHELD, CategoryCounts, CategoryNames
from feduq.statistics.moments import InputMoments, MomentSums, TargetMoments
from feduq.tasks.regression import Regression

_MOST_SITES = 4  # that get a warning of one kind
_ENOUGH = 10  # rows, before a site's values say anything


def warn_of_differences(
    workers: Workers, schema: Schema, class_counts: Mapping[str, list[int]], settings: DataSettings, inferred: bool
) -> None:
    """Compare the workers' labels and, if the schema was `inferred` from them, their columns."""
    if class_counts:
        _warn_of_labels(schema.classes, class_counts)
    features = schema.features if inferred else ()
    if categorical := tuple(feature.name for feature in features if feature.kind == "category"):
        names = workers.by_worker(CategoryNames(categorical, settings.min_rows))
        _warn_of_categories(workers.by_worker(CategoryCounts(categorical)), names)
    # As the schema's own query had them, whose replies real sites then need not send again.
    if numeric := [Feature(f.name, f.kind, nonnegative=f.nonnegative) for f in features if f.kind != "category"]:
        moments = workers.by_worker(InputMoments(TableEncoder.with_features(numeric)))
        _warn_of_units([feature.name if feature.kind == "number" else None for feature in numeric], moments)
    # A worker that is one patient or one machine is expected to have its own level of the target.
    if isinstance(schema.task, Regression) and settings.worker_column is None:
        _warn_of_units([settings.target], workers.by_worker(TargetMoments()))


def _warn_of_units(names: Sequence[str | None], moments: Mapping[str, MomentSums]) -> None:
    """Warn of a site whose numbers seem to be in another unit. A column whose name is None is no number."""
    count, mean, std = np.stack([(own.count, *own.mean_and_std()) for own in moments.values()], 1)  # [sites, columns]
    sites = list(moments)
    odd: dict[str, dict[str, str]] = {}  # by site and column
    for at, name in enumerate(names):
        known = np.flatnonzero(count[:, at] >= _ENOUGH)
        means, stds = np.abs(mean[known, at]), std[known, at]
        # The variance of values that are all 0 or 1, or all 1 or 2, follows from their mean.
        low, high = (np.isclose(stds**2, (means - first) * (first + 1 - means)) for first in (0, 1))
        if name is None or len(known) < 2 or low.all():
            continue
        if (low | high).all() and (low & ~high).any():
            for site in known[~low]:
                odd.setdefault(sites[site], {})[name] = f'"{name}" is coded 1 and 2, but elsewhere 0 and 1'
            continue
        usual = np.lexsort((count[known, at], -np.abs(means - np.median(means)).round(9)))[-1]
        for site, own_mean, own_std in zip(known, means, stds, strict=True):
            apart = abs(own_mean - means[usual]) > own_std + stds[usual] and _ratio(own_mean, means[usual]) > 1.8
            scaled = min(_ratio(own_mean, means[usual]), _ratio(own_std, stds[usual])) > 7 and own_std * stds[usual] > 0
            # Among many sites that all differ, such as one for each patient, one must stand out from those.
            crowd = len(known) > 4 and abs(own_mean - means[usual]) < 12 * np.median(np.abs(means - means[usual]))
            if scaled or (apart and not crowd):
                shown = f'"{name}" averages {mean[site, at]:.4g}, against {mean[known[usual], at]:.4g}'
                odd.setdefault(sites[site], {})[name] = f"{shown} at {sites[known[usual]]}"
    advice = "Is that another unit, or a code for missing (see --missing)?"
    columns = listing(dict.fromkeys(f'"{name}"' for found in odd.values() for name in found))
    _warn_of_some(
        {site: f"At {site}, {'; '.join([*found.values()][:3])}. {advice}" for site, found in odd.items()},
        f"The unit or the coding of {columns} may differ",
    )


def _warn_of_labels(classes: Sequence[Label], counts: Mapping[str, list[int]]) -> None:
    """Warn of a site that has a label which no other has, or that has only one label."""
    held = np.array(list(counts.values())) > 0
    if len(held) < 2:
        return
    odd = {}
    for site, has in zip(counts, held, strict=True):
        others = held.sum(0) > has
        own, lacking = (
            np.array([f'"{label}"' for label in classes])[marks] for marks in (has & ~others, ~has & others)
        )
        if (len(own) or has.sum() == 1) and sum(counts[site]) >= _ENOUGH:
            said = [f"it alone has {listing(own, 4)}"] if len(own) else []
            if len(lacking):
                said.append(f"it lacks {listing(lacking, 4)}")
            odd[site] = f"The labels of {site} differ from the others': {', and '.join(said)}. Are they spelt alike?"
    _warn_of_some(odd, "The labels differ from the other sites'")


def _warn_of_categories(
    counts: Mapping[str, dict[str, dict[str, int]]], names: Mapping[str, dict[str, list[str]]]
) -> None:
    """Warn of a site that writes M and F where the others write male and female."""
    odd = {}
    for column in next(iter(counts.values())):
        held = {site: own[column].keys() - {WITHHELD} for site, own in counts.items()}
        holders = Counter(chain(*held.values()))
        for site, own in held.items():
            words = names[site].get(column, [])
            if all(holders[entry] == 1 for entry in own) and len(own) < len(holders) and len(words) > 1:
                odd[site] = (
                    f'At {site}, "{column}" has {listing(words, 4)}, which no other site has. Are they spelt alike?'
                )
    _warn_of_some(odd, "A column's categories may be spelt differently")


def _ratio(a: float, b: float) -> float:
    return max(a, b) / max(min(a, b), 1e-300)


def _warn_of_some(messages: Mapping[str, str], problem: str) -> None:
    """Give the warnings of the first few sites in full, and only name the other sites.

    The model's card gets just the `problem` and the sites' names.
    """
    sites = list(messages)
    shareable = f"{problem} at {listing(sites)}."
    for site in sites[:_MOST_SITES]:
        warn_of_data(messages[site], shareable)
    if len(sites) > _MOST_SITES:
        warn_of_data(f"The like holds at {listing(sites[_MOST_SITES:])}.", shareable)
