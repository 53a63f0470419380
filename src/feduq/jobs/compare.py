"""One `compare` from start to end: several methods, over several repeats."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from feduq.errors import FeduqError, collect_warnings, warn
from feduq.evaluation.external_methods import ExternalMethod
from feduq.evaluation.results import Results
from feduq.inference.trained_model import TrainedModel
from feduq.jobs.evaluate import warn_if_seen, warn_of_weaknesses
from feduq.jobs.repeats import Repeats
from feduq.jobs.resume_check import open_checkpoints
from feduq.jobs.site_tests import SiteTests, check_judged_at_sites
from feduq.jobs.worker_connection import builder, real_sites
from feduq.planning.arguments import Arguments
from feduq.planning.datasets import read_job_datasets
from feduq.pretrained.feature_cache import keeping_features
from feduq.privacy.accounting import spent_on_splits


@keeping_features()  # every method reads the test rows
def compare_all(arguments: Arguments, data: Any, test: Any, ood: Any, others: Mapping[str, ExternalMethod]) -> Results:
    """Run every repeat and return the results. A method that fails loses only its own run, unless no run is left."""
    with ExitStack() as stack:
        with collect_warnings() as said:
            _check_comparison(arguments, test, others)
            datasets = read_job_datasets(arguments, data, test, ood)
            if isinstance(arguments.start, TrainedModel) and datasets.split and arguments.settings.repeats > 1:
                raise FeduqError(
                    "Each repeat deals the rows anew, and would lose the held-out rows of start_from. Use one."
                )
            checkpoints = open_checkpoints(arguments, datasets, "compare")
            build = builder(arguments.factory, arguments.settings)
            sites = stack.enter_context(
                real_sites(arguments.federation, "compare", arguments.settings, build, checkpoints)
            )
            at_sites = SiteTests.of(arguments, sites) if sites and test is None else None
            datasets = replace(datasets, chosen=at_sites.chosen) if at_sites else datasets
            repeats = Repeats(arguments, datasets, others, checkpoints, sites, at_sites)
            first = repeats.run(0)
        runs = first.runs + [run for number in range(1, arguments.settings.repeats) for run in repeats.run(number).runs]
    for run in runs:
        if "epsilon" in run:
            run["epsilon_total"] = spent_on_splits(repeats.private_steps, run["delta"])
    results = replace(first, runs=runs, warnings=said, failures=repeats.failures)
    if results.subject:
        warn_of_weaknesses(results.task, results.subject, results.subject_config)
    return results


def _check_comparison(arguments: Arguments, test: Any, others: Mapping[str, ExternalMethod]) -> None:
    """Refuse a comparison with clashing names, no method or no sound test rows, and warn of doubtful ones."""
    if taken := others.keys() & arguments.methods.keys():
        raise FeduqError(f'The method "{min(taken)}" is built in or among methods. Give yours another name.')
    if arguments.settings.methods == () and not others:
        raise FeduqError("methods is empty, so there is nothing to compare.")
    if test is None and arguments.federation:
        check_judged_at_sites(arguments, others)
    elif test is None and isinstance(arguments.start, TrainedModel):
        raise FeduqError("The model to start from may have trained on the rows that would be held back. Pass --test.")
    if test is None and isinstance(arguments.start, Mapping):
        warn("The test rows are held back from the training data. The figures hold only if start_from never saw them.")
    warn_if_seen(arguments.sources)
