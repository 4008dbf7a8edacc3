"""The tables behind a reliability curve and a histogram."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from stream_calib.calibration.sample import sum_of_squares
from stream_calib.columns import Floats, Ints

BINS = 10
Z_95 = 1.959963984540054
LOWEST_DRAWN = 1e-6
_BARS = 25


@dataclass(frozen=True)
class Bin:
    start: float
    end: float
    rows: int
    weight: float
    predicted: float
    observed: float
    low: float
    high: float
    """With `low`, the 95% Wilson interval of `observed`, allowing for repeated customers."""


@dataclass(frozen=True)
class Histogram:
    edges: list[float]
    shares: list[float]


def equal_width_bins(
    predicted: Floats, labels: Floats, weights: Floats, customers: Ints | None = None
) -> list[Bin]:
    """The classic ten, from 0 to 1. Empty ones are left out."""
    place = np.minimum(predicted * BINS, BINS - 1).astype(np.int64)
    return [
        replace(each, start=number / BINS, end=(number + 1) / BINS)
        for number, each in _bins(place, predicted, labels, weights, customers)
    ]


def equal_count_bins(
    predicted: Floats, labels: Floats, weights: Floats, customers: Ints | None = None
) -> list[Bin]:
    """Up to ten of about equal weight. Equal scores share a bin, so ties make fewer."""
    distinct = np.unique(predicted, return_inverse=True)[1]
    weight = np.bincount(distinct, weights)
    middle = (np.cumsum(weight) - weight / 2) / weight.sum()
    place = np.minimum(middle * BINS, BINS - 1).astype(np.int64)[distinct]
    return [each for _, each in _bins(place, predicted, labels, weights, customers)]


def histogram(predicted: Floats, weights: Floats, *, log: bool) -> Histogram:
    """The bars span the middle 99% of the scores, and the outer two take what lies beyond."""
    low, high = np.maximum(np.quantile(predicted, [0.005, 0.995]), LOWEST_DRAWN)
    if log:
        high = min(max(high, 2 * low), 1)
        edges = np.geomspace(min(low, high / 2), high, _BARS + 1)
    else:
        edges = np.linspace(0, high, _BARS + 1)
    weight = np.histogram(np.clip(predicted, edges[0], edges[-1]), edges, weights=weights)[0]
    return Histogram(edges.tolist(), (weight / weights.sum()).tolist())


def wilson(share: float, rows: float) -> tuple[float, float]:
    pull = Z_95**2 / rows
    middle = (share + pull / 2) / (1 + pull)
    reach = float(np.sqrt(share * (1 - share) * pull + pull**2 / 4)) / (1 + pull)
    return min(max(middle - reach, 0.0), share), max(min(middle + reach, 1.0), share)


def _bins(
    place: Ints, predicted: Floats, labels: Floats, weights: Floats, customers: Ints | None
) -> Iterator[tuple[int, Bin]]:
    for number in np.flatnonzero(np.bincount(place)).tolist():
        rows = np.flatnonzero(place == number)
        own = None if customers is None else customers[rows]
        yield number, _bin(predicted[rows], labels[rows], weights[rows], own)


def _bin(predicted: Floats, labels: Floats, weights: Floats, customers: Ints | None) -> Bin:
    shares = weights / weights.sum()
    observed = float(np.average(labels, weights=weights))
    # The rows count as the number of plain, independent ones that would give the same variance.
    if 0 < observed < 1:
        rows = observed * (1 - observed) / sum_of_squares(shares * (labels - observed), customers)
    else:
        rows = 1 / sum_of_squares(shares, customers)
    return Bin(
        float(predicted.min()),
        float(predicted.max()),
        len(labels),
        float(weights.sum()),
        float(np.average(predicted, weights=weights)),
        observed,
        *wilson(observed, rows),
    )
