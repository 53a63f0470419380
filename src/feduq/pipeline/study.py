"""Running methods from end to end: one for `fit`, many over several repeats for `compare`."""

import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from feduq.config.settings import Settings
from feduq.errors import FeduqError, FeduqWarning, heard, warn
from feduq.evaluation.curves import Curves
from feduq.evaluation.exam import Exam
from feduq.evaluation.fgsm import check_attack
from feduq.evaluation.findings import Findings
from feduq.evaluation.gains import add_gains, quality_alone
from feduq.evaluation.trials import Rival, Trial, sample_rival, try_predictor, try_rival
from feduq.federation.accounting import spent
from feduq.federation.protocol import Noise
from feduq.methods.ensembles import local_obstacle, train_alone
from feduq.methods.registry import METHODS, applicable
from feduq.pipeline.arguments import Arguments
from feduq.pipeline.briefing import brief
from feduq.pipeline.checkpoints import Checkpoints
from feduq.pipeline.examining import warn_if_seen
from feduq.pipeline.federate import federate
from feduq.pipeline.fitting import Federation
from feduq.pipeline.places import builder, real_sites
from feduq.pipeline.resuming import open_checkpoints
from feduq.pipeline.rows import Material, lay_out, read_material, read_own_material, with_split
from feduq.predictor.predictor import Predictor
from feduq.progress import log

if TYPE_CHECKING:
    from feduq.deploy.coordinator.sites import Sites


def fit_one(arguments: Arguments, data: Any) -> Predictor:
    material = _material(arguments, data, None, None)
    settings = with_split(replace(arguments.settings, methods=None, fgsm=None), material)
    checkpoints = open_checkpoints(arguments, material, "fit")
    with _sites(arguments, checkpoints) as sites:
        federation = federate(arguments, settings, sites or lay_out(material, settings, False)[0], checkpoints)
        (method,) = applicable(federation.coordinator, [settings.method])
        brief(federation)
        return federation.for_methods([method]).fit(method)


def compare_all(arguments: Arguments, data: Any, test: Any, ood: Any, others: Mapping[str, Rival]) -> Findings:
    with ExitStack() as stack:
        with heard() as said:
            _check_comparison(arguments, test, others)
            material = _material(arguments, data, test, ood)
            if isinstance(arguments.start, Predictor) and material.split and arguments.settings.repeats > 1:
                raise FeduqError(
                    "Each repeat deals the rows anew, and would lose the held-out rows of start_from. Use one."
                )
            checkpoints = open_checkpoints(arguments, material, "compare")
            sites = stack.enter_context(_sites(arguments, checkpoints))
            repeat = partial(_repeat, arguments, material, others, checkpoints, sites)
            first, settings, history = repeat(with_split(arguments.settings, material), True)
        runs = list(first.runs)
        for number in range(1, settings.repeats):
            later, _, more = repeat(replace(settings, seed=settings.seed + number), False)
            runs, history = runs + later.runs, history + more
    for run in runs:
        if "epsilon" in run:
            run["epsilon_total"] = spent(history, run["delta"])
    return replace(first, runs=runs, warnings=said)


def _material(arguments: Arguments, data: Any, test: Any, ood: Any) -> Material:
    if arguments.federation:
        return read_own_material(test, ood, arguments.settings)
    return read_material(data, test, ood, arguments.settings)


def _sites(arguments: Arguments, checkpoints: Checkpoints | None) -> "AbstractContextManager[Sites | None]":
    build = builder(arguments.factory, arguments.settings)
    return real_sites(arguments.federation, arguments.settings, build, checkpoints)


