"""Choosing the task, and finding the classes or the scale of the workers' targets."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from feduq.config.settings import DataSettings, Settings
from feduq.data.codes import without_zeros
from feduq.data.labels import Label, loosely, meaning_among, places, shared_order
from feduq.data.limits import check_limit
from feduq.data.rows import Array
from feduq.data.tables.column_names import digest, key
from feduq.encoders.table import TableEncoder
from feduq.errors import FeduqError, listing, warn, warn_of_data
from feduq.federation.protocol import Workers
from feduq.preprocessing.target_scale import target_distribution, with_scale, with_sign
from feduq.preprocessing.wild_values import WildValues
from feduq.schema.schema import Schema
from feduq.statistics.counts import THIN, WITHHELD, CategoryCounts, CategoryNames, LabelCounts, decode_labels
from feduq.statistics.input_findings import InputFindings
from feduq.statistics.moments import TargetHistogram, TargetMoments, pooled_moments
from feduq.statistics.profiles import ColumnProfile, Profile
from feduq.tasks.censoring_hint import hint_at_censoring
from feduq.tasks.classification import Classification
from feduq.tasks.registry import TASKS, AnyTask
from feduq.tasks.regression import Regression

_FOR_A_QUANTITY = "For a quantity, pass --task regression."


def choose_task(profiles: Mapping[str, Profile], settings: DataSettings, given: Schema | None) -> type[AnyTask]:
    """Return the task of the given schema, or else the one that was asked for, or else the one the labels suggest."""
    worded = [name for name, profile in profiles.items() if profile.has_words]
    categorical = any(profile.declared_categorical for profile in profiles.values())
    categorical |= any(own.twin_codes for own in _targets(profiles, settings))
    quantity = any(profile.is_quantity for profile in profiles.values())
    suggested = "regression" if quantity and not categorical and not worded else "classification"
    task = TASKS[given.task.name if given else settings.task or suggested]
    if issubclass(task, Classification):
        check_limit("classes", max(profile.labels for profile in profiles.values()), "The target", _FOR_A_QUANTITY)
    elif task is Regression and settings.target and not (settings.rows_ahead or worded):
        hint_at_censoring(settings.target, (own.name for own in next(iter(profiles.values())).columns.values()))
    elif worded:
        raise FeduqError(
            f"{task.name.capitalize()} needs numbers to predict, but the targets at {worded[0]} are words."
        )
    return task


def zeros_count(profiles: Mapping[str, Profile], settings: DataSettings) -> bool:
    """Whether 0117 and 117 are two labels. In tables one file must have both, since another may have lost its 0."""
    targets = _targets(profiles, settings)
    return not targets or any(own.twin_codes for own in targets)


def _targets(profiles: Mapping[str, Profile], settings: DataSettings) -> list[ColumnProfile]:
    return [column for own in profiles.values() if (column := own.columns.get(key(settings.target or "")))]


def target_query(task: type[AnyTask]) -> LabelCounts | TargetMoments:
    """Return the query that can be announced ahead of the task's questions. Only classes are counted by label."""
    return LabelCounts() if issubclass(task, Classification) else TargetMoments()


def robust_task(
    workers: Workers, task: AnyTask, settings: Settings, scale: str | None, given: bool
) -> tuple[AnyTask, list[WildValues]]:
    """Return a regression with its targets' sign and, unless it was `given`, their scale. Return the wild ones too."""
    if not isinstance(task, Regression):
        return task, []
    task = with_sign(task, found := target_distribution(workers, task, settings.min_rows))
    if given and task.log_ceiling and not task.nonnegative:
        warn("The model learnt its target on the log scale, and cannot answer below 0, as some of these rows are.")
    return (task, []) if given else with_scale(task, found, scale, settings.min_rows)


