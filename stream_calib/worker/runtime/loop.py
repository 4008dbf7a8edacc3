"""Drives one stage: poll, compute, commit. Each fault has one of four answers.

Repeat the call; undo the batch and read it again (`Unavailable`); make new clients and restore
(`Spoilt`, left to the caller); or stop with the cause (any other `StreamCalibError`).
"""

import time
from collections.abc import Callable
from typing import Protocol
from uuid import uuid4

from confluent_kafka import Message

from stream_calib.broker.cluster import Offsets, Place
from stream_calib.errors import StreamCalibError, Unavailable
from stream_calib.topics.marks import read_marks, started_mark
from stream_calib.topics.transactions import Spoilt, Transactions, Writes
from stream_calib.worker.runtime.context import Context
from stream_calib.worker.runtime.group_consumer import Intake, OutOfRange

_IDLE_POLL_SECONDS = 0.1
_RECOVERY = 5000


class Stage(Protocol):
    name: str
    most_messages: int

    @property
    def is_busy(self) -> bool:
        """Whether there is work even with no input."""

    def open(self, offsets: Offsets) -> None:
        """Take on partitions, whose input is committed up to these offsets."""

    def take_ready(self) -> list[Place]:
        """Restore a little; return the opened partitions that can now be read."""

    def drop(self, place: Place) -> None: ...

    def prepare(self, messages: list[Message], writes: Writes) -> tuple[int, set[Place]]:
        """Work on the first messages; return how many, and the partitions with new state."""

    def committed(self) -> None: ...

    def undo(self) -> None: ...

    def close(self) -> None: ...


class Loop:
    def __init__(self, stage: Stage, context: Context, on_wait: Callable[[str], None]) -> None:
        self._stage = stage
        self._context = context
        self._pulse = context.vitals.stages[stage.name]
        group = context.layout.group(stage.name)
        instance = context.settings.worker.instance or uuid4().hex
        self._transactions = Transactions(
            context.cluster, f"{group}.{instance}", context.shape.batch_bytes, on_wait
        )
        topics = context.layout.topics_read[stage.name]
        self._intake = Intake(context.cluster, group, topics, stage.drop)

    def step(self) -> None:
        """After raising `Unavailable`, the loop is back at what is committed, and can go on."""
        intake, stage = self._intake, self._stage
        try:
            timeout = 0 if stage.is_busy or intake.new else _IDLE_POLL_SECONDS
            intake.poll(stage.most_messages, timeout)
            if intake.new:
                self._open(set(intake.new))
            intake.let_in(stage.take_ready())
            self._work()
        except OutOfRange as fault:
            raise self._explain_gap(fault.place) from None
        except Spoilt:
            raise
        except Unavailable:
            stage.undo()
            intake.rewind()
            raise
        finally:
            self._pulse.offsets = dict(intake.committed)
            self._pulse.has_joined = intake.has_joined and not intake.new

    def close(self) -> None:
        self._pulse.has_joined = False
        try:
            self._intake.close()
        finally:
            self._stage.close()

    def _work(self) -> None:
        intake, writes = self._intake, Writes()
        used, written = self._stage.prepare(intake.waiting, writes)
        # An offset for each partition whose state is written makes the broker check its owner.
        offsets = {place: intake.committed[place] for place in written} | intake.progress(used)
        if offsets:
            self._commit(writes, offsets)
        # The empty poll that follows a rewind does not show that the fault has passed.
        if offsets or self._context.clock() > self._pulse.failed_at + _RECOVERY:
            self._pulse.failing_since = None
        intake.advance(used, offsets)
        self._stage.committed()

    def _commit(self, writes: Writes, offsets: Offsets) -> None:
        began = time.perf_counter()
        self._transactions.commit(writes, offsets, self._intake.membership())
        self._pulse.transaction_seconds.observe(time.perf_counter() - began)

    def _open(self, places: set[Place]) -> None:
        context = self._context
        offsets = self._intake.stored_offsets(places)
        if unknown := places - offsets.keys():
            if lost := unknown & read_marks(context.cluster, context.layout).started:
                # Another worker may have started on them since: then we have lost them.
                if lost & self._intake.stored_offsets(lost).keys():
                    raise Unavailable(f"Group {self._intake.group} is changing.")
                raise StreamCalibError(
                    f"Group {self._intake.group} has lost its offset of {min(lost)}, though state "
                    "exists. Kafka expires offsets after idle days. Stop all workers, and choose "
                    "where to go on with `stream-calib resume --from earliest|latest`."
                )
            starts = context.cluster.starts(unknown)
            marks = [started_mark(context.layout, p, context.shape.partitions) for p in starts]
            self._commit(Writes(marks), starts)
            offsets |= starts
        self._stage.open(offsets)
        self._intake.opened(offsets)

    def _explain_gap(self, place: Place) -> StreamCalibError:
        cluster, group = self._context.cluster, self._intake.group
        try:
            start, end = cluster.starts([place])[place], cluster.ends([place])[place]
            offset = cluster.group_offsets(group, [place]).get(place, self._intake.committed[place])
        except Unavailable as error:
            return Spoilt(str(error))
        if start <= offset <= end:
            return Spoilt(f"Another worker has gone on with {place}.")
        cause = (
            f"Retention has deleted unread input: offsets {offset} to {start - 1} of {place}"
            if offset < start
            else f"{place} ends at offset {end}, but was read up to {offset}: it was made anew"
        )
        return StreamCalibError(
            f"{cause}. Stop all workers, and accept the loss with "
            "`stream-calib resume --from earliest`; then have the missing events sent again."
        )
