"""The few facts about an installation that must outlast its workers and its groups' offsets."""

from dataclasses import dataclass, field

from stream_calib.broker.cluster import Cluster, Offsets, Place
from stream_calib.broker.log_reader import read_places
from stream_calib.registry.versions import Version
from stream_calib.topics.layout import Layout
from stream_calib.topics.serde import pack, unpack
from stream_calib.topics.transactions import Record


@dataclass
class Marks:
    partitions: int | None = None
    """How many the join had when it first ran."""
    started: set[Place] = field(default_factory=set)
    """Partitions whose offset has been committed, so that a missing one has been lost."""
    replayed: Offsets = field(default_factory=dict)
    """How far the dead letters have been replayed."""
    digests: dict[int, str] = field(default_factory=dict)
    """Of each registry version that a calibrated score names."""
    outputs: dict[str, str | None] = field(default_factory=dict)


def read_marks(cluster: Cluster, layout: Layout) -> Marks:
    marks, topic = Marks(), layout.marks
    for messages in read_places(cluster, [Place(topic, 0)]):
        for message in messages:
            value = message.value()
            match (message.key() or b"").decode().split("/"):
                case ["started", name, partition]:
                    marks.started.add(Place(name, int(partition)))
                    marks.partitions = unpack(int, value, topic)
                case ["replayed", name, partition]:
                    marks.replayed[Place(name, int(partition))] = unpack(int, value, topic)
                case ["registry", number]:
                    marks.digests[int(number)] = unpack(str, value, topic)
                case ["outputs"]:
                    marks.outputs = unpack(dict[str, str | None], value, topic)
    return marks


def started_mark(layout: Layout, place: Place, join_partitions: int) -> Record:
    return _mark(layout, f"started/{place.topic}/{place.partition}", join_partitions)


def replayed_mark(layout: Layout, place: Place, offset: int) -> Record:
    return _mark(layout, f"replayed/{place.topic}/{place.partition}", offset)


def registry_mark(layout: Layout, version: Version) -> Record:
    return _mark(layout, f"registry/{version.number}", version.digest)


def outputs_mark(layout: Layout, outputs: dict[str, str | None]) -> Record:
    return _mark(layout, "outputs", outputs)


def _mark(layout: Layout, key: str, value: object) -> Record:
    return Record(layout.marks, pack(value), key.encode(), 0)
