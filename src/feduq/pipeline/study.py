"""Running methods from end to end: one for `fit`, many over several repeats for `compare`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from feduq.config.settings import Settings
from feduq.errors import FeduqError
from feduq.evaluation.curves import Curves
from feduq.evaluation.exam import Exam
from feduq.evaluation.findings import Findings
from feduq.evaluation.trials import Rival, sample_rival, try_predictor, try_rival
from feduq.methods.registry import METHODS, applicable
from feduq.pipeline.arguments import Arguments
from feduq.pipeline.federate import federate
from feduq.pipeline.rows import Material, lay_out, read_exam, read_material, set_aside
from feduq.predictor.predictor import Predictor
from feduq.predictor.scores import Score
from feduq.progress import log


def fit_one(arguments: Arguments, data: Any) -> Predictor:
    material = read_material(data, None, None, arguments.settings)
    settings = _with_split(replace(arguments.settings, methods=None), material)
    federation = federate(arguments, settings, lay_out(material, settings, examined=False)[0])
    (method,) = applicable(federation.coordinator, [settings.method])
    federation.announce()
    predictor = federation.fit(method)
    # A last step can ruin the weights after the last loss was seen.
    predictor.predict(next(rows for rows in material.train.values() if len(rows)).x[:2])
    return predictor


def compare_all(arguments: Arguments, data: Any, test: Any, ood: Any, others: Mapping[str, Rival]) -> Findings:
    if taken := others.keys() & METHODS.keys():
        raise FeduqError(f'The method "{min(taken)}" is built in. Give yours another name.')
    if arguments.settings.methods == () and not others:
        raise FeduqError("methods is empty, so there is nothing to compare.")
    material = read_material(data, test, ood, arguments.settings)
    first, settings = _repeat(arguments, _with_split(arguments.settings, material), material, others, True)
    runs = list(first.runs)
    for repeat in range(1, settings.repeats):
        runs += _repeat(arguments, replace(settings, seed=settings.seed + repeat), material, others, False)[0].runs
    return replace(first, runs=runs)


def examine(predictor: Predictor, test: Any, ood: Any, scores: Mapping[str, Score]) -> Findings:
    settings = Settings(ood_classes=tuple(predictor.config.get("ood_classes", ())))
    exam = given_exam(test, ood, settings)
    exam.check(predictor._schema)
    trial = try_predictor(predictor, exam, scores)
    return Findings(predictor.config, [trial.run], predictor._schema, exam, {predictor.method: trial})


def given_exam(test: Any, ood: Any, settings: Settings) -> Exam:
    tests, strange = read_exam(test, ood, settings)
    tests, unfamiliar = set_aside(tests, settings)
    if not any(map(len, tests.values())):
        raise FeduqError("There are no test rows to judge the model on.")
    return Exam({name: rows for name, rows in tests.items() if len(rows)}, strange | unfamiliar)


def _with_split(settings: Settings, material: Material) -> Settings:
    if not material.split:
        return settings
    return replace(settings, workers=settings.workers or 10, partition=settings.partition or "iid")


def _repeat(
    arguments: Arguments, settings: Settings, material: Material, others: Mapping[str, Rival], first: bool
) -> tuple[Findings, Settings]:
    """One repeat's findings, and its settings with all choices made, which the later repeats keep."""
    holdings, exam = lay_out(material, settings, examined=True)
    federation = federate(arguments, settings, holdings)
    coordinator, schema = federation.coordinator, federation.agreement.schema
    exam.check(schema)
    for name, rival in others.items():
        sample_rival(name, rival, next(iter(exam.tests.values())), 2, schema.outputs)
    methods = applicable(coordinator, settings.methods)
    shown = list(dict.fromkeys(settings.methods or methods))
    curves = Curves(coordinator.network, exam)
    settings = replace(coordinator.settings, methods=tuple(shown))
    coordinator = replace(coordinator, settings=settings, watch=curves.watch if first else None)
    federation = replace(federation, coordinator=coordinator)
    if first:
        federation.announce()
    trials = {}
    for method in methods:
        trial = trials[method] = try_predictor(federation.fit(method), exam, {})
        log.info(f"Seed {settings.seed}, {method}: accuracy {trial.run['accuracy']:.2%}")
    trials = {method: trials[method] for method in shown}
    for name, rival in others.items():
        trials[name] = try_rival(name, rival, exam, schema.classes, settings.seed, arguments.scores)
    config = {name: value for name, value in federation.config.items() if name != "method"}
    runs = [trial.run for trial in trials.values()]
    losses = {name: run.losses for name, run in coordinator.runs.items() if run.losses}
    counts = federation.agreement.class_counts
    return Findings(config, runs, schema, exam, trials, counts, losses, curves.points), settings
