"""The worker of a site with a pinned roster, at which a secret chooses the rows of every sum."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import count
from typing import Any, cast

import numpy as np

from feduq.data.holdout import Holdout, bundled, draw_lots
from feduq.data.labels import distinct
from feduq.data.row_keys import mixed
from feduq.data.rows import Array, Index, Rows
from feduq.data.times import Clock
from feduq.federation.protocol import Setup, TrainReply, TrainRequest
from feduq.federation.queries import Query, Reply
from feduq.models.network import Network
from feduq.seeds import derive
from feduq.statistics.counts import GroupSpread, RowSketch
from feduq.statistics.profiles import are_classes
from feduq.statistics.second_moments import BatchNormSums
from feduq.worker.site_worker import SiteWorker


class PinnedWorker(SiteWorker):
    """Computes a pinned site's terms of masked sums. The coordinator's seed chooses no row.

    `own` is `rows` with the labels of the site's file, which `positive` has not joined. Rows change sides only in
    bundles of `least`, and a step has as many. Counts are not withheld, since they leave only in a sum over all sites.
    A private job draws its own split and batches, as its accounting assumes.
    """

    def __init__(
        self,
        name: str,
        rows: Rows,
        build: Callable[[Setup], Network],
        closed: Mapping[str, str],
        own: Rows,
        least: int,
        split_secret: str,
    ) -> None:
        super().__init__(name, rows, build, 1, closed)
        self._own, self._least, self._seed = own, least, derive(split_secret, "split")
        self._split_secret = split_secret
        self._part_lots: Array | None = None  # if its rows are a part of the site's, their lots in the whole
        self._order_seed = derive(split_secret, "order")
        self.clock: Clock | None = None  # the one that the site has pinned, which stands in for a job's
        self.hide_among(least)  # a column may be as rare at all other sites

    def lots(self, holdout: Holdout) -> Array:
        """Return each row's lot, [N], which is the same in every job of one unit. Those below a share are held out."""
        rows = self._own
        if holdout.by == "worker" or not holdout.share:
            return draw_lots(self._name, rows, holdout)
        if self._part_lots is not None:
            return self._part_lots
        classes = distinct(rows.labels)[1] if are_classes(rows) else np.zeros(len(rows), np.int64)
        rule = Holdout(1.0, self._seed, by=holdout.by, group=holdout.group, clock=holdout.clock and self.clock)
        return bundled(draw_lots("", rows, rule), classes, self._least, self._seed)

    def held_back(self, rule: Holdout) -> Array:
        """Return a mask of a comparison's test rows, [N]: the latest bundles, or those first in a secret order."""
        lots = self.lots(rule)
        if rule.by == "time":
            return lots < rule.share
        keys = mixed(lots.view(np.uint64) + np.uint64(derive(self._split_secret, "test")))
        _, bundle, sizes = np.unique(keys, return_inverse=True, return_counts=True)
        return np.asarray((sizes.cumsum() - sizes / 2 < rule.share * len(lots))[bundle])

    def part(self, places: Index, held_back: Holdout) -> "PinnedWorker":
        """Its rows stay in their bundles, so that no sum differs from one of another job by fewer rows."""
        rows, own, lots = self._rows.take(places), self._own.take(places), self.lots(held_back)[places]
        part = PinnedWorker(self._name, rows, self._build, self.closed, own, self._least, self._split_secret)
        share = held_back.share if held_back.by == "time" else 0.0  # the stretch before the test rows is now the latest
        part._part_lots = ((lots - share) / (1 - share)).clip(min=0)
        return part

    def train(self, request: TrainRequest) -> Iterator[TrainReply]:
        if request.setup.private:
            return super().train(request)
        rows, least = [self.weight(request, own) for own in request.assignments], self._least
        # To leave a short last batch out would let a step on all rows differ from another by those few.
        size = next(
            size for size in count(max(request.plan.batch_size, least)) if not any(0 < n % size < least for n in rows)
        )
        # In one order, a batch that is larger by one would add one row.
        seed = derive(self._order_seed, request.seed, *rows[:1], size)
        return super().train(replace(request, plan=replace(request.plan, batch_size=size), seed=seed))

    def replies(self, query: Query[Reply], setup: Any) -> Iterator[tuple[str, Reply]]:
        if isinstance(query, GroupSpread | RowSketch):  # its lots are secret, and others would tell who is here
            return iter([(self._name, cast(Reply, query.zero(None)))])
        whole: Any = replace(query, share=1.0, seed=self._order_seed) if isinstance(query, BatchNormSums) else query
        return super().replies(whole, setup)

    def _draw_lots(self, setup: Setup) -> Callable[[str, Rows, Holdout], Array]:
        return draw_lots if setup.private else lambda *_: self.lots(setup.holdout)
