"""The ladders topic, where each join partition tells all workers its ranking and its status."""

from collections import defaultdict

import msgspec
import numpy as np

from stream_calib.broker.cluster import Cluster, Place
from stream_calib.broker.log_reader import LogReader
from stream_calib.segments.cuts import Cut, Ladder, merge_ladders
from stream_calib.segments.plan import Plan, fingerprint
from stream_calib.topics.serde import pack, unpack
from stream_calib.topics.transactions import Record


class PostedLadder(msgspec.Struct):
    definition: str
    """The fingerprint of the segment that was ranked."""
    count: int
    probability: np.ndarray
    customer_hash: np.ndarray


class Status(msgspec.Struct, frozen=True):
    plan: str
    cuts: str
    """A fingerprint of the cuts in force."""
    is_settled: bool
    next_expiry: int
    is_healed: bool = False
    """Settled, but perhaps for its ladders and the customers who must cross a cut."""


def status_record(topic: str, partition: int, status: Status) -> Record:
    return Record(topic, pack(status), str(partition).encode(), 0)


def ladder_record(topic: str, partition: int, segment: str, posted: PostedLadder | None) -> Record:
    return Record(topic, pack(posted) if posted else None, f"{partition}/{segment}".encode(), 0)


class Board:
    def __init__(self, cluster: Cluster, topic: str, partitions: int) -> None:
        self.statuses: dict[int, Status] = {}
        self._cluster = cluster
        self._place = Place(topic, 0)
        self._partitions = partitions
        self._ladders: dict[str, dict[int, PostedLadder]] = defaultdict(dict)
        self._cuts: dict[str, tuple[str, Cut]] = {}
        self.aim_at_end()
        starts = cluster.starts([self._place])
        self._reader = LogReader(cluster, is_lasting=True)
        self._reader.add(starts)

    @property
    def is_caught_up(self) -> bool:
        return self._reader.reached(self._place) >= self._end

    def aim_at_end(self) -> None:
        self._end = self._cluster.ends([self._place])[self._place]

    def read(self, timeout: float = 0) -> None:
        while messages := self._reader.poll(1000, 0 if self.is_caught_up else timeout):
            for message in messages:
                partition, _, segment = (message.key() or b"").decode().partition("/")
                value, topic = message.value(), self._place.topic
                self._cuts.pop(segment, None)
                if not segment:
                    self.statuses[int(partition)] = unpack(Status, value, topic)
                elif value is None:
                    self._ladders[segment].pop(int(partition), None)
                else:
                    self._ladders[segment][int(partition)] = unpack(PostedLadder, value, topic)

    def cut(self, plan: Plan, name: str) -> Cut | None:
        """None until all partitions have ranked the segment as the plan defines it."""
        definition = plan.fingerprints[name]
        if name not in self._cuts or self._cuts[name][0] != definition:
            posted = [each for _, each in sorted(self._ladders[name].items())]
            if sum(each.definition == definition for each in posted) < self._partitions:
                return None
            ladders = [Ladder(each.count, each.probability, each.customer_hash) for each in posted]
            self._cuts[name] = definition, merge_ladders(plan.ranked[name], ladders)
        return self._cuts[name][1]

    def is_settled(self, plan: Plan, now: int) -> bool:
        """Whether every partition has done all that the plan, the ladders and the clock ask."""
        cuts = fingerprint({name: self.cut(plan, name) for name in plan.ranked})
        return len(self.statuses) == self._partitions and all(
            each.is_settled
            and (each.plan, each.cuts) == (plan.digest, cuts)
            and each.next_expiry >= now
            for each in self.statuses.values()
        )

    def is_healed(self, plan: Plan) -> bool:
        statuses = [each for each in self.statuses.values() if each.plan == plan.digest]
        return sum(each.is_healed for each in statuses) == self._partitions

    def close(self) -> None:
        self._reader.close()
