"""The interval of observed ÷ expected, on which drift is judged."""

from typing import NamedTuple

import numpy as np

from stream_calib.columns import Floats, Ints

FALSE_ALARM_RATE = 0.05
"""For a whole run, shared among its models."""
_FEWEST_EXPECTED = 1e-100


class Interval(NamedTuple):
    low: float
    high: float

    def outside(self, low: float, high: float) -> bool:
        return self.high < low or self.low > high

    def within(self, low: float, high: float) -> bool:
        return low <= self.low and self.high <= high


def ratio_interval(
    predicted: Floats, labels: Floats, weights: Floats, customers: Ints, models: int = 1
) -> Interval:
    """Bound observed ÷ expected, so that all of `models` such intervals hold with 95%.

    This is the exact interval of a Poisson count, with the count first divided by its
    dispersion between customers. Unlike a normal interval, it also holds for a few positives.
    """
    from scipy.special import gammaincinv

    observed_by = np.bincount(customers, weights * labels)
    expected_by = np.bincount(customers, weights * predicted)
    observed, expected = observed_by.sum(), max(expected_by.sum(), _FEWEST_EXPECTED)
    variance = np.sum((observed_by - observed / expected * expected_by) ** 2)
    # A few positives say little of how they cluster. So one more customer is imagined, of
    # typical size, whose scores all came true together.
    size = np.bincount(customers, weights)
    typical = np.average(size, weights=expected_by if expected_by.any() else size)
    dispersion = (variance + typical**2) / (observed + typical)

    count, tail = observed / dispersion, FALSE_ALARM_RATE / (2 * models)
    low = gammaincinv(count, tail) if count else 0.0
    high = gammaincinv(count + 1, 1 - tail)
    return Interval(float(low * dispersion / expected), float(high * dispersion / expected))
