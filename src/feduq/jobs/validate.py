"""One `validate` from start to end: each worker is left out in turn, and judges the model of the others."""

import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from feduq.calibration.sample_size import needed_share, warn_of_too_few
from feduq.config.settings import Settings, as_config
from feduq.data.labels import shared_order
from feduq.data.rows import Rows
from feduq.errors import FeduqError, FeduqWarning, JobError, collect_warnings, listing, warn
from feduq.evaluation.evaluation_sets import EvaluationSets
from feduq.evaluation.metrics.metric import MetricContext
from feduq.evaluation.results import Results
from feduq.federation.protocol import AloneTraining, Workers
from feduq.federation.schedules import rate_factor
from feduq.federation.server_optimizers import extrapolation
from feduq.federation.summed_workers import SummedWorkers
from feduq.inference.predictor import unwrap
from feduq.inference.trained_model import TrainedModel
from feduq.jobs.fitting import Fitting
from feduq.jobs.setup import set_up
from feduq.jobs.startup_log import log_startup
from feduq.jobs.validation_figures import Fold, left_out_figures, overall_figures
from feduq.jobs.worker_connection import builder, real_sites
from feduq.methods.registry import applicable
from feduq.planning.arguments import Arguments
from feduq.planning.datasets import Datasets, read_job_datasets, split_rows, with_split
from feduq.planning.defaults import choose_training
from feduq.progress import log
from feduq.statistics.counts import LabelCounts, decode_labels
from feduq.statistics.profiles import DataProfile
from feduq.statistics.validation_sums import FEWEST_ROWS, PARTS, ValidationSums
from feduq.tasks.registry import TASKS
from feduq.worker.local_workers import LocalWorkers

_MOST_FOLDS = 10  # by default

# Opens some of the workers, as their rows in a simulation or as real sites.
Among = Callable[[Sequence[str]], AbstractContextManager[Mapping[str, Rows] | Workers]]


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
        with real_sites(arguments.federation, "validate", settings, builder(arguments.factory, settings)) as sites:
            assert not isinstance(sites, SummedWorkers)
            among, everyone = (sites.among, sites) if sites else _simulated(arguments, datasets, settings)
            row_counts = {name: own.format.rows for name, own in everyone.by_worker(DataProfile()).items()}
            if (
                settings.sensitivity
                and not settings.positive
                and TASKS[settings.task or "classification"].labels_are == "classes"
            ):  # one fold's rarer class may not be the next one's
                counts = decode_labels(everyone.total(LabelCounts()))
                rarer = min(reversed(shared_order(counts)), key=counts.__getitem__, default=None)
                arguments = replace(arguments, positive=rarer)
            folds, errors = [], dict[str, FeduqError]()
            for number, names in enumerate(groups := assign_folds(row_counts, settings.folds), 1):
                log.info(f"Fold {number} of {len(groups)} leaves out {listing(names)}.")
                try:
                    with _new_warnings_only(said, number, row_counts):
                        folds.append(_run_fold(arguments, settings, among, row_counts, names, number))
                    method, horizon = folds[-1].remarks["method"], folds[-1].schema.task.settings.get("horizon")
                    settings = replace(settings, method=method, horizon=settings.horizon or horizon)  # for all folds
                    errors |= folds[-1].errors
                except JobError:
                    raise
                except FeduqError as error:
                    errors |= dict.fromkeys(names, error)
        if not (folds := [fold for fold in folds if fold.replies]):
            raise next(iter(errors.values()))
        failures = [{"method": method, "seed": settings.seed, "worker": k, "error": str(v)} for k, v in errors.items()]
        for message in dict.fromkeys(map(str, errors.values())):
            warn(f"There are no figures for {listing(k for k, v in errors.items() if str(v) == message)}. {message}")
        left_out: list[dict[str, Any]] = [
            {"worker": name, "fold": fold.number} | left_out_figures(reply, fold.context)
            for fold in folds
            for name, reply in fold.replies.items()
        ]
        if lacking := sorted(own["worker"] for own in left_out if own["alone"] is None):
            warn(
                f"No model alone is given for {listing(lacking)}. That and recalibration need {FEWEST_ROWS} rows of a "
                "worker, in several groups if there are groups, and a training that does not diverge."
            )
        overall = {"method": method, "seed": settings.seed} | overall_figures(folds) | folds[0].remarks
    config = arguments.sources | as_config(settings) | arguments.own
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
    if arguments.settings.secure:
        raise FeduqError("validate needs each worker's own figures, which secure does not allow. Pass --no-secure.")
    if arguments.settings.repeats > 1:
        raise FeduqError("validate runs once, and gives intervals over the rows. Leave repeats out.")
    if isinstance(arguments.start, TrainedModel):
        raise FeduqError(
            "validate cannot start from a feduq model, whose schema and weights may come from the workers that it "
            "leaves out. Weights from other data can be passed as a state_dict or a safetensors file."
        )


