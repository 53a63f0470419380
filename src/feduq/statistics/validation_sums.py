"""The summaries by which a worker that was left out judges the federation's model, as it is and recalibrated.

They come with that of a model of the worker's own rows. Both comparisons are cross-validated within the worker, so
each row is answered by a calibration and a model that did not see it. Only the summaries leave.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from feduq.calibration.promises import Promises
from feduq.calibration.statuses import Calibrated, with_true_risks
from feduq.data.holdout import Holdout, draw_lots
from feduq.data.rows import Array
from feduq.errors import FeduqError
from feduq.evaluation.metric_sums import METRICS, Summary
from feduq.evaluation.run_sums import RunSums
from feduq.federation.protocol import AloneTraining
from feduq.federation.queries import WorkerData, add
from feduq.inference.batch_prediction import all_outputs
from feduq.inference.local_calibration import calibrate_locally
from feduq.inference.model_outputs import ModelOutputs
from feduq.models.network import Network
from feduq.models.posterior import Posterior
from feduq.models.weight_layout import State
from feduq.seeds import derive
from feduq.statistics.common_rows import CommonRows
from feduq.statistics.evaluation_sums import EvaluationSums, part_summary
from feduq.statistics.held_out import CalibratedStatistic
from feduq.statistics.second_moments import FeatureSums, projection_for

PARTS = 5
FEWEST_ROWS = 25  # of a worker, for the two comparisons
_NOT_GIVEN = ("detection", "uncalibrated_ece")  # they would need more exchanges, or one model for all workers


@dataclass(frozen=True)
class LeftOut:
    """A worker's reply to `ValidationSums`. A comparison that cannot be made stands for no rows."""

    federated: RunSums
    recalibrated: Summary
    alone: Summary


@dataclass(frozen=True)
class ValidationSums(CalibratedStatistic[LeftOut]):
    """Judges a model on all rows of workers that took no part in it. Only `federated` is the same for any split."""

    row_set = "left_out"

    promises: Promises
    alone: dict[str, AloneTraining]  # by worker
    start: State | None = None  # [1] weights that `start_from` gave the federation, and so each worker alone

    def zero(self, network: Network) -> LeftOut:
        outputs = self.no_outputs(network)
        nothing = part_summary(network.schema.task, outputs, np.zeros(0), self.calibrated)
        return LeftOut(self._federated(network, outputs, None), nothing, nothing)

    def of_rows(self, worker: WorkerData) -> LeftOut:
        network, rows = worker.get_network(), worker.rows
        network.schema.check(rows, strict=False)
        outputs = all_outputs(worker.sampler(self.posterior), self.calibrated.detector, self.subgroups, rows)
        federated, nothing = self._federated(network, outputs, worker), self.zero(network).alone
        split = _Split(worker, self.promises, self.alone[worker.name].seed)
        if not split.is_possible:
            return LeftOut(federated, nothing, nothing)
        recalibrated = reduce(
            add, (split.judge(part, outputs, split.others(part), self.calibrated) for part in split.parts)
        )
        try:
            alone = reduce(add, self._alone(worker, split))
        except FeduqError:  # its training diverged
            alone = nothing
        return LeftOut(federated, recalibrated, alone)

    def _federated(self, network: Network, outputs: ModelOutputs, worker: WorkerData | None) -> RunSums:
        metrics = [name for name in METRICS if name not in _NOT_GIVEN]
        return EvaluationSums(self.posterior, self.calibrated, 0.0).summarise(network, outputs, worker, metrics)

    def _alone(self, worker: WorkerData, split: "_Split") -> Iterator[Summary]:
        """Train and calibrate a network on the other parts of the rows, and yield its summary on each part."""
        alone, first = self.alone[worker.name], worker.get_encoded().first[worker.name]
        held = split.lots < alone.calibration_share
        training = [first + np.flatnonzero(split.others(part) & ~held) for part in split.parts]
        states = worker.train_alone(alone, training, None if self.start is None else self.start[0])
        for part, places, state in zip(split.parts, training, states, strict=True):
            member = Posterior(state[None])
            statistic = FeatureSums(member, projection_for(worker.get_network()))
            sums = statistic.of_rows(worker, CommonRows(worker.sampler(member), worker.get_encoded(), places, 1))
            if not (len(places) and sums.gram.isfinite().all()):
                raise FeduqError("Training alone failed.")
            detector = statistic.detector(worker.get_network(), [sums])
            outputs = all_outputs(worker.sampler(member), detector, self.subgroups, worker.rows)
            before = with_true_risks(detector, alone.plan.class_weights)
            yield split.judge(part, outputs, split.others(part) & held, before, alone.calibration_share)


class _Split:
    """A worker's rows in `PARTS` parts. A group or a stretch of time stays whole, or each class is dealt evenly."""

    def __init__(self, worker: WorkerData, promises: Promises, seed: int) -> None:
        self._task, self._labels, self._promises = worker.get_network().schema.task, worker.rows.labels, promises
        rule, trained = Holdout(1.0, derive(seed, "cross-validation")), worker.get_encoded().holdout
        if by_time := trained.by == "time":  # by its own cuts, since its rows may fill just one shared stretch
            rule = replace(rule, by="time", clock=trained.clock and replace(trained.clock, cuts=()))
        draws = PARTS * draw_lots(worker.name, worker.rows, rule)
        self._part, self.lots = np.divmod(draws, 1)  # the lots are as random again, for splits within a part
        self._targets = self._task.encode(self._labels)
        strata = self._task.class_of(self._targets).numpy()
        if worker.rows.groups is None and not by_time:
            self._part[np.lexsort((self.lots, strata))] = np.arange(len(strata)) % PARTS
        self._known, self._grouped = strata >= 0, worker.get_encoded().holdout.by == "group"
        self.parts = np.unique(self._part).tolist()
        self.is_possible = self._known.sum() >= max(FEWEST_ROWS, PARTS * worker.min_rows) and len(self.parts) > 1

    def others(self, part: float) -> Array:
        """Return a mask of the rows of all other parts, without those whose label the model lacks."""
        return (self._part != part) & self._known

    def judge(self, part: float, outputs: ModelOutputs, held: Array, before: Calibrated, share: float = 1.0) -> Summary:
        """Calibrate on the rows that `held` marks, whose lots are below `share`, and summarise one part's answers."""
        task, lots, own = self._task, self.lots[held] / (share or 1), self._part == part
        calibrated, _ = calibrate_locally(
            task, outputs[held], self._targets[held], lots, before, self._promises, self._grouped
        )
        return part_summary(task, outputs[own], self._labels[own], calibrated, by_rank=True)
