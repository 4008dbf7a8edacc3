"""Decides when a partition counts its segments' totals, and which records of them it sends."""

from collections.abc import Iterator

from stream_calib.events import NEVER
from stream_calib.segments.partition import Partition
from stream_calib.segments.totals import count_totals
from stream_calib.topics.rank_summaries import totals_records
from stream_calib.topics.transactions import ProducerRecord
from stream_calib.worker.runtime.context import Context

_ROWS_PER_MILLISECOND = 1000
"""Counting is a scan. At this pace, it takes about 1% of the installation's time."""
_SEGMENTS_PER_MILLISECOND = 20
"""At this pace, all partitions together send about 1 MB a second at most."""


class TotalsPoster:
    def __init__(self, context: Context, number: int) -> None:
        self._context, self._number = context, number
        self._is_stale = True
        self._next_at = 0
        self._healed_plan = ""
        self._sent: set[ProducerRecord] = set()

    @property
    def due_at(self) -> int:
        """When totals that are out of date will be replaced."""
        return self._next_at if self._is_stale else NEVER

    def records(
        self, partition: Partition, has_changed: bool, hurries: bool
    ) -> Iterator[ProducerRecord]:
        context, state, now = self._context, partition.state, self._context.clock()
        self._is_stale |= has_changed
        is_news = hurries or self._healed_plan != state.metadata.plan
        if not (self._is_stale and (now >= self._next_at or (is_news and partition.is_settled))):
            return
        totals = count_totals(state, now)
        cost = (
            len(state.candidates) / _ROWS_PER_MILLISECOND + len(totals) / _SEGMENTS_PER_MILLISECOND
        )
        pause = max(context.settings.join.cut_interval, int(cost * context.limits.partitions))
        self._is_stale, self._next_at = False, now + pause
        self._healed_plan = state.metadata.plan if partition.is_settled else ""
        records = totals_records(context.layout.rank_summaries, self._number, totals)
        yield from (each for each in records if each not in self._sent)
        self._sent = set(records)
