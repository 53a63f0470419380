"""Deciding, from the workers' counts, what each column of a table is and how it is encoded."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from feduq.config.settings import DataSettings
from feduq.data.limits import check_limit
from feduq.data.tables.column_names import key
from feduq.encoders.table import Feature
from feduq.errors import FeduqError, listing, nearest, warn
from feduq.federation.protocol import Statistic
from feduq.federation.sums import Moments


@dataclass
class Columns:
    """By name, in the order of their keys, so that the order in a file does not count."""

    kinds: dict[str, str] = field(default_factory=dict)
    dropped: dict[str, str] = field(default_factory=dict)  # with the reason


def choose_columns(profiles: Mapping[str, Statistic], settings: DataSettings) -> Columns:
    found: dict[str, dict[str, Statistic]] = {}
    for worker, profile in profiles.items():
        for name, column in profile["columns"].items():
            found.setdefault(name, {})[worker] = column
    names = {name: next(iter(found[name].values()))["name"] for name in sorted(found)}
    _check_named(settings, names)
    columns, categorical = Columns(), {key(name) for name in settings.categorical}
    for name, shown in names.items():
        parts = list(found[name].values())
        if name in map(key, settings.ignore):
            columns.dropped[shown] = "ignored"
        elif not all("filled" in part for part in parts):
            continue  # the target, the group or the worker
        elif reason := _reason_to_drop(parts, name in categorical):
            columns.dropped[shown] = reason
            if settings.group is None and any(part["repeats"] for part in parts):
                warn(f'"{shown}" repeats. If such rows belong together, pass it as --group, or figures are too good.')
        elif lacking := [worker for worker in profiles if worker not in found[name]]:
            columns.dropped[shown] = f"absent at {listing(lacking, 3)}"
            warn(f'The column "{shown}" is dropped, since it is absent or has another name at {listing(lacking, 3)}.')
        else:
            columns.kinds[shown] = "category" if name in categorical else _kind(shown, found[name])
    return columns


def make_features(
    columns: Columns, summaries: Mapping[str, Statistic], rows: int, min_rows: int
) -> tuple[Feature, ...]:
    """Columns that turn out to say nothing are moved to the dropped ones."""
    moments = Moments.merge(summary["moments"] for summary in summaries.values())
    scales = zip(moments.count.tolist(), moments.mean.tolist(), moments.variance.sqrt().tolist(), strict=True)
    features = []
    for name, kind in columns.kinds.items():
        if kind == "category":
            feature = _categorical(
                name, [summary["categories"][name] for summary in summaries.values()], rows, min_rows
            )
            varies = feature.width > 1 and bool(feature.categories)
        else:
            count, mean, std = next(scales)
            spreads = std > 1e-12 * abs(mean)
            feature = Feature(name, "date" if kind == "date" else "number", count < rows, mean, std if spreads else 1.0)
            varies = count > 0 and (spreads or feature.missing)
        if varies:
            features.append(feature)
        else:
            rare = not feature.categories if kind == "category" else not count
            lack = f"no value has {min_rows} rows" if kind == "category" else "withheld by every site"
            columns.dropped[name] = lack if rare else "the same in every row"
    return tuple(features)


def check_some_are_left(left: object, columns: Columns) -> None:
    if not left:
        dropped = listing(f"{name} ({reason})" for name, reason in columns.dropped.items())
        raise FeduqError(f"No column is left to learn from. Dropped: {dropped or 'none'}.")


def _check_named(settings: DataSettings, names: dict[str, str]) -> None:
    for entry in settings.missing:
        if key(entry.partition("=")[0]) in names and "=" in entry:
            raise FeduqError(f"Write missing with a colon: {entry.replace('=', ':', 1)}.")
    marked = [entry for entry in settings.missing if ":" in entry]
    unmatched = [
        e.partition(":")[0] for e in marked if not any(key(e[:at]) in names for at, c in enumerate(e) if c == ":")
    ]
    for setting, given in (("ignore", settings.ignore), ("categorical", settings.categorical), ("missing", unmatched)):
        for name in given:
            if key(name) not in names:
                raise FeduqError(
                    f'{setting} names the column "{name}", which no table has. {nearest(name, names.values())}'
                )


def _reason_to_drop(parts: list[Statistic], categorical: bool) -> str | None:
    filled = sum(part["filled"] for part in parts)
    if not filled:
        return "empty"
    private = [part for part in parts if part["private"]]
    # Where a single file's words look private, none of them may leave. A run of numbers can be chance.
    by_words = any(part["private"] != "a row number" for part in private)
    if not categorical and (by_words or 2 * sum(part["filled"] for part in private) > filled):
        return str(private[0]["private"])
    return None


def _kind(name: str, parts: Mapping[str, Statistic]) -> str:
    filled, numbers, dates = (sum(part[count] for part in parts.values()) for count in ("filled", "numbers", "dates"))
    if all(part["declared"] for part in parts.values()):
        return "category"
    if 2 * max(numbers, dates) > filled:
        return "number" if numbers > dates else "date"
    if 10 * (numbers + dates) > filled:
        warn(f'The column "{name}" mixes words with {numbers + dates:,} numbers or dates. All are taken as categories.')
    return "category"


def _categorical(name: str, parts: list[Statistic], rows: int, min_rows: int) -> Feature:
    counts: Counter[str] = Counter()
    names: dict[str, str] = {}
    for part in parts:
        counts.update(part["counts"])
        names |= part["names"]
    common = sorted(digest for digest, count in counts.items() if count >= min_rows)
    check_limit("categories", len(common), f'The column "{name}"', "Pass --ignore for it.")
    categories = tuple(names.get(digest, digest) for digest in common)
    withheld = sum(part.get("withheld", 0) for part in parts)
    rare = len(common) < len(counts) or withheld > 0
    return Feature(name, "category", counts.total() + withheld < rows, categories=categories, rare=rare)
