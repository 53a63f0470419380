"""Choosing and evening out the training rows that enter a second moment, so that no part of it stands for few rows.

If one row alone moves some column, that column's products with all others are that row. The same holds for a class of
one row, and for the one row that breaks a relation between columns, such as two that are always empty together.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from feduq.calibration.projection import Projection
from feduq.data.rows import Array, Index
from feduq.data.unusual_values import Bounds, roughly, sample_places, sample_step
from feduq.federation.queries import WorkerData
from feduq.models.posterior import Sampler
from feduq.schema.encoded_rows import EncodedRows

_BATCH, _BLOCK = 2**21, 2**24  # values of input at a time, and of features that are evened out together
_CACHED = 2**17  # values that stay in a core's cache
_RIDGE = 1e-11  # above what float32's rounding leaves of an exact relation


@dataclass(frozen=True, kw_only=True)
class Block:
    """Some of the common rows, on the CPU, with what the first member makes of them."""

    read: Tensor  # the input's columns as they were, of which only counts may be taken
    x: Tensor  # the same, evened out
    targets: Tensor
    classes: Tensor
    outputs: Tensor
    features: Tensor
    layers: Tensor  # the summaries of the inner layers, if they were asked for


class CommonRows:
    """Training rows with their unusual inputs evened out: a number is cut off, and a rare level becomes the commonest.

    Classes of too few rows are joined into one more class. With a `min_rows` of 1, the rows stay as they are.
    """

    def __init__(self, sampler: Sampler, encoded: EncodedRows, places: Index, min_rows: int) -> None:
        self._sampler, self._encoded, self.places, self._min_rows = sampler, encoded, places, min_rows
        schema = sampler.network.schema
        self._encoder, self._inputs = schema.encoder, schema.encoder.distance_inputs
        self._evens = bool(self._inputs and len(places) and min_rows > 1)
        self._coarse: dict[int, Array] = {}  # by input, the values for the rows below its mode, at it and above it
        classes = schema.task.class_of(targets := encoded.targets(places).cpu())
        self._targets = targets if schema.task.labels_are == "quantities" else classes
        self._small = (classes.bincount()[classes] < min_rows).numpy()
        self._classes = classes.masked_fill(torch.from_numpy(self._small), schema.task.conformal_groups)
        if self._targets.is_floating_point():
            self._targets = _cut_off(self._targets[:, None].clone(), min_rows)[:, 0]

    @staticmethod
    def of(worker: WorkerData, sampler: Sampler, small_classes: bool = True, elsewhere: int = 0) -> "CommonRows":
        """Return the rows that a worker sums, and note what it withholds. `small_classes` keeps the joined class.

        Rows hide among all those of their process, so the query must be `pooled`. `elsewhere` counts the rows that are
        summed in other folds.
        """
        encoded, crowd = worker.get_encoded(), worker.crowd
        rows = CommonRows(sampler, encoded, worker.all_places, least := crowd.min_rows)
        while len(rows.places):
            if rows._small.any():
                worker.withhold("the feature sums of classes", least)
            leaving = rows._small & (not small_classes or rows._small.sum() < least)
            if rows._evens and not leaving.any() and (leaving := rows._coarsen() | rows._stand_alone()).any():
                worker.withhold("the feature sums of rows unlike its others", least)
            # Other statistics sum all rows, and the difference must not stand for few either.
            if 0 < (absent := crowd.size - elsewhere - len(rows.places) + leaving.sum()) < least:
                leaving[np.flatnonzero(~leaving)[: least - absent]] = True
            if not leaving.any():
                break
            rows = CommonRows(sampler, encoded, rows.places[~leaving], least)
        # Each fold and repeat changes other columns. Named, they would crowd all else out of a site's notes.
        if rows._encoder.columns_at(np.flatnonzero(rows._losses[2]).tolist()):
            worker.withhold("the covariances of unusual values", least)
        return rows

    def under(self, sampler: Sampler) -> "CommonRows":
        """Return the same rows, as another member of the same network sees them."""
        other = copy.copy(self)
        other._sampler = sampler
        return other

    def blocks(self, layers: bool = False) -> Iterator[Block]:
        """Yield the rows in large blocks. A hidden unit may respond to few rows, so features are evened out too.

        One line of a log lies in many windows, and must not pass for many rows.
        """
        sampler, inputs = self._sampler, self._inputs
        least = self._min_rows * (self._encoder.settings.get("window", 1) if self._min_rows > 1 else 1)
        inner = 4 * sum(own.width for own in sampler.network.inner_layers) if layers else 0  # in float64, and copied
        count = (
            -(-len(self.places) * max(self._example[1].shape[1], inputs, inner) // _BLOCK) if len(self.places) else 0
        )
        for part in np.array_split(np.arange(len(self.places)), count) if count else ():
            batches = []
            for read, _ in self._encoded.batches(self.places[part], sampler.rows_at_once):
                x = self._evened(read)
                seen = (own[0] for own in sampler.with_features(x, layers))
                batches.append((read[:, :inputs].clone(), x[:, :inputs].clone(), *seen))
            read, x, outputs, features, summaries = (torch.cat(own).cpu() for own in zip(*batches, strict=True))
            features = features if self._is_linear else _cut_off(features, least)
            yield Block(
                read=read,
                x=x,
                targets=self._targets[part],
                classes=self._classes[part],
                outputs=outputs,
                features=features,
                layers=_cut_off(summaries, least).double(),
            )

    def lost_moments(self) -> tuple[Tensor, Tensor]:
        """Return roughly the mean and the sum of squares that were lost of each input which few rows move.

        With them a rare level or flag is still scored by its count. They say nothing of its rows' other values.
        """
        sums, squares, _ = torch.from_numpy(self._losses)
        return (mean := sums / max(1, len(self.places))), squares - mean * sums

    @cached_property
    def _losses(self) -> Array:
        """For each input, the sum and the sum of squares that it has lost, and the rows in which it has changed."""
        losses, scales = np.zeros((3, self._inputs)), np.array(self._encoder.input_scales)
        for x in self._read() if self._evens and (self._coarse or self._has_unusual) else ():
            values, evened = (own[:, : self._inputs].cpu().numpy() for own in (x, self._evened(x)))
            lost = values - evened
            lost = lost[lost.any(1)].astype(float)
            rough = roughly(lost * scales) / scales * ((self._bounds.reach == 0) | self._is_level)
            losses += np.sum([rough, rough**2, lost != 0], 1)
            if coarse := list(self._coarse):
                losses[1, coarse] += np.square(self._bounds.cut_off(values) - evened)[:, coarse].sum(0)
        named = [len(own.categories) for own in self._sampler.network.schema.features if own.kind == "category"]
        for (start, _), count in zip(self._encoder.category_spans, named, strict=True) if self._evens else ():
            if len(rare := start + np.flatnonzero(self._level_counts[start : start + count] < self._min_rows)):
                losses[:2, rare] = losses[0, rare].mean()  # which of the rare categories it has is not told
        return losses

    def _evened(self, x: Tensor) -> Tensor:
        if not (self._evens and (self._coarse or self._has_unusual)):
            return x
        values = x[:, : self._inputs].cpu().numpy()
        result = np.where(self._is_level, values, self._bounds.cut_off(values))
        for at, three in self._coarse.items():
            result[:, at] = three[1 + np.sign(result[:, at] - three[1]).astype(int)]
        for start, end in self._encoder.category_spans:
            levels, counts = result[:, start:end], self._level_counts[start:end]
            levels[levels[:, counts < self._min_rows].any(1)] = np.arange(end - start) == counts.argmax()
        return torch.cat([torch.from_numpy(result).to(x), x[:, self._inputs :]], 1)

    def _stand_alone(self) -> Array:
        """Return a mask of the rows that some combination of the columns and the target singles out.

        Such a row has a leverage of 1, and each of a pair at least a half. The fewer rows there are beyond the number
        of columns, the nearer to 1 any row may come by chance.
        """
        medians = next(self._columns()).median(0).values
        gram, movers = reduce(
            lambda a, b: (a[0] + b[0], a[1] + b[1]), ((own.T @ own, (own != medians).sum(0)) for own in self._columns())
        )
        factor = torch.linalg.cholesky(gram + torch.diag(_RIDGE * gram.diagonal().clamp(min=1e-30)), upper=True)
        rare = (movers < self._min_rows) & self._is_linear  # such as a bin of a number
        rests, moves_rare = [], []
        for own in self._columns():
            rests.append(1 - torch.linalg.solve_triangular(factor, own, upper=True, left=False).square().sum(1))
            moves_rare.append((own[:, rare] != medians[rare]).any(1))
        rest = torch.cat(rests)
        return ((rest < min(0.55, float(rest.sum()) / 120) * rest.mean() - 1e-4) | torch.cat(moves_rare)).numpy()

    def _coarsen(self) -> Array:
        """Give the inputs that few rows of a group move just three values, and return the rows that move the target so.

        The rows on each side of the mode get their mean, so a group's sum tells only how many they are. Leaving those
        rows out would leave a column that is mostly 0 with no other value, and make all who have one unfamiliar.
        """
        inputs = np.flatnonzero(~self._counted.numpy())
        while (moved := self._alone_in_a_group(np.isin(inputs, list(self._coarse))))[:, : len(inputs)].any():
            columns = inputs[moved[:, : len(inputs)].any(0)]
            values = torch.cat([self._evened(x)[:, columns] for x in self._read()]).cpu()
            for at, own, mode in zip(columns.tolist(), values.T, values.mode(0).values, strict=True):
                low, high = (
                    side.mean() if len(side) >= self._min_rows else mode for side in (own[own < mode], own[own > mode])
                )
                self._coarse[at] = torch.stack([low, mode, high]).numpy()
        return np.asarray(moved.any(1))

    def _alone_in_a_group(self, safe: Array) -> Array:
        """Return a mask [N, columns] of the few values that move a number within a large class, level or other group.

        If nearly all men have 0 weeks of pregnancy, the sum over the men is the one other value. Only a column with two
        values makes groups whose sums a Gram matrix holds. The first columns that are `safe` are not looked at.
        """
        first = next(self._columns(bins=False))
        modes, (low, high) = first.mode(0).values, first.aminmax(dim=0)
        binary = ((first == low) | (first == high)).all(0)
        sparse = ~binary & ((first == modes).sum(0) >= 3 * self._min_rows)
        sparse[: len(safe)] &= ~torch.from_numpy(safe)
        result = np.zeros((len(self.places), len(sparse)), bool)
        if not sparse.any():
            return result

        def marks() -> Iterator[tuple[Tensor, Tensor]]:
            """Yield whether each row is in each group, and whether it moves each of those numbers."""
            for own in self._columns(bins=False):
                moves = own != modes
                yield torch.cat([moves[:, binary], ~moves[:, binary]], 1).float(), moves[:, sparse].float()

        counts = torch.as_tensor(sum(groups.T @ F.pad(moves, (0, 1), value=1) for groups, moves in marks()))
        few = ((counts[:, :-1] < self._min_rows) & (counts[:, -1:] >= 4 * self._min_rows)).float()
        result[:, sparse.numpy()] = torch.cat([(groups @ few) * moves > 0 for groups, moves in marks()]).numpy()
        return result

    def _columns(self, bins: bool = True) -> Iterator[Tensor]:
        """Yield, in batches, the class or the target, and the inputs that enter a second moment as they are."""
        encoder, done, classes = self._encoder, 0, self._classes.unique(return_inverse=True)[1]
        for read in self._read():
            own, x = slice(done, done := done + len(read)), self._evened(read)
            x = (encoder.expand(x) if bins and self._is_linear else encoder.winsorised(x)[:, : self._inputs]).cpu()
            parts = [
                x[:, ~F.pad(self._counted, (0, x.shape[1] - self._inputs))],
                F.one_hot(classes[own], int(classes.max()) + 1),
            ]
            parts += [self._targets[own, None]] * self._targets.is_floating_point()
            yield torch.cat([part.double() for part in parts], 1)

    def _read(self) -> Iterator[Tensor]:
        step = max(1, _BATCH // (self._encoder.module_shape[0] + self._sampler.network.schema.task.outputs))
        return (x for x, _ in self._encoded.batches(self.places, step))

    @cached_property
    def _counted(self) -> Tensor:
        return Projection.choose(self._inputs, self._encoder.category_spans, 0, False).is_counted(self._inputs)

    @cached_property
    def _bounds(self) -> Bounds:
        rows = len(self.places)
        x, _ = self._encoded.batch(self.places[sample_places(rows, sample_step(rows, self._inputs))])
        return Bounds.of(x[:, : self._inputs].cpu().numpy(), self._min_rows)

    @cached_property
    def _has_unusual(self) -> bool:
        """Whether some row has a rare level or an unusual number. In a large table, often none has."""
        if (
            self._is_level.any()
            and ((self._level_counts > 0) & (self._level_counts < self._min_rows))[self._is_level].any()
        ):
            return True
        ends = torch.cat([torch.stack(x[:, : self._inputs].aminmax(dim=0)) for x in self._read()]).cpu().numpy()
        return bool(self._bounds.is_unusual(ends)[:, ~self._is_level].any())

    @cached_property
    def _level_counts(self) -> Array:
        return np.asarray(sum(x[:, : self._inputs].sum(0).cpu().double() for x in self._read()))

    @cached_property
    def _is_level(self) -> Array:
        return np.isin(range(self._inputs), [at for span in self._encoder.category_spans for at in range(*span)])

    @cached_property
    def _example(self) -> tuple[Tensor, Tensor]:
        """Made-up input, and its features."""
        return (x := self._sampler.network.example(2)), self._sampler.with_features(x).features[0]

    @cached_property
    def _is_linear(self) -> bool:
        """Whether the features are the columns themselves, between which cutting some off would break a relation."""
        return bool(self._inputs) and self._example[1].equal(self._encoder.expand(self._example[0]))


def _cut_off(values: Tensor, min_rows: int) -> Tensor:
    """Cut each column's unusual values off, in place where they are float32."""
    if min_rows == 1 or not values.numel():
        return values
    values = values.float()
    if not (ranges := values.amax(0) - values.amin(0)).isfinite().all():
        return values
    # A row holds at most the squared range of a column's sum of squares. Where many hold that much, none is unusual.
    mean, step = values.mean(0), max(1, _CACHED // values.shape[1])
    few = sum((part - mean).square_().sum(0) for part in values.split(step)) < 4 * min_rows * ranges.square()
    if few.any():
        own = values[:, few].numpy()
        values[:, few] = torch.from_numpy(Bounds.of(own, min_rows).cut_off(own)).float()
    return values
