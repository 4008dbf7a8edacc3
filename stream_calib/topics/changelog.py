"""A partition's state as a log of entries: how it is written, kept short, and read back.

Entries are numbered without gaps. A rewrite logs every row that is held, in slices between live
entries; its last entry moves the `base`, and all before the base can be purged. Unlike
compaction, that takes effect at once, which an erasure needs, and a reader can tell a whole log
from one that has lost its beginning.

Rows are logged by customer and item. A copy of the arrays would restore faster, but would tie the
stored format to the layout in memory.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import inf
from typing import Any

import msgspec
import numpy as np
from confluent_kafka import KafkaError, Message
from xxhash import xxh3_64_intdigest

from stream_calib.broker.cluster import TopicPartition
from stream_calib.engine.state import PartitionMetadata, State
from stream_calib.engine.store.table import Rows
from stream_calib.errors import StreamCalibError
from stream_calib.topics.changelog_rows import NumberedRows, RowReader, RowWriter, StoredRows
from stream_calib.topics.erasure import ErasureTimes
from stream_calib.topics.provisioning import TopicLimits
from stream_calib.topics.serde import deserialize, serialize, serialize_in_chunks
from stream_calib.topics.transactions import ProducerRecord

_ROWS_PER_ENTRY = 16_384
_AROUND_A_PART = 200
ENTRY_COST = 200
"""Restoring an entry costs about as much as this many of its rows."""
_MAX_SURPLUS = 0.5
"""Rewrite once the log costs this much more to restore than a fresh one would."""
MIN_SURPLUS_ROWS = 20_000
_READ_AT_ONCE = 1 << 18


class MetadataPart(msgspec.Struct):
    """A slice of serialized metadata."""

    start: int
    total: int
    content: bytes


class ChangelogEntry(msgspec.Struct, omit_defaults=True):
    sequence: int
    base: int
    """The entries from this one on give the whole state."""
    erasures: int
    """How many of the metadata's erasures came before the base."""
    erasure_times: ErasureTimes | None = None
    metadata: PartitionMetadata | None = msgspec.field(default=None, name="standing")
    rows: StoredRows | None = None
    metadata_part: MetadataPart | None = None
    columns: NumberedRows | None = None

    @property
    def numbered(self) -> NumberedRows | None:
        return self.rows.numbered() if self.rows else self.columns


@dataclass(frozen=True)
class Rewrite:
    base: int
    erasures: int
    cost_before: int
    began_at: int
    remaining: tuple[tuple[str, int, int], ...]
    """For each table, the numbers of the customers who are still to be logged."""


@dataclass(frozen=True)
class LogPosition:
    sequence: int = 0
    base: int = 0
    erasures: int = 0
    cost: int = 0
    erasure_times: ErasureTimes | None = None
    rewrite: Rewrite | None = None


@dataclass
class Receipt:
    """Tells one entry from all others."""

    digest: int = 0
    offset: int | None = None
    """None until it is delivered. A write that was repeated may come back with no offset: -1."""

    @classmethod
    def of(cls, message: Message) -> "Receipt":
        return cls(xxh3_64_intdigest(message.value() or b""), message.offset() or 0)

    def on_delivery(self, error: KafkaError | None, message: Message) -> None:
        if error is None:
            self.offset = -1 if (offset := message.offset()) is None else offset


@dataclass(frozen=True)
class Checkpoint:
    """A committed state is that of its log up to the `last` entry, if the log still has that."""

    last: Receipt
    position: LogPosition
    base_offset: int


