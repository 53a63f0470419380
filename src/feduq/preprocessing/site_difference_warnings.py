"""Warnings about a site whose rows do not look like the others'."""

from collections.abc import Mapping, Sequence

import numpy as np

from feduq.data.labels import Label
from feduq.data.rows import Array
from feduq.errors import listing, warn
from feduq.federation.protocol import Statistic

_MOST_SITES = 4  # that get a warning of one kind
_ENOUGH = 10  # rows, before a site's values say anything


def warn_of_units(names: Sequence[str | None], moments: Mapping[str, Array]) -> None:
    """`moments` has [3, columns] for each site. A column whose name is None is no number."""
    count, mean, deviation = np.stack(list(moments.values()), 1)  # [sites, columns] each
    std, sites = np.sqrt(deviation / np.maximum(count, 1)), list(moments)
    odd: dict[str, list[str]] = {}
    for at, name in enumerate(names):
        known = np.flatnonzero(count[:, at] >= _ENOUGH)
        means, stds = np.abs(mean[known, at]), std[known, at]
        # The variance of values that are all 0 or 1, or all 1 or 2, follows from their mean.
        low, high = (np.isclose(stds**2, (means - first) * (first + 1 - means)) for first in (0, 1))
        if name is None or len(known) < 2 or low.all():
            continue
        if (low | high).all() and (low & ~high).any():
            for site in known[~low]:
                odd.setdefault(sites[site], []).append(f'"{name}" is coded 1 and 2, but elsewhere 0 and 1')
            continue
        usual = np.lexsort((count[known, at], -np.abs(means - np.median(means)).round(9)))[-1]
        for site, own_mean, own_std in zip(known, means, stds, strict=True):
            apart = abs(own_mean - means[usual]) > own_std + stds[usual] and _ratio(own_mean, means[usual]) > 1.8
            scaled = min(_ratio(own_mean, means[usual]), _ratio(own_std, stds[usual])) > 7 and own_std * stds[usual] > 0
            # Among many sites that all differ, such as one for each patient, one must stand out from those.
            crowd = len(known) > 4 and abs(own_mean - means[usual]) < 12 * np.median(np.abs(means - means[usual]))
            if scaled or (apart and not crowd):
                shown = f'"{name}" averages {mean[site, at]:.4g}, against {mean[known[usual], at]:.4g}'
                odd.setdefault(sites[site], []).append(f"{shown} at {sites[known[usual]]}")
    advice = "Is that another unit, or a code for missing (see --missing)?"
    _warn_of_some({site: f"At {site}, {'; '.join(found[:3])}. {advice}" for site, found in odd.items()})


def warn_of_labels(classes: Sequence[Label], counts: Mapping[str, list[int]]) -> None:
    held = np.array(list(counts.values())) > 0
    if len(held) < 2:
        return
    odd = {}
    for site, has in zip(counts, held, strict=True):
        others = held.sum(0) > has
        own, lacking = (np.array(classes, object)[marks] for marks in (has & ~others, ~has & others))
        if len(own) or has.sum() == 1:
            said = [f"it alone has {listing(own, 4)}"] * bool(len(own)) + [f"it lacks {listing(lacking, 4)}"] * bool(
                len(lacking)
            )
            odd[site] = f"The labels of {site} differ from the others': {', and '.join(said)}. Are they spelt alike?"
    _warn_of_some({site: text for site, text in odd.items() if sum(counts[site]) >= _ENOUGH})


def warn_of_categories(summaries: Mapping[str, Statistic]) -> None:
    """A site that writes M and F where the others write male and female."""
    odd = {}
    for name in next(iter(summaries.values()))["categories"]:
        parts = {site: summary["categories"][name] for site, summary in summaries.items()}
        holders: dict[str, int] = {}
        for digest in (digest for part in parts.values() for digest in part["counts"]):
            holders[digest] = holders.get(digest, 0) + 1
        for site, part in parts.items():
            own = [digest for digest in part["counts"] if holders[digest] == 1]
            if len(own) == len(part["counts"]) < len(holders) and len(part["names"]) > 1:
                values = listing(part["names"].values(), 4)
                odd[site] = f'At {site}, "{name}" has {values}, which no other site has. Are they spelt alike?'
    _warn_of_some(odd)


def _ratio(a: float, b: float) -> float:
    return max(a, b) / max(min(a, b), 1e-300)


def _warn_of_some(messages: Mapping[str, str]) -> None:
    sites = list(messages)
    for site in sites[:_MOST_SITES]:
        warn(messages[site])
    if len(sites) > _MOST_SITES:
        warn(f"The like holds at {listing(sites[_MOST_SITES:])}.")
