"""Warnings about a site whose rows do not look like the others'."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

from feduq.config.settings import DataSettings
from feduq.data.holdout import ENOUGH_WORKERS
from feduq.encoders.table import TableEncoder
from feduq.errors import listing, warn_of_data
from feduq.federation.protocol import Workers
from feduq.federation.queries import Statistic
from feduq.schema.schema import Schema
from feduq.statistics.counts import CategoryCounts, CategoryNames, LabelCounts
from feduq.statistics.moments import InputMoments, TargetMoments
from feduq.statistics.site_coding import CodingVotes, OwnCoding
from feduq.statistics.site_comparison import (
    TARGET,
    Findings,
    OwnDifferences,
    number_names,
    odd_categories,
    odd_labels,
    odd_units,
)

_MOST_SITES = 4  # that get a warning of one kind


def warn_of_differences(
    workers: Workers,
    schema: Schema,
    class_counts: Mapping[str, list[int]],
    sites: int,
    settings: DataSettings,
    inferred: bool,
) -> None:
    """Compare the workers' labels and coding and, if the schema was `inferred` from them, their other values."""
    features = schema.features if inferred else ()
    categorical = tuple(feature.name for feature in features if feature.kind == "category")
    # As the schema's own query had them, whose replies real sites then need not send again.
    numbers = TableEncoder.with_features(
        [replace(f.plain, nonnegative=f.nonnegative) for f in features if f.kind != "category"]
    )
    # A worker that is one patient or one machine is expected to have its own level of the target.
    by_level, classes = schema.task.labels_are == "quantities" and not settings.worker_column, schema.task.label_classes
    times = schema.task.labels_are_times and not (settings.worker_column and settings.window)
    level = TargetMoments(unsigned=times) if by_level or times else None
    if workers.roster:
        units, labels, categories = _as_sites_find(workers, numbers, level, bool(classes), categorical)
    else:
        labels = odd_labels({site: dict(zip(classes, own, strict=True)) for site, own in class_counts.items()})
        units, categories = Findings(), Findings()
        if categorical:
            names = workers.by_worker(CategoryNames(categorical, settings.min_rows))
            categories = odd_categories(workers.by_worker(CategoryCounts(categorical)), names)
        if numbers.features:
            units = odd_units(number_names(numbers), workers.by_worker(InputMoments(numbers)))
        for site, found in odd_units([TARGET], workers.by_worker(level)).items() if level else ():
            units.setdefault(site, {}).update(found)
    _warn(units, labels, categories, settings.target or "y")
    _warn_of_coding(_odd_coding(workers, schema, sites), units, settings.event or settings.target or "y")


def _odd_coding(workers: Workers, schema: Schema, sites: int) -> dict[str, list[str]]:
    """Return, by site, the columns whose codes it finds shifted, and `TARGET` if it finds its outcome reversed."""
    features = [own for own in schema.features if own.kind in ("number", "category")]
    if sites < 2 or not features:
        return {}
    # Many workers may each be one patient or one machine, in which a quantity takes its own course.
    task = None if schema.task.labels_are == "quantities" and sites >= ENOUGH_WORKERS else schema.task
    ballot = CodingVotes(tuple(replace(own.plain, categories=own.categories) for own in features), task)
    told = workers.by_worker(OwnCoding(ballot, workers.total(ballot), sites))
    found = {site: set(own.coding) for site, own in told.items()}
    if sites == 2:  # either may be the one that is right
        found = {" or ".join(found): set(chain(*found.values()))}
    return {site: [name for name in (TARGET, *ballot.reads_columns) if name in own] for site, own in found.items()}


def _as_sites_find(
    workers: Workers, numbers: TableEncoder, level: TargetMoments | None, by_label: bool, categorical: tuple[str, ...]
) -> tuple[Findings, Findings, Findings]:
    """Let each site compare itself with the totals. It names only the columns, and under a roster not even those."""

    def total(statistic: Statistic[Any], needed: object) -> Any:
        return workers.total(statistic) if needed else None

    query = OwnDifferences(
        numbers,
        total(InputMoments(numbers), numbers.features),
        workers.total(level) if level else None,
        total(LabelCounts(), by_label) or {},
        total(CategoryCounts(categorical), categorical) or {},
        bool(level and level.unsigned),
    )
    told, known = workers.by_worker(query), [TARGET, *query.reads_columns]

    def findings(kind: str, words: str) -> Findings:
        found = {site: {name: words for name in known if name in getattr(own, kind)} for site, own in told.items()}
        return {site: own for site, own in found.items() if own}

    return (
        findings("units", "lies far from its values at the other sites"),
        findings("labels", "it has one that they lack, or only one"),
        findings("categories", "has only values that no other site has"),
    )


def warn_of_times(workers: Workers, target: str) -> None:
    """Compare only the unit of a target that is a time."""
    level = TargetMoments(unsigned=True)
    if workers.roster:
        units = _as_sites_find(workers, TableEncoder.with_features([]), level, False, ())[0]
    else:
        units = odd_units([TARGET], workers.by_worker(level))
    _warn(units, {}, {}, target)


def _warn(units: Findings, labels: Findings, categories: Findings, target: str) -> None:
    def clauses(found: Mapping[str, str]) -> str:
        return "; ".join([f'"{name or target}" {what}' for name, what in found.items()][:3])

    alike, unit = "Are they spelt alike?", "Is that another unit, or a code for missing (see --missing)?"
    _warn_of_some(
        {site: f"The labels of {site} differ from the others': {own[TARGET]}. {alike}" for site, own in labels.items()},
        "The labels differ from the other sites'",
    )
    _warn_of_some(
        {site: f"At {site}, {clauses(found)}. {alike}" for site, found in categories.items()},
        "A column's categories may be spelt differently",
    )
    columns = listing(dict.fromkeys(f'"{name or target}"' for found in units.values() for name in found))
    _warn_of_some(
        {site: f"At {site}, {clauses(found)}. {unit}" for site, found in units.items()},
        f"The unit or the coding of {columns} may differ",
    )


def _warn_of_coding(coding: Mapping[str, list[str]], units: Findings, outcome: str) -> None:
    """Warn of reversed outcomes, and of shifted codes in the columns that have had no warning of their `units`."""
    _warn_of_some(
        {
            site: f'At {site}, "{outcome}" rises with the columns with which it falls elsewhere. Is its '
            "coding reversed? If so, correct it and train again."
            for site, names in coding.items()
            if TARGET in names
        },
        f'The coding of "{outcome}" may be reversed',
    )
    said = {TARGET, *chain(*units.values())}
    shifted = {site: [f'"{name}"' for name in names if name not in said] for site, names in coding.items()}
    _warn_of_some(
        {
            site: f"At {site}, the codes of {listing(names)} seem shifted against the other sites', as 0 to 3 are "
            "against 1 to 4. If so, correct the coding and train again."
            for site, names in shifted.items()
            if names
        },
        f"The codes of {listing(dict.fromkeys(chain(*shifted.values())))} may be shifted by one",
    )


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
