"""Deciding, from the workers' counts, what each column of a table is and how it is encoded."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from feduq.config.settings import DataSettings
from feduq.data.codes import is_padded
from feduq.data.limits import check_limit
from feduq.data.tables.column_names import digest, is_digest, key
from feduq.data.tables.counters import counts_something
from feduq.data.tables.identifiers import HARMLESS, ROW_NUMBER
from feduq.data.tables.unit_columns import numbers_a_unit
from feduq.encoders.feature import Feature, rounded_shares
from feduq.encoders.table import TableEncoder
from feduq.errors import FeduqError, listing, nearest, warn_of_data
from feduq.federation.protocol import Workers
from feduq.federation.queries import Query
from feduq.preprocessing.number_encoding import infer_numbers, number_moments
from feduq.preprocessing.possible_values import Caution, with_rare_flagged
from feduq.preprocessing.wild_values import WildValues
from feduq.statistics.counts import THIN, WITHHELD, CategoryCounts, CategoryNames
from feduq.statistics.profiles import ColumnProfile, Profile, has_trend, is_followed, moves_on


def infer_table_encoder(
    workers: Workers,
    profiles: Mapping[str, Profile],
    settings: DataSettings,
    binned: bool,
    thin_is_rare: bool,
    all_quantities: bool,
    of_targets: Query[Any],
    caution: Caution | None,
    absent_as_gaps: bool,
    candidates: bool,
) -> tuple[TableEncoder, dict[str, str], list[WildValues]]:
    """Return the encoder for the workers' tables, the columns that it leaves out with the reasons, and wild values.

    `of_targets` is the query that the caller asks next, which travels with the first ones here.
    """
    dated = binned or not settings.window
    columns, dropped, times = choose_columns(profiles, settings, all_quantities, dated, absent_as_gaps)
    rows = sum(profile.format.rows for profile in profiles.values())
    numeric = [column for column in columns if column.kind != "category"]
    categories = {column.name: column for column in columns if column.kind == "category"}
    categorical = tuple(categories)
    names, counted = CategoryNames(categorical, settings.min_rows), CategoryCounts(categorical)
    of_numbers: list[Query[Any]] = [number_moments(numeric, binned, times)] if numeric else []
    of_categories: list[Query[Any]] = [names, counted] if categorical else []
    workers.ask_ahead([*of_numbers, *of_categories, of_targets])
    # A column's feature, or why it says nothing.
    learnt, wild = (
        infer_numbers(workers, numeric, rows, settings, binned, candidates, times, caution) if numeric else ({}, [])
    )
    if categorical:
        named = workers.by_worker(names).values()
        totals = workers.total(counted)
        if any(own.get(WITHHELD) and THIN not in own for own in totals.values()):  # they may be common elsewhere
            known = {name: sorted(own.keys() - {WITHHELD}) for name, own in totals.items()}
            totals = workers.total(CategoryCounts(categorical, known))
        for name, counts in totals.items():
            counts = (
                counts | {WITHHELD: counts[WITHHELD] + counts[THIN], THIN: 0}
                if thin_is_rare and THIN in counts
                else counts
            )
            words = {word for own in named for word in own.get(name, ())}
            learnt[name] = _categorical(categories[name], counts, words, rows, settings.min_rows)
        learnt |= with_rare_flagged(learnt, totals, rows, caution) if caution else {}
    dropped |= {column.name: why for column in columns if isinstance(why := learnt[column.name], str)}
    if (
        not (features := [feature for column in columns if isinstance(feature := learnt[column.name], Feature)])
        and not settings.text
    ):
        reasons = listing(f"{name} ({reason})" for name, reason in dropped.items())
        hint = " To learn from a text, name it with text, and pass a backbone." * ("free text" in dropped.values())
        raise FeduqError(f"No column is left to learn from. Dropped: {reasons or 'none'}.{hint}")
    return TableEncoder.with_features(features, binned), dropped, wild


def text_feature(profiles: Mapping[str, Profile], text: str) -> Feature:
    """Return the feature for the column of text, which says whether any row lacks one."""
    columns = [profile.columns[key(text)] for profile in profiles.values() if key(text) in profile.columns]
    if not (filled := sum(column.filled for column in columns)):
        raise FeduqError(f'text names "{text}", but no row has any.')
    return Feature(columns[0].name, "text", filled < sum(profile.format.rows for profile in profiles.values()))


def choose_columns(
    profiles: Mapping[str, Profile],
    settings: DataSettings,
    all_quantities: bool,
    dated: bool,
    absent_as_gaps: bool = True,
) -> tuple[list[Feature], dict[str, str], dict[str, bool]]:
    """Return the input columns with their kinds, the dropped ones, and the `times` of `infer_numbers`.

    The columns are sorted, whatever order a file has. See `Rules` for `all_quantities` and `absent_as_gaps`. If
    `dated`, the parts of the time are inputs.
    """
    found: dict[str, dict[str, ColumnProfile]] = {}
    for worker, profile in profiles.items():
        for name, column in profile.columns.items():
            found.setdefault(name, {})[worker] = column
    names = {name: next(iter(found[name].values())).name for name in sorted(found)}
    _check_named(settings, names)
    columns, dropped, categorical = [], {}, {key(name) for name in settings.categorical}
    for name, shown in names.items():
        parts, lacking = list(found[name].values()), [worker for worker in profiles if worker not in found[name]]
        clock = all_quantities and 2 * sum(part.times for part in parts) > sum(part.filled for part in parts)
        counter = all_quantities and is_followed(parts)
        quantity = (counter and counts_something(shown)) or (clock and not settings.window)
        if name in map(key, settings.ignore):
            dropped[shown] = "ignored"
        elif not all(part.is_input for part in parts) or name == key(settings.group or ""):
            continue
        elif name == key(settings.time or "") and not (counter or (dated and _kind(shown, parts) == "date")):
            dropped[shown] = "the time"
        elif reason := _reason_to_drop(parts, name in categorical, quantity or name == key(settings.time or "")):
            dropped[shown] = reason
            if counter and reason == ROW_NUMBER:
                warn_of_data(
                    f'"{shown}" is dropped as a row number, though the target changes along it. If it is a time, pass '
                    f'it as --time. If it is an amount, name it "{shown} amount".'
                )
            if settings.group is None and any(part.repeats for part in parts):
                warn_of_data(
                    f'"{shown}" repeats. If such rows belong together, pass it as --group, or figures are too good.',
                    f'"{shown}" repeats, but is not the group. If such rows belong together, figures are too good.',
                )
        elif settings.window and name not in (*categorical, key(settings.time or "")) and _kind(shown, parts) == "date":
            dropped[shown] = "a date beside the time"
        elif lacking and (len(lacking) > len(parts) or _may_be_unit(parts) or not absent_as_gaps):
            dropped[shown] = f"absent at {listing(lacking, 3)}"
            warn_of_data(
                f'The column "{shown}" is dropped, since it is absent or has another name at {listing(lacking, 3)}.'
            )
        else:
            if lacking:
                warn_of_data(
                    f'The column "{shown}" is absent or has another name at {listing(lacking, 3)}, and counts as '
                    "missing in all rows there."
                )
            feature = _feature(shown, parts, name in categorical, clock, all_quantities)
            columns.append(replace(feature, optional=bool(lacking)))
    times = {name for name in names if name == key(settings.time or "") or moves_on([*found[name].values()])}
    times -= {key(own.name) for own in columns if own.kind == "number"}  # a counter has no parts, and is read as it is
    return columns, dropped, {names[name]: has_trend([*found[name].values()]) for name in times if settings.time}


def _check_named(settings: DataSettings, names: dict[str, str]) -> None:
    """Refuse settings that name a column which no worker's table has."""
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


