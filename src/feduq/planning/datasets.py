"""Reading the user's sources, and splitting them into each worker's rows and the evaluation sets."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from feduq.config.settings import Settings
from feduq.data import sources
from feduq.data.held_back import HeldBack
from feduq.data.labels import distinct, group_keys, positions
from feduq.data.relabelling import Sets, relabelled
from feduq.data.rows import Array, Dealt, Rows
from feduq.data.splits import deal, hold_back, hold_back_latest
from feduq.data.tables.table import Table, with_labels
from feduq.data.tables.windows import windowed
from feduq.errors import FeduqError, listing, warn
from feduq.evaluation.evaluation_sets import EvaluationSets
from feduq.planning.arguments import Arguments
from feduq.planning.method_choice import only_folds
from feduq.planning.units import choose_unit, fixed_inputs
from feduq.preprocessing.unit_choice import clock_of, unit_columns
from feduq.seeds import stream
from feduq.statistics.profiles import column_profiles

_WORKERS = 10


@dataclass(frozen=True)
class Datasets:
    """All rows of a job, which are read once for all its repeats."""

    train: Sets
    split: bool  # one set to be dealt out, and not one set for each worker
    tests: Sets
    ood: Sets
    chosen: dict[str, Any] = field(default_factory=dict)  # the settings of the unit that the rows have led to


def read_job_datasets(arguments: Arguments, data: Any, test: Any, ood: Any) -> Datasets:
    """Read all that a job names. The coordinator of real sites holds no training rows."""
    if not arguments.federation:
        datasets = read_datasets(data, test, ood, arguments.settings, fixed_inputs(arguments))
        if not arguments.compares or datasets.split:
            return datasets
        # The test rows follow the unit, and must not change it by leaving fewer workers.
        settings = with_split(arguments.settings, datasets)
        unit = choose_unit(arguments, settings, datasets.train, only_folds(arguments, settings))
        return replace(datasets, chosen=datasets.chosen | ({"holdout_by": unit} if unit == "worker" else {}))
    target = arguments.settings.target
    judged = read_evaluation_sets(test, ood, arguments.settings, [target] if target else [], {})
    return Datasets({}, False, judged.tests, judged.ood)


def read_datasets(data: Any, test: Any, ood: Any, settings: Settings, inputs: Sequence[str] | None = None) -> Datasets:
    """Read and check a simulation's training, test and unfamiliar sets.

    If `inputs` is given, a group and a time are looked for among all other columns.
    """
    several = sources.several(data)
    train = _read_sets(data, "worker" if several else "data", settings, labelled=True)
    chosen = {} if inputs is None else _unit_columns(train, settings, inputs)
    if "group" in chosen:
        train = {name: _with_group(rows, chosen["group"]) for name, rows in train.items()}
        if settings.window:  # a time may run on only within each group
            chosen |= _unit_columns(train, replace(settings, **chosen), inputs or ())
    settings = replace(settings, **chosen)
    for rows in train.values():
        for column, values in ((settings.group, rows.groups), (settings.worker_column, rows.owners)):
            if column is not None and values is None:
                raise FeduqError(f'{rows.origin} has no "{column}".')
    train = {name: windowed(rows, settings, split=True) for name, rows in train.items()}
    _check_found(train, "ood_classes", settings.ood_classes, every=True)
    _check_found(train, "positive", settings.joined_labels, every=False)
    train, unfamiliar = relabelled(train, settings)
    if not any(map(len, train.values())):
        raise FeduqError("There are no rows to train on.")
    tables = [rows.x for rows in train.values() if isinstance(rows.x, Table)]
    judged = read_evaluation_sets(test, ood, settings, list(tables[0].cells.columns) if tables else [], unfamiliar)
    if settings.worker_column is not None:
        train = by_owner(train)
    split = not several and settings.worker_column is None
    if not split and settings.partition is not None:
        raise FeduqError("partition splits one data set, but this data is already one set for each worker.")
    if not split and settings.workers not in (None, len(train)):
        raise FeduqError(f"workers is {settings.workers}, but the data is already {len(train)} workers' sets.")
    return Datasets(train, split, judged.tests, judged.ood, chosen)


def _unit_columns(train: Sets, settings: Settings, inputs: Sequence[str]) -> dict[str, Any]:
    """Return the settings `group` and `time` that the training sets call for, if all are tables."""
    tables = [column_profiles(rows.x, {}, 1) for rows in train.values() if isinstance(rows.x, Table) and len(rows)]
    all_tables = tables and all(isinstance(rows.x, Table) for rows in train.values())
    return unit_columns(tables, settings, inputs) if all_tables else {}


def _with_group(rows: Rows, group: str) -> Rows:
    """Return a table's rows as if they had been read with that group."""
    rows.x.cells.settings = replace(rows.x.cells.settings, group=group)
    return with_labels(rows.x, rows.labels)


