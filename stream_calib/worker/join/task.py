"""One join partition in a worker, with what it owes to the changelog and to the board."""

from stream_calib.segments.emitting import Outbox
from stream_calib.segments.metadata import Standing
from stream_calib.segments.partition import Partition
from stream_calib.segments.plan import Plan, fingerprint
from stream_calib.segments.state import State
from stream_calib.topics.changelog import Changelog
from stream_calib.topics.rank_summaries import PostedLadder, Status, ladder_record, status_record
from stream_calib.topics.transactions import Record
from stream_calib.worker.monitoring.stats import PartitionFigures
from stream_calib.worker.runtime.context import Context

_REWRITTEN_PER_REFRESH = 4
"""About how many rows can be logged at the cost of refreshing one."""


class Task:
    def __init__(self, state: State, changelog: Changelog, plan: Plan, context: Context) -> None:
        self.number = changelog.place.partition
        self.partition = Partition(state, plan)
        self._changelog = changelog
        self._context = context
        self._records: list[Record] = []
        self._rewritten_at = 0
        self._posted: set[str] = set()
        self._status: Status | None = None
        self._fingerprinted: Standing | None = None
        self._cuts = ""

    @property
    def figures(self) -> PartitionFigures:
        state, sweep = self.partition.state, self.partition.sweep
        phase, share = ("sweeping", sweep.share_done) if state.standing.sweeping else ("live", 1.0)
        return PartitionFigures(phase, share, state.holdings.scores.filled, state.nbytes)

    def adopt(self, plan: Plan) -> None:
        for name in sorted(self.partition.adopt(plan)):
            self._posted.discard(name)
            self._records.append(
                ladder_record(self._context.layout.ladders, self.number, name, None)
            )

    def has_work(self, now: int) -> bool:
        return self.partition.has_work(now) or self._must_rewrite(now)

    def tend(self, now: int, limit: int, outbox: Outbox) -> int:
        """Do a slice of the work between live batches; return its size."""
        effort = self.partition.tend(now, limit, outbox) if self.partition.has_work(now) else 0
        # A sweep is about to supersede much of what a rewrite would log.
        if self._must_rewrite(now) and not self.partition.state.standing.sweeping:
            state, changelog = self.partition.state, self._changelog
            if not changelog.is_rewriting:
                self._records.append(changelog.begin_rewrite(state))
                self._rewritten_at = now
            records, rows = changelog.rewrite_slice(state, _REWRITTEN_PER_REFRESH * limit)
            self._records += records
            effort += rows // _REWRITTEN_PER_REFRESH
        return effort

    def post_ladders(self, is_time: bool) -> None:
        """A ladder waits for its time, unless it is the first under the segment's definition."""
        partition = self.partition
        names = partition.stale_ladders - partition.state.standing.sweeping
        names = names if is_time else names - self._posted
        for name, ladder in partition.take_ladders(names) if names else ():
            posted = PostedLadder(partition.plan.fingerprints[name], **vars(ladder))
            self._records.append(
                ladder_record(self._context.layout.ladders, self.number, name, posted)
            )
        self._posted |= names

    def records(self) -> list[Record]:
        """All that this transaction must hold for the partition, but for its events."""
        partition, state = self.partition, self.partition.state
        self._records += self._changelog.changes(state)
        if state.standing is not self._fingerprinted:
            self._fingerprinted, self._cuts = state.standing, fingerprint(state.standing.cuts)
        log = self._changelog
        log_is_done = not (log.is_rewriting or log.holds_erased(state) or log.is_overgrown(state))
        settled = partition.is_settled and log_is_done
        healed = partition.is_healed and log_is_done
        status = Status(state.standing.plan, self._cuts, settled, partition.next_expiry, healed)
        if status != self._status:
            self._status = status
            self._records.append(status_record(self._context.layout.ladders, self.number, status))
        return self._records

    def commit(self) -> bool:
        """Return whether anything was written."""
        state, changelog = self.partition.state, self._changelog
        if not self._records:
            return False
        state.commit()
        changelog.commit()
        self._records = []
        self._context.superseded[changelog.place] = changelog.base_offset
        if state.is_mostly_empty and self.partition.is_settled and not changelog.is_rewriting:
            self.partition = Partition(state.compacted(), self.partition.plan)
        return True

    def undo(self) -> None:
        self.partition.undo()
        self._changelog.undo()
        self._records, self._posted, self._status = [], set(), None

    def _must_rewrite(self, now: int) -> bool:
        state, changelog, context = self.partition.state, self._changelog, self._context
        if changelog.is_rewriting or changelog.is_overgrown(state):
            return True
        rested = now >= self._rewritten_at + context.settings.join.erase_interval
        return changelog.holds_erased(state) and (rested or context.hurry.is_set())
