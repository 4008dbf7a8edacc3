"""NAME.ladders, where each join partition tells all workers its rank summaries and its status."""

from collections import defaultdict

import msgspec

from stream_calib.broker.cluster import Cluster, TopicPartition
from stream_calib.broker.log_reader import LogReader
from stream_calib.segments.cuts import Cut, RankSummary, cut_from_summaries
from stream_calib.segments.plan import Plan, fingerprint
from stream_calib.topics.serde import deserialize, serialize
from stream_calib.topics.transactions import ProducerRecord


class PublishedSummary(RankSummary, frozen=True):
    definition: str
    """The fingerprint of the segment that was ranked."""


class PartitionStatus(msgspec.Struct, frozen=True):
    plan: str
    cuts: str
    """A fingerprint of the cuts in force."""
    is_settled: bool
    next_expiry: int
    is_healed: bool = False
    """Settled, but perhaps for its rank summaries and the customers who must cross a cut."""


def rank_record(topic: str, partition: int, segment: str, value: object) -> ProducerRecord:
    """A segment's summary, or None to withdraw it; with no segment, the partition's status."""
    key = f"{partition}/{segment}" if segment else str(partition)
    return ProducerRecord(topic, None if value is None else serialize(value), key.encode(), 0)


class RankSummaryTopic:
    def __init__(self, cluster: Cluster, topic: str, partitions: int) -> None:
        self.statuses: dict[int, PartitionStatus] = {}
        self._cluster = cluster
        self._tp = TopicPartition(topic, 0)
        self._partition_count = partitions
        self._summaries: dict[str, dict[int, PublishedSummary]] = defaultdict(dict)
        self._cuts: dict[str, tuple[str, Cut]] = {}
        self.refresh_end_offset()
        starts = cluster.starts([self._tp])
        self._reader = LogReader(cluster, follows=True)
        self._reader.add(starts)

    @property
    def is_caught_up(self) -> bool:
        return self._reader.reached(self._tp) >= self._end

    def refresh_end_offset(self) -> None:
        self._end = self._cluster.ends([self._tp])[self._tp]

    def read(self, timeout: float = 0) -> None:
        while messages := self._reader.poll(1000, 0 if self.is_caught_up else timeout):
            for message in messages:
                partition, _, segment = (message.key() or b"").decode().partition("/")
                value, topic = message.value(), self._tp.topic
                self._cuts.pop(segment, None)
                if not segment:
                    self.statuses[int(partition)] = deserialize(PartitionStatus, value, topic)
                elif value is None:
                    self._summaries[segment].pop(int(partition), None)
                else:
                    summary = deserialize(PublishedSummary, value, topic)
                    self._summaries[segment][int(partition)] = summary

    def cut(self, plan: Plan, name: str) -> Cut | None:
        """None until all partitions have ranked the segment as the plan defines it."""
        definition = plan.fingerprints[name]
        if name not in self._cuts or self._cuts[name][0] != definition:
            published = [each for _, each in sorted(self._summaries[name].items())]
            if sum(each.definition == definition for each in published) < self._partition_count:
                return None
            self._cuts[name] = definition, cut_from_summaries(plan.ranked[name], published)
        return self._cuts[name][1]

    def is_settled(self, plan: Plan, now: int) -> bool:
        """Whether every partition has done all that the plan, the summaries and the clock ask."""
        cuts = fingerprint({name: self.cut(plan, name) for name in plan.ranked})
        return len(self.statuses) == self._partition_count and all(
            each.is_settled
            and (each.plan, each.cuts) == (plan.digest, cuts)
            and each.next_expiry >= now
            for each in self.statuses.values()
        )

    def is_healed(self, plan: Plan) -> bool:
        statuses = [each for each in self.statuses.values() if each.plan == plan.digest]
        return sum(each.is_healed for each in statuses) == self._partition_count

    def close(self) -> None:
        self._reader.close()
