"""Learning from the workers' sums what is usual in a log's windows, and its slow factors."""

from dataclasses import replace

import numpy as np

from feduq.data.rows import Array
from feduq.data.tables.recordings import PAUSE, long_step
from feduq.encoders.pace import Pace
from feduq.encoders.registry import AnyEncoder
from feduq.encoders.slow_factors import slow_factors
from feduq.encoders.table import TableEncoder
from feduq.encoders.window import WindowEncoder
from feduq.errors import listing, warn
from feduq.federation.protocol import Workers
from feduq.statistics.window_sums import STEP_EDGES, LogSums, WindowSums, count_edges, factor_columns

_RARE, _MOST_DEAD = 0.1, 0.4  # of `false_alarms`: for all limits together, and for windows with a dead sensor
_MARGIN = 1.25  # by which a rate may differ from all those of training
_PAIRS_FOR_A_NUMBER = 20
_MOST_STUCK = 0.2  # of `false_alarms`, for windows in which a sensor is stuck throughout
# A sensor is lively if in that share of the windows at most that share of its rows are gaps, and as few are repeats.
_LIVELY, _FEW = 0.7, 0.25
_SHORTEST_LIVELY = 4  # rows of a window; fewer may well be equal by chance


def learnt_from_windows(encoder: AnyEncoder, workers: Workers, time: str | None, alarms: float) -> AnyEncoder:
    """Return a log's encoder with its limits, its pace and its factors. `alarms` is the setting `false_alarms`."""
    if not isinstance(encoder, WindowEncoder):
        return encoder
    asked = replace(encoder, pace=Pace(time, False) if time else None)
    sums = workers.total(WindowSums(asked))
    usual = _usual(encoder, sums, alarms)
    # A scale is learnt from the rows that end a window, and the gaps may all lie between those.
    features = [replace(own, missing=own.missing or usual[own.name][0] > 0) for own in encoder.features]
    return replace(
        encoder,
        shape=(TableEncoder.with_features(features).shape[0], encoder.window),
        features=tuple(features),
        usual=usual,
        pace=_pace(sums, time, encoder.window) if time and sums.steps[1].any() else None,
        lively=_is_lively(asked, sums),
        factors=_factors(encoder, sums.products.numpy()),
    )


def admitting_windows(encoder: AnyEncoder, workers: Workers, alarms: float) -> AnyEncoder:
    """Return a finished model's encoder with limits that also admit the windows of the workers' logs."""
    if not isinstance(encoder, WindowEncoder):
        return encoder
    found = _usual(encoder, workers.total(WindowSums(encoder.without_bins())), alarms)
    before = {own.name: encoder.limits(own) for own in encoder.features}
    usual = {
        name: (max(gaps, found[name][0]), max(repeats, found[name][1])) for name, (gaps, repeats) in before.items()
    }
    whole = np.array([encoder.window, encoder.window - 1])
    if names := [f'"{name}"' for name in usual if ((before[name] < whole) & (usual[name] >= whole)).any()]:
        warn(f"In these rows, {listing(names)} is often empty or stuck for a whole window. The model now admits that.")
    return replace(encoder, usual=usual)


def _usual(encoder: WindowEncoder, sums: LogSums, alarms: float) -> dict[str, tuple[int, int]]:
    """Return each column's most gaps and repeats, well beyond those of nearly all windows.

    A column that is empty or stuck throughout a window is admitted only where that is common.
    """
    window, edges, counts = encoder.window, count_edges(encoder.window), sums.counts.numpy()
    shares = counts / np.maximum(1, counts.sum(2, keepdims=True))
    gaps, repeats = edges[(shares.cumsum(2) >= 1 - _RARE * alarms / len(counts)).argmax(2)].T
    gaps = np.minimum(2 * gaps + (shares[:, 0, 0] < 1), window - 1)
    gaps[_common(shares[:, 0, -1], _MOST_DEAD * alarms)] = window
    repeats = np.minimum((repeats + window - 1) // 2, max(0, window - 2))
    repeats[_common(shares[:, 1, -2], _MOST_STUCK * alarms)] = window - 1
    limits = zip(gaps.tolist(), repeats.tolist(), strict=True)
    return dict(zip((own.name for own in encoder.features), limits, strict=True))


def _common(shares: Array, most: float) -> Array:
    """Return the indices of the largest shares, without which the others add up to no more than `most`."""
    order = np.argsort(shares, kind="stable")
    return np.asarray(order[shares[order].cumsum() > most])


def _is_lively(encoder: WindowEncoder, sums: LogSums) -> bool:
    counts = sums.counts.numpy()[[*map(encoder.features.index, encoder.readings)]]
    few = counts[:, :, count_edges(encoder.window) <= _FEW * (encoder.window - 1)]
    return encoder.window >= _SHORTEST_LIVELY and bool((few.sum(2) >= _LIVELY * counts.sum(2)).all(1).any())


def _pace(sums: LogSums, time: str, window: int) -> Pace:
    (steps, rates, sharing), (numbers, dates, local, zoned, split) = sums.steps.numpy(), sums.kinds.tolist()

    def at(counts: Array, share: float) -> int:
        return int(np.searchsorted(counts.cumsum(), share * counts.sum()))

    def span(counts: Array, tail: float) -> tuple[float, float]:
        return float(STEP_EDGES[max(0, at(counts, tail) - 1)] / _MARGIN), float(
            STEP_EDGES[at(counts, 1 - tail)] * _MARGIN
        )

    middle = at(steps, 0.5)
    usual = float(STEP_EDGES[middle] * (float(sums.step_totals[middle]) / steps[middle] or 1))
    pause = float(PAUSE * STEP_EDGES[at(steps, long_step(window))])
    pace = Pace(time, dates > numbers, float(f"{usual:.4g}"), span(steps, 0.05), span(rates, 0.002), pause)
    pace = replace(pace, zoned=bool(zoned) if bool(zoned) != bool(local) else None, split=split > 0)
    return replace(pace, sharing=span(sharing, 0.05), shared=span(sharing, 0.002)) if sharing.any() else pace


def _factors(encoder: WindowEncoder, products: Array) -> tuple[tuple[float, ...], ...]:
    numbers, pairs = factor_columns(encoder), products[0, -1, -1]
    if not encoder.summarised or len(numbers) < 2 or pairs < _PAIRS_FOR_A_NUMBER * len(numbers):
        return ()
    (rows, steps), mean = products[:, :-1, :-1] / pairs, products[0, -1, :-1] / pairs
    found = slow_factors(rows - np.outer(mean, mean), steps)
    weights = np.zeros((len(found), len(encoder.sensors) + 1), np.float32)
    weights[:, [*map(encoder.sensors.index, numbers)]], weights[:, -1] = found, -found @ mean
    return tuple(map(tuple, weights.tolist()))