class Changelog:
    def __init__(
        self,
        tp: TopicPartition,
        at: LogPosition,
        limits: TopicLimits,
        base: int,
        last: Receipt | None = None,
    ) -> None:
        self.tp = tp
        self.base_offset = base
        """Nothing before this offset is needed."""
        self._position = self._committed = at
        self._last = self._last_committed = last or Receipt()
        self._opening = Receipt()
        self._limits = limits
        self._rows = RowWriter()

    @property
    def checkpoints(self) -> list[Checkpoint]:
        """Of what is known to be committed, and of a transaction after it that may be so too.

        None at all if the brokers could not be asked which holds.
        """
        found = [Checkpoint(self._last_committed, self._committed, self.base_offset)]
        if self._last is not self._last_committed and self._last.offset is not None:
            found.append(Checkpoint(self._last, self._position, self._next_base_offset))
        return [] if any(each.last.offset in (None, -1) for each in found) else found

    @property
    def is_rewriting(self) -> bool:
        return self._position.rewrite is not None

    def holds_erased(self, state: State) -> bool:
        return state.metadata.erasures > self._position.erasures

    def is_erasure_due(self, state: State, interval: int, now: int) -> bool:
        """Erasures wait, so that they share a rewrite.

        A rewrite soon after an erasure begins in the file that holds the erased bytes. Then a
        second must follow, for the purge to take that file. So a burst of erasures costs one or
        two copies of the state, and a steady flow one for each interval.
        """
        if not (times := self._position.erasure_times):
            return False
        if state.committed_metadata.erasures > self._position.erasures:
            return now >= times.first + interval
        return bool(times.last) and times.is_rolled(self._limits.changelog_roll, now)

    def date_erasures(self, state: State, now: int) -> None:
        """The oldest stored logs have no times: their erasures may be overdue, or a moment old."""
        if state.metadata.erasures and not self._position.erasure_times:
            times = ErasureTimes(first=0, last=now)
            self._position = self._committed = replace(self._position, erasure_times=times)

    def needs_rewrite(self, state: State) -> bool:
        surplus = self._position.cost - state.filled
        return self.is_rewriting or surplus > _MAX_SURPLUS * state.filled + MIN_SURPLUS_ROWS

    def changes(self, state: State, now: int) -> Iterator[ProducerRecord]:
        at, earlier = self._position, state.committed_metadata.erasures
        if state.metadata.erasures > earlier:
            first = at.erasure_times.first if at.erasure_times and earlier > at.erasures else now
            self._position = replace(at, erasure_times=ErasureTimes(first, now))
        if state.metadata is not state.committed_metadata:
            yield from self.metadata_entries(state.metadata)
        for name, table in state.tables.items():
            if rows := table.written():
                yield from self.row_entries(state, name, rows)

    def begin_rewrite(self, state: State, now: int) -> list[ProducerRecord]:
        remaining = tuple((name, 0, table.end) for name, table in state.tables.items())
        position = self._position
        rewrite = Rewrite(position.sequence, state.metadata.erasures, position.cost, now, remaining)
        self._position = replace(position, rewrite=rewrite)
        self.name_anew()
        opening = next(entries := self.metadata_entries(state.metadata))
        self._opening = self._last
        return [opening, *entries]

    def rewrite_slice(self, state: State, limit: int) -> tuple[list[ProducerRecord], int]:
        """Return the next entries of the rewrite, and how many rows they hold."""
        rewrite = self._position.rewrite
        assert rewrite
        records: list[ProducerRecord] = []
        effort, remaining = 0, rewrite.remaining
        while remaining and effort < limit:
            (name, customer, end), *rest = remaining
            table = state.tables[name]
            rows, customer = table.scan(customer, limit - effort, table.empty)
            records += self.row_entries(state, name, rows.latest())
            remaining = (*([(name, customer, end)] if customer < end else []), *rest)
            effort += 1 + len(rows)
        position = self._position
        if remaining:
            self._position = replace(position, rewrite=replace(rewrite, remaining=remaining))
        else:
            self._finish(rewrite)
            records.append(self._append(self._entry()))
        return records, effort

    def commit(self) -> None:
        self.base_offset = self._next_base_offset
        self._committed, self._last_committed = self._position, self._last

    def name_anew(self) -> None:
        """The entries from here on can be read without those before."""
        self._rows = RowWriter()

    def undo(self) -> None:
        self.name_anew()
        self._position, self._last = self._committed, self._last_committed

    @property
    def _next_base_offset(self) -> int:
        if self._position.base == self._committed.base:
            return self.base_offset
        return max(self._opening.offset or 0, self.base_offset)

    def _finish(self, rewrite: Rewrite) -> None:
        at, times = self._position, self._position.erasure_times
        if times:
            is_gone = times.is_rolled(self._limits.changelog_roll, rewrite.began_at)
            times = ErasureTimes(rewrite.began_at, 0 if is_gone else times.last)
        cost = at.cost - rewrite.cost_before
        self._position = LogPosition(at.sequence, rewrite.base, rewrite.erasures, cost, times)

    def metadata_entries(self, metadata: PartitionMetadata) -> Iterator[ProducerRecord]:
        """In parts where it outgrows a record, so that no registry is too large."""
        limits, whole = self._limits, self._entry(metadata=metadata)
        if len(whole) <= limits.value_bytes:
            yield self._append(whole)
            return
        content, size = serialize(metadata), limits.value_bytes - _AROUND_A_PART
        for start in range(0, len(content), size):
            part = MetadataPart(start, len(content), content[start : start + size])
            # Together they cost one entry, lest a log that was just rewritten look too long.
            yield self._append(self._entry(metadata_part=part), 0 if start else ENTRY_COST)

    def row_entries(self, state: State, table: str, rows: Rows) -> Iterator[ProducerRecord]:
        numbered: list[NumberedRows] = []

        def serialized(start: int, stop: int) -> bytes:
            numbered[:] = [self._rows.numbered(state, table, rows.take(slice(start, stop)))]
            return self._entry(columns=numbered[0])

        bounds, limits = np.arange(len(rows) + 1), (_ROWS_PER_ENTRY, self._limits.value_bytes)
        for value, count in serialize_in_chunks(serialized, bounds, *limits):
            self._rows.note_logged(numbered[0])
            yield self._append(value, count + ENTRY_COST)
        self._rows.note_losers(state.tables[table].losers(rows))

    def _entry(self, **content: Any) -> bytes:
        at = self._position
        return serialize(
            ChangelogEntry(at.sequence, at.base, at.erasures, at.erasure_times, **content)
        )

    def _append(self, value: bytes, cost: int = ENTRY_COST) -> ProducerRecord:
        position = self._position
        cost += position.cost
        self._position = replace(position, sequence=position.sequence + 1, cost=cost)
        self._last = last = Receipt(xxh3_64_intdigest(value))
        topic, partition = self.tp
        return ProducerRecord(topic, value, partition=partition, on_delivery=last.on_delivery)


