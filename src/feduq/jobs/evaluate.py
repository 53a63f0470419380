"""Judging a finished model, on rows that are here or on the sites' own."""

from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

from feduq.calibration.conformal import exact, thresholds
from feduq.data import sources
from feduq.data.rows import Rows
from feduq.errors import FeduqError, collect_warnings, warn, warn_of_withheld
from feduq.evaluation.local_evaluation import as_run, check_attack, evaluate_model
from feduq.evaluation.metric_sums import part_figures, row_count
from feduq.evaluation.metrics.metric import MetricContext
from feduq.evaluation.results import Results
from feduq.evaluation.weaknesses import weaknesses
from feduq.federation.protocol import EVERYONE, Workers
from feduq.federation.queries import add
from feduq.federation.summed_workers import LEAST_WORKERS
from feduq.inference.trained_model import Record, TrainedModel
from feduq.jobs.worker_connection import real_sites
from feduq.planning.datasets import read_evaluation_sets
from feduq.planning.holdout import warn_of_doubt
from feduq.planning.protection import with_masks_chosen
from feduq.statistics.evaluation_sums import ErrorHistogram, EvaluationSums
from feduq.tasks.task import Task


def evaluate_here(model: TrainedModel, test: Any, ood: Any, reading: Mapping[str, Any]) -> Results:
    """Judge a model on test rows in this process. `reading` overrides the settings that it reads files with."""
    schema, record = model.schema, model.record
    config = {key: value for key, value in record.config.items() if key not in ("test", "ood", "show_images")}
    config |= {name: value for name, value in reading.items() if value is not None}
    config |= {key: files for key, given in (("test", test), ("ood", ood)) if (files := sources.recorded(given))}
    with collect_warnings() as said:
        settings = model.reading(reading)
        sets = read_evaluation_sets(test, ood, settings, schema.encoder.columns, {})
        sets.check(schema)
        if settings.fgsm:
            check_attack(schema, sets, settings.fgsm)
        warn_if_seen(config)
        _warn_of_training(record)
        result = evaluate_model(model, sets, settings.fgsm)
    warn_of_weaknesses(model.schema.task, result.run, config)
    return Results(config, [result.run], schema, sets, {record.method: result}, record.workers, warnings=said)


def evaluate_at_sites(model: TrainedModel, federation: Path, ood: Any, given: Mapping[str, Any]) -> Results:
    """Judge a model on the sites' own test rows, from the sums that they send.

    `given` holds settings for reading and for waiting. The unfamiliar sets are the coordinator's own.
    """
    schema, record = model.schema, model.record
    trained = {"subgroups": record.config.get("subgroups")}
    settings = model.reading(trained | {name: value for name, value in given.items() if value is not None})
    settings = replace(settings, method=record.method, model=record.setup.model.name)
    if model.network.own_link:
        raise FeduqError("This model's link is your own code, and a site never runs code that it is sent. Pass test.")
    if settings.fgsm:
        raise FeduqError("fgsm attacks test rows that are here. Pass --test in place of --federation.")
    settings = with_masks_chosen(settings, federation, "evaluate")
    config = {k: v for k, v in record.config.items() if k not in ("train", "test", "ood", "secure", "sites")}
    config |= {"sites": list(settings.sites)} if settings.sites else {}
    config |= {} if settings.secure is None else {"secure": settings.secure}
    config |= {"federation": str(federation.absolute())} | ({"ood": files} if (files := sources.recorded(ood)) else {})
    with collect_warnings() as said:
        sets = read_evaluation_sets(None, ood, settings, schema.encoder.columns, {})
        for rows in sets.ood.values():
            schema.check(rows)
        _warn_of_training(record)
        with real_sites(federation, "evaluate", settings, lambda _: model.network) as sites:
            assert sites is not None
            run = judge_at_sites(model, sites, sets.ood)
            if 0 < len(sites.roster) < LEAST_WORKERS + len(_without_figures(run)):
                warn(f"Fewer than {LEAST_WORKERS} sites have test rows, so the masks have hidden little or nothing.")
    warn_of_weaknesses(schema.task, run, config)
    return Results(config, [run], schema, sets, {}, record.workers, warnings=said)


def judge_at_sites(model: TrainedModel, sites: Workers, ood: Mapping[str, Rows]) -> dict[str, Any]:
    """Return a run of results.json, from the sums of the sites' test rows and from unfamiliar rows that are here."""
    task, setup, cutoff = model.schema.task, model.record.setup, 0.0
    if quantile := task.wrong_quantile:  # which errors are the largest shows only over all sites
        errors = sites.total(ErrorHistogram(model.posterior, replace(model.calibrated, detector=None)), setup)
        cutoff = min(float(thresholds(errors, exact(quantile)).exp()), 1e300)
    summaries = sites.by_worker(EvaluationSums(model.posterior, model.calibrated, cutoff), setup)
    if not any(row_count(own.overall) for own in summaries.values()):
        raise FeduqError("No site has enough test rows. Each site gives its worker --test.")
    strange = {name: model.predict(rows) for name, rows in ood.items()}
    context = MetricContext(task, model.calibrated, cutoff, exact=False, ood=strange)
    by_site = {name: part_figures(own.overall, context) for name, own in summaries.items() if name != EVERYONE}
    return as_run(model, reduce(add, summaries.values()).figures(context) | {"workers": by_site}) | sites.remarks


def _without_figures(remarks: Mapping[str, Any]) -> list[str]:
    return [site for site, things in remarks["withheld"].items() if any("no --test" in what for what in things)]


def warn_if_seen(files: Mapping[str, Any]) -> None:
    """Warn if a file is among both the training and the test sources."""
    if seen := set(files.get("train", ())) & set(files.get("test", ())):
        warn(f"{min(seen)} is both trained and tested on, so the figures are too good.")


def warn_of_weaknesses(task: Task, run: Mapping[str, Any], config: Mapping[str, Any]) -> None:
    """Warn of what a run's test figures show. A report says it on its first screen, and not among its warnings."""
    for sentence in weaknesses(task, run, config, "test rows"):
        warn(sentence)


def _warn_of_training(record: Record) -> None:
    """Repeat the warnings of training that bear on the model's guarantee."""
    warn_of_doubt(record.setup.holdout)
    warn_of_withheld(record.remarks.get("withheld", {}))
    if doubt := record.remarks.get("no_guarantee"):
        warn(doubt)
