"""Statistics that need the network. Each takes its request's arguments, and gives a function of the worker."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from feduq.calibration import conformal
from feduq.calibration.mahalanobis import Distance, as_vectors, class_sums
from feduq.calibration.statuses import error_scores
from feduq.calibration.temperature import derivatives, logs, tempered
from feduq.federation.protocol import Statistic
from feduq.federation.sums import total
from feduq.models.network import Network
from feduq.models.objective import as_samples, mixture, output_curvature
from feduq.models.posterior import Posterior, Sampler
from feduq.models.weight_layout import State
from feduq.seeds import seeded, stream
from feduq.worker.encoded_rows import EncodedRows

_GRAM_ROWS = 2048  # for each product: with fewer, adding up the matrices costs more than making them

Measure = Callable[[str], Statistic]


def split(network: Network, pool: EncodedRows) -> Measure:
    """The rows that train, and by class the rows or groups that set the thresholds."""
    schema = network.schema

    def measure(worker: str) -> Statistic:
        rows = pool.independent[worker]
        counts = [len(rows)] if schema.regression else pool.targets(rows).bincount(minlength=schema.outputs).tolist()
        return {"training": len(pool.training[worker]), "thresholds": counts}

    return measure


def batch_norm(network: Network, pool: EncodedRows, states: State, share: float, seed: int) -> Measure:
    """For each state and BatchNorm layer, [3, channels]: the count, sum and sum of squares of its input."""
    module, layers = network.module, network.batch_norms.items()

    def note(sums: Tensor, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        x = inputs[0]
        variance, mean = (part.double() for part in torch.var_mean(x, [0, *range(2, x.ndim)], correction=0))
        sums += x.numel() // x.shape[1] * torch.stack([torch.ones_like(mean), mean, variance + mean**2])

    @torch.no_grad()
    def measure(worker: str) -> Statistic:
        rows = stream(seed, worker, "batch norm").permutation(pool.training[worker])
        rows = rows[: max(2, round(share * len(rows)))] if len(rows) > 1 else rows[:0]
        module.eval()
        result = {}
        for name, layer in layers:
            layer.train()
            result[name] = states.floats.new_zeros((len(states), 3, layer.num_features), dtype=torch.float64)
        for sample in range(len(states)):
            network.layout.write(module, states[sample])
            hooks = [m.register_forward_pre_hook(partial(note, result[name][sample])) for name, m in layers]
            with seeded(seed, worker, sample, device=network.device):
                for x, _ in pool.batches(rows, 128):
                    module(x)
            for hook in hooks:
                hook.remove()
        return result

    return measure


def feature_sums(network: Network, pool: EncodedRows, member: State) -> Measure:
    """What the distance is fitted from, over the training rows."""
    sampler, schema = Sampler(network, Posterior(member)), network.schema

    def parts(worker: str) -> Iterator[tuple[str, Statistic]]:
        rows = pool.training[worker]
        for start in range(0, len(rows), _GRAM_ROWS):
            places = rows[start : start + _GRAM_ROWS]
            batches = pool.batches(places, sampler.rows_at_once)
            vectors = torch.cat([as_vectors(sampler.with_features(x)[1], x, schema) for x, _ in batches])
            yield worker, class_sums(vectors, pool.targets(places), schema)

    return lambda worker: total(parts(worker))


def curvature(network: Network, pool: EncodedRows, member: State) -> Measure:
    """Laplace's Kronecker factors, over the training rows."""
    sampler = Sampler(network, Posterior(member))

    def parts(worker: str) -> Iterator[tuple[str, Statistic]]:
        for x, _ in pool.batches(pool.training[worker], sampler.rows_at_once):
            outputs, features = (part.cpu().double() for part in sampler.with_features(x))
            if len(network.head_entries) > 1:  # the bias is a weight whose input is 1
                features = nn.functional.pad(features, (0, 1), value=1.0)
            factors = {"inputs": features.T @ features, "outputs": output_curvature(outputs[0], network.schema)}
            yield worker, {"rows": len(x), **factors}

    return lambda worker: total(parts(worker))


def temperature(network: Network, pool: EncodedRows, posterior: Posterior) -> Measure:
    sampler, schema = Sampler(network, posterior), network.schema
    nothing = derivatives(torch.ones(0, schema.outputs, dtype=torch.float64), torch.zeros(0, dtype=torch.int64))

    def measure(worker: str) -> Statistic:
        batches = pool.batches(pool.temperature[worker], sampler.rows_at_once)
        parts = (derivatives(as_samples(sampler(x).cpu(), schema).mean(0), y.cpu()) for x, y in batches)
        return {"sums": sum(parts, nothing)}

    return measure


def scores(
    network: Network,
    pool: EncodedRows,
    posterior: Posterior,
    temperature: float,
    by_class: bool,
    distance: Distance,
) -> Measure:
    """Histograms of the conformal score and of the distance, over the rows that set the thresholds."""
    sampler, schema = Sampler(network, posterior), network.schema

    def both(x: Tensor, y: Tensor) -> Tensor:
        outputs, features = sampler.with_features(x)
        samples = as_samples(outputs.cpu(), schema)
        if schema.regression:
            score = error_scores(*mixture(samples), schema.target_mean + schema.target_std * y.double())
        else:
            score = conformal.label_scores(tempered(samples.mean(0), temperature)).gather(1, y[:, None])[:, 0]
        return torch.stack([score, logs(distance(as_vectors(features, x, schema)))])

    def measure(worker: str) -> Statistic:
        rows = pool.thresholds[worker]
        parts = [both(x, y.cpu()) for x, y in pool.batches(rows, sampler.rows_at_once)]
        score, distances = torch.cat([torch.zeros(2, 0, dtype=torch.float64), *parts], 1)
        groups = pool.targets(rows).cpu() if by_class else None
        return {"scores": conformal.histogram(score, groups), "distances": conformal.histogram(distances)}

    return measure


STATISTICS: dict[str, Callable[..., Measure]] = {
    "split": split,
    "batch_norm": batch_norm,
    "class_sums": feature_sums,
    "curvature": curvature,
    "temperature": temperature,
    "scores": scores,
}
