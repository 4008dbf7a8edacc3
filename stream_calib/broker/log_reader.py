"""Reads the committed records of a topic, outside any group."""

import time
from collections.abc import Collection, Iterator
from contextlib import closing

from confluent_kafka import KafkaError, Message, TopicPartition

from stream_calib.broker.cluster import Cluster, Offsets, Place, from_client, to_client
from stream_calib.broker.faults import refusal
from stream_calib.errors import StreamCalibError, Unavailable
from stream_calib.settings import KafkaSettings

_PATIENCE_SECONDS = 90
"""Longer than the default timeout of another producer's transaction, which holds readers back."""


def place_of(message: Message) -> Place:
    return Place(message.topic() or "", message.partition() or 0)


class LogReader:
    """Follows partitions, and knows how far it has come, past markers and aborted records."""

    def __init__(self, cluster: Cluster, is_lasting: bool = False) -> None:
        """The end of a log is only reported once a fetch has waited, so that wait is short."""
        self._consumer = cluster.new_reader(**{"fetch.wait.max.ms": 500 if is_lasting else 10})
        self._reached: Offsets = {}

    def add(self, starts: Offsets) -> None:
        self._consumer.incremental_assign(to_client(starts))
        self._reached |= starts

    def drop(self, place: Place) -> None:
        if self._reached.pop(place, None) is not None:
            self._consumer.incremental_unassign([TopicPartition(*place)])

    def has_reached(self, ends: Offsets) -> bool:
        return all(self._reached[place] >= end for place, end in ends.items())

    def reached(self, place: Place) -> int:
        return max(self._reached[place], 0)

    def poll(self, most: int, timeout: float) -> list[Message]:
        messages = self._consumer.consume(1, timeout)
        if messages:
            messages += self._consumer.consume(most, 0)
        records = []
        for message in messages:
            error = message.error()
            if error is None:
                records.append(message)
            elif error.code() == KafkaError._PARTITION_EOF:
                self._advance({place_of(message): message.offset() or 0})
            elif error.code() == KafkaError.GROUP_AUTHORIZATION_FAILED:
                continue  # The client wants a group, but reading needs no right on it.
            elif refused := refusal(error, f"read topic {message.topic()}"):
                raise refused
        if records:
            self._advance(from_client(self._consumer.position(to_client(self._reached))))
        return records

    def close(self) -> None:
        self._consumer.close()

    def _advance(self, offsets: Offsets) -> None:
        for place in offsets.keys() & self._reached.keys():
            self._reached[place] = max(self._reached[place], offsets[place])


def existing_places(cluster: Cluster, topic: str) -> list[Place]:
    cluster.connect()
    places = cluster.places(topic)
    if not places:
        raise StreamCalibError(
            f"Topic {topic} does not exist. Check the settings; "
            "a worker (`stream-calib run`) creates its own topics."
        )
    return places


def read_topic(kafka: KafkaSettings | Cluster, topic: str) -> Iterator[list[Message]]:
    """Yield every record that is committed at the time of the call."""
    cluster = kafka if isinstance(kafka, Cluster) else Cluster(kafka)
    return read_places(cluster, existing_places(cluster, topic))


def read_places(
    cluster: Cluster,
    places: Collection[Place],
    starts: Offsets | None = None,
    ends: Offsets | None = None,
    most: int = 20_000,
) -> Iterator[list[Message]]:
    """Yield the committed records before `ends`, which by default is all that is there now."""
    ends = ends or cluster.ends(places)
    first = cluster.starts(places) | (starts or {})
    ends = {place: end for place, end in ends.items() if end > first[place]}
    if not ends:
        return
    with closing(LogReader(cluster)) as reader:
        reader.add({place: first[place] for place in ends})
        waiting_since = time.monotonic()
        while not reader.has_reached(ends):
            if messages := reader.poll(most, 0.2):
                if any(reader.reached(place) > end for place, end in ends.items()):
                    messages = [m for m in messages if (m.offset() or 0) < ends[place_of(m)]]
                if messages:
                    yield messages
                waiting_since = time.monotonic()
            elif time.monotonic() - waiting_since > _PATIENCE_SECONDS:
                raise Unavailable(
                    f"Reading {next(iter(places)).topic} has stalled: the broker is down, or an "
                    "open transaction holds readers back. See `stream-calib check`."
                )