def _reason_to_drop(parts: list[ColumnProfile], categorical: bool, quantity: bool) -> str | None:
    """Return why a column must be dropped, given each worker's profile of it, or None to keep it.

    A `quantity` may differ from row to row.
    """
    if not (filled := sum(part.filled for part in parts)):
        return "empty"
    suspect = [part for part in parts if part.identifying and not (quantity and part.identifying in HARMLESS)]
    # Where a single file's words look private, none of them may leave. A run of numbers can be chance.
    by_words = any(part.identifying != ROW_NUMBER for part in suspect)
    if not categorical and (by_words or 2 * sum(part.filled for part in suspect) > filled):
        return suspect[0].identifying
    return None


def _may_be_unit(parts: list[ColumnProfile]) -> bool:
    """Whether a column might be the time or the group, if every worker had it.

    As a plain input it would let the model recognise the held-out rows, and its figures would be too good.
    """
    return numbers_a_unit(parts[0].name) or any(
        2 * part.dates > part.filled or part.followed or part.numbered_units for part in parts
    )


def _feature(name: str, parts: list[ColumnProfile], categorical: bool, clock: bool, all_quantities: bool) -> Feature:
    """Return a kept column with its kind. `categorical` is the user's word, and a `clock` holds times of day."""
    if clock and not categorical and not all(part.declared_categorical for part in parts):
        return Feature(name, "number", nonnegative=True, clock=True)
    if twins := all_quantities and any(part.twin_codes for part in parts):
        warn_of_data(f'"{name}" has codes that differ only in leading zeros. They are different categories.')
    kind = "category" if categorical or twins else _kind(name, parts)
    return Feature(name, kind, nonnegative=kind == "number" and not any(part.has_negatives for part in parts))


def _kind(name: str, parts: list[ColumnProfile]) -> Literal["number", "date", "category"]:
    filled, numbers, dates = np.sum([(part.filled, part.numbers, part.dates) for part in parts], 0)
    if all(part.declared_categorical for part in parts):
        return "category"
    if 2 * max(numbers, dates) > filled:
        return "number" if numbers > dates else "date"
    if 10 * (numbers + dates) > filled:
        warn_of_data(
            f'The column "{name}" mixes words with {numbers + dates:,} numbers or dates. All are taken as categories.'
        )
    return "category"


def _categorical(
    column: Feature, counts: Mapping[str, int], words: set[str], rows: int, min_rows: int
) -> Feature | str:
    """Return the feature for a categorical column, or the reason to drop it.

    `counts` holds the rows of each category by digest, and `words` the names that workers have told.
    """
    common = sorted(entry for entry, count in counts.items() if count >= min_rows and entry not in (WITHHELD, THIN))
    check_limit("categories", len(common), f'The column "{column.name}"', "Pass --ignore for it.")
    if not common:
        return f"no value has {min_rows} rows"
    names = {digest(word): word for word in words}
    categories = tuple(names.get(entry, entry) for entry in common)
    gaps, rare = rows - sum(counts.values()), sum(counts.values()) - sum(counts.get(own, 0) for own in (*common, THIN))
    feature = replace(
        column, missing=gaps > 0, categories=categories, rare=rare > 0, lone_gap=gaps == 1, lone_category=rare == 1
    )
    with_zeros = {word for word in words if is_padded(word) or is_digest(word)} - {*categories}
    feature = replace(feature, with_zeros=tuple(sorted(with_zeros)))
    if 100 * counts.get(THIN, 0) <= rows:  # or too many rows' categories are not known
        inputs = [*(counts[entry] for entry in common), *filter(None, (rare, gaps))]
        feature = replace(feature, shares=rounded_shares(inputs, min_rows))
    return feature if feature.width > 1 else "the same in every row"
