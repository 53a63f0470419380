"""The repeats of a comparison. Each deals the rows anew, trains every method, and judges them on the same rows."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from feduq.calibration.subgroups import memberships
from feduq.checkpoints.folder import Checkpoints
from feduq.config.settings import ResolvedSettings, Settings
from feduq.data.relabelling import Sets
from feduq.errors import Diverged, FeduqError, FeduqWarning, JobError, warn
from feduq.evaluation.evaluation_sets import EvaluationSets
from feduq.evaluation.external_methods import ExternalMethod, evaluate_external, sample_external
from feduq.evaluation.local_evaluation import Judged, MethodResult, check_attack, evaluate_model
from feduq.evaluation.results import Results
from feduq.evaluation.training_progress import Curves, add_gains, quality_alone
from feduq.federation.protocol import Workers
from feduq.federation.rounds import Run
from feduq.inference.predictor import unwrap
from feduq.jobs.evaluate import judge_at_sites
from feduq.jobs.fitting import Fitting
from feduq.jobs.setup import set_up
from feduq.jobs.site_tests import SiteTests, warn_of_other_rows
from feduq.jobs.startup_log import log_startup
from feduq.jobs.worker_connection import builder
from feduq.methods.ensembles import local_obstacle, train_alone
from feduq.methods.registry import applicable
from feduq.planning.arguments import Arguments
from feduq.planning.datasets import Datasets, split_rows, with_split
from feduq.planning.held_back import choose_held_back
from feduq.planning.units import choose_unit
from feduq.privacy.accounting import Split
from feduq.progress import log
from feduq.worker.local_workers import LocalWorkers


@dataclass
class Repeats:
    """Runs the repeats of a comparison, and gathers their failures and private steps."""

    arguments: Arguments
    datasets: Datasets
    others: Mapping[str, ExternalMethod]
    checkpoints: Checkpoints | None
    sites: Workers | None
    at_sites: SiteTests | None  # where the coordinator has no test rows
    failures: list[dict[str, Any]] = field(default_factory=list)  # as in results.json
    private_steps: list[Split] = field(default_factory=list)  # of all methods and repeats together
    # The first repeat's choices, which later ones keep: the job's under None, and each variant's under its name.
    _resolved: dict[str | None, ResolvedSettings] = field(default_factory=dict)
    _errors: list[FeduqError] = field(default_factory=list)
    _succeeded: bool = False

    def run(self, number: int) -> Results:
        """Run the repeat of that number, counted from 0."""
        seed = self.arguments.settings.seed + number
        settings = self._settings(None, seed)
        worker_rows, sets = self._split(settings)
        main, federations = self._set_up(worker_rows, sets, seed, first=number == 0)
        judge = self._judge_at_sites if self.at_sites else _evaluate
        results = {
            name: self._guarded(name, seed, partial(judge, own, name, sets)) for name, own in federations.items()
        }
        results = {name: results[name] for name in main.coordinator.settings.methods or ()}
        for name, result in results.items():  # at real sites, the later methods have spent from the same budget
            if result and (budgets := federations[name].budgets):
                result.run.update(budgets.remarks(name))
        task, scores = main.summary.schema.task, self.arguments.scores
        for name, external in self.others.items():
            results[name] = self._guarded(
                name, seed, partial(evaluate_external, name, external, sets, task, seed, scores)
            )
        runs = [result.run for result in results.values() if result]
        self._succeeded |= bool(runs)
        if not self._succeeded and self._errors and number == self.arguments.settings.repeats - 1:
            raise self._errors[0]
        by_method = {name: result for name, result in results.items() if isinstance(result, MethodResult)}
        followed = _followed_runs(main, federations)
        if self.at_sites:
            warn_of_other_rows(runs)
        else:
            self._add_gains(runs, main, sets)
        for federation in {id(own): own for own in federations.values()}.values():
            self.private_steps += [federation.budgets.history] if federation.budgets else []
        config, summary = {name: value for name, value in main.config.items() if name != "method"}, main.summary
        made = Results(config, runs, summary.schema, sets, by_method, summary.row_counts)
        return replace(made, class_counts=summary.worker_classes, dropped=summary.dropped, training=followed)

    def _split(self, settings: Settings) -> tuple[Sets, EvaluationSets]:
        """Set one repeat's test rows aside. Return those training rows and evaluation sets that are here."""
        arguments, datasets = self.arguments, self.datasets
        if self.at_sites:
            self.at_sites.hold_back(settings)
            return {}, EvaluationSets({}, datasets.ood)
        unit = choose_unit(arguments, settings, (), False)
        by_time = unit == "time" and bool(settings.time or settings.window)
        rule, files = None, {name: rows for name, rows in datasets.train.items() if len(rows)}
        # Real sites cannot shuffle all groups or sort all times, and their simulation must hold back the same rows.
        could_be_sites = not (datasets.split or datasets.tests or settings.worker_column or settings.epsilon)
        in_units = by_time or (unit != "worker" and any(rows.groups is not None for rows in files.values()))
        if could_be_sites and in_units and arguments.rules.units:
            workers = LocalWorkers(files, builder(arguments.factory, settings), arguments.user_code)
            workers.hide_among(settings.min_rows)
            rule = choose_held_back(workers, settings, unit if by_time or unit == "group" else "row")
        return split_rows(datasets, settings, True, by_time, rule)

    def _judge_at_sites(self, federation: Fitting, method: str, sets: EvaluationSets) -> Judged:
        """Train one method, and judge it on the sites' test rows."""
        assert self.at_sites
        return _logged(
            federation, Judged(judge_at_sites(unwrap(federation.fit(method)), self.at_sites.sites, sets.ood))
        )

    def _settings(self, variant: str | None, seed: int) -> Settings:
        """Return a variant's settings, or with None the job's, under that seed. The first repeat's choices stay."""
        asked = (self.arguments.variants[variant] if variant else self.arguments).settings
        return replace(self._resolved.get(variant) or with_split(asked, self.datasets), seed=seed)

    def _set_up(
        self, worker_rows: Sets, sets: EvaluationSets, seed: int, first: bool
    ) -> tuple[Fitting, dict[str, Fitting]]:
        """Return the job's federation, and that of each method that will run, in the order in which they run."""
        arguments, asked = self.arguments, self._settings(None, seed).methods
        made: dict[str | None, Fitting] = {}
        for name, own in [(None, arguments), *arguments.variants.items()]:
            with nullcontext() if first else warnings.catch_warnings(action="ignore", category=FeduqWarning):
                made[name] = set_up(own, self._settings(name, seed), self.sites or worker_rows, self.checkpoints)
        schema = made[None].summary.schema
        if self.at_sites:
            self.at_sites.check(made[None].summary.row_counts)
            for rows in sets.ood.values():
                schema.check(rows)
        else:
            sets.check(schema)
        for rows in (*sets.tests.values(), *sets.ood.values()):
            memberships(made[None].plan.promises.subgroups, rows.x)  # refuses a set that lacks a column
        if arguments.settings.fgsm:
            check_attack(schema, sets, arguments.settings.fgsm)
        for name, external in self.others.items():
            sample_external(name, external, next(iter(sets.tests.values())), schema.task, 2)
        homes = {name: name if name in made else None for name in arguments.methods if asked is None or name in asked}
        candidates = {name: (arguments.methods[name], made[home].coordinator) for name, home in homes.items()}
        homes = {name: homes[name] for name in applicable(candidates, asked)}
        shown = tuple(dict.fromkeys(name for name in asked or homes if name in homes))
        for home, federation in made.items():
            settings = replace(federation.coordinator.settings, methods=shown)
            self._resolved.setdefault(home, settings)
            watch = Curves(federation.coordinator.network, sets).watch if first and sets.tests else None
            federation = replace(
                federation, coordinator=replace(federation.coordinator, settings=settings, watch=watch)
            )
            made[home] = federation.for_methods([name for name in homes if homes[name] == home])
        if first:
            log_startup(made[None])
        return made[None], {name: made[home] for name, home in homes.items()}

    def _guarded(self, method: str, seed: int, work: Callable[[], Judged]) -> Judged | None:
        """Return the method's result, or record its failure and return None.

        Trouble at real sites is not the method's, and stops the job.
        """
        try:
            return work()
        except FeduqError as error:
            if isinstance(error, JobError) or (
                self.sites and method not in self.others and not isinstance(error, Diverged)
            ):
                raise
            self._errors.append(error)
            self.failures.append({"method": method, "seed": seed, "error": str(error)})
            if len(self._resolved[None].methods or ()) + len(self.others) > 1 or self.arguments.settings.repeats > 1:
                warn(f"{method} has no run with seed {seed}. {error}")
            return None

    def _add_gains(self, runs: list[dict[str, Any]], main: Fitting, sets: EvaluationSets) -> None:
        """Compare each worker with a model of its own rows, where that is wanted or `local-ensemble` has trained one.

        Those who try their files out want to know what joining gains them. For workers that a split has made up it is
        not worth a run, and real sites upload models of their own only where that was asked for.
        """
        coordinator = main.coordinator
        from_files = bool(main.summary.schema.features) or "train" in self.arguments.sources
        wanted = from_files and not (self.datasets.split or self.sites or main.budgets or coordinator.settings.secure)
        if not (wanted or "local-ensemble" in (coordinator.settings.methods or ())) or local_obstacle(coordinator):
            return
        try:
            if main.budgets:
                main.budgets.allot("local-ensemble")
            members = train_alone(replace(main.coordinator_of("local-ensemble"), watch=None)).runs[0].members
        except FeduqError as error:
            if isinstance(error, JobError):
                raise
            warn(
                f"No worker's gain is given with seed {coordinator.settings.seed}, since training alone failed. {error}"
            )
            return
        own = {name: members[place] for place, name in enumerate(coordinator.row_counts) if place in members}
        add_gains(runs, quality_alone(coordinator.network, own, sets), main.summary.schema.task)


