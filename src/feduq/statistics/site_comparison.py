"""Finding a site whose units, labels or categories differ from the others', from the sites' own sums.

Under masks nobody has those side by side, so each site compares its own with the rest of the totals.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import torch

from feduq.encoders.table import TableEncoder
from feduq.errors import listing
from feduq.federation.queries import Query, WorkerData
from feduq.statistics.counts import THIN, WITHHELD, CategoryCounts, CategoryNames, LabelCounts, decode_labels
from feduq.statistics.moments import InputMoments, MomentSums, TargetMoments

TARGET = ""  # in place of a column's name
_ENOUGH = 10  # rows, before a site's values say anything
_OWN, _REST = "this site", "the other sites"

Findings = dict[str, dict[str, str]]  # by site and column, what is odd


@dataclass(frozen=True)
class Differences:
    """What one site finds odd about its own rows: by column, in words that may quote its figures."""

    units: dict[str, str]
    labels: dict[str, str]
    categories: dict[str, str]
    coding: dict[str, str] = field(default_factory=dict)

    def without_figures(self) -> "Differences":
        """Return only the names of the columns."""
        return Differences(*(dict.fromkeys(found, "") for found in vars(self).values()))


@dataclass(frozen=True)
class OwnDifferences(Query[Differences]):
    """Gives each site the totals over all sites, and asks in which columns it differs from the rest of them."""

    public = True

    numbers: TableEncoder
    moments: MomentSums | None  # of those
    target: MomentSums | None
    labels: dict[str, int]
    categories: dict[str, dict[str, int]]
    unsigned: bool = False  # of the target's moments

    @property
    def reads_columns(self) -> Sequence[str]:
        return [*self.numbers.columns, *self.categories]

    def compute(self, worker: WorkerData) -> Differences:
        units: dict[str, str] = {}
        for names, total, statistic in (
            (number_names(self.numbers), self.moments, InputMoments(self.numbers)),
            ([TARGET], self.target, TargetMoments(unsigned=self.unsigned)),
        ):
            if total is not None:
                own = statistic.compute(worker)
                rest = [whole - part for whole, part in zip(vars(total).values(), vars(own).values(), strict=True)]
                both = {_OWN: own, _REST: MomentSums(rest[0], rest[1], torch.relu(rest[2]))}
                units |= odd_units(names, both, against_rest=True).get(_OWN, {})
        labels = {}
        if self.labels:
            counts = LabelCounts().compute(worker)
            labels = odd_labels(_with_rest(decode_labels(counts), decode_labels(self.labels), _less)).get(_OWN, {})
        columns = tuple(self.categories)
        of_categories = _with_rest(
            CategoryCounts(columns).compute(worker),
            self.categories,
            lambda total, own: {name: _less(total[name], own[name]) for name in total},
        )
        words = {_OWN: CategoryNames(columns, worker.crowd.min_rows).compute(worker), _REST: {}}
        return Differences(units, labels, odd_categories(of_categories, words).get(_OWN, {}))


def number_names(encoder: TableEncoder) -> list[str | None]:
    """Return the name of each number, and None for each date, which has no unit."""
    return [feature.name if feature.kind == "number" else None for feature in encoder.features]


def odd_units(names: Sequence[str | None], moments: Mapping[str, MomentSums], against_rest: bool = False) -> Findings:
    """Find the sites whose numbers seem to be in another unit.

    Each is compared with the most typical site or, `against_rest`, with the last entry, which holds all others.
    """
    count, mean, std = np.stack([(own.count, *own.mean_and_std()) for own in moments.values()], 1)  # [sites, columns]
    sites, odd = list(moments), Findings()
    for at, name in enumerate(names):
        known = np.flatnonzero(count[:, at] >= _ENOUGH)
        means, stds = np.abs(mean[known, at]), std[known, at]
        # The variance of values that are all 0 or 1, or all 1 or 2, follows from their mean.
        low, high = (np.isclose(stds**2, (means - first) * (first + 1 - means)) for first in (0, 1))
        if name is None or len(known) < 2 or low.all():
            continue
        if (low | high).all() and (low & ~high).any():
            for site in known[~low]:
                odd.setdefault(sites[site], {})[name] = "is coded 1 and 2, but elsewhere 0 and 1"
            continue
        usual = -1 if against_rest else np.lexsort((count[known, at], -np.abs(means - np.median(means)).round(9)))[-1]
        for site, own_mean, own_std in zip(known, means, stds, strict=True):
            apart = abs(own_mean - means[usual]) > own_std + stds[usual] and _ratio(own_mean, means[usual]) > 1.8
            scaled = min(_ratio(own_mean, means[usual]), _ratio(own_std, stds[usual])) > 7 and own_std * stds[usual] > 0
            # The rest may hold another unit. Its spread is then as wide as its mean, or its large values are these.
            mixed = (
                against_rest
                and stds[usual] > 0.8 * means[usual]
                and stds[usual] * own_mean > 2 * own_std * means[usual]
            )
            apart &= not (mixed and _ratio(own_mean, means[usual] + stds[usual] ** 2 / max(means[usual], 1e-300)) < 1.8)
            # Among many sites that all differ, such as one for each patient, one must stand out from those.
            crowd = len(known) > 4 and abs(own_mean - means[usual]) < 12 * np.median(np.abs(means - means[usual]))
            if (scaled and not mixed) or (apart and not crowd):
                figures = f"averages {mean[site, at]:.4g}, against {mean[known[usual], at]:.4g}"
                odd.setdefault(sites[site], {})[name] = f"{figures} at {sites[known[usual]]}"
    return odd


def odd_labels(counts: Mapping[str, Mapping[Any, int]]) -> Findings:
    """Find the sites that have a label which no other has, or that have only one label."""
    held = {site: [label for label, rows in own.items() if rows] for site, own in counts.items()}
    holders, odd = Counter(chain(*held.values())), Findings()
    for site, has in held.items() if len(held) > 1 else ():
        own = [f'"{label}"' for label in has if holders[label] == 1]
        lacking = [f'"{label}"' for label in holders if label not in has]
        if (own or len(has) == 1) and sum(counts[site].values()) >= _ENOUGH:
            said = [f"it alone has {listing(own, 4)}"] * bool(own) + [f"it lacks {listing(lacking, 4)}"] * bool(lacking)
            odd[site] = {TARGET: ", and ".join(said)}
    return odd


def odd_categories(
    counts: Mapping[str, dict[str, dict[str, int]]], names: Mapping[str, dict[str, list[str]]]
) -> Findings:
    """Find the sites that write M and F where the others write male and female."""
    odd = Findings()
    for column in next(iter(counts.values())):
        held = {site: own[column].keys() - {WITHHELD, THIN} for site, own in counts.items()}
        holders = Counter(chain(*held.values()))
        for site, own in held.items():
            words = names[site].get(column, [])
            if all(holders[entry] == 1 for entry in own) and len(own) < len(holders) and len(words) > 1:
                odd.setdefault(site, {})[column] = f"has {listing(words, 4)}, which no other site has"
    return odd


def _with_rest(own: Any, total: Any, less: Callable[[Any, Any], Any]) -> dict[str, Any]:
    return {_OWN: own, _REST: less(total, own)}


def _less(total: Mapping[Any, int], own: Mapping[Any, int]) -> dict[Any, int]:
    return dict(Counter(total) - Counter(own))


def _ratio(a: float, b: float) -> float:
    return max(a, b) / max(min(a, b), 1e-300)
