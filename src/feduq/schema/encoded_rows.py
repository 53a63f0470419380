"""The encoded rows of all workers in one process, joined so that one lookup gathers a step's batches."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from feduq.data.holdout import Holdout, Range, RowSet, draw_lots
from feduq.data.image_files import ImageFiles
from feduq.data.rows import Array, Index, Rows, parts_of
from feduq.data.torch_datasets import DatasetRows
from feduq.pretrained.feature_cache import keeping_features
from feduq.schema.schema import Schema

_CACHED_BYTES = 2**30  # of decoded image files; more than this are read again for every batch
_CHUNK = 2**22  # values that are encoded at a time


class EncodedRows:
    """All workers' encoded inputs and targets, end to end on one device.

    Places are indices into these joined rows, and `first` gives that of each worker's first row. A row's lot decides
    its use. The inputs of a Dataset, and image files too large to cache, are encoded for each batch.
    """

    @keeping_features()
    def __init__(
        self,
        worker_rows: Mapping[str, Rows],
        schema: Schema,
        holdout: Holdout,
        device: torch.device,
        draw: Callable[[str, Rows, Holdout], Array] = draw_lots,
    ) -> None:
        self._schema, self._device = schema, device
        sets = [*map(schema.as_cohort, worker_rows.values())]
        everything = Rows.join("", sets)
        self._source, self._y = everything.x, schema.task.encode(everything.labels).to(device)
        ends = np.cumsum([len(rows) for rows in sets])
        self.first = {
            name: end - len(rows) for (name, rows), end in zip(worker_rows.items(), ends.tolist(), strict=True)
        }
        self.lots = {name: draw(name, rows, holdout) for name, rows in worker_rows.items()}
        self.holdout = holdout
        self._held_out, self._places = holdout.range, dict[tuple[str | None, RowSet, Range | None], Index]()
        kinds, row = {type(rows.x) for rows in sets}, schema.store(sets[0].x[:1])[0]
        self._take = schema.encoder.views([part for rows in sets for part in parts_of(rows.x)], device)
        fits = DatasetRows not in kinds and (ImageFiles not in kinds or row.nbytes * ends[-1] <= _CACHED_BYTES)
        if fits and not self._take:
            stored = row.new_empty((ends[-1], *row.shape), device=device)
            self._take = partial(stored.index_select, 0)
            step = max(1, _CHUNK // row.numel())
            for rows, end in zip(sets, ends.tolist(), strict=True):
                own = stored[end - len(rows) : end]
                for start in range(0, len(rows), step):
                    own[start : start + step] = schema.store(rows.x[start : start + step])

    @property
    def streamed(self) -> bool:
        """Whether inputs are read again for every batch, and not kept in memory."""
        return self._take is None

    def places(self, worker: str | None, row_set: RowSet, held_out: Range | None = None) -> Index:
        """Return the places of a worker's rows of one use, or with None of everyone's.

        `held_out` is the range that a member leaves out, where that is not the set-up's.
        """
        if (key := (worker, row_set, held_out)) not in self._places:
            self._places[key] = np.concatenate(
                [
                    self.first[name] + np.flatnonzero(row_set.holds(self.lots[name], held_out or self._held_out))
                    for name in ([worker] if worker else self.lots)
                ]
            )
        return self._places[key]

    def targets(self, places: Index) -> Tensor:
        """Return the encoded targets of these rows, [N]."""
        return self._y[places]

    def relabel(self, places: Index, targets: Tensor) -> None:
        """Overwrite the encoded targets of these rows."""
        self._y[places] = targets

    def batch(self, places: Index) -> tuple[Tensor, Tensor]:
        """Return the network's input [N, *shape] and the targets [N] of these rows."""
        index = torch.from_numpy(places).to(self._device)
        if self._take is None:
            with keeping_features():
                x = self._schema.store(self._source[places]).to(self._device)
        else:
            x = self._take(index)
        return self._schema.encoder.feed(x), self._y.index_select(0, index)

    def batches(self, places: Index, most: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield these rows in batches of nearly equal size, with at most `most` rows each."""
        if len(places):
            for part in np.array_split(places, math.ceil(len(places) / most)):
                yield self.batch(part)
