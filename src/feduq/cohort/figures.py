"""The figures of the cohort table, which are the content of describe.json, from the workers' sums."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from functools import reduce
from typing import Any

import numpy as np
import torch
from scipy import stats

from feduq.cohort.kaplan_meier import life_tables, survival_figures
from feduq.cohort.quartiles import CODES, FIRST_EDGES, only_codes, quartiles, rounded
from feduq.cohort.small_cells import withheld
from feduq.config.settings import Settings
from feduq.data.rows import Array
from feduq.data.tables.column_names import digest, key
from feduq.encoders.feature import Feature
from feduq.encoders.table import TableEncoder
from feduq.errors import FeduqError
from feduq.federation.protocol import Workers
from feduq.federation.queries import add
from feduq.preprocessing.column_types import choose_columns
from feduq.preprocessing.task_inference import WorkerTargets, choose_task, target_query, zeros_count
from feduq.statistics.counts import THIN, WITHHELD, CategoryCounts, CategoryNames, LabelCounts
from feduq.statistics.moments import InputHistograms, InputMoments, MomentSums, TargetHistogram
from feduq.statistics.profiles import DataProfile, Profile, summed_profiles

FORMAT = 1
LEAST_DIFFERENCE, LEVEL = 0.2, 0.05
_MOST_SITES, _MOST_CODES = 30, 5
Entry = dict[str, Any]


@dataclass(frozen=True)
class _Sites:
    """The workers, joined into the table's sites. Under masks all are one."""

    workers: Workers
    members: dict[str, list[str]]  # by the site's name in the table
    rows: Array  # [sites]
    min_rows: int

    @staticmethod
    def of(workers: Workers, sizes: Mapping[str, int], min_rows: int) -> "_Sites":
        """Join the smallest workers as far as needed, so that every site has `min_rows` rows."""
        order = sorted(sizes, key=lambda name: -sizes[name])
        apart = 0 if workers.roster else sum(sizes[name] >= min_rows for name in order[:_MOST_SITES])
        apart -= 0 < sum(sizes[name] for name in order[apart:]) < min_rows
        members = {name: [name] for name in sizes if name in order[:apart]}
        members |= {f"{len(order) - apart} other sites": order[apart:]} if order[apart:] else {}
        rows = np.array([sum(sizes[name] for name in own) for own in members.values()])
        return _Sites(workers, members, rows, min_rows)

    def joined(self, replies: Mapping[str, Any]) -> list[Any]:
        """Return the sum of each site's replies."""
        if self.workers.roster:
            return [reduce(add, replies.values())]
        return [reduce(add, (replies[name] for name in own)) for own in self.members.values()]

    def histograms(self, statistic: InputHistograms | TargetHistogram) -> Array:
        """Return the counts [columns, parts, cells]. The parts are the sites if there are several, and then all."""
        own = torch.stack(self.joined(self.workers.by_worker(statistic)), 1).numpy()
        return np.concatenate([own, own.sum(1, keepdims=True)], 1) if len(self.rows) > 1 else own

    def by_part(self, figures: Sequence[Entry]) -> Entry:
        """Return the figures of all rows, which are the last, and those of each site."""
        return {
            "all": figures[-1],
            "sites": dict(zip(self.members, figures, strict=False)) if len(self.rows) > 1 else {},
        }

    def shares(self, levels: Sequence[str], counts: Array, filled: Array, unsure: Array | bool = False) -> Entry:
        """Return the cells of a column's `levels`, of its other values and of its gaps.

        `counts` is [levels, sites]. A site that is `unsure` has kept back its rare levels, so that its 0 is none.
        """
        table = np.vstack([counts, filled - counts.sum(0), self.rows - filled])
        hidden = withheld(table, self.min_rows)
        hidden[: len(levels), :-1] |= (counts == 0) & unsure
        among = np.vstack([np.tile(filled, (len(table) - 1, 1)), self.rows])
        chances = np.pad(_chance_of_counts(table, among), ((0, 0), (0, 1)), constant_values=1)
        chances[: len(levels) + 1][(np.vstack([counts == 0, filled > 0]) & unsure).any(1)] = 1
        table, rows = np.column_stack([table, table.sum(1)]), np.append(self.rows, self.rows.sum())
        cells = [
            self.by_part(
                [
                    {"rows": None if hide else int(count), "share": None if hide else count / size, "differs": chance}
                    for count, size, hide, chance in zip(own.tolist(), rows.tolist(), *others, strict=True)
                ]
            )
            for own, *others in zip(table, hidden, chances, strict=True)
        ]
        named = dict(zip(levels, cells, strict=False))
        return {"levels": named, "other": cells[-2] if table[-2, -1] else None, "missing": cells[-1]}