def read_evaluation_sets(
    test: Any, ood: Any, settings: Settings, features: Sequence[str], unfamiliar: Sets
) -> EvaluationSets:
    """Read the test and unfamiliar sets, and move the test rows of `ood_classes` to the unfamiliar ones.

    `unfamiliar` holds the training rows of `ood_classes`, which serve if the test sets have none.
    """
    reading = replace(settings, group=None, worker_column=None, epsilon=None)
    tests, strange = (
        {name: windowed(rows, settings, split=False) for name, rows in sets.items()}
        for sets in (_read_sets(test, "test", reading, True), _read_sets(ood, "ood", reading, False, features))
    )
    for rows in (*tests.values(), *strange.values()):
        if not len(rows):
            raise FeduqError(f"{rows.origin} has no rows to judge the model on.")
    known, aside = relabelled(tests, settings)
    known = {name: rows for name, rows in known.items() if len(rows)}
    if tests and not known:
        raise FeduqError("All test rows belong to ood_classes.")
    return EvaluationSets(known, strange | (aside or unfamiliar))


def with_split(settings: Settings, datasets: Datasets) -> Settings:
    """Return the settings with what the rows have led to, and with the defaults for dealing out one data set."""
    settings = replace(settings, **datasets.chosen)
    if not datasets.split:
        return settings
    (rows,) = datasets.train.values()
    units = _WORKERS if rows.groups is None else len(set(group_keys(rows.groups)[0]))
    return replace(settings, workers=settings.workers or min(_WORKERS, units), partition=settings.partition or "iid")


def split_rows(
    datasets: Datasets, settings: Settings, needs_test_rows: bool, by_time: bool = False, rule: HeldBack | None = None
) -> tuple[Sets, EvaluationSets]:
    """Return one repeat's training rows by worker, and its evaluation sets.

    If test rows are needed and none were given, whole units are held back, and `by_time` the latest stretch. With a
    `rule`, each worker finds its own as a real site would.
    """
    worker_rows = datasets.train
    if datasets.split:
        (rows,) = worker_rows.values()
        parts = deal(
            rows, settings.workers or _WORKERS, settings.partition or "iid", stream(settings.seed, "partition")
        )
        names = sources.numbered("worker", len(parts))
        rows = replace(rows, dealt=Dealt(rows, np.arange(len(rows)), {}))
        worker_rows = {name: rows.take(part) for name, part in zip(names, parts, strict=True)}
    if empty := [name for name, rows in worker_rows.items() if not len(rows)]:
        warn(f"Skipped for having no rows: {listing(empty)}.")
    worker_rows = {name: worker_rows[name] for name in sorted(worker_rows) if len(worker_rows[name])}
    if datasets.tests or not needs_test_rows:
        return worker_rows, EvaluationSets(datasets.tests, datasets.ood)
    if rule:
        marks = [rule.marks(name, rows) for name, rows in worker_rows.items()]
    else:
        marks = _test_marks(list(worker_rows.values()), settings, by_time)
    train, tests = (
        {
            name: rows.take(np.flatnonzero(held == side))
            for (name, rows), held in zip(worker_rows.items(), marks, strict=True)
            if (held == side).any()
        }
        for side in (False, True)
    )
    if not tests:
        raise FeduqError(f"test_share {settings.test_share} leaves no test rows. Raise it, or give a test set.")
    if not train:
        raise FeduqError(f"test_share {settings.test_share} leaves no training rows. Lower it, or give a test set.")
    joined = Rows.join("the held-back rows", list(tests.values()))
    return train, EvaluationSets({"test": joined}, datasets.ood, EvaluationSets(tests, {}).places)


def _test_marks(sets: list[Rows], settings: Settings, by_time: bool) -> list[Array]:
    """Return a mask of each worker's test rows."""
    share, rng = settings.test_share, stream(settings.seed, "test")
    if settings.holdout_by == "worker":
        held = rng.permutation(len(sets)) < min(max(1, round(share * len(sets))), len(sets) - 1)
        return [np.full(len(rows), own) for rows, own in zip(sets, held, strict=True)]
    if not by_time:
        return hold_back(sets, share, rng)
    tables = [column_profiles(rows.x, {}, 1) if isinstance(rows.x, Table) else {} for rows in sets]
    return hold_back_latest(sets, share, clock_of(tables, settings.time))


def _read_sets(given: Any, word: str, settings: Settings, labelled: bool, features: Sequence[str] = ()) -> Sets:
    """Read each of the given sources, by name. `word` names those that have no name of their own."""
    named = {} if given is None else sources.named(given, word)
    return {name: sources.read(source, name, settings, labelled, features) for name, source in named.items()}


def _check_found(sets: Sets, setting: str, labels: Sequence[str], every: bool) -> None:
    """Refuse a setting if no training row has any of its labels, or with `every` if one is absent. Otherwise warn."""
    if not labels:
        return
    found = {int(place) for rows in sets.values() for place in np.unique(positions(rows.labels, labels))}
    if absent := [label for place, label in enumerate(labels) if place not in found]:
        present = listing(sorted({str(label) for rows in sets.values() for label in distinct(rows.labels)[0]}))
        message = f"{setting} names {listing(absent)}, but no training row has that label. They have {present}."
        if every or len(absent) == len(labels):
            raise FeduqError(message)
        warn(message)


def by_owner(sets: Sets) -> Sets:
    """Split the sets into one for each value of `worker_column`.

    A value that several files use is told apart by the file's name.
    """
    parts = []
    for source, rows in sets.items():
        assert rows.owners is not None
        owners, codes = distinct(rows.owners)
        places = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
        parts += [(source, str(owner), rows.take(at)) for owner, at in zip(owners, places, strict=False)]
    uses = Counter(owner for _, owner, _ in parts)
    return {owner if uses[owner] == 1 else f"{source}/{owner}": rows for source, owner, rows in parts}
