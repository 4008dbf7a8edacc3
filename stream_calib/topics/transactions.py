"""The one place where outputs, state and offsets are committed, together or not at all."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from math import inf
from typing import Any, NamedTuple
from uuid import uuid4

from confluent_kafka import KafkaError, KafkaException, Message, Producer

from stream_calib.broker.batch_produce import BatchProducer
from stream_calib.broker.cluster import Cluster, Offsets, to_client
from stream_calib.broker.faults import (
    TIMEOUT_SECONDS,
    error_of,
    finishes_within,
    refusal,
    release_frames,
)
from stream_calib.broker.topics import MAX_RECORD_BYTES
from stream_calib.columns import ByteStrings, Ints
from stream_calib.errors import StreamCalibError, Unavailable

Headers = list[tuple[str, Any]]
ANY_PARTITION = -1
TRANSACTION_SECONDS = 10
"""A dead worker's transaction holds all readers back for this long."""


class TransactionAborted(Unavailable):
    """Nothing of the transaction stands. Undo it in memory, and read its input again."""


class ClientsFailed(Unavailable):
    """These clients are of no more use. Make new ones, and go on from what is committed."""


class ProducerRecord(NamedTuple):
    topic: str
    value: bytes | None
    key: bytes | None = None
    partition: int = ANY_PARTITION
    headers: Headers | None = None
    on_delivery: Callable[[KafkaError | None, Message], None] | None = None


class KeyedRecords(NamedTuple):
    """Many plain records for one topic, placed by key."""

    topic: str
    values: ByteStrings
    keys: ByteStrings
    pauses: tuple[int, ...] = ()
    """The rows that wait until those before them are delivered. Only speed depends on it: the
    client spins while a partition's second batch waits for the answer to its first."""

    def take(self, rows: Ints | slice) -> "KeyedRecords":
        return KeyedRecords(self.topic, self.values.take(rows), self.keys.take(rows))


@dataclass
class Writes:
    records: list[ProducerRecord] = field(default_factory=list)
    keyed: list[KeyedRecords] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        """Of the values, before compression."""
        keyed = sum(int(each.values.sizes.clip(0).sum()) for each in self.keyed)
        return keyed + sum(len(each.value or b"") for each in self.records)


def give_up(cause: str) -> None:
    """An `on_wait` for a caller who would rather fail than wait."""
    raise Unavailable(cause)


@contextmanager
def _masked_fatal_errors() -> Iterator[None]:
    """The client raises a fatal error from one callback, and still calls the next."""
    try:
        yield
    except SystemError as error:
        cause = str(error.__cause__ or error)
        release_frames(error)
        raise ClientsFailed(f"A transaction failed: {cause}") from None


