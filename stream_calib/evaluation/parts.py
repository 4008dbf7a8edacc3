"""Observed against expected within parts of the rows: periods of time, or a column's values."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stream_calib.columns import Floats, Ints, Texts
from stream_calib.errors import UsageError
from stream_calib.evaluation.drift import Interval, ratio_interval
from stream_calib.evaluation.grouping import codes, groups
from stream_calib.times import format_time

MOST_VALUES = 100
_MOST_PERIODS = 30
_HOUR, _DAY, _WEEK = 3_600_000, 86_400_000, 604_800_000
_A_MONDAY = 4 * _DAY


@dataclass(frozen=True)
class Part:
    name: str
    """A period's start, or a column's value."""
    observed: float
    expected: float
    interval: Interval | None = None
    """Of observed ÷ expected. A sum over entries has none."""

    @property
    def ratio(self) -> float | None:
        return self.observed / self.expected if self.expected > 1e-100 else None


class Split(NamedTuple):
    names: list[str]
    part: Ints
    """Each row's place among the names."""

    @classmethod
    def by_time(cls, event_time: Ints) -> "Split":
        """Into hours, days, weeks or several: the shortest of which there are few enough."""
        times, place = np.unique(event_time, return_inverse=True)
        for length in (_HOUR, _DAY, *(_WEEK * 2**power for power in range(16))):
            starts, period = np.unique(times - (times - _A_MONDAY) % length, return_inverse=True)
            if len(starts) <= _MOST_PERIODS:
                break
        has_hours = (starts % _DAY).any()
        names = [format_time(max(each, 0))[: 16 if has_hours else 10] for each in starts.tolist()]
        return cls(names, period[place])

    @classmethod
    def by_value(cls, name: str, column: Texts) -> "Split":
        values, place = np.unique(column, return_inverse=True)
        if len(values) > MOST_VALUES:
            raise UsageError(
                f"The column {name!r} has {len(values):,} values, and --by takes up to "
                f"{MOST_VALUES}. Name one with few, such as a region or a channel."
            )
        return cls([each.decode(errors="replace") for each in values.tolist()], place)

    def parts(
        self, rows: Ints, columns: tuple[Floats, Floats, Floats, Ints], intervals: int
    ) -> list[Part]:
        """`columns` are those of `ratio_interval`, for these rows. All `intervals` hold at once."""
        found = []
        for members in groups(part := self.part[rows]):
            predicted, labels, weights = (each[members] for each in columns[:3])
            found.append(
                Part(
                    self.names[part[members[0]]],
                    float(weights @ labels),
                    float(weights @ predicted),
                    ratio_interval(
                        predicted, labels, weights, codes(columns[3][members]), intervals
                    ),
                )
            )
        return found
