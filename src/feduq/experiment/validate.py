"""One `validate` from start to end: each worker is left out in turn, and judges the model of the others."""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from feduq.calibration.sample_size import needed_share, warn_of_too_few
from feduq.config.settings import Settings, as_config
from feduq.data.rows import Rows
from feduq.data.tables.column_names import key
from feduq.errors import Diverged, FeduqError, FeduqWarning, collect_warnings, listing, warn
from feduq.evaluation.evaluation_sets import EvaluationSets
from feduq.evaluation.metric_sums import Summary, figures, row_count
from feduq.evaluation.metrics.metric import MetricContext
from feduq.evaluation.results import Results
from feduq.experiment.arguments import Arguments
from feduq.experiment.dataset_loading import read_job_datasets, split_rows, with_split
from feduq.experiment.defaults import choose_training
from feduq.experiment.federation_setup import set_up
from feduq.experiment.method_fitting import Federation
from feduq.experiment.startup_log import log_startup
from feduq.experiment.worker_connection import builder, real_sites
from feduq.federation.lr_schedule import rate_factor
from feduq.federation.protocol import AloneTraining, Workers
from feduq.federation.queries import add
from feduq.inference.predictor import unwrap
from feduq.inference.trained_model import TrainedModel
from feduq.methods.registry import applicable
from feduq.progress import log
from feduq.schema.schema import Schema
from feduq.statistics.data_profile import DataProfile
from feduq.statistics.validation_sums import FEWEST_ROWS, PARTS, LeftOut, ValidationSums
from feduq.worker.local_workers import LocalWorkers

_MOST_FOLDS = 10  # by default

# Opens some of the workers, as their rows in a simulation or as real sites.
Among = Callable[[Sequence[str]], AbstractContextManager[Mapping[str, Rows] | Workers]]


@dataclass(frozen=True, eq=False)
class _Fold:
    """The replies of the workers that one model was trained without."""

    number: int
    schema: Schema
    context: MetricContext
    replies: dict[str, LeftOut]


def validate_all(arguments: Arguments, data: Any) -> Results:
    """Train a model without each fold of the workers, and return its figures at each of them.

    Every fold is a job of its own, from the schema to the thresholds, so nothing of a worker shapes its model.
    """
    method = arguments.settings.method
    arguments = arguments.variants.get(method, arguments)
    _check(arguments)
    with collect_warnings() as said:
        datasets = read_job_datasets(arguments, data, None, None)
        settings = with_split(replace(arguments.settings, methods=None, fgsm=None), datasets)
        with real_sites(arguments.federation, settings, builder(arguments.factory, settings)) as sites:
            if sites:
                row_counts = {name: own.format.rows for name, own in sites.by_worker(DataProfile()).items()}
                among: Among = sites.among
            else:
                rows = split_rows(datasets, settings, False)[0]
                row_counts = {name: len(own) for name, own in rows.items()}
                among = lambda names: nullcontext({name: rows[name] for name in names})  # noqa: E731
            groups, folds, failures = assign_folds(row_counts, settings.folds), [], []
            for number, names in enumerate(groups, 1):
                log.info(f"Fold {number} of {len(groups)} leaves out {listing(names)}.")
                try:
                    with _new_warnings_only(said):
                        folds.append(_run_fold(arguments, settings, among, row_counts, names, number))
                except Diverged as error:
                    failures.append({"method": method, "seed": settings.seed, "workers": names, "error": str(error)})
                    warn(f"There are no figures for {listing(names)}. {error}")
        if not folds:
            raise Diverged(failures[0]["error"])
        left_out: list[dict[str, Any]] = [
            {"worker": name, "fold": fold.number} | _figures(reply, fold.context)
            for fold in folds
            for name, reply in fold.replies.items()
        ]
        if lacking := sorted(own["worker"] for own in left_out if own["alone"] is None):
            warn(
                f"No model alone is given for {listing(lacking)}. That and recalibration need {FEWEST_ROWS} rows of a "
                "worker, in several groups if there are groups, and a training that does not diverge."
            )
        overall = {"method": method, "seed": settings.seed} | _pooled(folds)
    config = arguments.sources | as_config(replace(settings, folds=len(groups))) | arguments.own
    left_out.sort(key=lambda own: own["worker"])
    results = Results(config, [overall], folds[0].schema, EvaluationSets({}, {}), {}, row_counts)
    return replace(results, warnings=said, failures=failures, left_out=left_out)


def assign_folds(row_counts: Mapping[str, int], folds: int | None) -> list[list[str]]:
    """Deal the workers into folds with about equal numbers of rows: the largest first, each to the smallest fold."""
    if len(row_counts) < 2:
        raise FeduqError(
            "validate leaves workers out, so it needs at least two. Pass a file for each, or worker_column."
        )
    if folds and folds > len(row_counts):
        raise FeduqError(f"folds is {folds:,}, but there are only {len(row_counts):,} workers to leave out.")
    groups: list[list[str]] = [[] for _ in range(folds or min(_MOST_FOLDS, len(row_counts)))]
    for name in sorted(row_counts, key=lambda name: (-row_counts[name], name)):
        min(groups, key=lambda group: sum(row_counts[own] for own in group)).append(name)
    return [sorted(group) for group in groups]


