"""The worker of a real site, which lets nothing leave that stands for fewer than `min_rows` rows."""

from collections.abc import Callable, Mapping

import numpy as np

from feduq.data.holdout import Holdout, draw_lots
from feduq.data.labels import positions
from feduq.data.rows import Index, Rows
from feduq.errors import warn
from feduq.federation.protocol import Assignment, Setup, TrainRequest
from feduq.models.network import Network
from feduq.schema.encoded_rows import EncodedRows
from feduq.seeds import derive
from feduq.worker.engine import UserCode, WorkItem
from feduq.worker.local_workers import LocalWorkers, Prepared


class SiteWorker(LocalWorkers):
    """The one worker of a real site, which withholds statistics and updates over fewer than `min_rows` rows.

    What it withholds is sent as zeros, or as unchanged weights, so that the coordinator's sums go on.
    """

    def __init__(
        self, name: str, rows: Rows, build: Callable[[Setup], Network], min_rows: int, closed: Mapping[str, str]
    ) -> None:
        super().__init__({name: rows}, build, UserCode())
        self._name, self._rows, self.min_rows, self.closed = name, rows, min_rows, closed
        self.hide_among(min_rows)

    def _prepare(self, setup: Setup) -> Prepared:
        setup.schema.check(self._rows)
        prepared, classes, name = super()._prepare(setup), setup.schema.classes, self._name
        if setup.private:  # the noise protects, and to leave rows out would tell of them
            if classes and (unknown := int((positions(self._rows.labels, classes) < 0).sum())):
                warn(f"{unknown:,} rows have labels that the schema does not declare, and do not train.")
            return prepared
        encoded = prepared.encoded
        if classes:  # a label that every site withheld is no class
            for use in (
                encoded.training,
                encoded.temperature,
                encoded.thresholds,
                encoded.independent,
                encoded.held_out,
            ):
                use[name] = use[name][encoded.targets(use[name]).cpu().numpy() >= 0]
        if setup.holdout.top_up and self._rows.groups is None:
            self._top_up(encoded, setup.holdout)
        encoded.training[name] = self._enough(encoded.training[name], "its training")
        return prepared

    def _top_up(self, encoded: EncodedRows, holdout: Holdout) -> None:
        """Bring too few rows for the thresholds up to `min_rows`, or down to none, by chance.

        To withhold them would leave small sites out of the thresholds. With c rows the site goes up with the chance
        c / min_rows, so each of its rows is as likely to set the thresholds as a row of any other site.
        """
        name, chosen = self._name, encoded.thresholds[self._name]
        if not 0 < len(chosen) < self.min_rows:
            return
        if derive(holdout.seed, name, "top up") / 2**63 < len(chosen) / self.min_rows:
            others = np.concatenate([encoded.temperature[name], encoded.training[name]])
            more = others[np.argsort(draw_lots(name, self._rows, holdout)[others])[: self.min_rows - len(chosen)]]
            chosen = np.union1d(chosen, more)
        else:
            chosen = chosen[:0]
        encoded.thresholds[name] = encoded.independent[name] = chosen
        encoded.training[name] = np.setdiff1d(encoded.training[name], chosen)
        encoded.held_out[name] = np.union1d(encoded.held_out[name], chosen)
        encoded.temperature[name] = np.setdiff1d(encoded.held_out[name], chosen)

    def _work_item(self, request: TrainRequest, assignment: Assignment, prepared: Prepared) -> WorkItem | None:
        item = super()._work_item(request, assignment, prepared)
        if item is None or request.plan.noise or not len(item.rows):
            return item
        # A gradient over a row or two, as of an epoch's last batch, all but spells them out.
        if len(self._enough(np.unique(item.rows), "updates")):
            return item
        return item._replace(rows=item.rows[:0], batch_sizes=item.batch_sizes[:0])

    def _enough(self, rows: Index, what: str) -> Index:
        """Return the rows if there are enough. Otherwise return none, and note that `what` was withheld."""
        if 0 < len(rows) < self.min_rows:
            self.withheld.append(f"{what}, over fewer than {self.min_rows} rows")
            return rows[:0]
        return rows
