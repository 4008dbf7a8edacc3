"""What a worker knows of itself. Its threads write here; metrics, health and the page read."""

import logging
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from prometheus_client import CollectorRegistry, Histogram

from stream_calib.broker.cluster import Offsets
from stream_calib.columns import Floats, Ints
from stream_calib.engine.series import Series
from stream_calib.engine.store.index import TextIndex
from stream_calib.engine.store.scores import FIRST_SCORED
from stream_calib.engine.summaries import Totals
from stream_calib.registry.versions import Version, version_order
from stream_calib.times import Clock
from stream_calib.topics.audit import EmptySource, TopicFault
from stream_calib.topics.lag import Positions

_log = logging.getLogger(__name__)
_LOG_PAUSE = 10_000
"""Each kind of problem is logged at most this often, in milliseconds."""
FLOOD_WINDOW_SECONDS = 60
MAX_MODEL_LABELS = 200
MAX_SEGMENT_LABELS = 200
_SHORT_OF_MEMORY_FROM = 0.85
MEMORY_REMEDIES = (
    "Add workers, give each more memory and raise join.max_memory, or set join.state_dir to keep "
    "the state on disk. To hold fewer scores, set join.retention or retire model versions."
)


class Problem(NamedTuple):
    at: int
    text: str


class PartitionStats(NamedTuple):
    phase: str
    """`restoring`, `sweeping` or `live`."""
    share_done: float
    scores: int
    bytes: int


class MemoryUse(NamedTuple):
    used: int
    limit: int
    has_state_dir: bool

    @property
    def is_short(self) -> bool:
        return self.used > _SHORT_OF_MEMORY_FROM * self.limit

    def __str__(self) -> str:
        used, limit = (f"{each / 2**20:,.0f} MiB" for each in (self.used, self.limit))
        remedies = "Give it more memory." if self.has_state_dir else MEMORY_REMEDIES
        return f"The worker uses {used} of memory, and join.max_memory is {limit}. {remedies}"


class ModelStats(NamedTuple):
    model: str
    model_version: str
    scores: int
    raw_sum: float
    probability_sum: float

    @property
    def mean_raw(self) -> float:
        return self.raw_sum / self.scores

    @property
    def mean_probability(self) -> float:
        return self.probability_sum / self.scores


@dataclass
class StageStats:
    transaction_seconds: Histogram
    stepped_at: int | None = None
    failing_since: int | None = None
    failure: str = ""
    has_joined: bool = False
    last_joined_at: int | None = None
    offsets: Offsets = field(default_factory=dict)
    retries: int = 0
    step_seconds: float = 0
    """Of the last step, without its poll."""


class ScoreTotals:
    """Sums by model version. The first to be seen keep their names, and later ones share one."""

    def __init__(self) -> None:
        self._columns: dict[tuple[str, str], int] = {}
        self._sums = np.zeros((3, MAX_MODEL_LABELS + 1))
        self._index: TextIndex | None = None
        self._column_of_series = np.zeros(FIRST_SCORED, dtype=np.int64)

    def add(self, index: TextIndex, series: Ints, raw: Floats, probability: Floats) -> None:
        known = self._column_of_series[: None if index is self._index else FIRST_SCORED]
        if len(known) < len(index):
            names = index.texts(np.arange(len(known), len(index))).tolist()
            known = np.append(known, [self._column(Series.parse(name)) for name in names])
        self._index, self._column_of_series = index, known
        column, size = known.take(series), self._sums.shape[1]
        self._sums = self._sums + [np.bincount(column, by, size) for by in (None, raw, probability)]

    def by_model(self) -> list[ModelStats]:
        totals = {key: self._sums[:, column] for key, column in self._columns.copy().items()}
        stats = [
            ModelStats(*key, int(count), float(raw), float(probability))
            for key, (count, raw, probability) in totals.items()
            if count
        ]
        return sorted(stats, key=lambda each: (each.model, version_order(each.model_version)))

    def _column(self, series: Series) -> int:
        key = series.model, series.model_version
        if key not in self._columns and len(self._columns) >= MAX_MODEL_LABELS:
            key = "(other)", ""
        return self._columns.setdefault(key, len(self._columns))


class WorkerStats:
    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.started_at = clock()
        self.collectors = CollectorRegistry()
        seconds = Histogram(
            "stream_calib_transaction_seconds",
            "From the start of a transaction to its commit.",
            ["stage"],
            registry=self.collectors,
        )
        self.stages = {name: StageStats(seconds.labels(name)) for name in ("calibrate", "join")}
        self.version = Version(0)
        self.registry_fault: str | None = None
        self.kafka_fault: Problem | None = None
        """Since when the worker's questions to the cluster fail, and why."""
        self.empty_sources: list[EmptySource] = []
        self.topic_faults: list[TopicFault] = []
        self.read: Counter[str] = Counter()
        self.skipped: Counter[tuple[str, str]] = Counter()
        self.written: Counter[str] = Counter()
        self.dead_letters: Counter[str] = Counter()
        self.rejected_opt_outs = 0
        self.scores = ScoreTotals()
        self.withdrawals = 0
        self.tie_losses = 0
        self.event_age_seconds: float | None = None
        self.partitions: dict[int, PartitionStats] = {}
        self.segment_totals: tuple[Version, list[Totals]] = Version(0), []
        """Those of the whole installation, by partition."""
        self.memory: MemoryUse | None = None
        self.lag: Offsets = {}
        self.behind_on_opt_outs: list[int] = []
        """The join partitions in which nobody may enter a segment."""
        self.stalls: Positions = {}
        """Of its own partitions that have unread records."""
        self.problems: deque[Problem] = deque(maxlen=20)
        self._logged_at: dict[str, int] = {}
        self._unlogged: Counter[str] = Counter()
        self._by_second: dict[int, tuple[int, int]] = {}

    @property
    def total_lag(self) -> int | None:
        """None while a part of it is unknown."""
        stages, lag = self.stages.values(), self.lag
        is_known = all(each.has_joined and each.offsets.keys() <= lag.keys() for each in stages)
        return sum(lag.values()) if is_known else None

    @property
    def still_empty(self) -> list[EmptySource]:
        """Without those that this worker has read since it last looked."""
        return [each for each in self.empty_sources if not self.read[each.topic]]

    def problem(self, kind: str, text: str, count: int = 1) -> None:
        now = self.clock()
        self._unlogged[kind] += count
        if now - self._logged_at.get(kind, -_LOG_PAUSE) >= _LOG_PAUSE:
            more = self._unlogged.pop(kind, 1) - 1
            text += f" (and {more:,} more of this kind)" if more else ""
            self._logged_at[kind] = now
            self.problems.append(Problem(now, text))
            _log.warning("%s", text)

    def count_input(self, records: int, dead_letters: int) -> None:
        second = self.clock() // 1000
        recent = self._recent(second)
        read, dead = recent.get(second, (0, 0))
        self._by_second = recent | {second: (read + records, dead + dead_letters)}

    def recent_input(self) -> tuple[int, int]:
        """How many records were read within the flood window, and how many were dead letters."""
        return _summed(self._recent(self.clock() // 1000))

    def latest_input(self) -> tuple[int, int]:
        """The same for the last such window in which there was any input."""
        return _summed(self._by_second)

    def _recent(self, second: int) -> dict[int, tuple[int, int]]:
        oldest = second - FLOOD_WINDOW_SECONDS
        return {at: counts for at, counts in self._by_second.items() if at > oldest}


def _summed(by_second: dict[int, tuple[int, int]]) -> tuple[int, int]:
    return sum(read for read, _ in by_second.values()), sum(dead for _, dead in by_second.values())
