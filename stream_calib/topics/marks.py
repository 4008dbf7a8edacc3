"""The few facts about an installation that must outlast its workers and its groups' offsets."""

from dataclasses import dataclass, field

from confluent_kafka import KafkaError

from stream_calib.broker.cluster import TIMEOUT_SECONDS, Cluster, Offsets, TopicPartition
from stream_calib.broker.faults import explained
from stream_calib.broker.log_reader import read_partitions
from stream_calib.errors import Unavailable
from stream_calib.registry.versions import Version
from stream_calib.topics.layout import TopicLayout
from stream_calib.topics.serde import deserialize, serialize
from stream_calib.topics.transactions import ProducerRecord


@dataclass
class Marks:
    partitions: int | None = None
    """How many the join had when it first ran."""
    started: set[TopicPartition] = field(default_factory=set)
    """Partitions whose offset has been committed, so that a missing one has been lost."""
    replayed: Offsets = field(default_factory=dict)
    """How far the dead letters have been replayed."""
    digests: dict[int, str] = field(default_factory=dict)
    """Of each registry version that a calibrated score names."""
    outputs: dict[str, str | None] = field(default_factory=dict)
    control: dict[str, str | None] = field(default_factory=dict)
    """As `outputs`, from the time when a segment first had a control group."""
    topic_ids: dict[str, str] = field(default_factory=dict)


def read_marks(cluster: Cluster, layout: TopicLayout) -> Marks:
    """A key of an unknown kind is skipped, so a later release can add kinds."""
    marks, topic = Marks(), layout.marks
    for messages in read_partitions(cluster, [TopicPartition(topic, 0)]):
        for message in messages:
            value = message.value()
            match (message.key() or b"").decode().split("/"):
                case ["started", name, partition]:
                    marks.started.add(TopicPartition(name, int(partition)))
                    marks.partitions = deserialize(int, value, topic)
                case ["replayed", name, partition]:
                    tp = TopicPartition(name, int(partition))
                    marks.replayed[tp] = deserialize(int, value, topic)
                case ["registry", number]:
                    marks.digests[int(number)] = deserialize(str, value, topic)
                case ["control"]:
                    marks.control = deserialize(dict[str, str | None], value, topic)
                case ["outputs"]:
                    marks.outputs = deserialize(dict[str, str | None], value, topic)
                case ["topic-id", name]:
                    marks.topic_ids[name] = deserialize(str, value, topic)
    return marks


def write_marks(cluster: Cluster, marks: list[ProducerRecord]) -> None:
    """Outside a transaction."""
    if not marks:
        return
    errors: list[KafkaError | None] = []
    producer = cluster.new_producer(on_delivery=lambda error, _: errors.append(error))
    for mark in marks:
        producer.produce(mark.topic, mark.value, mark.key, mark.partition)
    if producer.flush(2 * TIMEOUT_SECONDS):
        raise Unavailable(f"Kafka could not write to topic {marks[0].topic}: no answer in time.")
    for error in filter(None, errors):
        raise explained(error, f"write to topic {marks[0].topic}")


def started_mark(layout: TopicLayout, tp: TopicPartition, join_partitions: int) -> ProducerRecord:
    return _mark(layout, f"started/{tp.topic}/{tp.partition}", join_partitions)


def replayed_mark(layout: TopicLayout, tp: TopicPartition, offset: int) -> ProducerRecord:
    return _mark(layout, f"replayed/{tp.topic}/{tp.partition}", offset)


def registry_mark(layout: TopicLayout, version: Version) -> ProducerRecord:
    return _mark(layout, f"registry/{version.number}", version.digest)


def control_mark(layout: TopicLayout) -> ProducerRecord:
    return _mark(layout, "control", {"control": layout.settings.output_topic("control")})


def outputs_mark(layout: TopicLayout, outputs: dict[str, str | None]) -> ProducerRecord:
    return _mark(layout, "outputs", outputs)


def topic_id_mark(layout: TopicLayout, topic: str, topic_id: str) -> ProducerRecord:
    return _mark(layout, f"topic-id/{topic}", topic_id)


def _mark(layout: TopicLayout, key: str, value: object) -> ProducerRecord:
    return ProducerRecord(layout.marks, serialize(value), key.encode(), 0)
