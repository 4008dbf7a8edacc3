"""What the readers yield: the good rows of one block of a file, beside its bad ones."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from stream_calib.columns import Bools, Columns, Floats
from stream_calib.events import Outcomes, Rejection, Revenue, Scores, Suppressions


@dataclass(frozen=True)
class Chunk:
    rejections: list[Rejection]
    progress: float
    """The share of the file read so far; 0 for a pipe."""
    original: Callable[[int], dict[str, Any]]
    """The row at an origin of this chunk, as the file had it, and under our column names too.
    A line that could not be split is given as `text`."""

    def __len__(self) -> int:
        """How many good rows it has."""
        return next(len(each) for each in vars(self).values() if isinstance(each, Columns))


@dataclass(frozen=True)
class ScoreChunk(Chunk):
    scores: Scores


@dataclass(frozen=True)
class JudgedChunk(ScoreChunk):
    """Scores that may come from calibrated output. Each array has a value per row of `scores`."""

    probability: Floats
    """NaN where the file has none."""
    threshold: Floats
    """On the calibrated scale, as in calibrated output. NaN where the file has none."""
    others: dict[str, NDArray[Any]]
    """The columns that were asked for, by their headings. All but `weight` are text."""


@dataclass(frozen=True)
class LabelledChunk(JudgedChunk):
    """Where the file has no such column, `customer_id` is empty and `event_time` is 0."""

    label: Bools
    weight: Floats


@dataclass(frozen=True)
class OutcomeChunk(Chunk):
    outcomes: Outcomes


@dataclass(frozen=True)
class RevenueChunk(Chunk):
    revenue: Revenue


@dataclass(frozen=True)
class SuppressionChunk(Chunk):
    suppressions: Suppressions
