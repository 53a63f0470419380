"""The worker of a real site, which lets nothing leave that stands for fewer than `min_rows` rows."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import compress

import numpy as np

from feduq.data.labels import positions
from feduq.data.rows import Index, Rows
from feduq.errors import listing, warn
from feduq.federation.protocol import Assignment, MeasureRequest, Setup, Statistic, TrainRequest
from feduq.models.network import Network
from feduq.worker.encoded_rows import EncodedRows
from feduq.worker.engine import UserCode, WorkItem
from feduq.worker.simulation import LocalWorkers, Prepared

_HELD_OUT = {"temperature": "temperature", "scores": "thresholds"}  # the rows that a statistic is taken over


class SiteWorker(LocalWorkers):
    """What it withholds is sent as zeros, or as unchanged weights, so that the coordinator's sums go on."""

    def __init__(self, name: str, rows: Rows, build: Callable[[Setup], Network], min_rows: int) -> None:
        super().__init__({name: rows}, build, UserCode())
        self._name, self._rows, self._least = name, rows, min_rows
        self.withheld: list[str] = []  # in words that may leave

    def measure(self, request: MeasureRequest) -> Iterator[tuple[str, Statistic]]:
        arguments = dict(request.arguments)
        if "min_rows" in arguments:
            arguments["min_rows"] = max(arguments["min_rows"], self._least)
        if request.setup and "share" in arguments:
            rows = len(self._prepare(request.setup).pool.training[self._name])
            arguments["share"] = max(arguments["share"], self._least / max(1, rows))
        for name, statistic in super().measure(replace(request, arguments=arguments)):
            if request.statistic == "summary":
                self._thin(statistic, arguments["kinds"])
            elif request.statistic == "outline" and statistic["labels"]:
                counts = np.bincount(positions(self._rows.labels, statistic["labels"]))
                statistic["labels"] = list(compress(statistic["labels"], counts >= self._least))
            yield name, statistic

    def _thin(self, summary: Statistic, kinds: dict[str, str]) -> None:
        if "labels" in summary:
            common = [pair for pair in zip(summary["labels"], summary["counts"], strict=True) if pair[1] >= self._least]
            if len(common) < len(summary["labels"]):
                self._note("labels")
            summary["labels"], summary["counts"] = [label for label, _ in common], [count for _, count in common]
        if not kinds:
            return
        counts, names = summary["moments"][0], [name for name, kind in kinds.items() if kind != "category"]
        if len(few := ((counts > 0) & (counts < self._least)).nonzero()[:, 0]):
            summary["moments"][:, few] = 0
            self._note(f"the mean and spread of {listing(names[place] for place in few)}")
        thinned = []
        for name, column in summary["categories"].items():
            rare = [digest for digest, count in column["counts"].items() if count < self._least]
            column["withheld"] = sum(column["counts"].pop(digest) for digest in rare)
            thinned += [name] * bool(rare)
        if thinned:
            self._note(f"categories of {listing(thinned)}")

    def _prepare(self, setup: Setup) -> Prepared:
        before = self._prepared
        if before is None or before.setup != setup:
            setup.schema.check(self._rows)
        prepared = super()._prepare(setup)
        if prepared is not before and setup.private:  # the noise protects, and to leave rows out would tell of them
            if setup.schema.classes and (
                unknown := int((positions(self._rows.labels, setup.schema.classes) < 0).sum())
            ):
                warn(f"{unknown:,} rows have labels that the schema does not declare, and do not train.")
        elif prepared is not before:
            pool, name = prepared.pool, self._name
            # A label that every site withheld is no class.
            for use in (
                () if setup.schema.regression else (pool.training, pool.temperature, pool.thresholds, pool.independent)
            ):
                use[name] = use[name][pool.targets(use[name]).cpu().numpy() >= 0]
            pool.training[name] = self._enough(pool.training[name], "its training")
        return prepared

    def _pool(self, request: MeasureRequest, prepared: Prepared) -> EncodedRows:
        pool, name = copy.copy(prepared.pool), self._name
        if use := _HELD_OUT.get(request.statistic):
            setattr(pool, use, {name: self._enough(getattr(pool, use)[name], f"its part in setting the {use}")})
        if request.statistic == "class_sums" and not prepared.setup.schema.regression:
            y = pool.targets(pool.training[name]).cpu().numpy()
            if not (common := np.bincount(y)[y] >= self._least).all():
                self._note("the feature sums of classes")
            pool.training = {name: pool.training[name][common]}
        return pool

    def _work_item(self, request: TrainRequest, assignment: Assignment, prepared: Prepared) -> WorkItem | None:
        item = super()._work_item(request, assignment, prepared)
        # A gradient over a row or two, as of an epoch's last batch, all but spells them out.
        if (
            item
            and not request.plan.noise
            and len(item.rows)
            and not len(self._enough(np.unique(item.rows), "updates"))
        ):
            return item._replace(rows=item.rows[:0], batch_sizes=item.batch_sizes[:0])
        return item

    def _enough(self, rows: Index, what: str) -> Index:
        if 0 < len(rows) < self._least:
            self._note(what)
            return rows[:0]
        return rows

    def _note(self, what: str) -> None:
        self.withheld.append(f"{what}, over fewer than {self._least} rows")
