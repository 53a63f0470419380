"""Running methods from end to end: one for `fit`, many over several repeats for `compare`."""

import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from feduq.config.settings import Settings
from feduq.errors import FeduqError, FeduqWarning, collect_warnings, warn
from feduq.evaluation.datasets import EvaluationSets
from feduq.evaluation.evaluate import MethodResult, evaluate_model
from feduq.evaluation.external_methods import ExternalMethod, evaluate_external, sample_external
from feduq.evaluation.federation_gain import add_gains, quality_alone
from feduq.evaluation.fgsm import check_attack
from feduq.evaluation.learning_curves import Curves
from feduq.evaluation.results import Results
from feduq.experiment.arguments import Arguments
from feduq.experiment.datasets import Datasets, read_coordinator_datasets, read_datasets, split_rows, with_split
from feduq.experiment.evaluate import warn_if_seen
from feduq.experiment.federation import Federation
from feduq.experiment.resume import open_checkpoints
from feduq.experiment.set_up import set_up
from feduq.experiment.startup_log import log_startup
from feduq.experiment.workers import builder, real_sites
from feduq.federation.checkpoint_folder import Checkpoints
from feduq.federation.protocol import Noise, Workers
from feduq.inference.trained_model import TrainedModel
from feduq.methods.ensembles import local_obstacle, train_alone
from feduq.methods.registry import METHODS, applicable
from feduq.privacy.accounting import spent
from feduq.progress import log


def fit_one(arguments: Arguments, data: Any) -> TrainedModel:
    datasets = _material(arguments, data, None, None)
    settings = with_split(replace(arguments.settings, methods=None, fgsm=None), datasets)
    checkpoints = open_checkpoints(arguments, datasets, "fit")
    with _sites(arguments, checkpoints) as sites:
        federation = set_up(arguments, settings, sites or split_rows(datasets, settings, False)[0], checkpoints)
        (method,) = applicable(federation.coordinator, [settings.method])
        log_startup(federation)
        return federation.for_methods([method]).fit(method)


def compare_all(arguments: Arguments, data: Any, test: Any, ood: Any, others: Mapping[str, ExternalMethod]) -> Results:
    with ExitStack() as stack:
        with collect_warnings() as said:
            _check_comparison(arguments, test, others)
            datasets = _material(arguments, data, test, ood)
            if isinstance(arguments.start, TrainedModel) and datasets.split and arguments.settings.repeats > 1:
                raise FeduqError(
                    "Each repeat deals the rows anew, and would lose the held-out rows of start_from. Use one."
                )
            checkpoints = open_checkpoints(arguments, datasets, "compare")
            sites = stack.enter_context(_sites(arguments, checkpoints))
            repeat = partial(_repeat, arguments, datasets, others, checkpoints, sites)
            first, settings, history = repeat(with_split(arguments.settings, datasets), True)
        runs = list(first.runs)
        for number in range(1, settings.repeats):
            later, _, more = repeat(replace(settings, seed=settings.seed + number), False)
            runs, history = runs + later.runs, history + more
    for run in runs:
        if "epsilon" in run:
            run["epsilon_total"] = spent(history, run["delta"])
    return replace(first, runs=runs, warnings=said)


def _material(arguments: Arguments, data: Any, test: Any, ood: Any) -> Datasets:
    if arguments.federation:
        return read_coordinator_datasets(test, ood, arguments.settings)
    return read_datasets(data, test, ood, arguments.settings)


def _sites(arguments: Arguments, checkpoints: Checkpoints | None) -> AbstractContextManager[Workers | None]:
    build = builder(arguments.factory, arguments.settings)
    return real_sites(arguments.federation, arguments.settings, build, checkpoints)