def _check_comparison(arguments: Arguments, test: Any, others: Mapping[str, Rival]) -> None:
    if taken := others.keys() & METHODS.keys():
        raise FeduqError(f'The method "{min(taken)}" is built in. Give yours another name.')
    if arguments.settings.methods == () and not others:
        raise FeduqError("methods is empty, so there is nothing to compare.")
    if test is None and arguments.federation:
        raise FeduqError("A comparison across sites is judged on the coordinator's own rows. Pass --test.")
    if test is None and isinstance(arguments.start, Predictor):
        raise FeduqError("The model to start from may have trained on the rows that would be held back. Pass --test.")
    if test is None and arguments.start is not None:
        warn("The test rows are held back from the training data. The figures hold only if start_from never saw them.")
    warn_if_seen(arguments.sources)


def _repeat(
    arguments: Arguments,
    material: Material,
    others: Mapping[str, Rival],
    checkpoints: Checkpoints | None,
    sites: "Sites | None",
    settings: Settings,
    first: bool,
) -> tuple[Findings, Settings, list[Noise]]:
    """One repeat's findings; its settings with all choices made, which later repeats keep; its private steps."""
    holdings, exam = lay_out(material, settings, examined=True)
    with nullcontext() if first else warnings.catch_warnings(action="ignore", category=FeduqWarning):
        federation = federate(arguments, settings, sites or holdings, checkpoints)
    coordinator, agreement, schema = federation.coordinator, federation.agreement, federation.agreement.schema
    exam.check(schema)
    if settings.fgsm:
        check_attack(schema, exam, settings.fgsm)
    for name, rival in others.items():
        sample_rival(name, rival, next(iter(exam.tests.values())), schema, 2)
    methods = applicable(coordinator, settings.methods)
    shown = list(dict.fromkeys(name for name in settings.methods or methods if name in methods))
    curves = Curves(coordinator.network, exam)
    settings = replace(coordinator.settings, methods=tuple(shown))
    coordinator = replace(coordinator, settings=settings, watch=curves.watch if first else None)
    federation = replace(federation, coordinator=coordinator).for_methods(methods)
    if first:
        brief(federation)
    trials = {}
    for method in methods:
        trials[method] = _trial(federation, method, exam)
        run = trials[method].run
        quality = f"RMSE {run['rmse']:.4g}" if schema.regression else f"accuracy {run['accuracy']:.2%}"
        log.info(f"Seed {settings.seed}, {method}: {quality}")
    trials, budgets = {method: trials[method] for method in shown}, federation.budgets
    for method, trial in trials.items():  # at real sites, the later methods have spent from the same budget
        trial.run.update(budgets.remarks(method) if budgets else {})
    for name, rival in others.items():
        trials[name] = try_rival(name, rival, exam, schema, settings.seed, arguments.scores)
    runs = [trial.run for trial in trials.values()]
    followed = [method for method in METHODS if method in methods or not budgets]
    watched = [done for name in followed if (done := federation.coordinator_of(name).recalled(name)) and done.curve]
    # Those who try their files out want to know what joining gains them. For workers that a study has made up it is
    # not worth a run, and real sites upload models of their own only where that was asked for.
    trying = not (material.split or sites or budgets) and (schema.kind == "table" or "train" in arguments.sources)
    if (trying or "local-ensemble" in methods) and not local_obstacle(coordinator):
        members = train_alone(replace(federation.coordinator_of("local-ensemble"), watch=None)).members
        own = {name: members[place] for place, name in enumerate(coordinator.sizes) if place in members}
        add_gains(runs, quality_alone(coordinator.network, own, exam), schema.regression)
    config = {name: value for name, value in federation.config.items() if name != "method"}
    parts = (agreement.sizes, agreement.class_counts, agreement.dropped)
    return Findings(config, runs, schema, exam, trials, *parts, watched), settings, budgets.history if budgets else []


def _trial(federation: Federation, method: str, exam: Exam) -> Trial:
    journal = federation.journal
    if journal and (trial := journal.recall_trial(method, federation.agreement.schema)):
        log.info(f"{method} is taken from the checkpoint.")
        return trial
    trial = try_predictor(federation.fit(method), exam, {}, federation.coordinator.settings.fgsm)
    if journal:
        journal.record_trial(method, trial)
    return trial