def _evaluate(federation: Fitting, method: str, sets: EvaluationSets) -> Judged:
    """Train and judge one method, or take its result from the checkpoint."""
    store, identity = federation.store, federation.arguments.methods[method].identity
    if store and (result := store.recall_result(identity)):
        log.info(f"{method} is taken from the checkpoint.")
    else:
        result = evaluate_model(unwrap(federation.fit(method)), sets, federation.coordinator.settings.fgsm)
        if store:
            store.record_result(identity, result)
    return _logged(federation, result)


def _logged(federation: Fitting, result: Judged) -> Judged:
    """Log the result's headline figure, and return the result."""
    task, run = federation.summary.schema.task, result.run
    log.info(f"Seed {run['seed']}, {run['method']}: {task.describe_quality(run[task.headline])}")
    return result


def _followed_runs(main: Fitting, federations: Mapping[str, Fitting]) -> list[Run]:
    """Return the runs that have a learning curve. A variant's run goes by the variant's name."""
    names = main.arguments.methods
    followed = [
        main.coordinator_of(name).recalled(name) for name in names if federations.get(name) is main or not main.budgets
    ]
    for method, federation in federations.items():
        if federation is not main:
            found = (federation.coordinator_of(method).recalled(name) for name in names)
            followed += [replace(run, name=method) for run in found if run]
    return [run for run in followed if run and run.curve]
