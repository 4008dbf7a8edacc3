"""Drives one stage: poll, compute, commit. Each fault has one of four answers.

Repeat the call; undo the batch and read it again (`Unavailable`); ask the brokers what is
committed, with a new producer (`OutcomeUnknown`) or all new clients (`ClientsFailed`); or stop with
the cause (any other `StreamCalibError`).
"""

import logging
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from threading import Event
from typing import Protocol

from confluent_kafka import KafkaException, Message

from stream_calib.broker.clients import FETCH_TIMEOUT, SHORT_QUEUE, SMALL_FETCHES, static_membership
from stream_calib.broker.cluster import Offsets, TopicPartition
from stream_calib.broker.faults import refusal
from stream_calib.errors import StreamCalibError, Unavailable
from stream_calib.topics.fence import require_unfenced
from stream_calib.topics.metadata import read_metadata, started_record
from stream_calib.topics.transactions import (
    ClientsFailed,
    TransactionAborted,
    TransactionalProducer,
    Writes,
)
from stream_calib.worker.runtime.context import Context
from stream_calib.worker.runtime.group_consumer import GroupConsumer, OutOfRange

_IDLE_POLL_SECONDS, _RESTING_POLL_SECONDS = 0.1, 0.3
_RESTS_AFTER_STEPS = 20
"""A record ends any poll at once. Only timers and registry changes wait for a resting stage."""
_LINGER_SHARE, _LONGEST_LINGER_SECONDS = 0.8, 0.1
"""A batch gathers for this share of the join's step. Smaller ones would reach the join no sooner,
and their commits would take its CPU."""
_log = logging.getLogger(__name__)
_BACKOFF_SECONDS = 0.5
_RECOVERY = 5000
"""After so many milliseconds without a fault, a stage with no input counts as mended."""
_MAX_REBUILDS, _REBUILD_WINDOW = 5, 30_000


class OutcomeUnknown(Unavailable):
    """The producer failed, and its transaction may or may not stand. The loop can go on."""


class Stage(Protocol):
    name: str
    max_poll_records: int
    offsets: Offsets
    """How far its input is committed. The loop sets this after each step."""

    @property
    def is_busy(self) -> bool:
        """Whether there is work even with no input."""

    def open(self, offsets: Offsets) -> None:
        """Take on partitions, whose input is committed up to these offsets."""

    def take_ready(self) -> list[TopicPartition]:
        """Restore a little; return the opened partitions that can now be read."""

    def drop(self, tp: TopicPartition) -> None: ...

    def prepare(self, messages: list[Message], writes: Writes) -> tuple[int, set[TopicPartition]]:
        """Work on the first messages; return how many, and the partitions with new state."""

    def purgeable(self) -> Offsets:
        """Where internal topics may be purged up to. Another thread asks this."""

    def committed(self) -> None: ...

    def undo(self) -> None: ...

    def close(self) -> None:
        """Drop every partition. The stage may be opened again."""


