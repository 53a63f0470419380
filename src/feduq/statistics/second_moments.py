"""Sums of a network's features and of their products: for `distance`, `one-round`, `laplace` and BatchNorm."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from feduq.calibration.detector import Detector
from feduq.calibration.mahalanobis import fit_distance, fit_layer_distance
from feduq.calibration.projection import Projection, packed, symmetric
from feduq.data.holdout import TRAINING
from feduq.federation.queries import Statistic, WorkerData, add
from feduq.models.network import Network
from feduq.models.posterior import Posterior, Sampler
from feduq.models.weight_layout import State
from feduq.seeds import seeded, stream
from feduq.statistics.common_rows import CommonRows

_GRAM_ROWS = 8192  # for each product, which holds them in float64
_FARTHEST = 10.0  # standard deviations of a numeric target, so that a wild one cannot decide a fit by least squares


@dataclass(frozen=True)
class ClassSums:
    """The row count and the vector sum of each class, and the Gram matrix of all vectors.

    The sums are in float64, since a covariance is the small difference of two of them.
    """

    counts: Tensor  # [classes]; a task without classes has one
    sums: Tensor  # [classes, D]
    gram: Tensor  # its diagonal blocks, `packed`
    level_counts: Tensor  # [levels] of the columns that are counted

    @staticmethod
    def of(vectors: Tensor, classes: Tensor, count: int, blocks: list[int], levels: Tensor) -> "ClassSums":
        """Sum vectors [N, D] of that many classes. `blocks` are the sizes of the Gram matrix's diagonal blocks."""
        sums = vectors.new_zeros(count, vectors.shape[1]).index_add_(0, classes, vectors)
        gram = packed(part.T @ part for part in vectors.split(blocks, 1))
        return ClassSums(classes.bincount(minlength=count), sums, gram, levels)


@dataclass(frozen=True)
class HeadSums(Statistic[ClassSums]):
    """Sums the features as the last layer gets them. In regression, the encoded target is one more entry at the end."""

    row_set, pooled = TRAINING, True

    member: Posterior  # of one member

    def zero(self, network: Network) -> ClassSums:
        return self._of(network, _no_features(network, self.member), torch.zeros(0), torch.zeros(0, dtype=torch.int64))

    def compute(self, worker: WorkerData) -> ClassSums:
        network, rows = worker.get_network(), CommonRows.of(worker, worker.sampler(self.member), small_classes=False)
        parts = (
            self._of(network, *part)
            for own in rows.blocks()
            for part in zip(
                *(whole.split(_GRAM_ROWS) for whole in (own.features, own.targets, own.classes)), strict=True
            )
        )
        return reduce(add, parts, worker.zero(self))

    def _of(self, network: Network, features: Tensor, targets: Tensor, classes: Tensor) -> ClassSums:
        vectors, count = features.double(), network.schema.task.conformal_groups
        if network.schema.task.target_dtype.is_floating_point:
            vectors = torch.column_stack([vectors, targets.double().clamp(-_FARTHEST, _FARTHEST)])
        return ClassSums.of(vectors, classes, count, [vectors.shape[1]], classes[:0])