class ChangelogTruncated(StreamCalibError):
    def __init__(self, tp: TopicPartition) -> None:
        super().__init__(
            f"The changelog {tp} has lost entries that the state rests on: it was "
            "trimmed or made anew. Restore that topic, or start over under a new `name`, "
            "from a snapshot if you have one (`stream-calib state load`)."
        )


class ChangelogLoader:
    """Builds the state of one partition from its committed entries."""

    _position: LogPosition
    _openings: dict[int, tuple[int, int]]
    _reader: RowReader
    _unread: dict[int, NumberedRows]
    _unread_cost: int

    def __init__(self, tp: TopicPartition, new_state: Callable[[], State]) -> None:
        self.tp = tp
        self._new_state = new_state
        self._last: Receipt | None = None
        self._begin(0)

    def resume(self, state: State, at: Checkpoint) -> None:
        """Go on from a state that is held already. Feed it the entries after the checkpoint."""
        self.state, self._whole_from = state, at.position.base
        self._reader = RowReader(state)
        self._last, self._position = at.last, replace(at.position, rewrite=None)
        self._openings = {at.position.base: (at.base_offset, 0)}

    def feed(self, messages: list[Message]) -> None:
        """The state is whole only after `finish`."""
        for message in messages:
            entry = deserialize(ChangelogEntry, message.value(), self.tp.topic)
            if entry.sequence != self._position.sequence:  # What came before has been purged.
                self._begin(entry.sequence)
            cost, part = self._position.cost, entry.metadata_part
            if entry.metadata or part:
                self._openings[entry.sequence] = message.offset() or 0, cost
                self._load_metadata(entry)
            cost += 0 if part and part.start else ENTRY_COST
            if rows := entry.numbered:
                self._unread[entry.sequence] = rows
                cost += len(rows)
                self._unread_cost += len(rows) + ENTRY_COST
                if self._unread_cost >= _READ_AT_ONCE:
                    self._read()
            self._position = LogPosition(
                entry.sequence + 1, entry.base, entry.erasures, cost, entry.erasure_times
            )
        self._last = Receipt.of(messages[-1]) if messages else self._last

    def settle(self, budget: float = inf) -> bool:
        """After the last entry, do a slice of what is left for `finish`; return whether all is."""
        self._read()
        return self.state.settle(budget)

    def finish(self, limits: TopicLimits | None = None, expect_state: bool = False) -> Changelog:
        position = self._position
        self.settle()
        if self._whole_from > position.base or (expect_state and not position.sequence):
            raise ChangelogTruncated(self.tp)
        offset, cost_before = self._openings.get(position.base, (0, 0))
        position = replace(position, cost=position.cost - cost_before)
        return Changelog(self.tp, position, limits or TopicLimits(1), offset, self._last)

    def _read(self) -> None:
        """A log that was trimmed before its base may begin with rows that it no longer names."""
        sequences = list(self._unread)
        for place in self._reader.read(list(self._unread.values())):
            self._whole_from = sequences[place] + 1
        self._unread, self._unread_cost = {}, 0

    def _load_metadata(self, entry: ChangelogEntry) -> None:
        metadata, part, content = entry.metadata, entry.metadata_part, self._metadata_parts
        if not (part and part.start):
            content.clear()
        if part:
            content += part.content
            if len(content) == part.total:
                metadata = deserialize(PartitionMetadata, bytes(content), self.tp.topic)
        if metadata:
            self.state.load_metadata(metadata)

    def _begin(self, sequence: int) -> None:
        self.state = self._new_state()
        self._reader = RowReader(self.state)
        self._unread = {}
        self._unread_cost = 0
        self._whole_from = sequence
        self._metadata_parts = bytearray()
        self._position = LogPosition(sequence)
        self._openings = {}
