"""Tells when the whole group has nothing left to do."""

from stream_calib.segments.plan import Catalog, Plan
from stream_calib.topics.rank_summaries import Board
from stream_calib.worker.runtime.context import Context


class Idleness:
    """Looks down the flow, in order: each part is done only if all before it were done first."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._places = {
            stage: [place for topic in topics for place in context.cluster.places(topic)]
            for stage, topics in context.layout.topics_read.items()
        }
        self._board = Board(context.cluster, context.layout.ladders, context.shape.partitions)
        self._plan: Plan | None = None
        self._healed: tuple[int, dict[int, int]] | None = None

    def is_reached(self) -> bool:
        context, board = self._context, self._board
        if not all(map(self._is_drained, self._places)):
            context.hurry.clear()
            self._healed = None
            return False
        context.hurry.set()
        version = context.versions.look()
        if not self._plan or self._plan.version is not version:
            self._plan = Plan(version, Catalog(), context.settings.join.retention)
        board.aim_at_end()
        board.read(timeout=0.3)
        if not board.is_caught_up:
            return False
        return board.is_settled(self._plan, context.clock()) or self._only_ages(self._plan)

    def close(self) -> None:
        self._board.close()

    def _only_ages(self, plan: Plan) -> bool:
        """Scores that expire all the time never let the group rest. Then it is enough that it has
        been healed for so long that every worker's timers have moved the cuts.
        """
        board, now = self._board, self._context.clock()
        expiries = {number: each.next_expiry for number, each in board.statuses.items()}
        if not board.is_healed(plan):
            self._healed = None
            return False
        since, expiries_then = self._healed = self._healed or (now, expiries)
        wait = 2 * self._context.settings.join.cut_interval + 2000
        return now > since + wait and expiries != expiries_then and min(expiries.values()) >= since

    def _is_drained(self, stage: str) -> bool:
        cluster = self._context.cluster
        ends = cluster.ends(self._places[stage])
        offsets = cluster.group_offsets(self._context.layout.group(stage), ends)
        return all(offsets.get(place, -1) >= end for place, end in ends.items())