def with_fit_inputs(workers: Workers, schema: Schema, group: str | None) -> tuple[Schema, dict[str, str]]:
    """Return the schema without the columns that the task finds unfit, and the reason for each. It may refuse some."""
    encoder, task = schema.encoder, schema.task
    features = tuple(own for own in schema.features if own.kind != "text")
    if not (task.input_findings and features):
        return schema, {}
    found = workers.total(InputFindings(features, task, group or "")).numpy() > 0
    unfit = task.unfit_inputs([own.name for own in features], found)
    kept = [own for own in schema.features if own.name not in unfit or own.part]  # the time gives only its parts
    if not 0 < len(kept) < len(schema.features):
        return schema, {}
    encoder = TableEncoder.with_features(kept, encoder.settings.get("numbers") == "bins")
    return replace(schema, encoder=encoder), {own.name: unfit[own.name] for own in features if own not in kept}


def shared_columns(profiles: Mapping[str, Profile]) -> set[str]:
    """Return the keys of the columns that every worker has."""
    return set.intersection(*(set(own.columns) for own in profiles.values()))


@dataclass(frozen=True)
class WorkerTargets:
    """Answers a task's questions about the targets from the workers' sums."""

    workers: Workers
    settings: Settings
    any_case: bool  # labels that differ only in case or a final dot are one
    yes_words: bool = True  # and then so are Y, yes and true, and N, no and false
    zeros: bool = True  # see `zeros_count`
    columns: Collection[str] = ()  # the keys of those that every worker has

    def mean_and_std(self) -> tuple[float, float]:
        _, mean, std = pooled_moments(self.workers, TargetMoments())
        return mean.item(), std.item()

    def histogram(self, edges: Array) -> Array:
        return np.asarray(self.workers.total(TargetHistogram(torch.from_numpy(edges)[None]))[0])

    def words(self, column: str) -> tuple[dict[str, list[str]], set[str]]:
        if key(column) not in self.columns:
            return {}, set()
        replies = self.workers.by_worker(CategoryNames((column,), least := self.settings.min_rows))
        named = {name: own.get(column, []) for name, own in replies.items()}
        if self.settings.partition:  # they are parts of one file
            named = {"": sorted({word for own in named.values() for word in own})}
        counts = {} if self.workers.roster else self.workers.total(CategoryCounts((column,)))[column]
        told = {THIN, WITHHELD, *(digest(word) for own in named.values() for word in own)}
        return named, {entry for entry, rows in counts.items() if rows >= least} - told

    def classes(self) -> tuple[Label, ...]:
        spellings: dict[object, list[Label]] = {}
        form = meaning_among(self._counts) if self.yes_words else loosely
        for label, _ in self._counts.most_common():
            label = label if self.zeros else without_zeros(label)
            spellings.setdefault(form(label) if self.any_case else label, []).append(label)
        for same in spellings.values():
            if len({str(label) for label in same}) > 1:
                how = "differ only in case or a final dot" if len(set(map(loosely, same))) == 1 else "mean the same"
                warn_of_data(f'The labels {listing(same)} {how}, and are all taken as "{same[0]}".')
        classes = shared_order(same[0] for same in spellings.values())
        check_limit("classes", len(classes), "The target", _FOR_A_QUANTITY)
        if not classes:
            raise FeduqError("Every site withheld its labels, since none has enough rows. For a quantity, set task.")
        if len(classes) < 2:
            raise FeduqError(f'All training rows have the label "{classes[0]}". At least two classes are needed.')
        return classes

    def counts_in_order(self, classes: Sequence[Label]) -> tuple[dict[str, list[int]], list[int]]:
        """Count the rows of each class, by worker and in all. A label that is no class is refused."""
        if not classes:
            return {}, []
        replies = self.workers.by_worker(LabelCounts()).items()
        by_worker = {name: _in_order(name, decode_labels(counts), classes) for name, counts in replies}
        return by_worker, _in_order("A worker", self._counts, classes)

    @cached_property
    def _counts(self) -> Counter[Label]:
        return +decode_labels(self.workers.total(LabelCounts()))  # a site with a roster may name a label of no rows


def _in_order(worker: str, counts: Counter[Label], classes: Sequence[Label]) -> list[int]:
    at = places(counts, classes)
    if unknown := [label for label, place in zip(counts, at, strict=True) if place < 0]:
        raise FeduqError(
            f"{worker} has labels that the schema or the model to start from does not know: {listing(unknown)}. "
            f"Its classes are {listing(classes)}."
        )
    return np.bincount(np.array(at, int), list(counts.values()), len(classes)).astype(int).tolist()