def describe_rows(workers: Workers, settings: Settings) -> Entry:
    """Return the content of describe.json."""
    profiles = summed_profiles(workers) if workers.roster else workers.by_worker(DataProfile())
    if any(own.format.kind != "table" for own in profiles.values()):
        raise FeduqError("describe needs tables, whose columns have names. These rows are arrays or images.")
    sizes = {name: own.format.rows for name, own in profiles.items()}
    if sum(sizes.values()) < settings.min_rows:
        raise FeduqError(f"There are fewer rows than min_rows, which is {settings.min_rows}, so nothing can be shown.")
    sites = _Sites.of(workers, sizes, settings.min_rows)
    features, left_out, _ = choose_columns(profiles, settings, all_quantities=True, dated=True)
    told = {key(name or "") for name in (*settings.target_columns, settings.worker_column, settings.group)}
    for name, column in (item for own in profiles.values() for item in own.columns.items()):
        if not column.is_input and name not in told:
            left_out.setdefault(column.name, "a site's own target")
    outcome, survival, target = [], None, key(settings.target or "")
    if settings.target and isinstance(target_query(choose_task(profiles, settings, None)), LabelCounts):
        outcome.append(_classes(sites, settings, zeros_count(profiles, settings)))
    elif settings.target:
        features.append(Feature(settings.target, "number"))
    if settings.event:
        tables, ticks = life_tables(
            lambda edges: sites.histograms(TargetHistogram(torch.from_numpy(edges)[None]))[0], settings.min_rows
        )
        events = tables.events.sum(1)[: len(sites.rows)]
        cells = sites.shares(["event", "censored"], np.stack([events, sites.rows - events]), sites.rows)
        outcome.append({"name": settings.event, "kind": "category", **cells})
        survival = {"at_risk_times": ticks.tolist(), **sites.by_part(survival_figures(tables, ticks, sites.min_rows))}
    columns = _columns(sites, features, profiles, target)
    left_out |= {name: "no value may be named" for name, own in columns.items() if own is None}
    places = {name: at for at, name in enumerate(next(iter(profiles.values())).columns)}
    entries = sorted(filter(None, columns.values()), key=lambda own: places.get(key(own["name"]), len(places)))
    outcome += [own for own in entries if key(own["name"]) == target]
    entries = [own for own in entries if key(own["name"]) != target]
    _mark([*outcome, *entries])
    rows = sites.by_part([{"rows": int(size)} for size in (*sites.rows, sites.rows.sum())])
    kept_back = any(
        "categories" in what or "the values" in what
        for own in workers.remarks.get("withheld", {}).values()
        for what in own
    )
    facts = {"format": FORMAT, "min_rows": settings.min_rows, "masked": bool(workers.roster), "kept_back": kept_back}
    return facts | {"rows": rows, "outcome": outcome, "survival": survival, "columns": entries, "left_out": left_out}


def _classes(sites: _Sites, settings: Settings, zeros: bool) -> Entry:
    """Return the outcome's entry. A class that is rare in all is not named."""
    targets = WorkerTargets(sites.workers, settings, any_case=True, zeros=zeros)
    by_worker, _ = targets.counts_in_order(classes := targets.classes())
    counts = np.stack(sites.joined({name: np.array(own) for name, own in by_worker.items()}), 1)
    common = (counts.sum(1) >= sites.min_rows) | (len(classes) == 2 and bool(settings.positive))
    names = ["not positive", "positive"] if settings.positive else [str(label) for label in classes]
    levels = [name for name, named in zip(names, common, strict=True) if named]
    cells = sites.shares(levels, counts[common], sites.rows, counts.sum(0) < sites.rows)
    return {"name": settings.target, "kind": "category", **cells}


