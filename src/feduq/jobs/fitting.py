"""Fitting one method after another in a federation that is set up."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property, partial
from typing import Any

from feduq.calibration.statuses import Calibrated, with_true_risks
from feduq.calibrators import Calibrator
from feduq.calibrators.split import SplitCalibrator
from feduq.checkpoints.runs import RunCheckpoints
from feduq.config.settings import as_config
from feduq.errors import warn, warn_on_card
from feduq.federation.coordinator import Coordinator
from feduq.federation.early_stopping import best_round, exploded
from feduq.federation.rounds import Run
from feduq.federation.traffic import Cost
from feduq.federation.update_transforms import describe_outliers, find_outliers
from feduq.inference.predictor import Predictor, unwrap
from feduq.inference.trained_model import Ancestor, Record, TrainedModel
from feduq.jobs.privacy_budgets import Budgets
from feduq.methods.cross_ensemble import cross_posterior
from feduq.methods.method_spec import Fitted
from feduq.models.posterior import Posterior
from feduq.models.weight_layout import State
from feduq.planning.arguments import Arguments, RoundInfo, wants_to_stop
from feduq.planning.plan import Plan
from feduq.planning.protection import counts_classes
from feduq.preprocessing.schema_inference import DataSummary
from feduq.progress import log


@dataclass(frozen=True)
class Fitting:
    """The coordinator, data summary, checkpoints and budgets of one repeat, with which its methods are fitted."""

    arguments: Arguments
    plan: Plan
    summary: DataSummary
    coordinator: Coordinator
    running: str  # the engine and the precision, and why, in words
    threshold_rows: list[int]  # that set the conformal thresholds, by class
    store: RunCheckpoints | None
    budgets: Budgets | None = None  # in a private run

    def for_methods(self, methods: Sequence[str]) -> "Fitting":
        """Return the federation made ready to fit those methods. A private one opens their budgets."""
        specs = {name: self.arguments.methods[name] for name in methods}
        private = self.coordinator.setup.private
        return replace(
            self, budgets=Budgets(self.coordinator, self.store, specs, self.plan.promises) if private else None
        )

    def coordinator_of(self, method: str) -> Coordinator:
        """Return the coordinator that trains a method. In a private job, it charges that method's budget."""
        return self.budgets.coordinator(method) if self.budgets else self.coordinator

    @property
    def config(self) -> dict[str, Any]:
        """The content of config.toml: the files that were named and the resolved settings."""
        return self.arguments.sources | as_config(self.coordinator.settings) | self.arguments.own

    def fit(self, method: str) -> Predictor:
        """Train the method's members, make its posterior, and calibrate it."""
        on_round = self.arguments.on_round and partial(self._after_round, self.arguments.on_round, method)
        if self.budgets:
            self.budgets.allot(method, on_round)
        posterior, fitted = self.arguments.methods[method].fit(replace(self.coordinator_of(method), on_round=on_round))
        predictor = self._predictor(method, posterior, fitted, *self._calibrator.calibrate(method, posterior))
        remarks = unwrap(predictor).record.remarks
        if remarks.get("best_round") == 0:
            log.info(f"{method}: no round lowered the held-out loss, so the weights of start_from are kept.")
        elif remarks.get("best_round", rounds := self.coordinator.settings.rounds) < rounds:
            log.info(f"{method}: the held-out loss was lowest after round {remarks['best_round']:,}, which is kept.")
        elif not self.budgets and exploded(fitted.losses):
            warn_on_card(
                "doubt",
                f"The training loss of {method} rose steeply and never recovered, so this model is far worse than it "
                "was in an earlier round. Train it again with a lower lr, or with early_stopping.",
            )
        if outliers := remarks.get("standing_out"):
            warn(f"{method}: {describe_outliers(outliers)} Their rows may differ, or they may be attackers.")
        return predictor

    def _after_round(
        self, on_round: Callable[[RoundInfo], object], method: str, run: Run, members: Callable[[], dict[int, State]]
    ) -> bool:
        """Call the user's `on_round` with the state of the run, and return whether it asks to stop."""
        coordinator, then = self.coordinator, replace(run, losses=list(run.losses), norms={})

        def predictor(calibrate: bool) -> Predictor:
            fitted = Fitted.of(coordinator, replace(then, members=members()))
            posterior = cross_posterior(fitted) if self.arguments.methods[method].cross else Posterior(fitted.members)
            if not calibrate:
                return self._predictor(method, posterior, fitted, with_true_risks(None, coordinator.plan.class_weights))
            return self._predictor(method, posterior, fitted, *self._new_calibrator().calibrate(method, posterior))

        loss, settings = None if self.budgets else run.losses[-1], coordinator.settings
        return wants_to_stop(
            on_round(RoundInfo(len(run.losses), settings.rounds, loss, method, settings.seed, predictor))
        )

    def _predictor(
        self, method: str, posterior: Posterior, fitted: Fitted, calibrated: Calibrated, doubt: str | None = None
    ) -> Predictor:
        """Make the predictor of a posterior, with the record of how it was trained. A `doubt` is warned of."""
        coordinator, summary, cost = self.coordinator, self.summary, fitted.cost
        if (frozen := posterior.members.frozen) is not coordinator.network.sample_state.frozen and cost.bytes_down:
            cost += Cost(bytes_down=frozen.nbytes * len(coordinator.row_counts))  # no worker's own model has them
        remarks = self._remarks(method, fitted) | ({"folds": len(posterior.folds)} if posterior.cross else {})
        if doubt:
            remarks["no_guarantee"] = doubt
            warn(doubt)
        start = self.arguments.start
        record = Record(
            method=method,
            setup=coordinator.setup,
            config=self.config,
            workers=summary.row_counts,
            fingerprint=summary.fingerprint,
            cost=cost,
            remarks=remarks,
            worker_fingerprints=summary.worker_fingerprints,
            class_counts=summary.class_counts,
            date=date.today().isoformat(),
            sketch=summary.sketch,
            ancestors=start.record.lineage if isinstance(start, TrainedModel) else (Ancestor(),) * (start is not None),
        )
        factory, scores = self.arguments.factory, self.arguments.scores
        return Predictor(TrainedModel(record, coordinator.network, posterior, calibrated, factory, scores))

    def _remarks(self, method: str, fitted: Fitted) -> dict[str, Any]:
        """Return what a run in results.json says about the training, such as its losses and its ε."""
        remarks = self.coordinator.workers.remarks | (self.budgets.remarks(method) if self.budgets else {})
        outside = {
            "start_from": self.arguments.start is not None,
            "partition": counts_classes(self.coordinator.settings),
        }
        if self.budgets and any(outside.values()):
            remarks["epsilon_excludes"] = ",".join(name for name in outside if outside[name])
        if outliers := find_outliers(next(filter(None, (run.norms for run in fitted.runs + fitted.further_runs)), {})):
            remarks["standing_out"] = outliers
        if self.plan.promises.sensitivity:
            remarks["positive"] = str(self.summary.schema.classes[self.plan.promises.positive])
        if definition := self.arguments.methods[method].definition:
            remarks["definition"] = definition
        if fitted.runs and (best := best_round(fitted.runs[0].notes)) is not None:
            remarks["best_round"] = best
        losses = enumerate(fitted.losses, 1)
        return remarks | {
            "rounds": [{"round": number, "loss": None if self.budgets else loss} for number, loss in losses]
        }

    @cached_property
    def _calibrator(self) -> Calibrator:
        return (self.budgets and self.budgets.held_out) or self._new_calibrator()

    def _new_calibrator(self) -> Calibrator:
        return SplitCalibrator(
            self.coordinator, self.summary, self.plan.promises, self.plan.stretch, self.plan.projection
        )
