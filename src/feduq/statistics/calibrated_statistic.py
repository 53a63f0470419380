"""What the statistics of a calibrated model's answers have in common."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from feduq.calibration.statuses import Calibrated
from feduq.calibration.subgroups import Subgrouping
from feduq.federation.queries import Reply, Statistic, WorkerData
from feduq.inference.batch_prediction import no_outputs, output_batches
from feduq.inference.model_outputs import ModelOutputs
from feduq.models.network import Network
from feduq.models.posterior import Posterior, Sampler


@dataclass(frozen=True)
class CalibratedStatistic(Statistic[Reply]):
    """A statistic of a posterior's outputs under a calibration, which may still lack its thresholds."""

    posterior: Posterior
    calibrated: Calibrated

    @property
    def subgroups(self) -> Sequence[Subgrouping]:
        return self.calibrated.subgroups

    @property
    def reads_columns(self) -> Sequence[str]:
        return [own.column for own in self.subgroups]

    def no_outputs(self, network: Network) -> ModelOutputs:
        """Return the outputs for no rows."""
        return no_outputs(Sampler(network, self.posterior), self.calibrated.distance, self.subgroups)

    def batches(self, worker: WorkerData) -> Iterator[tuple[ModelOutputs, Tensor]]:
        """Yield the outputs and the targets of the rows that the statistic stands for, in at least one batch."""
        targets, sampler = worker.get_encoded().targets(worker.places).cpu(), worker.sampler(self.posterior)
        inputs = (x for x, _ in worker.get_encoded().batches(worker.places, sampler.rows_at_once))
        for _, outputs in output_batches(
            sampler, self.calibrated.distance, self.subgroups, worker.chosen_rows, inputs=inputs
        ):
            yield outputs, targets[: len(outputs.novel)]
            targets = targets[len(outputs.novel) :]
