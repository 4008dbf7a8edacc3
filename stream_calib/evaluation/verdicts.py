"""One word on each model and segment, from its figures."""

from enum import StrEnum
from statistics import NormalDist

from stream_calib.evaluation.drift import FALSE_ALARM_RATE, Interval
from stream_calib.evaluation.figures import Figures

SLOPE_BAND = (0.8, 1.25)
LARGE_ERROR = 0.15
"""How far past the tolerance the interval may reach, in a verdict of `ON_TARGET`."""
TELLING_SLOPES = (0.5, 2)
"""The slope's interval must lie within these for `ON_TARGET`. Pure noise has a slope of 0."""
_WIDEST_TELLING_INTERVAL = 4
"""From its low end to its high end, as a factor."""


class Verdict(StrEnum):
    """Worst first."""

    DRIFT = "drift"
    DRIFT_IN_PART = "drift_in_part"
    WRONG_SLOPE = "wrong_slope"
    NOT_JUDGED = "not_judged"
    WATCH = "watch"
    TOO_FEW = "too_few_outcomes"
    ON_TARGET = "on_target"


def slope_interval(figures: Figures, intervals: int) -> Interval | None:
    if figures.slope is None or figures.slope_error is None:
        return None
    reach = NormalDist().inv_cdf(1 - FALSE_ALARM_RATE / (2 * intervals)) * figures.slope_error
    return Interval(figures.slope - reach, figures.slope + reach)


def verdict(
    figures: Figures, ratio: Interval, slope: Interval | None, tolerance: float, parts_off: bool
) -> Verdict:
    if ratio.outside(1 - tolerance, 1 + tolerance):
        return Verdict.DRIFT
    if parts_off:
        return Verdict.DRIFT_IN_PART
    if slope and slope.outside(*SLOPE_BAND):
        return Verdict.WRONG_SLOPE
    if figures.observed_over_expected is None or ratio.high > _WIDEST_TELLING_INTERVAL * ratio.low:
        return Verdict.TOO_FEW
    if abs(figures.observed_over_expected - 1) > tolerance:
        return Verdict.WATCH
    if not ratio.within(1 - tolerance - LARGE_ERROR, 1 + tolerance + LARGE_ERROR):
        return Verdict.TOO_FEW
    return Verdict.ON_TARGET if is_telling(slope) else Verdict.WATCH


def is_telling(slope: Interval | None) -> bool:
    return slope is not None and slope.within(*TELLING_SLOPES)
