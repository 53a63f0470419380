"""The figures of the cohort table, which are the content of describe.json, from the workers' sums."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import date, timedelta
from itertools import compress

import numpy as np
import torch

from feduq.cohort.differences import LEVEL, chance_of_means
from feduq.cohort.kaplan_meier import life_tables, survival_figures
from feduq.cohort.quartiles import CODES, FIRST_EDGES, only_codes, quartiles, rounded
from feduq.cohort.sites import Entry, Sites
from feduq.config.settings import Settings
from feduq.data.rows import Array
from feduq.data.tables.column_names import digest, key, non_input_keys
from feduq.encoders.feature import Feature
from feduq.encoders.table import TableEncoder
from feduq.errors import FeduqError
from feduq.federation.protocol import Workers
from feduq.preprocessing.column_types import choose_columns
from feduq.preprocessing.site_difference_warnings import warn_of_times
from feduq.preprocessing.task_inference import WorkerTargets, choose_task, shared_columns, target_query, zeros_count
from feduq.statistics.counts import THIN, WITHHELD, CategoryCounts, CategoryNames, LabelCounts
from feduq.statistics.moments import InputHistograms, InputMoments, TargetHistogram
from feduq.statistics.profiles import DataProfile, summed_profiles
from feduq.tasks.event_values import censored_values

FORMAT = 1
_MOST_CODES = 5


def describe_rows(workers: Workers, settings: Settings) -> Entry:
    """Return the content of describe.json."""
    profiles = summed_profiles(workers) if workers.roster else workers.by_worker(DataProfile())
    sizes = {name: own.format.rows for name, own in profiles.items()}
    if any(own.format.kind != "table" for own in profiles.values()):
        raise FeduqError("describe needs tables, whose columns have names. These rows are arrays or images.")
    if sum(sizes.values()) < settings.min_rows:
        raise FeduqError(f"There are fewer rows than min_rows, which is {settings.min_rows}, so nothing can be shown.")
    sites = Sites.of(workers, sizes, settings.min_rows)
    order = [*dict.fromkeys(name for own in profiles.values() for name in own.columns)]
    features, left_out, _ = choose_columns(profiles, settings, all_quantities=True, dated=True)
    named = non_input_keys(settings)
    for name, column in (item for own in profiles.values() for item in own.columns.items()):
        if not column.is_input and name not in named:
            left_out[column.name] = "a site's own target"
    filled = {
        own.name: np.array(sites.joined({name: p.filled(own.name) for name, p in profiles.items()})) for own in features
    }
    outcome, survival, target = [], None, settings.target
    if target and isinstance(target_query(choose_task(profiles, settings, None)), LabelCounts):
        outcome.append(_classes(sites, settings, zeros_count(profiles, settings)))
    elif target:
        features, filled[target] = [*features, Feature(target, "number")], sites.rows
    if settings.event:
        censored_values(WorkerTargets(workers, settings, any_case=True, columns=shared_columns(profiles)))
        warn_of_times(workers, target or "")
        tables, ticks = life_tables(
            lambda edges: sites.histograms(TargetHistogram(torch.from_numpy(edges)[None]))[0], sites.min_rows
        )
        events = tables.events.sum(1)[: len(sites.rows)]
        cells = sites.shares(["event", "censored"], np.stack([events, sites.rows - events]), sites.rows)
        outcome.append({"name": settings.event, **cells})
        secret = np.array([own["rows"] is None for own in cells["levels"]["event"]["sites"].values()] + [False])
        curves = survival_figures(tables, ticks, sites.min_rows, secret)
        survival = {"at_risk_times": ticks.tolist(), **sites.by_part(curves)}
    entries = _numbers(sites, [own for own in features if own.kind != "category"], filled, target)
    entries |= _categories(sites, [own for own in features if own.name not in entries], filled)
    left_out |= {own.name: "no value may be named" for own in features if own.name not in entries}
    outcome += [entries.pop(target)] if target in entries else []
    columns = [entries[name] for name in sorted(entries, key=lambda name: order.index(key(name)))]
    _mark([*outcome, *columns])
    rows = sites.by_part([{"rows": int(size)} for size in (*sites.rows, sites.rows.sum())])
    facts = {"format": FORMAT, "min_rows": settings.min_rows, "masked": bool(workers.roster), "rows": rows}
    return facts | {"outcome": outcome, "survival": survival, "columns": columns, "left_out": left_out}


def _classes(sites: Sites, settings: Settings, zeros: bool) -> Entry:
    """Return the outcome's entry. A class that is rare in all is not named."""
    targets = WorkerTargets(sites.workers, settings, any_case=True, zeros=zeros)
    by_worker, _ = targets.counts_in_order(classes := targets.classes())
    counts = np.stack(sites.joined({name: np.array(own) for name, own in by_worker.items()}), 1)
    names = ["not positive", "positive"] if settings.positive else [str(label) for label in classes]
    common = counts.sum(1) >= sites.min_rows
    cells = sites.shares([*compress(names, common)], counts[common], sites.rows, counts.sum(0) < sites.rows)
    return {"name": settings.target, **cells}


