"""A free curve that, unlike an isotonic fit, makes no ties and never reaches 0 or 1."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from stream_calib.calibration import checks
from stream_calib.calibration.base import Fitted, KnotCalibrator, Stack
from stream_calib.calibration.knots import Curves
from stream_calib.calibration.logistic import DEFAULT_CLAMP, log_odds
from stream_calib.calibration.regression import fit_logistic, sigmoid
from stream_calib.calibration.sample import Sample
from stream_calib.columns import Floats, Ints

_MOST_PIECES = 16
_LEAST_RISE = 1e-3
"""Of each piece, on the log-odds. It keeps the order of the scores where the labels do not."""
_WIDEST_LOG_ODDS = 34
"""Beyond this, a probability rounds to 1."""


@dataclass(frozen=True)
class Spline(KnotCalibrator, Fitted):
    """Platt's method with a slope of its own between each pair of knots."""

    method = "spline"
    clamp: tuple[float, float] = DEFAULT_CLAMP

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(clamp=checks.clamp(self.clamp))
        for probability in self.probabilities:
            checks.rate("each of probabilities", probability)

    @property
    def free_parameters(self) -> int:
        return len(self.scores)

    @classmethod
    def stack(cls, calibrators: Sequence[Self]) -> Stack:
        curves = Curves([each._knots() for each in calibrators])
        from_zero, from_one = np.array([each.clamp for each in calibrators]).T

        def calibrate(index: Ints, scores: Floats) -> Floats:
            return sigmoid(curves(index, log_odds(scores, from_zero[index], from_one[index])))

        return calibrate

    def _knots(self) -> tuple[Floats, Floats]:
        heights = np.array(self.probabilities)
        return log_odds(np.array(self.scores), *self.clamp), np.log(heights) - np.log1p(-heights)

    @classmethod
    def fit(cls, sample: Sample) -> Self:
        knots = _knot_scores(sample)
        places, odds = log_odds(knots, *sample.clamp), log_odds(sample.scores, *sample.clamp)
        ramps = [np.interp(odds, piece, (0, 1)) for piece in pairwise(places)]
        rises, start = fit_logistic(sample, ramps, _LEAST_RISE)
        heights = np.cumsum([start, *rises]).clip(-_WIDEST_LOG_ODDS, _WIDEST_LOG_ODDS)
        return cls(tuple(knots.tolist()), tuple(sigmoid(heights).tolist()), sample.clamp)


def _knot_scores(sample: Sample) -> Floats:
    """0, 1 and quantiles between, of both classes alike, so that rare positives get their share.

    The pieces grow in number with the cube root of the rarer class, as an isotonic fit's steps do.
    """
    positives, negatives = sample.positives.sum(), sample.negatives.sum()
    pieces = int(np.clip(np.cbrt(min(positives, negatives)), 2, _MOST_PIECES))
    reached = np.cumsum(sample.positives / positives + sample.negatives / negatives) / 2
    inner = sample.scores[np.searchsorted(reached, np.arange(1, pieces) / pieces)]
    return np.union1d(inner[(inner > sample.scores[0]) & (inner < sample.scores[-1])], (0, 1))