def _columns(sites: _Sites, features: list[Feature], profiles: Mapping[str, Profile], target: str) -> dict[str, Any]:
    """Return each column's entry by its name, or None if it has categories and none of them may be named."""
    numeric = [own for own in features if own.kind != "category"]
    words = [own.name for own in features if own.kind == "category"]
    entries: dict[str, Entry | None] = {}
    coded = []
    if numeric:
        first = _counted(sites, numeric, np.tile(FIRST_EDGES, (len(numeric), 1)))[:, -1]
        plain = [own.quantity == "number" and key(own.name) != target for own in numeric]
        coded = [
            own.name for own, may, h in zip(numeric, plain, first, strict=True) if may and only_codes(h, _MOST_CODES)
        ]
    if numeric := [own for own in numeric if own.name not in coded]:
        found = quartiles(
            lambda edges: _counted(sites, numeric, edges),
            [math.floor if own.kind == "date" else rounded for own in numeric],
            sites.min_rows,
        )
        centre = tuple(float(parts[-1]["median"] or 0) for parts in found)
        chances = _chance_of_means(sites, InputMoments(TableEncoder.with_features(numeric), centre))
        for own, parts, of_sites in zip(numeric, found, chances, strict=True):
            filled = sites.joined({name: profile.columns[key(own.name)].filled for name, profile in profiles.items()})
            gaps = sites.shares(
                [], np.zeros((0, len(filled)), int), sites.rows if key(own.name) == target else np.array(filled)
            )
            figures = [
                {name: _day(value) if own.kind == "date" else value for name, value in part.items()}
                | {"differs": chance}
                for part, chance in zip(parts, [*of_sites, 1], strict=False)
            ]
            entries[own.name] = {
                "name": own.name,
                "kind": own.quantity,
                **sites.by_part(figures),
                "missing": gaps["missing"],
            }
    if names := (*words, *coded):
        named = sites.workers.by_worker(CategoryNames(names, sites.min_rows)).values()
        replies = sites.joined(sites.workers.by_worker(CategoryCounts(names)))
        for name in names:
            counts = [Counter(own.get(name, {})) for own in replies]
            known = {word for own in named for word in own.get(name, ())} | {
                f"{code:g}" for code in CODES if name in coded
            }
            levels = sorted(word for word in known if sum(own[digest(word)] for own in counts) >= sites.min_rows)
            table = np.array([[own[digest(word)] for own in counts] for word in levels])
            filled, unsure = np.array([(own.total(), own[WITHHELD] + own[THIN]) for own in counts]).T
            entries[name] = (
                {"name": name, "kind": "category", **sites.shares(levels, table, filled, unsure > 0)}
                if levels
                else None
            )
    return entries


def _counted(sites: _Sites, features: Sequence[Feature], edges: Array) -> Array:
    return sites.histograms(InputHistograms(torch.from_numpy(edges), TableEncoder.with_features(features)))


def _day(days: float | None) -> str | None:
    return None if days is None else (date(1970, 1, 1) + timedelta(days)).isoformat()


def _chance_of_counts(counts: Array, among: Array) -> Array:
    """Return the p-value of Fisher's test of each site against the rest, or 1 where the shares differ too little."""
    total, everyone = counts.sum(1, keepdims=True), among.sum(1, keepdims=True)
    own, rest = counts / among.clip(min=1), (total - counts) / (everyone - among).clip(min=1)
    large = np.abs(own - rest) > LEAST_DIFFERENCE * np.sqrt((own * (1 - own) + rest * (1 - rest)) / 2)
    draw = (everyone.clip(min=1), total, among)
    return np.where(large, 2 * np.minimum(stats.hypergeom.cdf(counts, *draw), stats.hypergeom.sf(counts - 1, *draw)), 1)


def _chance_of_means(sites: _Sites, statistic: InputMoments) -> Array:
    """Return the same for the means, by Welch's test: [columns, sites]."""
    chances = np.ones((len(statistic.centre), len(sites.rows)))
    sums: list[MomentSums] = sites.joined(sites.workers.by_worker(statistic)) if len(sites.rows) > 1 else []
    for at, own in enumerate(sums):
        rest = reduce(add, sums[:at] + sums[at + 1 :])
        (mean, std), (other, spread), n, m = (
            own.mean_and_std(),
            rest.mean_and_std(),
            own.count.numpy(),
            rest.count.numpy(),
        )
        large = np.abs(mean - other) > LEAST_DIFFERENCE * np.sqrt((std**2 + spread**2) / 2) + 1e-9 * np.abs(mean)
        with np.errstate(all="ignore"):
            # A few rows may be alike by chance, so a site's spread counts as at least that of the rest.
            unbiased = np.maximum(std * np.sqrt(n / (n - 1)), spread), spread * np.sqrt(m / (m - 1))
            test = stats.ttest_ind_from_stats(mean, unbiased[0], n, other, unbiased[1], m, equal_var=False)
        chances[:, at] = np.where(large & (np.minimum(n, m) >= max(2, sites.min_rows)), test.pvalue, 1)
    return chances


def _mark(entries: Sequence[Entry]) -> None:
    """Replace each site's p-value by whether it is below `LEVEL` over all cells together (Bonferroni)."""
    lines = [
        line for own in entries for line in (own, *own.get("levels", {}).values(), own.get("other"), own["missing"])
    ]
    lines = [line for line in lines if line and "all" in line]
    for line in lines:
        del line["all"]["differs"]
        for cell in line["sites"].values():
            cell["differs"] = bool(cell["differs"] < LEVEL / len(lines) / len(line["sites"]))
