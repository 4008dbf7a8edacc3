"""Makes the topics that are missing, or names them."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import NewTopic  # type: ignore[attr-defined]

from stream_calib.broker.cluster import TIMEOUT_SECONDS, Cluster
from stream_calib.broker.faults import refusal
from stream_calib.errors import StreamCalibError, Unavailable
from stream_calib.settings import KafkaSettings


@dataclass(frozen=True)
class TopicSpec:
    name: str
    partitions: int
    config: Mapping[str, str] = field(default_factory=dict)


def ensure_topics(kafka: KafkaSettings | Cluster, specs: Sequence[TopicSpec]) -> None:
    cluster = kafka if isinstance(kafka, Cluster) else Cluster(kafka)
    cluster.connect()
    missing = [spec for spec in specs if not cluster.partitions(spec.name)]
    if missing:
        _create(cluster, missing)
    for spec in specs:  # Another worker may have created one a moment ago.
        _await_leaders(cluster, spec.name)


def _create(cluster: Cluster, missing: Sequence[TopicSpec]) -> None:
    if not cluster.kafka.create_topics:
        raise StreamCalibError(
            "kafka.create_topics is false, and these topics are missing: "
            f"{', '.join(spec.name for spec in missing)}. "
            "Create them as `stream-calib topics plan` lists them."
        )
    replicas = cluster.kafka.replication_factor
    requests = [NewTopic(s.name, s.partitions, replicas, config=dict(s.config)) for s in missing]
    for name, answer in cluster.admin.create_topics(requests, request_timeout=20).items():
        try:
            answer.result()
        except KafkaException as failure:
            error = failure.args[0]
            if error.code() != KafkaError.TOPIC_ALREADY_EXISTS:
                kind = Unavailable if error.code() == KafkaError._TIMED_OUT else StreamCalibError
                raise refusal(error, f"create topic {name}") or kind(
                    f"Kafka could not create topic {name}: {error.str()}"
                ) from None


def _await_leaders(cluster: Cluster, topic: str) -> None:
    """The controller answers before the brokers have heard of the topic."""
    deadline = time.monotonic() + 4 * TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        try:
            if cluster.ends(cluster.partitions(topic)):
                return
        except Unavailable:
            pass
        time.sleep(0.05)
    raise Unavailable(f"Topic {topic} has no leader. Try again.")
