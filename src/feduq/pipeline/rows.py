"""From the user's sources to each worker's rows and the exam."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from feduq.config.settings import Settings
from feduq.data import sources
from feduq.data.labels import positions
from feduq.data.rows import Rows
from feduq.data.splits import deal, hold_back
from feduq.errors import FeduqError, listing, warn
from feduq.evaluation.exam import Exam
from feduq.seeds import stream


@dataclass(frozen=True)
class Material:
    """All rows, read once for all repeats."""

    train: dict[str, Rows]
    split: bool  # one set to be dealt out, and not one set for each worker
    tests: dict[str, Rows]
    ood: dict[str, Rows]


def read_material(data: Any, test: Any, ood: Any, settings: Settings) -> Material:
    split = not sources.several(data)
    train = _read_sets(data, "data" if split else "worker", settings, labelled=True)
    if settings.group is not None:
        for rows in train.values():
            if rows.groups is None:
                raise FeduqError(f'{rows.origin} has no "{settings.group}" to group by.')
    tests, strange = read_exam(test, ood, settings)
    train, unfamiliar = set_aside(train, settings, must_find=True)
    tests, unfamiliar_tests = set_aside(tests, settings)
    if not any(map(len, train.values())):
        raise FeduqError("There are no rows to train on.")
    if not split and settings.partition is not None:
        raise FeduqError("partition splits one data set, but this data is already one set for each worker.")
    if not split and settings.workers not in (None, len(train)):
        raise FeduqError(f"workers is {settings.workers}, but the data is already {len(train)} workers' sets.")
    return Material(train, split, _filled(tests), strange | (unfamiliar_tests or unfamiliar))


def read_exam(test: Any, ood: Any, settings: Settings) -> tuple[dict[str, Rows], dict[str, Rows]]:
    tests, strange = (
        _read_sets(test, "test", settings, labelled=True),
        _read_sets(ood, "ood", settings, False),
    )
    return _filled(tests), _filled(strange)


def set_aside(
    sets: Mapping[str, Rows], settings: Settings, must_find: bool = False
) -> tuple[dict[str, Rows], dict[str, Rows]]:
    """The sets without the rows of `ood_classes`, and those rows as one unfamiliar set if there are any."""
    classes = settings.ood_classes
    if not classes or not sets:
        return dict(sets), {}
    places = {name: positions(rows.labels, classes) for name, rows in sets.items()}
    found = {int(place) for at in places.values() for place in np.unique(at)}
    if must_find and (absent := [label for place, label in enumerate(classes) if place not in found]):
        raise FeduqError(f"ood_classes names {listing(absent)}, but no training row has that label.")
    kept = {name: rows.take(np.flatnonzero(places[name] < 0)) for name, rows in sets.items()}
    aside = [rows.take(np.flatnonzero(places[name] >= 0)) for name, rows in sets.items()]
    name = "-".join(["classes", *classes])
    return kept, {name: Rows.join(name, aside)} if found - {-1} else {}


def lay_out(material: Material, settings: Settings, examined: bool) -> tuple[dict[str, Rows], Exam]:
    """One repeat's splits. Test rows are held back from each worker, so they follow its own mix."""
    holdings = material.train
    if material.split:
        (rows,) = holdings.values()
        parts = deal(rows, settings.workers or 10, settings.partition or "iid", stream(settings.seed, "partition"))
        names = sources.numbered("worker", len(parts))
        holdings = {name: rows.take(part) for name, part in zip(names, parts, strict=True)}
    if empty := [name for name, rows in holdings.items() if not len(rows)]:
        warn(f"Skipped for having no rows: {listing(empty)}.")
    holdings = {name: holdings[name] for name in sorted(holdings) if len(holdings[name])}
    if material.tests or not examined:
        return holdings, Exam(material.tests, material.ood)
    marks = hold_back(list(holdings.values()), settings.test_share, stream(settings.seed, "test"))
    train, tests = (
        {
            name: rows.take(np.flatnonzero(held == side))
            for (name, rows), held in zip(holdings.items(), marks, strict=True)
            if (held == side).any()
        }
        for side in (False, True)
    )
    if not tests:
        raise FeduqError(f"test_share {settings.test_share} leaves no test rows. Raise it, or give a test set.")
    exam = Exam({"test": Rows.join("the held-back rows", list(tests.values()))}, material.ood)
    return train, replace(exam, workers=Exam(tests, {}).places)


def _read_sets(given: Any, word: str, settings: Settings, labelled: bool) -> dict[str, Rows]:
    named = {} if given is None else sources.named(given, word)
    return {name: sources.read(source, name, settings, labelled) for name, source in named.items()}


def _filled(sets: dict[str, Rows]) -> dict[str, Rows]:
    for rows in sets.values():
        if not len(rows):
            raise FeduqError(f"{rows.origin} has no rows to judge the model on.")
    return sets
