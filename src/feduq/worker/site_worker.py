"""The worker of a real site, which lets nothing leave that stands for fewer than `min_rows` rows."""

from collections.abc import Callable, Mapping

import numpy as np

from feduq.data.holdout import THRESHOLDS, TRAINING, Holdout
from feduq.data.rows import Array, Index, Rows
from feduq.errors import Refusal, warn
from feduq.federation.protocol import Assignment, Setup, TrainRequest
from feduq.models.network import Network
from feduq.seeds import derive, shuffled
from feduq.worker.engine import UserCode, WorkItem
from feduq.worker.local_workers import LocalWorkers, Prepared


class SiteWorker(LocalWorkers):
    """The one worker of a real site, which withholds statistics and updates over fewer than `min_rows` rows.

    What it withholds is sent as zeros, or as unchanged weights, so that the coordinator's sums go on.
    """

    is_site = True

    def __init__(
        self, name: str, rows: Rows, build: Callable[[Setup], Network], min_rows: int, closed: Mapping[str, str]
    ) -> None:
        super().__init__({name: rows}, build, UserCode())
        self._name, self._rows, self.min_rows, self.closed = name, rows, min_rows, closed
        self.hide_among(min_rows)

    def part(self, places: Index, held_back: Holdout) -> "SiteWorker":
        """Return a worker of only these rows, which are one side of the rule `held_back`."""
        return SiteWorker(self._name, self._rows.take(places), self._build, self.min_rows, self.closed)

    def _prepare(self, setup: Setup) -> Prepared:
        setup.schema.check(self._rows, strict=False)
        content, inputs = setup.holdout.content, [own[:2] for own in setup.schema.column_kinds]
        if content is not None and (setup.private or [own[:2] for own in content] != inputs):
            raise Refusal("Its rows draw their lots by all the model's inputs, and with epsilon by none.")
        prepared, task, holdout = super()._prepare(setup), setup.schema.task, setup.holdout
        unknown = (task.class_of(task.encode(self._rows.labels)) < 0).numpy()  # no site may name their label
        if setup.private:  # the noise protects, and to leave rows out would tell of them
            if unknown.any():
                warn(f"{unknown.sum():,} rows have labels that the schema does not declare, and do not train.")
            return prepared
        lots = prepared.encoded.lots[self._name] = np.where(unknown, np.nan, prepared.encoded.lots[self._name])
        if holdout.top_up and self._rows.groups is None:
            self._top_up(lots, holdout)
        if (training := TRAINING.holds(lots, holdout.range)).sum() < self.crowd.min_rows:
            self._enough(np.flatnonzero(training), "its training")
            lots[training] = np.nan
        return prepared

    def _top_up(self, lots: Array, holdout: Holdout) -> None:
        """Change the lots so that too few rows for the thresholds become `min_rows`, or none, by chance.

        To withhold them would leave small sites out of the thresholds. With c rows the site goes up with the chance
        c / min_rows, so each of its rows is as likely to set the thresholds as a row of any other site.
        """
        chosen = THRESHOLDS.holds(lots, holdout.range)
        if not 0 < (count := int(chosen.sum())) < self.min_rows:
            return
        if derive(holdout.seed, self._name, "top up") / 2**63 < count / self.min_rows:
            others = np.flatnonzero(~chosen & ~np.isnan(lots))
            lots[others[np.argsort(lots[others])[: self.min_rows - count]]] = lots[chosen][0]
        else:
            lots[chosen] = 0

    def _training_rows(self, request: TrainRequest, assignment: Assignment) -> Index:
        rows = super()._training_rows(request, assignment)
        return rows[:0] if request.plan.cross_folds and len(rows) < self.crowd.min_rows else rows

    def _work_item(self, request: TrainRequest, assignment: Assignment, prepared: Prepared) -> WorkItem | None:
        item = super()._work_item(request, assignment, prepared)
        if item is None or request.plan.noise or not len(item.rows):
            return item
        # A gradient over a row or two all but spells them out. So an epoch's short last batch alone is filled up.
        if len(item.batch_sizes) == 1 and len(item.rows) < self.crowd.min_rows:
            others = np.setdiff1d(self._training_rows(request, assignment), item.rows)
            rows = np.concatenate([item.rows, others[shuffled(len(others), item.seed)]])[: request.plan.batch_size]
            item = item._replace(rows=rows, batch_sizes=np.array([len(rows)]))
        if len(self._enough(np.unique(item.rows), "updates")):
            return item
        return item._replace(rows=item.rows[:0], batch_sizes=item.batch_sizes[:0])

    def _enough(self, rows: Index, what: str) -> Index:
        """Return the rows if there are enough. Otherwise return none, and note that `what` was withheld."""
        if 0 < len(rows) < self.min_rows:
            self.withheld.append(f"{what}, over fewer than {self.min_rows} rows")
            return rows[:0]
        return rows
