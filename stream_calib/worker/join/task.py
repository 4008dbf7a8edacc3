"""One join partition in a worker, with the changelog entries and rank summaries that it writes."""

from stream_calib.segments.emitting import Outbox
from stream_calib.segments.metadata import PartitionMetadata
from stream_calib.segments.partition import Partition
from stream_calib.segments.plan import Plan, fingerprint
from stream_calib.segments.state import State
from stream_calib.topics.changelog import Changelog
from stream_calib.topics.rank_summaries import (
    PartitionStatus,
    PublishedSummary,
    status_record,
    summary_record,
)
from stream_calib.topics.transactions import ProducerRecord
from stream_calib.worker.monitoring.stats import PartitionStats
from stream_calib.worker.runtime.context import Context

_REWRITTEN_PER_REFRESH = 4
"""About how many rows can be logged at the cost of refreshing one."""


class Task:
    def __init__(self, state: State, changelog: Changelog, plan: Plan, context: Context) -> None:
        self.number = changelog.tp.partition
        self.partition = Partition(state, plan)
        self._changelog = changelog
        self._context = context
        self._records: list[ProducerRecord] = []
        self._rewritten_at = 0
        self._published: set[str] = set()
        self._status: PartitionStatus | None = None
        self._fingerprinted: PartitionMetadata | None = None
        self._cuts = ""

    @property
    def stats(self) -> PartitionStats:
        state, sweep = self.partition.state, self.partition.sweep
        phase, share = ("sweeping", sweep.share_done) if state.metadata.sweeping else ("live", 1.0)
        return PartitionStats(phase, share, state.store.scores.filled, state.nbytes)

    def adopt(self, plan: Plan) -> None:
        for name in sorted(self.partition.adopt(plan)):
            self._published.discard(name)
            self._records.append(
                summary_record(self._context.layout.rank_summaries, self.number, name, None)
            )

    def has_work(self, now: int) -> bool:
        return self.partition.has_work(now) or self._must_rewrite(now)

    def maintain(self, now: int, limit: int, outbox: Outbox) -> int:
        """Do a slice of the work between live batches; return its size."""
        effort = self.partition.maintain(now, limit, outbox) if self.partition.has_work(now) else 0
        # A sweep is about to supersede much of what a rewrite would log.
        if self._must_rewrite(now) and not self.partition.state.metadata.sweeping:
            state, changelog = self.partition.state, self._changelog
            if not changelog.is_rewriting:
                self._records.append(changelog.begin_rewrite(state))
                self._rewritten_at = now
            records, rows = changelog.rewrite_slice(state, _REWRITTEN_PER_REFRESH * limit)
            self._records += records
            effort += rows // _REWRITTEN_PER_REFRESH
        return effort

    def publish_summaries(self, is_time: bool) -> None:
        """A summary waits for its time, unless it is the first under the segment's definition."""
        partition = self.partition
        names = partition.stale_summaries - partition.state.metadata.sweeping
        names = names if is_time else names - self._published
        for name, summary in partition.take_summaries(names) if names else ():
            published = PublishedSummary(partition.plan.fingerprints[name], **vars(summary))
            self._records.append(
                summary_record(self._context.layout.rank_summaries, self.number, name, published)
            )
        self._published |= names

    def records(self) -> list[ProducerRecord]:
        """All that this transaction must hold for the partition, but for its events."""
        partition, state = self.partition, self.partition.state
        self._records += self._changelog.changes(state)
        if state.metadata is not self._fingerprinted:
            self._fingerprinted, self._cuts = state.metadata, fingerprint(state.metadata.cuts)
        log = self._changelog
        log_is_done = not (
            log.is_rewriting or log.holds_erased(state) or log.has_too_much_surplus(state)
        )
        settled = partition.is_settled and log_is_done
        healed = partition.is_healed and log_is_done
        status = PartitionStatus(
            state.metadata.plan, self._cuts, settled, partition.next_expiry, healed
        )
        if status != self._status:
            self._status = status
            self._records.append(
                status_record(self._context.layout.rank_summaries, self.number, status)
            )
        return self._records

    def commit(self) -> bool:
        """Return whether anything was written."""
        state, changelog = self.partition.state, self._changelog
        if not self._records:
            return False
        state.commit()
        changelog.commit()
        self._records = []
        self._context.superseded[changelog.tp] = changelog.base_offset
        if state.is_mostly_empty and self.partition.is_settled and not changelog.is_rewriting:
            self.partition = Partition(state.compacted(), self.partition.plan)
        return True

    def undo(self) -> None:
        self.partition.undo()
        self._changelog.undo()
        self._records, self._published, self._status = [], set(), None

    def _must_rewrite(self, now: int) -> bool:
        state, changelog, context = self.partition.state, self._changelog, self._context
        if changelog.is_rewriting or changelog.has_too_much_surplus(state):
            return True
        rested = now >= self._rewritten_at + context.settings.join.erase_interval
        return changelog.holds_erased(state) and (rested or context.hurry.is_set())
