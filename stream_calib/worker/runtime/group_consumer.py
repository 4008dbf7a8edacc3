"""A stage's place in its consumer group: which partitions it has, and how far it has come."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from confluent_kafka import (
    Consumer,
    KafkaError,
    KafkaException,
    Message,
    TopicPartition,
)

from stream_calib.broker.cluster import (
    TIMEOUT_SECONDS,
    Cluster,
    Offsets,
    Place,
    committed_offsets,
    from_client,
    to_client,
)
from stream_calib.broker.faults import explained, refusal
from stream_calib.broker.log_reader import place_of
from stream_calib.broker.timeouts import ends_within
from stream_calib.errors import StreamCalibError, Unavailable
from stream_calib.topics.transactions import Aborted, Spoilt

_GROUP_DEFAULTS = {
    "session.timeout.ms": 10_000,
    "heartbeat.interval.ms": 500,
    "max.poll.interval.ms": 60_000,
    "queued.min.messages": 50_000,
}
_MOST_FAILED_SEEKS = 1000
_OUT_OF_RANGE = (KafkaError._AUTO_OFFSET_RESET, KafkaError.OFFSET_OUT_OF_RANGE)


class OutOfRange(Exception):
    """The log of a partition no longer holds the offset to be read."""

    def __init__(self, place: Place) -> None:
        self.place = place


class Intake:
    """A partition is `new` when assigned, `committed` once opened, and read once it is let in."""

    def __init__(
        self, cluster: Cluster, group: str, topics: list[str], on_gone: Callable[[Place], None]
    ) -> None:
        self.group = group
        self.has_joined = False
        self.new: set[Place] = set()
        self.committed: Offsets = {}
        self.waiting: list[Message] = []
        """Polled, and not yet committed."""
        self._reading: set[Place] = set()
        self._to_resume: set[Place] = set()
        self._rebalanced = self._is_behind = False
        self._errors: list[KafkaError] = []
        self._failed_seeks = 0
        self._cluster = cluster
        self._on_gone = on_gone
        self._consumer = cluster.new_consumer(
            group, error_cb=self._errors.append, **_GROUP_DEFAULTS
        )
        # No transaction is open during a poll, so giving up a partition and losing it are alike.
        self._consumer.subscribe(
            topics, on_assign=self._assigned, on_revoke=self._gone, on_lost=self._gone
        )

    def poll(self, most: int, timeout: float) -> None:
        """Wait up to `timeout` for a first record. Behind a backlog, wait a little for more."""
        if self.waiting:
            return
        self._resume()
        self._rebalanced = False
        messages = self._consumer.consume(1, 0.01 if self._to_resume else timeout)
        if messages and most > 1:
            messages += self._consumer.consume(most - 1, 0.02 if self._is_behind else 0.001)
        self._is_behind = 2 * len(messages) > most
        self.waiting = messages
        if self._rebalanced:  # Some of these may be of partitions that have gone, or come back.
            self.rewind()
        if self._errors or any(map(Message.error, self.waiting)):
            self._sort_out_errors()

    def stored_offsets(self, places: set[Place]) -> Offsets:
        """This waits for the last owner's transaction to end."""
        try:
            return committed_offsets(self._consumer, self.group, places)
        except Unavailable as fault:
            raise Unavailable(f"{fault} An open transaction may be holding them.") from None

    def opened(self, offsets: Offsets) -> None:
        self.committed |= offsets
        self.new -= offsets.keys()

    def let_in(self, places: Iterable[Place]) -> None:
        self._to_resume.update(places)

    def progress(self, used: int) -> Offsets:
        """The offsets that move if the first `used` waiting records are committed.

        The client's position also passes markers and aborted records, so lag can reach 0.
        """
        reached = from_client(self._consumer.position(_bare(self._reading)))
        for message in reversed(self.waiting[used:]):
            reached[place_of(message)] = message.offset() or 0
        return {place: at for place, at in reached.items() if at > self.committed[place]}

    def advance(self, used: int, offsets: Offsets) -> None:
        self.committed |= offsets
        del self.waiting[:used]

    def rewind(self) -> None:
        self.waiting = []
        if self._reading:
            self._consumer.pause(_bare(self._reading))
        self._to_resume |= self._reading
        self._reading = set()

    def membership(self) -> Any:
        """What the broker checks a transaction's offsets against.

        A client that has lost its partitions forgets its member id before it tells us, and the
        broker takes offsets with no member id from anyone. So look at the id afterwards.
        """
        metadata = self._consumer.consumer_group_metadata()
        if not self._consumer.memberid():
            raise Aborted(f"This worker is no longer a member of group {self.group}.")
        return metadata

    def close(self) -> None:
        self._forget(self.new | self.committed.keys())
        ends_within(2 * TIMEOUT_SECONDS, self._consumer.close)

    def _assigned(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        places = [Place(each.topic, each.partition) for each in partitions]
        # These only stand in, until the true offsets are known. They must be real numbers: when a
        # seek overtakes the client's look-up of "the end", it looks again later, and jumps there.
        stand_ins = dict.fromkeys(places, 0)
        with suppress(StreamCalibError):
            stand_ins = self._cluster.starts(places)
        consumer.incremental_assign(to_client(stand_ins))
        if places:
            consumer.pause(_bare(places))
        self.new.update(places)
        self.has_joined = self._rebalanced = True

    def _gone(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        self._forget({Place(each.topic, each.partition) for each in partitions})
        self._rebalanced = True

    def _forget(self, places: set[Place]) -> None:
        for each in (self.new, self._reading, self._to_resume):
            each.difference_update(places)
        for place in places & self.committed.keys():
            del self.committed[place]
            self._on_gone(place)

    def _resume(self) -> None:
        for place in sorted(self._to_resume):
            try:
                self._consumer.seek(TopicPartition(*place, self.committed[place]))
            except KafkaException:  # The client has not started on the partition, or has given up.
                self._failed_seeks += 1
                if self._failed_seeks > _MOST_FAILED_SEEKS * len(self._to_resume):
                    raise Spoilt(f"The client cannot start on {place}.") from None
                continue
            self._failed_seeks = 0
            self._consumer.resume(_bare([place]))
            self._to_resume.remove(place)
            self._reading.add(place)

    def _sort_out_errors(self) -> None:
        faults = [message for message in self.waiting if message.error()]
        self.waiting = [message for message in self.waiting if not message.error()]
        reported, self._errors[:] = list(self._errors), []
        for error in reported + [error for each in faults if (error := each.error())]:
            if refused := refusal(error, f"read as group {self.group}"):
                raise refused
        for message in faults:
            error, place = message.error(), place_of(message)
            if error and error.code() in _OUT_OF_RANGE and place in self._reading:
                raise OutOfRange(place)
        for message in faults:
            # After any other fault the client may have skipped records, so read them again.
            if error := message.error():
                raise explained(error, f"read as group {self.group}")


def _bare(places: Iterable[Place]) -> list[TopicPartition]:
    return [TopicPartition(*place) for place in places]
