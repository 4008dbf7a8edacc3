"""A stage as a member of its consumer group: which partitions it has, and how far it has come."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, Message
from confluent_kafka import TopicPartition as ClientPartition

from stream_calib.broker.clients import CLOSE_SECONDS, GROUP_DEFAULTS
from stream_calib.broker.cluster import (
    Cluster,
    Offsets,
    TopicPartition,
    committed_offsets,
    from_client,
    to_client,
)
from stream_calib.broker.faults import explained, finishes_within, refusal
from stream_calib.broker.log_reader import POLL_BYTES, records_like
from stream_calib.errors import StreamCalibError, Unavailable
from stream_calib.topics.transactions import ClientsFailed, TransactionAborted

_MAX_FAILED_SEEKS = 1000
_OUT_OF_RANGE = (KafkaError._AUTO_OFFSET_RESET, KafkaError.OFFSET_OUT_OF_RANGE)


class OutOfRange(Exception):
    """The log of a partition no longer holds the offset to be read."""

    def __init__(self, tp: TopicPartition) -> None:
        self.tp = tp


class GroupConsumer:
    """A partition is first `newly_assigned`, then opened, and read once it is resumed."""

    def __init__(
        self,
        cluster: Cluster,
        group: str,
        topics: list[str],
        on_revoked: Callable[[TopicPartition], None],
        **config: Any,
    ) -> None:
        self.group = group
        self.has_joined = False
        self.newly_assigned: set[TopicPartition] = set()
        self.committed: Offsets = {}
        self.buffered: list[Message] = []
        """Polled, and not yet committed."""
        self._reading: set[TopicPartition] = set()
        self._to_resume: set[TopicPartition] = set()
        self._rebalanced = self._is_behind = False
        self._errors: list[KafkaError] = []
        self._failed_seeks = 0
        self._cluster = cluster
        self._on_revoked = on_revoked
        self._client = cluster.new_consumer(
            group, error_cb=self._errors.append, **GROUP_DEFAULTS | config
        )
        # No transaction is open during a poll, so giving up a partition and losing it are alike.
        self._client.subscribe(
            topics, on_assign=self._assigned, on_revoke=self._revoked, on_lost=self._revoked
        )

    def reads_from(self, tp: TopicPartition, offset: int) -> bool:
        return tp in self._reading and self.committed[tp] == offset

    def poll(self, max_records: int, timeout: float, lingers_until: float = 0) -> None:
        """Wait up to `timeout` for a first record, and then for more until that monotonic time.

        While records are still buffered it takes at most one, which keeps the stage in its group.
        """
        self._seek_and_resume()
        self._rebalanced = False
        if self.buffered:
            self.buffered += self._client.consume(1, 0)
        else:
            timeout = 0.01 if self._to_resume else timeout
            self.buffered = self._consume(max_records, timeout, lingers_until)
        if self._rebalanced:  # Some of these may be of partitions that have gone, or come back.
            self.rewind()
        if self._errors or any(map(Message.error, self.buffered)):
            self._raise_errors()

    def fetch_committed(self, partitions: set[TopicPartition]) -> Offsets:
        """This waits for the last owner's transaction to end."""
        try:
            return from_client(committed_offsets(self._client, self.group, partitions))
        except Unavailable as fault:
            raise Unavailable(f"{fault} An open transaction may be holding them.") from None

    def opened(self, offsets: Offsets) -> None:
        self.committed |= offsets
        self.newly_assigned -= offsets.keys()

    def resume(self, partitions: Iterable[TopicPartition]) -> None:
        self._to_resume.update(partitions)

    def offsets_to_commit(self, used: int) -> Offsets:
        """The offsets that move if the first `used` waiting records are committed.

        The client's position also passes markers and aborted records, so lag can reach 0.
        """
        reached = from_client(self._client.position(_bare(self._reading)))
        for message in reversed(self.buffered[used:]):
            reached[TopicPartition.of(message)] = message.offset() or 0
        return {tp: at for tp, at in reached.items() if at > self.committed[tp]}

    def advance(self, used: int, offsets: Offsets) -> None:
        self.committed |= offsets
        del self.buffered[:used]

    def rewind(self) -> None:
        self.buffered = []
        if self._reading:
            self._client.pause(_bare(self._reading))
        self._to_resume |= self._reading
        self._reading = set()

    def reopen(self) -> None:
        """Stay in the group, and treat every partition as newly assigned."""
        self.rewind()
        self._forget(owned := self.newly_assigned | self.committed.keys())
        self.newly_assigned |= owned

    def group_metadata(self) -> Any:
        """What the broker checks a transaction's offsets against.

        A client that has lost its partitions forgets its member id before it tells us, and the
        broker takes offsets with no member id from anyone. So look at the id afterwards.
        """
        metadata = self._client.consumer_group_metadata()
        if not self._client.memberid():
            raise TransactionAborted(f"This worker is no longer a member of group {self.group}.")
        return metadata

    def close(self) -> None:
        self._forget(self.newly_assigned | self.committed.keys())
        self._client.close()
        # A static member's client only ends with its last reference, which may take long as well.
        finishes_within(CLOSE_SECONDS, partial(delattr, self, "_client"))

    def _consume(self, max_records: int, timeout: float, lingers_until: float) -> list[Message]:
        messages = self._client.consume(1, timeout)
        if messages and max_records > 1:
            more = records_like(messages[0], max_records - 1, POLL_BYTES)
            least = 0.02 if self._is_behind else 0.001
            messages += self._client.consume(more, max(least, lingers_until - time.monotonic()))
        self._is_behind = 2 * len(messages) > max_records
        return messages

    def _assigned(self, consumer: Consumer, given: list[ClientPartition]) -> None:
        partitions = [TopicPartition(each.topic, each.partition) for each in given]
        # These only stand in, until the true offsets are known. They must be real numbers: when a
        # seek overtakes the client's look-up of "the end", it looks again later, and jumps there.
        placeholders = dict.fromkeys(partitions, 0)
        with suppress(StreamCalibError):
            placeholders = self._cluster.starts(partitions)
        consumer.incremental_assign(to_client(placeholders))
        if partitions:
            consumer.pause(_bare(partitions))
        self.newly_assigned.update(partitions)
        self.has_joined = self._rebalanced = True

    def _revoked(self, consumer: Consumer, given: list[ClientPartition]) -> None:
        self._forget({TopicPartition(each.topic, each.partition) for each in given})
        self._rebalanced = True

    def _forget(self, partitions: set[TopicPartition]) -> None:
        for each in (self.newly_assigned, self._reading, self._to_resume):
            each.difference_update(partitions)
        for tp in partitions & self.committed.keys():
            del self.committed[tp]
            self._on_revoked(tp)

    def _seek_and_resume(self) -> None:
        for tp in sorted(self._to_resume):
            try:
                self._client.seek(ClientPartition(*tp, self.committed[tp]))
            except KafkaException:  # The client has not started on the partition, or has given up.
                self._failed_seeks += 1
                if self._failed_seeks > _MAX_FAILED_SEEKS * len(self._to_resume):
                    raise ClientsFailed(f"The client cannot start on {tp}.") from None
                continue
            self._failed_seeks = 0
            self._client.resume(_bare([tp]))
            self._to_resume.remove(tp)
            self._reading.add(tp)

    def _raise_errors(self) -> None:
        faults = [message for message in self.buffered if message.error()]
        self.buffered = [message for message in self.buffered if not message.error()]
        reported, self._errors[:] = list(self._errors), []
        for error in reported + [error for each in faults if (error := each.error())]:
            if refused := refusal(error, f"read as group {self.group}"):
                raise refused
            if error.fatal() or error.code() == KafkaError._FATAL:
                raise ClientsFailed(f"The consumer of group {self.group} failed: {error.str()}")
        for message in faults:
            error, tp = message.error(), TopicPartition.of(message)
            if error and error.code() in _OUT_OF_RANGE and tp in self._reading:
                raise OutOfRange(tp)
        for message in faults:
            # After any other fault the client may have skipped records, so read them again.
            if error := message.error():
                raise explained(error, f"read as group {self.group}")


def _bare(partitions: Iterable[TopicPartition]) -> list[ClientPartition]:
    return [ClientPartition(*tp) for tp in partitions]
