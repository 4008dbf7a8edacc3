"""One join partition in a worker, with the changelog entries and rank summaries that it writes."""

from collections.abc import Set
from threading import Event

from stream_calib.events import NEVER
from stream_calib.segments.cuts import window_of
from stream_calib.segments.emitting import Outbox
from stream_calib.segments.fingerprints import fingerprint
from stream_calib.segments.healing import Phase
from stream_calib.segments.metadata import PartitionMetadata
from stream_calib.segments.partition import Partition
from stream_calib.segments.plan import Plan
from stream_calib.segments.state import State
from stream_calib.topics.changelog import Changelog
from stream_calib.topics.rank_summaries import PartitionStatus, PublishedSummary, rank_record
from stream_calib.topics.transactions import ProducerRecord
from stream_calib.worker.join.posting import TotalsPoster
from stream_calib.worker.monitoring.stats import PartitionStats
from stream_calib.worker.runtime.context import Context

_REWRITTEN_PER_REFRESH = 4
"""About how many rows can be logged at the cost of refreshing one."""


class Task:
    """Ties one `Partition` to Kafka, and gathers the internal records of its next transaction.

    Every change of state is among those records, so a restore from the changelog gives exactly
    the committed state. `commit` and `undo` move the state and its changelog together.
    """

    def __init__(
        self, state: State, changelog: Changelog, plan: Plan, context: Context, flush: Event
    ) -> None:
        self.number = changelog.tp.partition
        self.partition = Partition(state, plan)
        self.changelog = changelog
        changelog.date_erasures(state, context.clock())
        self._context, self._flush = context, flush
        self._records: list[ProducerRecord] = []
        self._published: set[str] = set()
        self._windows: set[str] = set()
        """Those whose last summary was only a window."""
        self._status: PartitionStatus | None = None
        self._fingerprinted: PartitionMetadata | None = None
        self._cuts = ""
        self._totals = TotalsPoster(context, self.number)

    @property
    def is_sweeping(self) -> bool:
        return Phase.SWEEPING in self.partition.healing.pending

    @property
    def stats(self) -> PartitionStats:
        state, sweep = self.partition.state, self.partition.healing.sweep
        phase, share = ("sweeping", sweep.share_done) if self.is_sweeping else ("live", 1.0)
        return PartitionStats(phase, share, state.store.scores.filled, state.nbytes)

    def adopt(self, plan: Plan) -> None:
        for name in sorted(self.partition.adopt(plan)):
            self._published.discard(name)
            self._windows.discard(name)
            self._publish(None, name)

    def has_work(self, now: int) -> bool:
        return self.partition.has_work(now) or self._must_rewrite(now)

    def maintain(self, now: int, limit: int, outbox: Outbox) -> int:
        """Do a slice of the work between live batches; return its size."""
        effort = self.partition.maintain(now, limit, outbox) if self.partition.has_work(now) else 0
        # A sweep is about to supersede much of what a rewrite would log.
        if self._must_rewrite(now) and not self.is_sweeping:
            state, changelog = self.partition.state, self.changelog
            if not changelog.is_rewriting:
                self._records += changelog.begin_rewrite(state, now)
            records, rows = changelog.rewrite_slice(state, _REWRITTEN_PER_REFRESH * limit)
            self._records += records
            effort += rows // _REWRITTEN_PER_REFRESH
        return effort

    def publish_summaries(self, is_time: bool, wanted_whole: Set[str]) -> None:
        """A summary waits for its time, unless it is the first of use under its definition."""
        partition, partitions = self.partition, self._context.limits.partitions
        too_narrow = self._windows & wanted_whole
        partition.stale_summaries |= too_narrow
        self._published -= too_narrow
        names = partition.stale_summaries - partition.state.metadata.sweeping
        names = names if is_time else names - self._published
        for name, summary in partition.take_summaries(names) if names else ():
            if name not in wanted_whole:
                summary = window_of(summary, partition.plan.ranked[name], partitions)
            published = PublishedSummary.of(summary, partition.plan.fingerprints[name])
            (self._windows.add if published.is_window else self._windows.discard)(name)
            self._publish(published, name)
        self._published |= names

    def records(self) -> list[ProducerRecord]:
        """All that this transaction must hold for the partition, but for its events."""
        partition, state, log = self.partition, self.partition.state, self.changelog
        self._records += (changes := list(log.changes(state, self._context.clock())))
        self._records += self._totals.records(partition, bool(changes), self._flush.is_set())
        totals_due = self._totals.due_at
        if state.metadata is not self._fingerprinted:
            self._fingerprinted, self._cuts = state.metadata, fingerprint(state.metadata.cuts)
        log_is_done = not log.needs_rewrite(state)
        settled, healed = partition.is_settled and log_is_done, partition.is_healed and log_is_done
        plan = state.metadata.plan
        status = PartitionStatus(
            plan,
            self._cuts,
            settled and totals_due == NEVER,
            state.next_expiry,
            healed,
            reads_windows=True,
            totals_due=totals_due,
            holds_erased=log.holds_erased(state),
        )
        if status != self._status:
            self._status = status
            self._publish(status)
        return self._records

    def commit(self) -> bool:
        """Return whether anything was written."""
        state, changelog = self.partition.state, self.changelog
        if not self._records:
            return False
        state.commit()
        changelog.commit()
        self._records = []
        if state.is_mostly_empty and self.can_compact:
            self.compact(self.partition.plan)
        return True

    @property
    def can_compact(self) -> bool:
        """Whether no work is under way that goes by the numbers of rows."""
        return self.partition.is_settled and not self.changelog.is_rewriting

    def compact(self, plan: Plan) -> None:
        self.partition = Partition(self.partition.state.compacted(plan.catalog), plan)

    def undo(self) -> None:
        self.partition.undo()
        self.changelog.undo()
        self._records, self._published, self._status = [], set(), None
        self._totals = TotalsPoster(self._context, self.number)

    def _publish(self, value: PartitionStatus | PublishedSummary | None, segment: str = "") -> None:
        topic = self._context.layout.rank_summaries
        self._records.append(rank_record(topic, self.number, segment, value))

    def _must_rewrite(self, now: int) -> bool:
        state, log = self.partition.state, self.changelog
        return (
            log.needs_rewrite(state)
            or (self._flush.is_set() and log.holds_erased(state))
            or log.is_erasure_due(state, self._context.settings.join.erase_interval, now)
        )