class TransactionalProducer:
    """`on_wait` hears why a call must be repeated, and may raise to end the waiting.

    After an abort or a slow commit, a new client takes over. A request that the old one has given
    up may still arrive, and a broker would take it for part of the next transaction: librdkafka
    keeps its epoch from one transaction to the next, as it lacks the protocol of KIP-890. A new
    client also mends an idle id that the broker has forgotten, whose every commit would abort.

    Each client has a transactional id of its own, which begins with `name`: a replica that copies
    two aborts of one producer id at once can show the second's records as committed. Only where
    it `is_exclusive` is the id the name itself, so that it fences all others of that name. Then
    no new client takes over, as that would take the name back from a successor.
    """

    def __init__(
        self,
        cluster: Cluster,
        name: str,
        batch_bytes: int,
        on_wait: Callable[[str], None],
        timeout_seconds: float = TRANSACTION_SECONDS,
        is_exclusive: bool = False,
    ) -> None:
        timeout_ms = cluster.kafka.client.get("transaction.timeout.ms", int(timeout_seconds * 1000))
        self._on_wait = on_wait
        self._name, self._is_exclusive = name, is_exclusive
        self._new_producer = partial(
            cluster.new_producer,
            **{
                "transaction.timeout.ms": timeout_ms,
                "message.max.bytes": MAX_RECORD_BYTES,
                "batch.size": batch_bytes,
                "batch.num.messages": 100_000,  # So that only its size ends a batch.
                "queue.buffering.max.messages": 500_000,
                "queue.buffering.max.kbytes": 128 * 1024,
                "linger.ms": 100,  # Large batches cost less, and a commit does not wait for this.
                # Back-to-back transactions often find the last one's markers still being written.
                "retry.backoff.ms": 3,
                "retry.backoff.max.ms": 25,
            },
        )
        self._start(timeout=inf)
        self.timeout_seconds = float(timeout_ms) / 1000

    @_masked_fatal_errors()
    def commit(self, writes: Writes, offsets: Offsets | None = None, member: Any = None) -> None:
        """`member` is the consumer's group metadata, by which the broker fences a past owner."""
        try:
            producer, began = self._begin(), time.monotonic()
            for record in writes.records:
                self._produce(record)
            for records in writes.keyed:
                self._produce_keyed(records)
            if offsets:
                self._retry(self._send_offsets, to_client(offsets, metadata=self._id), member)
            self._retry(producer.commit_transaction)
            self.is_spent = time.monotonic() - began > self.timeout_seconds / 2
            return
        except KafkaException as failure:
            error = error_of(failure)
        raise self._abort(error)

    @_masked_fatal_errors()
    def abort(self, records: list[ProducerRecord]) -> None:
        """Append them to the brokers' logs in a transaction that never takes effect."""
        try:
            self._begin()
            for record in records:
                self._produce(record)
            if self._producer.flush(TIMEOUT_SECONDS):
                raise ClientsFailed("Kafka did not take a transaction's records in time.")
            return self._retry(self._producer.abort_transaction)
        except KafkaException as failure:
            error = error_of(failure)
        raise self._abort(error)

    def fence_predecessors(self, ids: Iterable[str]) -> None:
        """Abort what earlier producers of this name have left open. Their offsets give the ids."""
        for each in {each for each in ids if each.rpartition(".")[0] == self._name}:
            self._initialised(each)

    def _begin(self) -> Producer:
        if self.is_spent and self._is_exclusive:
            raise ClientsFailed("A transaction was slow, or failed. Run the command again.")
        if self.is_spent:
            self._start()
        self.is_spent = True
        self._producer.begin_transaction()
        return self._producer

    def _start(self, timeout: float | None = None) -> None:
        self._id = self._name if self._is_exclusive else f"{self._name}.{uuid4().hex}"
        self._producer, self.is_spent = self._initialised(self._id, timeout), False
        self._batches = BatchProducer(self._producer)

    def _initialised(self, transactional_id: str, timeout: float | None = None) -> Producer:
        producer = self._new_producer(**{"transactional.id": transactional_id})
        try:
            self._retry(producer.init_transactions, timeout=timeout)
        except KafkaException as failure:
            error = error_of(failure)
            raise refusal(error, f"use transactional.id {transactional_id}") or StreamCalibError(
                f"Kafka would not start transactions for {transactional_id}: {error.str()}"
            ) from None
        return producer

    def _send_offsets(self, *arguments: Any) -> None:
        """librdkafka can overlook this call's timeout, for good, if a broker that is starting up
        names no coordinator. So wait from outside. What is abandoned can never be committed.
        """
        send = partial(self._producer.send_offsets_to_transaction, *arguments)
        deliver = partial(self._producer.flush, TIMEOUT_SECONDS)
        if not finishes_within(2 * TIMEOUT_SECONDS, send, meanwhile=deliver):
            raise ClientsFailed("Kafka did not take a transaction's offsets in time.")

    def _produce(self, record: ProducerRecord) -> None:
        options = {name: value for name, value in record._asdict().items() if value is not None}
        while True:
            try:
                return self._producer.produce(**options)
            except BufferError:
                self._make_room()

    def _produce_keyed(self, records: KeyedRecords) -> None:
        for start, stop in pairwise([0, *records.pauses, len(records.keys)]):
            if start and self._producer.flush(TIMEOUT_SECONDS):
                self._queue(records.take(slice(start, None)))  # The commit finds out what is wrong.
                return
            self._queue(records.take(slice(start, stop)))

    def _queue(self, records: KeyedRecords) -> None:
        queued = self._batches.produce(records.topic, records.values, records.keys)
        rest = records.take(slice(queued, None))
        for value, key in zip(rest.values.tolist(), rest.keys.tolist(), strict=True):
            try:
                self._producer.produce(rest.topic, value, key)
            except BufferError:
                self._produce(ProducerRecord(rest.topic, value, key))

    def _make_room(self) -> None:
        """Records that cannot be delivered time out with their transaction, so this ends."""
        self._producer.flush(0.1)

    def _retry(
        self, call: Callable[..., Any], *arguments: Any, timeout: float | None = None
    ) -> None:
        """Not for ever: a stage that does not poll holds up every rebalance of its group."""
        deadline = time.monotonic() + (timeout or self.timeout_seconds + 2 * TIMEOUT_SECONDS)
        while True:
            try:
                call(*arguments, TIMEOUT_SECONDS)
                return
            except KafkaException as failure:
                if not failure.args[0].retriable():
                    raise
                cause = f"Kafka does not answer a transaction: {failure.args[0].str()}"
                if time.monotonic() > deadline:
                    raise ClientsFailed(cause) from None
                self._on_wait(cause)

    def _abort(self, error: KafkaError) -> StreamCalibError:
        if error.code() == KafkaError._STATE:  # `produce` hides the cause, which this call raises.
            try:
                self._producer.begin_transaction()
            except KafkaException as failure:
                error = error_of(failure)
        outcome: StreamCalibError = ClientsFailed(f"A transaction failed: {error.str()}")
        # After a fatal error in mid-commit, the client would refuse an abort as retriable for good.
        if not error.fatal():
            try:
                self._retry(self._producer.abort_transaction)
                outcome = TransactionAborted(f"A transaction was aborted: {error.str()}")
            except KafkaException as failure:
                outcome = ClientsFailed(f"A transaction failed: {error_of(failure).str()}")
        if error.code() == KafkaError.MSG_SIZE_TOO_LARGE:
            return StreamCalibError(
                f"A record is too large: {error.str()}. Give the topics the max.message.bytes "
                "that `stream-calib topics plan` lists, and start again."
            )
        return refusal(error, "write in a transaction") or outcome
