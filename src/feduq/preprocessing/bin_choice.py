"""Keeping, of a large table's many narrow bins, the edges at which the target bends or jumps.

Each bin costs a row of the first layer's weights, and one that holds no effect only learns noise. The edges are chosen
by forward selection on each column's mean targets, as the knots of an additive spline are (Friedman 1991).
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from feduq.data.rows import Array
from feduq.encoders.feature import Feature
from feduq.encoders.table import TableEncoder
from feduq.federation.protocol import Workers
from feduq.statistics.bin_sums import BinSums
from feduq.tasks.registry import AnyTask

_CHANCE = 14.0  # variances of the target. Among a column's candidates, chance seldom explains that much.
_MOST_TERMS, _TERMS_IN_ALL = 32, 256
_EVEN_BINS, _MOST_EVEN_COLUMNS = 8, 24  # among more columns, such bins learn more noise than they find


def with_chosen_bins(encoder: TableEncoder, task: AnyTask, workers: Workers) -> TableEncoder:
    """Return the encoder with those edges that its bins need to follow the target, and in a narrow table a few more."""
    numbers = [own for feature in encoder.features if feature.kind != "category" for own in (feature, *feature.parts)]
    if not (width := max((len(own.edges) for own in numbers), default=0)):
        return encoder
    edges = torch.tensor(
        [np.pad(own.edges or (0.0,), (0, width), "edge")[:width].tolist() for own in numbers], dtype=torch.float64
    )
    found = workers.total(BinSums(edges, encoder, task))
    rows, sums = found.rows.numpy(), found.sums.numpy()
    shares = sums.sum((0, 1)) / max(1, rows.sum())
    variance = 1.0 if len(shares) == 1 else float(shares @ (1 - shares))  # a quantity is standardised
    terms = [
        (gain, at, kept)
        for at, own in enumerate(numbers)
        for gain, kept in _terms(np.array(own.edges), rows[at], sums[at], _CHANCE * variance)
    ]
    chosen = [_even_edges(own.edges if len(numbers) <= _MOST_EVEN_COLUMNS else ()) for own in numbers]
    for _, at, kept in sorted(terms, reverse=True)[:_TERMS_IN_ALL]:
        chosen[at] |= {numbers[at].edges[0], *kept, numbers[at].edges[-1]}
    of_number = {own: tuple(sorted(kept)) for own, kept in zip(numbers, chosen, strict=True)}

    def thinned(own: Feature) -> Feature:
        return replace(own, edges=of_number.get(own, ()), parts=tuple(map(thinned, own.parts)))

    return encoder.with_revised([*map(thinned, encoder.features)])


def _even_edges(edges: tuple[float, ...]) -> set[float]:
    """Return a few edges for an effect that a column has only together with another, which its means do not show."""
    return {edges[round(at * (len(edges) - 1) / _EVEN_BINS)] for at in range(_EVEN_BINS + 1) if edges}


def _terms(edges: Array, rows: Array, sums: Array, least: float) -> Iterator[tuple[float, tuple[float, ...]]]:
    """Yield the terms that one column's mean targets need: the squared error that each saves, and its edges.

    A term is a bend at an edge, or a jump across a bin. None counts for more than one that was taken before it.
    """
    if not len(edges):
        return
    # The rows beyond the outer edges are a bin on either side, in which every term is flat.
    rows, sums = (np.add.reduceat(own, np.arange(len(edges) + 1)) for own in (rows, sums))
    middles, roots = np.concatenate([edges[:1], (edges[:-1] + edges[1:]) / 2, edges[-1:]]), np.sqrt(rows)[:, None]
    rises = (middles[:, None] - edges[:-1]).clip(min=0)
    basis = roots * np.hstack([rises / (edges[-1] - edges[:-1]), (rises / np.diff(edges)).clip(max=1)])
    left, sizes, count = sums / roots.clip(min=1), np.square(basis).sum(0), len(edges) - 1
    direction, gain = roots[:, 0] / max(1.0, np.linalg.norm(roots)), np.inf
    for _ in range(_MOST_TERMS):
        basis -= np.outer(direction, direction @ basis)
        lengths = np.einsum("ij,ij->j", basis, basis)
        gains = np.square(basis.T @ left).sum(1) / np.where(lengths > 1e-9 * sizes, lengths, np.inf)
        if gains[best := int(gains.argmax())] <= least:
            return
        direction, gain = basis[:, best] / np.sqrt(lengths[best]), min(gain, float(gains[best]))
        yield gain, tuple(edges[best % count : best % count + 1 + best // count].tolist())