def _check_comparison(arguments: Arguments, test: Any, others: Mapping[str, ExternalMethod]) -> None:
    if taken := others.keys() & METHODS.keys():
        raise FeduqError(f'The method "{min(taken)}" is built in. Give yours another name.')
    if arguments.settings.methods == () and not others:
        raise FeduqError("methods is empty, so there is nothing to compare.")
    if test is None and arguments.federation:
        raise FeduqError("A comparison across sites is judged on the coordinator's own rows. Pass --test.")
    if test is None and isinstance(arguments.start, TrainedModel):
        raise FeduqError("The model to start from may have trained on the rows that would be held back. Pass --test.")
    if test is None and arguments.start is not None:
        warn("The test rows are held back from the training data. The figures hold only if start_from never saw them.")
    warn_if_seen(arguments.sources)


def _repeat(
    arguments: Arguments,
    datasets: Datasets,
    others: Mapping[str, ExternalMethod],
    checkpoints: Checkpoints | None,
    sites: Workers | None,
    settings: Settings,
    first: bool,
) -> tuple[Results, Settings, list[Noise]]:
    """One repeat's findings; its settings with all choices made, which later repeats keep; its private steps."""
    worker_rows, sets = split_rows(datasets, settings, needs_test_rows=True)
    with nullcontext() if first else warnings.catch_warnings(action="ignore", category=FeduqWarning):
        federation = set_up(arguments, settings, sites or worker_rows, checkpoints)
    coordinator, summary, schema = federation.coordinator, federation.summary, federation.summary.schema
    sets.check(schema)
    if settings.fgsm:
        check_attack(schema, sets, settings.fgsm)
    for name, external in others.items():
        sample_external(name, external, next(iter(sets.tests.values())), schema.task, 2)
    methods = applicable(coordinator, settings.methods)
    shown = list(dict.fromkeys(name for name in settings.methods or methods if name in methods))
    curves = Curves(coordinator.network, sets)
    settings = replace(coordinator.settings, methods=tuple(shown))
    coordinator = replace(coordinator, settings=settings, watch=curves.watch if first else None)
    federation = replace(federation, coordinator=coordinator).for_methods(methods)
    if first:
        log_startup(federation)
    by_method = {}
    for method in methods:
        by_method[method] = _result(federation, method, sets)
        run = by_method[method].run
        quality = f"RMSE {run['rmse']:.4g}" if not schema.classes else f"accuracy {run['accuracy']:.2%}"
        log.info(f"Seed {settings.seed}, {method}: {quality}")
    by_method, budgets = {method: by_method[method] for method in shown}, federation.budgets
    for method, result in by_method.items():  # at real sites, the later methods have spent from the same budget
        result.run.update(budgets.remarks(method) if budgets else {})
    for name, external in others.items():
        by_method[name] = evaluate_external(name, external, sets, schema.task, settings.seed, arguments.scores)
    runs = [result.run for result in by_method.values()]
    followed = [method for method in METHODS if method in methods or not budgets]
    watched = [done for name in followed if (done := federation.coordinator_of(name).recalled(name)) and done.curve]
    # Those who try their files out want to know what joining gains them. For workers that a study has made up it is
    # not worth a run, and real sites upload models of their own only where that was asked for.
    trying = not (datasets.split or sites or budgets) and (
        schema.encoder.kind == "table" or "train" in arguments.sources
    )
    if (trying or "local-ensemble" in methods) and not local_obstacle(coordinator):
        members = train_alone(replace(federation.coordinator_of("local-ensemble"), watch=None)).runs[0].members
        own = {name: members[place] for place, name in enumerate(coordinator.row_counts) if place in members}
        add_gains(runs, quality_alone(coordinator.network, own, sets), schema.task)
    config = {name: value for name, value in federation.config.items() if name != "method"}
    parts = (summary.row_counts, summary.worker_classes, summary.dropped)
    return Results(config, runs, schema, sets, by_method, *parts, watched), settings, budgets.history if budgets else []


def _result(federation: Federation, method: str, sets: EvaluationSets) -> MethodResult:
    store = federation.store
    if store and (result := store.recall_result(method, federation.summary.schema)):
        log.info(f"{method} is taken from the checkpoint.")
        return result
    result = evaluate_model(federation.fit(method), sets, federation.coordinator.settings.fgsm)
    if store:
        store.record_result(method, result)
    return result
