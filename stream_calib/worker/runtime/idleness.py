"""Tells when the whole group has nothing left to do."""

from stream_calib.segments.plan import Catalog, Plan
from stream_calib.topics.rank_summaries import RankSummaryTopic
from stream_calib.worker.runtime.context import Context


class IdleDetector:
    """Looks down the flow, in order: each part is done only if all before it were done first."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._partitions = {
            stage: [tp for topic in topics for tp in context.cluster.partitions(topic)]
            for stage, topics in context.layout.topics_read.items()
        }
        self._rank_topic = RankSummaryTopic(
            context.cluster, context.layout.rank_summaries, context.limits.partitions
        )
        self._plan: Plan | None = None
        self._healed: tuple[int, dict[int, int]] | None = None

    def is_idle(self) -> bool:
        context, rank_topic = self._context, self._rank_topic
        if not all(map(self._is_drained, self._partitions)):
            context.hurry.clear()
            self._healed = None
            return False
        context.hurry.set()
        version = context.versions.refresh()
        if not self._plan or self._plan.version is not version:
            self._plan = Plan(version, Catalog(), context.settings.join.retention)
        rank_topic.refresh_end_offset()
        rank_topic.read(timeout=0.3)
        if not rank_topic.is_caught_up:
            return False
        return rank_topic.is_settled(self._plan, context.clock()) or self._only_ages(self._plan)

    def close(self) -> None:
        self._rank_topic.close()

    def _only_ages(self, plan: Plan) -> bool:
        """Scores that expire all the time never let the group rest. Then it is enough that it has
        been healed for so long that every worker's timers have moved the cuts.
        """
        rank_topic, now = self._rank_topic, self._context.clock()
        expiries = {number: each.next_expiry for number, each in rank_topic.statuses.items()}
        if not rank_topic.is_healed(plan):
            self._healed = None
            return False
        since, expiries_then = self._healed = self._healed or (now, expiries)
        wait = 2 * self._context.settings.join.cut_interval + 2000
        return now > since + wait and expiries != expiries_then and min(expiries.values()) >= since

    def _is_drained(self, stage: str) -> bool:
        cluster = self._context.cluster
        ends = cluster.ends(self._partitions[stage])
        offsets = cluster.group_offsets(self._context.layout.group(stage), ends)
        return all(offsets.get(tp, -1) >= end for tp, end in ends.items())