class Loop:
    """One stage with its consumer and its producer, for as long as that consumer works.

    A step commits its output, state and offsets in one transaction, or undoes them all. So
    between steps the stage holds exactly what is committed, and any partition can be given up.
    It computes before its transaction begins, since a producer that has timed out is of no use.
    """

    def __init__(self, stage: Stage, context: Context, on_wait: Callable[[str], None]) -> None:
        self._stage = stage
        self._context = context
        self._idle_steps, self._lingers_until = 0, 0.0
        self._unfetched_since: dict[tuple[TopicPartition, int], int] = {}
        self._stats = context.stats.stages[stage.name]
        self._on_wait = on_wait
        self._producer, self._is_producer_lost = self._new_producer(), False
        group, topics = context.layout.group(stage.name), context.layout.topics_read[stage.name]
        is_join = topics == [context.layout.repartition]
        config = SHORT_QUEUE | static_membership(context.settings) if is_join else SMALL_FETCHES
        self._consumer = GroupConsumer(context.cluster, group, topics, stage.drop, **config)

    def step(self) -> bool:
        """Return whether anything was committed. After `Unavailable`, the loop can go on."""
        consumer, stage = self._consumer, self._stage
        if self._is_producer_lost:
            self._producer, self._is_producer_lost = self._new_producer(), False
        try:
            max_records = self._context.throttle.scaled(stage.max_poll_records)
            consumer.poll(max_records, self._timeout(), self._lingers_until)
            if consumer.newly_assigned:
                self._open(set(consumer.newly_assigned))
            consumer.resume(stage.take_ready())
            self._require_fetching()
            return self._work()
        except OutOfRange as fault:
            raise self._explain_gap(fault.tp) from None
        except ClientsFailed:
            raise
        except OutcomeUnknown:
            # Leaving the group would hand the partitions to workers that lack their state.
            self._is_producer_lost = True
            consumer.reopen()
            stage.close()
            raise
        except Unavailable:
            self._unfetched_since = {}
            stage.undo()
            consumer.rewind()
            raise
        finally:
            stage.offsets = self._stats.offsets = dict(consumer.committed)
            self._stats.has_joined = consumer.has_joined and not consumer.newly_assigned
            if self._stats.has_joined:
                self._stats.last_joined_at = self._context.clock()

    def close(self) -> None:
        self._stats.has_joined = False
        try:
            self._consumer.close()
        finally:
            self._stage.close()

    def _new_producer(self) -> TransactionalProducer:
        context, name = self._context, self._stage.name
        group, instance = context.layout.group(name), context.settings.worker.instance
        producer = TransactionalProducer(
            context.cluster,
            f"{group}.{instance}" if instance else group,
            context.limits.batch_bytes,
            self._on_wait,
            context.throttle.transaction_seconds,
        )
        if instance:
            topics = context.layout.topics_read[name]
            with suppress(Unavailable):  # Then their transactions time out, as without a name.
                producer.fence_predecessors(context.cluster.offset_metadata(group, topics))
        return producer

    def _require_fetching(self) -> None:
        """After a change of leader, librdkafka can stop fetching one partition for good, with no
        error (as in its issue 4492). A seek does not mend that, so it takes a new client.
        """
        stats, now = self._context.stats, self._context.clock()
        self._unfetched_since = {
            (tp, at.offset): self._unfetched_since.get((tp, at.offset), now)
            for tp, at in stats.stalls.items()
            if tp in stats.lag and not at.is_held_back and self._consumer.reads_from(tp, at.offset)
        }
        for (tp, _), since in self._unfetched_since.items():
            if now - since > max(self._context.settings.worker.stuck_after, FETCH_TIMEOUT):
                raise ClientsFailed(f"The client has stopped fetching {tp}.")

    def _timeout(self) -> float:
        if self._stage.is_busy or self._consumer.newly_assigned:
            return 0
        is_resting = self._idle_steps >= _RESTS_AFTER_STEPS
        return _RESTING_POLL_SECONDS if is_resting else _IDLE_POLL_SECONDS

    def _work(self) -> bool:
        consumer, writes, began = self._consumer, Writes(), time.monotonic()
        used, written = self._stage.prepare(consumer.buffered, writes)
        # An offset for each partition whose state is written makes the broker check its owner.
        offsets = {tp: consumer.committed[tp] for tp in written} | consumer.offsets_to_commit(used)
        if offsets:
            self._commit(writes, offsets)
        consumer.advance(used, offsets)
        self._stage.committed()
        self._idle_steps = 0 if offsets else self._idle_steps + 1
        self._stats.step_seconds = time.monotonic() - began
        linger = _LINGER_SHARE * self._context.stats.stages["join"].step_seconds
        self._lingers_until = began + min(linger, _LONGEST_LINGER_SECONDS)
        return bool(offsets)

    def _commit(self, writes: Writes, offsets: Offsets) -> None:
        # A consumer reads on from its old position in a topic that was made anew.
        self._context.require_same_topics({tp.topic for tp in offsets})
        throttle, began = self._context.throttle, time.perf_counter()
        try:
            self._producer.commit(writes, offsets, self._consumer.group_metadata())
        except Unavailable as fault:
            throttle.failed(writes, (time.perf_counter() - began) / self._producer.timeout_seconds)
            if isinstance(fault, ClientsFailed):
                raise OutcomeUnknown(str(fault)) from None
            raise
        seconds = time.perf_counter() - began
        throttle.committed(writes, seconds / self._producer.timeout_seconds)
        self._stats.transaction_seconds.observe(seconds)

    def _open(self, partitions: set[TopicPartition]) -> None:
        context = self._context
        offsets = self._consumer.fetch_committed(partitions)
        metadata = read_metadata(context.cluster, context.layout)
        require_unfenced(metadata, context.metadata)
        records = context.new_metadata_records(metadata)
        if unknown := partitions - offsets.keys():
            context.require_same_topics({tp.topic for tp in unknown})
            if lost := unknown & metadata.started:
                # Another worker may have started on them since: then we have lost them.
                if lost & self._consumer.fetch_committed(lost).keys():
                    raise Unavailable(f"Group {self._consumer.group} is changing.")
                raise StreamCalibError(
                    f"Group {self._consumer.group} has lost its offset of {min(lost)}, though "
                    "state exists. Kafka expires offsets after idle days. Stop all workers, and "
                    "choose where to go on with `stream-calib resume --from earliest|latest`."
                )
            offsets |= context.cluster.starts(unknown)
            records += [
                started_record(context.layout, p, context.limits.partitions) for p in unknown
            ]
        if records:
            self._commit(Writes(records), offsets)
        self._stage.open(dict(sorted(offsets.items())))  # So that a simulated history repeats.
        self._consumer.opened(offsets)

    def _explain_gap(self, tp: TopicPartition) -> StreamCalibError:
        cluster, group = self._context.cluster, self._consumer.group
        try:
            self._context.require_same_topics([tp.topic])
            start, end = cluster.starts([tp])[tp], cluster.ends([tp])[tp]
            offset = cluster.group_offsets(group, [tp]).get(tp, self._consumer.committed[tp])
        except Unavailable as error:
            return ClientsFailed(str(error))
        if start <= offset <= end:
            return ClientsFailed(f"Another worker has gone on with {tp}.")
        cause = (
            f"Retention has deleted unread input: offsets {offset} to {start - 1} of {tp}"
            if offset < start
            else f"{tp} ends at offset {end}, but was read up to {offset}: it was made anew"
        )
        return StreamCalibError(
            f"{cause}. Stop all workers, and accept the loss with "
            "`stream-calib resume --from earliest`; then have the missing events sent again."
        )


