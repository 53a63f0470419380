"""The encoded rows of all workers in one process, joined so that one lookup gathers a step's batches."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from feduq.data.holdout import THRESHOLD_SHARE, Holdout, draw_lots
from feduq.data.image_files import ImageFiles
from feduq.data.labels import distinct, group_keys
from feduq.data.rows import Array, Index, Rows
from feduq.data.torch_datasets import DatasetRows
from feduq.pretrained.feature_cache import keeping_features
from feduq.schema.schema import Schema

_CACHED_BYTES = 2**30  # of decoded image files; more than this are read again for every batch
_CHUNK = 2**22  # values that are encoded at a time


class EncodedRows:
    """All workers' encoded inputs and targets, end to end on one device.

    `places` are indices into these joined rows. `training`, `temperature` and `thresholds` give each worker's indices
    for that use, and `held_out` those of the last two together. `first` gives the index of its first row. The inputs of
    a Dataset, and image files too large to cache, are encoded for each batch.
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
        sets = list(worker_rows.values())
        everything = Rows.join("", sets)
        self._source, self._y = everything.x, schema.task.encode(everything.labels).to(device)
        ends = np.cumsum([len(rows) for rows in sets])
        # Each worker's indices into the joined rows, by their use.
        self.training: dict[str, Index] = {}
        self.temperature: dict[str, Index] = {}
        self.thresholds: dict[str, Index] = {}
        self.held_out: dict[str, Index] = {}
        self.first = {
            name: end - len(rows) for (name, rows), end in zip(worker_rows.items(), ends.tolist(), strict=True)
        }
        self.independent: dict[str, Index] = {}  # of the thresholds' rows, one for each group and class
        for (name, rows), end in zip(worker_rows.items(), ends.tolist(), strict=True):
            places, lots = np.arange(end - len(rows), end), draw(name, rows, holdout)
            held, first = lots < holdout.share, lots < holdout.share * (1 - THRESHOLD_SHARE)
            self.training[name], self.temperature[name] = places[~held], places[first]
            self.held_out[name] = places[held]
            chosen = held & ~first
            self.thresholds[name] = self.independent[name] = places[chosen]
            if rows.groups is not None:
                keys, codes = group_keys(rows.groups)
                group = np.unique(keys, return_inverse=True)[1][codes]
                kinds_of_row = np.column_stack([group, distinct(rows.labels)[1] * bool(schema.classes)])[chosen]
                self.independent[name] = places[chosen][np.unique(kinds_of_row, axis=0, return_index=True)[1]]
        kinds, row = {type(rows.x) for rows in sets}, schema.store(sets[0].x[:1])[0]
        self._x: Tensor | None = None
        if DatasetRows not in kinds and (ImageFiles not in kinds or row.nbytes * ends[-1] <= _CACHED_BYTES):
            self._x = row.new_empty((ends[-1], *row.shape), device=device)
            step = max(1, _CHUNK // row.numel())
            for rows, end in zip(sets, ends.tolist(), strict=True):
                own = self._x[end - len(rows) : end]
                for start in range(0, len(rows), step):
                    own[start : start + step] = schema.store(rows.x[start : start + step])

    @property
    def streamed(self) -> bool:
        """Whether inputs are read again for every batch, and not kept in memory."""
        return self._x is None

    @cached_property
    def all_training(self) -> Index:
        """The indices of all workers' training rows."""
        return np.concatenate(list(self.training.values()))

    def targets(self, places: Index) -> Tensor:
        """Return the encoded targets of these rows, [N]."""
        return self._y[places]

    def relabel(self, places: Index, targets: Tensor) -> None:
        """Overwrite the encoded targets of these rows."""
        self._y[places] = targets

    def batch(self, places: Index) -> tuple[Tensor, Tensor]:
        """Return the network's input [N, *shape] and the targets [N] of these rows."""
        index = torch.from_numpy(places).to(self._device)
        if self._x is None:
            with keeping_features():
                x = self._schema.store(self._source[places]).to(self._device)
        else:
            x = self._x.index_select(0, index)
        return self._schema.encoder.feed(x), self._y.index_select(0, index)

    def batches(self, places: Index, most: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield these rows in batches of nearly equal size, with at most `most` rows each."""
        if len(places):
            for part in np.array_split(places, math.ceil(len(places) / most)):
                yield self.batch(part)