def _check(arguments: Arguments) -> None:
    """Refuse the settings that a validation cannot honour."""
    if arguments.settings.epsilon:
        raise FeduqError("validate sends figures of the workers' own rows without noise, which epsilon does not allow.")
    if arguments.settings.repeats > 1:
        raise FeduqError("validate runs once, and gives intervals over the rows. Leave repeats out.")
    if isinstance(arguments.start, TrainedModel):
        raise FeduqError(
            "validate cannot start from a feduq model, whose schema and weights may come from the workers that it "
            "leaves out. Weights from other data can be passed as a state_dict or a safetensors file."
        )


def _run_fold(
    arguments: Arguments, settings: Settings, among: Among, row_counts: Mapping[str, int], names: list[str], number: int
) -> _Fold:
    """Fit a model on all workers but the named ones, and have those judge it."""
    with among([name for name in row_counts if name not in names]) as training:
        federation = set_up(arguments, settings, training)
        coordinator = federation.coordinator
        applicable(arguments.methods[settings.method], coordinator, [settings.method])
        if number == 1:
            log_startup(federation)
        elif federation.threshold_rows:
            warn_of_too_few(coordinator.settings, federation.summary.schema.classes, federation.threshold_rows)
        model = unwrap(federation.for_methods([settings.method]).fit(settings.method))
    alone = {name: _alone_training(federation, settings, row_counts[name]) for name in names}
    statistic = ValidationSums(model.posterior, model.calibrated, federation.promises, alone)
    with among(names) as judging:
        if not isinstance(judging, Workers):
            EvaluationSets(dict(judging), {}).check(model.schema)
            judging = LocalWorkers(judging, lambda _: model.network, arguments.user_code)
        replies = judging.by_worker(statistic, model.record.setup)
    return _Fold(number, model.schema, MetricContext(model.schema.task, model.calibrated, 0.0, exact=False), replies)


@contextmanager
def _new_warnings_only(said: list[str]) -> Iterator[None]:
    """Hold the block's warnings back, and then issue those that differ from the earlier ones in more than numbers."""

    def wording(message: str) -> str:
        return re.sub(r"\d[\d,.]*", "", message)

    held: list[str] = []
    try:
        with collect_warnings() as held, warnings.catch_warnings(action="ignore", category=FeduqWarning):
            yield
    finally:
        for message in held:
            if wording(message) not in map(wording, said):
                warn(message)


def _alone_training(federation: Federation, asked: Settings, rows: int) -> AloneTraining:
    """Return how a worker of that many rows trains alone: with the settings that `fit` would choose for its size."""
    rows, own_optimizer = max(1, rows * (PARTS - 1) // PARTS), bool(federation.arguments.user_code.optimizer)
    share = needed_share(asked, rows, np.zeros((1, 0)))
    own = choose_training(asked, [max(1, round(rows * (1 - share)))], federation.summary.schema, own_optimizer)
    plan = replace(federation.coordinator.plan, epochs=own.local_epochs, steps=own.local_steps, lr=own.lr, proximal=0.0)
    rates = tuple(rate_factor(number, own.rounds, own.lr_schedule, own.warmup) for number in range(own.rounds))
    return AloneTraining(plan, rates, share, asked.seed)


def _figures(reply: LeftOut, context: MetricContext) -> dict[str, Any]:
    """Return the figures of the federated model, with those of the two comparisons nested in them."""

    def nested(summary: Summary) -> dict[str, Any] | None:
        return figures(summary, context) if row_count(summary) else None

    return reply.federated.figures(context) | {"alone": nested(reply.alone), "recalibrated": nested(reply.recalibrated)}


def _pooled(folds: list[_Fold]) -> dict[str, Any]:
    """Return the figures of all left-out rows together. Folds whose model has other classes than most are left out."""
    tasks = [(fold.schema.task.name, fold.schema.classes) for fold in folds]
    usual = Counter(tasks).most_common(1)[0][0]
    same = [fold for fold, task in zip(folds, tasks, strict=True) if task == usual]
    if others := [name for fold in folds if fold not in same for name in fold.replies]:
        warn(f"Without {listing(others)} the model has other classes, so the overall figures leave those rows out.")
    total = reduce(add, (reply for fold in same for reply in fold.replies.values()))
    subgroups = {column: _one_spelling(own) for column, own in _one_spelling(total.federated.subgroups).items()}
    federated = replace(total.federated, subgroups=subgroups, losses=_one_spelling(total.federated.losses))
    return _figures(replace(total, federated=federated), same[0].context)


def _one_spelling(sums: Mapping[str, Any]) -> dict[str, Any]:
    """Add up the entries whose names differ only in spelling. Each fold takes a name from its own first worker."""
    first = {key(name): name for name in reversed(list(sums))}
    return reduce(add, ({first[key(name)]: own} for name, own in sums.items()), {})
