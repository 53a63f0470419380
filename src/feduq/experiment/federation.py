"""A federation that is set up, and fits one method after another."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from feduq.config.settings import as_config
from feduq.errors import warn
from feduq.experiment.arguments import Arguments
from feduq.experiment.calibrate import Calibrator
from feduq.experiment.privacy_budgets import Budgets
from feduq.experiment.run_checkpoints import RunCheckpoints
from feduq.federation.coordinator import Coordinator
from feduq.federation.outlier_updates import describe_outliers, find_outliers
from feduq.federation.traffic import Cost
from feduq.inference.trained_model import Record, TrainedModel
from feduq.methods.method_spec import Fitted
from feduq.methods.registry import METHODS
from feduq.preprocessing.schema_inference import DataSummary


@dataclass(frozen=True)
class Federation:
    arguments: Arguments
    summary: DataSummary
    coordinator: Coordinator
    running: str  # how it runs, and why
    threshold_rows: list[int]  # by class
    store: RunCheckpoints | None
    budgets: Budgets | None = None  # in a private run

    def for_methods(self, methods: Sequence[str]) -> "Federation":
        """Ready to fit those."""
        private = self.coordinator.setup.private
        return replace(self, budgets=Budgets(self.coordinator, self.store, methods) if private else None)

    def coordinator_of(self, method: str) -> Coordinator:
        return self.budgets.coordinator(method) if self.budgets else self.coordinator

    @property
    def config(self) -> dict[str, Any]:
        return self.arguments.sources | as_config(self.coordinator.settings) | self.arguments.own

    def fit(self, method: str) -> TrainedModel:
        coordinator, arguments = self.coordinator, self.arguments
        if self.budgets:
            self.budgets.allot(method)
        posterior, fitted = METHODS[method].fit(self.coordinator_of(method))
        calibrated = self._calibrator.calibrate(posterior)
        if (
            frozen := posterior.members.frozen
        ) is not coordinator.network.sample_state.frozen and fitted.cost.bytes_down:
            fitted.cost += Cost(
                bytes_down=frozen.nbytes * len(coordinator.row_counts)
            )  # no worker's own model has them
        who = self.summary.row_counts, self.summary.fingerprint
        record = Record(method, coordinator.setup, self.config, *who, fitted.cost, self._remarks(method, fitted))
        return TrainedModel(record, coordinator.network, posterior, calibrated, arguments.factory, arguments.scores)

    def _remarks(self, method: str, fitted: Fitted) -> dict[str, Any]:
        remarks = self.coordinator.workers.remarks | (self.budgets.remarks(method) if self.budgets else {})
        if self.budgets and self.arguments.start is not None:
            remarks["epsilon_excludes"] = "start_from"
        if outliers := find_outliers(next(filter(None, (run.norms for run in fitted.runs)), {})):
            remarks["standing_out"] = outliers
            warn(f"{method}: {describe_outliers(outliers)} Their rows may differ, or they may be attackers.")
        return remarks

    @cached_property
    def _calibrator(self) -> Calibrator:
        return Calibrator(self.coordinator)
