"""What a campaign caused: the conversions of a segment's members, against those of its control."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stream_calib.columns import Bools, Columns, Ints, Texts, texts
from stream_calib.errors import StreamCalibError
from stream_calib.evaluation.bins import Z_95, wilson
from stream_calib.evaluation.drift import Interval
from stream_calib.evaluation.labels import followed_by_outcome
from stream_calib.events import Outcomes, Scores
from stream_calib.registry.entries import Segment, SegmentInput
from stream_calib.times import format_time

_Z_POWER = 0.8416212335729143
"""A lift counts as detectable where four campaigns in five would show it."""


@dataclass(frozen=True)
class FirstEntries(Columns):
    customer_id: Texts
    entered_at: Ints
    is_control: Bools


class Arm(NamedTuple):
    customers: int
    conversions: int

    @property
    def rate(self) -> float:
        return self.conversions / self.customers


@dataclass(frozen=True)
class Lift:
    members: int
    member_conversions: int
    member_rate: float
    control: int
    control_conversions: int
    control_rate: float
    difference: float
    difference_95: Interval
    ratio: float | None
    ratio_95: Interval | None
    """Both are None where nobody of the control converted."""
    incremental_conversions: float
    incremental_conversions_95: Interval
    smallest_detectable_difference: float
    smallest_detectable_ratio: float | None


def lift_of(members: Arm, control: Arm) -> Lift:
    """The intervals combine each arm's Wilson interval, and so hold for few conversions too.

    That is Newcombe's method (1998) for the difference, and Donner and Zou's (2012) for the ratio.
    """
    ours, theirs = members.rate, control.rate
    (our_low, our_high), (their_low, their_high) = (
        wilson(a.rate, a.customers) for a in (members, control)
    )
    difference = ours - theirs
    low = difference - math.hypot(ours - our_low, their_high - theirs)
    high = difference + math.hypot(our_high - ours, theirs - their_low)
    ratio_95 = None
    if theirs and ours:
        down = math.hypot(math.log(ours / our_low), math.log(their_high / theirs))
        up = math.hypot(math.log(our_high / ours), math.log(theirs / their_low))
        ratio_95 = Interval(ours / theirs / math.exp(down), ours / theirs * math.exp(up))
    elif theirs:
        ratio_95 = Interval(0, our_high / their_low)
    # One conversion more and one less keep a campaign with none from seeming certain.
    pooled = (members.conversions + control.conversions + 1) / (
        members.customers + control.customers + 2
    )
    error = math.sqrt(pooled * (1 - pooled) * (1 / members.customers + 1 / control.customers))
    detectable = (Z_95 + _Z_POWER) * error
    return Lift(
        *(*members, ours),
        *(*control, theirs),
        difference=difference,
        difference_95=Interval(low, high),
        ratio=ours / theirs if theirs else None,
        ratio_95=ratio_95,
        incremental_conversions=difference * members.customers,
        incremental_conversions_95=Interval(low * members.customers, high * members.customers),
        smallest_detectable_difference=detectable,
        smallest_detectable_ratio=1 + detectable / theirs if theirs else None,
    )


def measure_lift(
    entries: FirstEntries, segment: Segment, outcomes: Outcomes | None, window: int, until: int
) -> Lift:
    """Of those whose window from their first entry has closed, whether or not they stayed."""
    closed = entries.take(entries.entered_at <= until - window)
    if closed.is_control.all() or not closed.is_control.any():
        lacking = "member" if closed.is_control.all() else "customer of the control group"
        raise StreamCalibError(
            f"No {lacking} has a closed window: the outcomes reach {format_time(until)}. Wait for "
            "more or, if they are complete up to a later time, name it with --until."
        )
    converted = np.zeros(len(closed), dtype=np.bool_)
    if outcomes:
        happened = [
            _followed(closed, each, outcomes, window) for each in counted_inputs(segment, outcomes)
        ]
        converted = (np.all if segment.raw_combine == "product" else np.any)(happened, axis=0)
    arms = (converted[closed.is_control == is_control] for is_control in (False, True))
    return lift_of(*(Arm(len(each), int(each.sum())) for each in arms))


def counted_inputs(segment: Segment, outcomes: Outcomes) -> Sequence[SegmentInput]:
    """Those that the outcomes speak of. A negated one says whom to pick, and not what they buy."""

    def is_spoken_of(each: SegmentInput) -> bool:
        model, target = texts([each.model, each.target or ""])
        return bool(
            (np.isin(outcomes.model, (b"", model)) & np.isin(outcomes.target, (b"", target))).any()
        )

    wanted = [each for each in segment.inputs if not each.negate] or segment.inputs
    if not (counted := list(filter(is_spoken_of, wanted))):
        raise StreamCalibError(
            f"No outcome has the model and the target of an input of {segment.label}. "
            "Spell them exactly alike, or leave them out, so that every outcome counts."
        )
    return counted


def _followed(entries: FirstEntries, each: SegmentInput, outcomes: Outcomes, window: int) -> Bools:
    count = len(entries)
    model, target = (texts([name]).repeat(count) for name in (each.model, each.target or ""))
    none = np.zeros(count, dtype=np.int64)
    scores = Scores(
        none, entries.customer_id, model, model, target, np.zeros(count), entries.entered_at, none
    )
    return followed_by_outcome(scores, outcomes, window)