def _numbers(sites: Sites, features: list[Feature], filled: Mapping[str, Array], target: str | None) -> Entry:
    """Return the entry of each number and date by its name, unless it has only a few codes."""

    def count(edges: Array) -> Array:
        return sites.histograms(InputHistograms(torch.from_numpy(edges), TableEncoder.with_features(features)))

    totals = count(np.tile(FIRST_EDGES, (len(features), 1)))[:, -1] if features else ()
    counted = {
        own: counts.sum()
        for own, counts in zip(features, totals, strict=True)
        if own.quantity != "number" or own.name == target or not only_codes(counts, _MOST_CODES)
    }
    if not (features := list(counted)):
        return {}
    found = quartiles(count, [math.floor if own.kind == "date" else rounded for own in features], sites.min_rows)
    chances, entries = np.ones((len(features), 1)), {}
    if len(sites.rows) > 1:
        moments = InputMoments(
            TableEncoder.with_features(features), tuple(float(own[-1]["median"] or 0) for own in found)
        )
        chances = chance_of_means(sites.joined(sites.workers.by_worker(moments)), sites.min_rows)
    for own, parts, of_sites in zip(features, found, chances, strict=True):
        cells: list[Entry] = [
            {name: _day(value) if own.kind == "date" else value for name, value in part.items()} | {"differs": chance}
            for part, chance in zip(parts, [*of_sites, 1], strict=False)
        ]
        cells[-1]["partial"] = bool(0 < counted[own] < filled[own.name].sum())
        gaps = sites.shares([], np.zeros((0, len(sites.rows)), int), filled[own.name])["missing"]
        entries[own.name] = {"name": own.name, "kind": own.quantity, **sites.by_part(cells), "missing": gaps}
    return entries


def _categories(sites: Sites, features: list[Feature], filled: Mapping[str, Array]) -> Entry:
    """Return the entry of each column of categories or codes by its name, unless none of its values may be named."""
    if not (names := tuple(own.name for own in features)):
        return {}
    named = sites.workers.by_worker(CategoryNames(names, sites.min_rows)).values()
    replies, entries = sites.joined(sites.workers.by_worker(CategoryCounts(names))), {}
    for name, coded in ((own.name, own.kind != "category") for own in features):
        counts = [Counter(own.get(name, {})) for own in replies]
        words = {word for own in named for word in own.get(name, ())} | {f"{code:g}" for code in CODES if coded}
        if levels := sorted(word for word in words if sum(own[digest(word)] for own in counts) >= sites.min_rows):
            table = np.array([[own[digest(word)] for own in counts] for word in levels])
            rows = filled[name] if coded else np.array([own.total() for own in counts])
            unsure = np.array([own[THIN if sites.workers.roster else WITHHELD] > 0 for own in counts])
            entries[name] = {"name": name, **sites.shares(levels, table, rows, unsure)}
    return entries


def _day(days: float | None) -> str | None:
    return None if days is None else (date(1970, 1, 1) + timedelta(days)).isoformat()


def _mark(entries: Sequence[Entry]) -> None:
    """Replace each site's p-value by whether it is below `LEVEL` over all cells together (Bonferroni)."""
    lines = [own for entry in entries for own in (entry, entry.get("other"), entry["missing"]) if own and "all" in own]
    lines += [own for entry in entries for own in entry.get("levels", {}).values()]
    for line in lines:
        del line["all"]["differs"]
        for cell in line["sites"].values():
            cell["differs"] = bool(cell["differs"] < LEVEL / len(lines) / len(line["sites"]))