def _simulated(arguments: Arguments, datasets: Datasets, settings: Settings) -> tuple[Among, Workers]:
    """Return the function that opens some of a simulation's workers, and all of them."""
    rows = split_rows(datasets, settings, False)[0]
    if datasets.split and arguments.settings.workers is None and arguments.settings.partition is None:
        warn(
            f"These are no real sites, but {len(rows)} random parts of one data set, which cannot show how sites "
            "differ. Pass one file for each site, or name their column with worker_column."
        )
    everyone = LocalWorkers(rows, builder(arguments.factory, settings), arguments.user_code)
    return lambda names: nullcontext({name: rows[name] for name in names}), everyone


def _run_fold(
    arguments: Arguments, settings: Settings, among: Among, row_counts: Mapping[str, int], names: list[str], number: int
) -> Fold:
    """Fit a model on all workers but the named ones, and have those judge it."""
    with among([name for name in row_counts if name not in names]) as training:
        federation = set_up(arguments, settings, training)
        coordinator = federation.coordinator
        method = coordinator.settings.method
        applicable({method: (arguments.methods[method], coordinator)}, [method])
        if number == 1:
            log_startup(federation)
        elif federation.threshold_rows:
            warn_of_too_few(coordinator.settings, federation.summary.schema.task, federation.threshold_rows)
        model = unwrap(federation.for_methods([method]).fit(method))
    alone = {name: _alone_training(federation, settings, row_counts[name]) for name in names}
    start = None if coordinator.start is None else coordinator.start[:1]
    statistic = ValidationSums(model.posterior, model.calibrated, federation.plan.promises, alone, start)
    replies, errors = {}, {}
    with among(names) as judging:
        if isinstance(judging, Workers):
            replies = judging.by_worker(statistic, model.record.setup)
            silent = FeduqError("The site was absent, refused or withheld its figures.")
            errors = {name: silent for name in names if name not in replies}
        for name, rows in ({} if isinstance(judging, Workers) else judging).items():
            try:
                EvaluationSets({name: rows}, {}).check(model.schema)
                worker = LocalWorkers({name: rows}, lambda _: model.network, arguments.user_code)
                replies |= worker.by_worker(statistic, model.record.setup)
            except FeduqError as error:
                errors[name] = error
    context = MetricContext(model.schema.task, model.calibrated, 0.0, exact=False)
    remarks = {"method": method} | {name: value for name, value in model.record.remarks.items() if name == "positive"}
    return Fold(number, model.schema, context, replies, errors, remarks)


@contextmanager
def _new_warnings_only(said: list[str], fold: int, workers: Collection[str]) -> Iterator[None]:
    """Hold a fold's warnings back, and then issue those that differ from the earlier ones in more than numbers."""

    def wording(message: str) -> str:
        return re.sub(
            r"\b\d+([.,]\d+)*\b", lambda number: number[0] * any(number[0] in name for name in workers), message
        )

    held: list[str] = []
    try:
        with collect_warnings() as held, warnings.catch_warnings(action="ignore", category=FeduqWarning):
            yield
    finally:
        for message in held:
            if wording(message) not in (wording(own.partition(": ")[2]) for own in said):
                warn(f"Fold {fold}: {message}")


def _alone_training(federation: Fitting, asked: Settings, rows: int) -> AloneTraining:
    """Return how a worker of that many rows trains alone: with the settings that `fit` would choose for its size."""
    rows, own_optimizer = max(1, rows * (PARTS - 1) // PARTS), bool(federation.arguments.user_code.optimizer)
    schema, plan = federation.summary.schema, federation.plan.training
    share = needed_share(asked, rows, np.zeros((1, 0)))
    sizes, asked = [max(1, round(rows * (1 - share)))], replace(asked, model=federation.coordinator.settings.model)
    own = choose_training(asked, sizes, schema, own_optimizer, federation.arguments.rules, lambda: 0.0)
    plan = replace(
        plan,
        epochs=own.local_epochs,
        steps=own.local_steps,
        optimizer=plan.optimizer if own_optimizer else own.optimizer,
        lr=own.lr * extrapolation(own.server_optimizer, own.server_lr),
        keep_momentum=own.keep_momentum,
        weight_decay=own.weight_decay,
        proximal=0.0,
    )
    rates = tuple(rate_factor(number, own.rounds, own.lr_schedule, own.warmup) for number in range(own.rounds))
    return AloneTraining(plan, rates, share, asked.seed)