class Runner:
    """Runs a stage until the worker stops, with a new `Loop` whenever its clients fail."""

    def __init__(self, stage: Stage, context: Context, stopping: Event) -> None:
        self._stage = stage
        self._context = context
        self._stopping = stopping
        self._stats = context.stats.stages[stage.name]
        self._failed_at: int | None = None
        self._rebuilt_at: deque[int] = deque(maxlen=_MAX_REBUILDS)
        self._shrinks = context.throttle.shrinks

    def run(self) -> None:
        self._stats.stepped_at = self._context.clock()
        while not self._stopping.is_set():
            try:
                with closing(Loop(self._stage, self._context, self._waiting)) as loop:
                    while not self._stopping.is_set():
                        self._step(loop)
            except ClientsFailed as fault:
                self._rebuilding(str(fault))
            except KafkaException as failure:
                if refused := refusal(failure.args[0], f"run the {self._stage.name} stage"):
                    raise refused from None
                self._rebuilding(failure.args[0].str())

    def _rebuilding(self, cause: str) -> None:
        if self._stopping.is_set():
            return
        self._failed(f"{cause.rstrip('.')}. Going on from what is committed.")
        shrinks, self._shrinks = self._shrinks, self._context.throttle.shrinks
        if self._shrinks > shrinks:
            return  # Smaller batches may yet get through.
        self._rebuilt_at.append(now := self._context.clock())
        if len(self._rebuilt_at) == _MAX_REBUILDS and now - self._rebuilt_at[0] < _REBUILD_WINDOW:
            raise StreamCalibError(
                f"The {self._stage.name} stage failed {_MAX_REBUILDS} times in a row: {cause} "
                "If it was fenced, two workers have the same worker.instance."
            )

    def _step(self, loop: Loop) -> None:
        try:
            has_committed = loop.step()
        except ClientsFailed:
            raise
        except OutcomeUnknown as fault:
            self._rebuilding(str(fault))
        except Unavailable as fault:
            # One abort is the usual price of a rebalance, and needs no rest.
            is_first_abort = isinstance(fault, TransactionAborted) and self._failed_at is None
            self._failed(str(fault), is_usual=is_first_abort)
            self._stopping.wait(0 if is_first_abort else _BACKOFF_SECONDS)
        else:
            self._stats.stepped_at = now = self._context.clock()
            # The empty poll that follows a rewind does not show that the fault has passed.
            if has_committed or now > (self._failed_at or 0) + _RECOVERY:
                self._failed_at = self._stats.failing_since = None

    def _waiting(self, cause: str) -> None:
        if self._stopping.is_set():
            raise ClientsFailed(cause)
        self._failed(cause)

    def _failed(self, cause: str, is_usual: bool = False) -> None:
        stats, now = self._stats, self._context.clock()
        stats.retries += 1
        stats.stepped_at, self._failed_at, stats.failure = now, now, cause
        stats.failing_since = stats.failing_since or now
        if is_usual:
            _log.info("%s: reading a batch again. %s", self._stage.name, cause)
        else:
            self._context.stats.problem(self._stage.name, f"{self._stage.name}: {cause}")