@dataclass(frozen=True)
class FeatureSums(Statistic[ClassSums]):
    """Sums the vectors that distances are taken on. The features, the inputs and each inner layer are a block each.

    The last class stands for all those that have too few rows.
    """

    row_set, pooled = TRAINING, True

    member: Posterior  # of one member
    projection: Projection

    def zero(self, network: Network) -> ClassSums:
        x, nothing = network.example(2)[:0].cpu(), torch.zeros(0, dtype=torch.int64)
        layers = torch.zeros(0, sum(self._layer_widths(network)), dtype=torch.float64)
        return self._of(network, _no_features(network, self.member), layers, x, x, nothing, torch.zeros(()))

    def compute(self, worker: WorkerData) -> ClassSums:
        return self.of_rows(worker, CommonRows.of(worker, worker.sampler(self.member)))

    def of_rows(self, worker: WorkerData, rows: CommonRows) -> ClassSums:
        """Return the sums over those rows."""
        network, total, (shift, squares) = worker.get_network(), worker.zero(self), rows.lost_moments()
        for own in rows.blocks(self.projection.layers):
            split = (whole.split(_GRAM_ROWS) for whole in (own.features, own.layers, own.x, own.read, own.classes))
            for features, layers, x, read, classes in zip(*split, strict=True):
                total = add(total, self._of(network, features, layers, x, read, classes, shift))
        if not squares.any():
            return total
        features = squares.new_zeros(1, self._blocks(network, total.sums.shape[1])[0])
        diagonal = self.projection.vectors(features, squares[None], len(squares))
        lost = packed(map(torch.diag, diagonal[0].split(self._blocks(network, diagonal.shape[1]))))
        return replace(total, gram=total.gram + lost)

    def detector(self, network: Network, totals: Sequence[ClassSums], relative: bool = False) -> Detector:
        """Fit the distances from the sum of the replies for each member."""
        inputs, members = network.schema.encoder.distance_inputs, []
        for total in totals:
            blocks = self._blocks(network, total.sums.shape[1])
            gram, ends = symmetric(total.gram, blocks), [0, *accumulate(blocks)]
            (sums, last), *inner = ((total.sums[:, a:b], gram[a:b, a:b]) for a, b in pairwise([0, *ends[2:]]))
            distance = fit_distance(total.counts, sums, last, inputs, relative, self.projection, total.level_counts)
            pairs = zip(inner, network.inner_layers if inner else (), strict=True)
            members.append([distance, *(fit_layer_distance(total.counts, *own, at.is_flat) for own, at in pairs)])
        distances, *layers = zip(*members, strict=True)
        return Detector(distances, tuple(layers))

    def _of(
        self,
        network: Network,
        features: Tensor,
        layers: Tensor,
        x: Tensor,
        read: Tensor,
        classes: Tensor,
        shift: Tensor,
    ) -> ClassSums:
        encoder, count = network.schema.encoder, network.schema.task.conformal_groups + 1
        inputs = encoder.distance_inputs
        vectors = self.projection.vectors(features, encoder.winsorised(x) + shift if inputs else x, inputs)
        vectors = torch.cat([vectors, layers], 1)
        blocks = self._blocks(network, vectors.shape[1])
        return ClassSums.of(vectors, classes, count, blocks, self.projection.level_counts(read))

    def _blocks(self, network: Network, width: int) -> list[int]:
        entries = self.projection.input_entries(network.schema.encoder.distance_inputs)
        layers = self._layer_widths(network)
        return [width - entries - sum(layers), entries, *layers]

    def _layer_widths(self, network: Network) -> list[int]:
        return [own.width for own in network.inner_layers] if self.projection.layers else []


@dataclass(frozen=True)
class FoldSums(Statistic[dict[str, ClassSums]]):
    """Sums what `FeatureSums` does for each member without its fold, by its number.

    Two of these sums differ by folds, so each fold is evened out by itself.
    """

    row_set, pooled = TRAINING, True

    posterior: Posterior
    projection: Projection

    @property
    def first(self) -> FeatureSums:
        return FeatureSums(Posterior(self.posterior.members[:1]), self.projection)

    def zero(self, network: Network) -> dict[str, ClassSums]:
        return dict.fromkeys(map(str, range(len(self.posterior.folds))), self.first.zero(network))

    def compute(self, worker: WorkerData) -> dict[str, ClassSums]:
        samplers, done = list(map(worker.sampler, self.posterior.folds)), 0
        totals = dict.fromkeys(map(str, range(len(samplers))), worker.zero(self.first))
        # The largest comes last, and makes up for too few rows that the others have left out.
        for number, own in sorted(enumerate(worker.folds(len(samplers))), key=lambda pair: len(pair[1].all_places)):
            rows = CommonRows.of(own, samplers[0], elsewhere=done)
            done += len(rows.places)
            for member, sampler in enumerate(samplers if len(rows.places) else ()):
                if member != number:
                    totals[str(member)] = add(totals[str(member)], self.first.of_rows(own, rows.under(sampler)))
        return totals


def projection_for(network: Network, layers: bool = False) -> Projection:
    """Return the projection that a new model with this network gets. With `layers` it reads any inner ones."""
    encoder, weights = network.schema.encoder, network.layout.trainable
    backbone, layers = encoder.pretrained is not None, layers and bool(network.inner_layers)
    return Projection.choose(encoder.distance_inputs, encoder.category_spans, weights, backbone, layers)


def _no_features(network: Network, member: Posterior) -> Tensor:
    """Return the features of no rows, [0, D]."""
    return Sampler(network, member).with_features(network.example(2)).features[0, :0].cpu()


@dataclass(frozen=True)
class KroneckerFactors:
    """The two factors of the last layer's curvature, each a square matrix that is summed over `rows` rows."""

    rows: int
    inputs: Tensor  # Σ φφᵀ over the layer's inputs φ
    outputs: Tensor  # Σ ∂²loss/∂outputs²


@dataclass(frozen=True)
class Curvature(Statistic[KroneckerFactors]):
    """Sums the Kronecker factors of one member's last layer over the training rows."""

    row_set, pooled = TRAINING, True

    member: Posterior  # of one member

    def zero(self, network: Network) -> KroneckerFactors:
        outputs, inputs = network.head_entries[0].shape
        inputs += len(network.head_entries) - 1
        return KroneckerFactors(0, *(torch.zeros(side, side, dtype=torch.float64) for side in (inputs, outputs)))

    def compute(self, worker: WorkerData) -> KroneckerFactors:
        network, total = worker.get_network(), worker.zero(self)
        for block in CommonRows.of(worker, worker.sampler(self.member)).blocks():
            features = F.pad(block.features.double(), (0, len(network.head_entries) - 1), value=1.0)  # a bias's input
            fisher = network.schema.task.fisher_information(block.outputs.double())
            total = add(total, KroneckerFactors(len(features), features.T @ features, fisher))
        return total


@dataclass(frozen=True)
class BatchNormSums(Statistic[dict[str, Tensor]]):
    """Sums the input of each BatchNorm layer under each of several sets of weights.

    The reply holds, for each layer, the count, the sum and the sum of squares: [states, 3, channels].

    As in training, a layer normalises by its own batch. So the input of later layers depends a little on which rows
    share a batch, and only the sums of the first layer are the same for every split of the rows.
    """

    row_set = TRAINING

    states: State
    share: float  # of the rows, drawn at random
    seed: int

    def zero(self, network: Network) -> dict[str, Tensor]:
        layers, count = network.batch_norms.items(), len(self.states)
        return {name: torch.zeros(count, 3, layer.num_features, dtype=torch.float64) for name, layer in layers}

    @torch.no_grad()
    def compute(self, worker: WorkerData) -> dict[str, Tensor]:
        network, places = worker.get_network(), stream(self.seed, worker.name, "batch norm").permutation(worker.places)
        places = places[: max(2, worker.min_rows, round(self.share * len(places)))]
        result, layers = self.zero(network), network.batch_norms
        network.module.eval()
        for layer in layers.values():
            layer.train(len(places) > 1)  # one row cannot be normalised by itself
        for sample in range(len(self.states)):
            network.layout.write(network.module, self.states[sample])
            with ExitStack() as hooks, seeded(self.seed, worker.name, sample, device=network.device):
                for name, layer in layers.items():
                    hooks.enter_context(layer.register_forward_pre_hook(partial(_accumulate, result[name][sample])))
                for x, _ in worker.get_encoded().batches(places, 128):
                    network.module(x)
        return result


def _accumulate(sums: Tensor, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    x = inputs[0]
    variance, mean = (part.cpu().double() for part in torch.var_mean(x, [0, *range(2, x.ndim)], correction=0))
    sums += x.numel() // x.shape[1] * torch.stack([torch.ones_like(mean), mean, variance + mean**2])
