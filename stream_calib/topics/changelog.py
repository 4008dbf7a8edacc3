"""A partition's state as a log of entries, and the rewrite that keeps that log short.

Entries are numbered without gaps. A rewrite logs every row that is held, in slices between live
entries; its last entry moves the `base`, and all before the base can be purged. Unlike
compaction, that takes effect at once, which an erasure needs, and a reader can tell a whole log
from one that has lost its beginning.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np
from confluent_kafka import KafkaError, Message

from stream_calib.broker.cluster import TopicPartition
from stream_calib.columns import Ints
from stream_calib.errors import StreamCalibError
from stream_calib.segments.metadata import PartitionMetadata
from stream_calib.segments.plan import Catalog
from stream_calib.segments.state import Rows, State
from stream_calib.topics.provisioning import TopicLimits
from stream_calib.topics.serde import deserialize, serialize, serialize_in_chunks
from stream_calib.topics.transactions import ProducerRecord

_ROWS_PER_ENTRY = 16_384
_AROUND_A_PART = 200
_ENTRY_COST = 200
"""Restoring an entry costs about as much as this many of its rows."""
_MAX_SURPLUS = 0.5
"""Rewrite once the log costs this much more to restore than a fresh one would."""
MIN_SURPLUS_ROWS = 20_000


class StoredRows(msgspec.Struct):
    table: str
    customers: np.ndarray
    customer: np.ndarray
    items: np.ndarray
    item: np.ndarray
    values: dict[str, np.ndarray]


class MetadataPart(msgspec.Struct):
    """A slice of serialized metadata. An entry that holds one is of format 2."""

    start: int
    total: int
    content: bytes


class ChangelogEntry(msgspec.Struct, omit_defaults=True):
    sequence: int
    base: int
    """The entries from this one on give the whole state."""
    erasures: int
    """How many of the metadata's erasures came before the base."""
    metadata: PartitionMetadata | None = msgspec.field(default=None, name="standing")
    rows: StoredRows | None = None
    metadata_part: MetadataPart | None = None


@dataclass(frozen=True)
class Rewrite:
    base: int
    erasures: int
    cost_before: int
    remaining: tuple[tuple[str, int, int], ...]
    """For each table, the rows that are still to be logged."""


@dataclass(frozen=True)
class LogPosition:
    sequence: int = 0
    base: int = 0
    erasures: int = 0
    cost: int = 0
    rewrite: Rewrite | None = None
    splits_metadata: bool = False


class Changelog:
    def __init__(self, tp: TopicPartition, at: LogPosition, limits: TopicLimits, base: int) -> None:
        self.tp = tp
        self.base_offset = self._opening_offset = base
        """Nothing before this offset is needed."""
        self._position = self._committed = at
        self._limits = limits

    @property
    def is_rewriting(self) -> bool:
        return self._position.rewrite is not None

    def holds_erased(self, state: State) -> bool:
        return state.metadata.erasures > self._position.erasures

    def needs_rewrite(self, state: State) -> bool:
        surplus = self._position.cost - state.filled
        return self.is_rewriting or surplus > _MAX_SURPLUS * state.filled + MIN_SURPLUS_ROWS

    def changes(self, state: State) -> Iterator[ProducerRecord]:
        if state.metadata is not state.committed_metadata:
            yield from self._metadata(state.metadata)
        for name, table in state.tables.items():
            if len(rows := table.written()):
                yield from self._rows(state, name, rows)

    def begin_rewrite(self, state: State) -> list[ProducerRecord]:
        remaining = tuple((name, 0, len(table)) for name, table in state.tables.items())
        position = self._position
        rewrite = Rewrite(position.sequence, state.metadata.erasures, position.cost, remaining)
        self._position = replace(position, rewrite=rewrite)
        opening, *rest = self._metadata(state.metadata)
        return [opening._replace(on_delivery=self._opened), *rest]

    def rewrite_slice(self, state: State, limit: int) -> tuple[list[ProducerRecord], int]:
        """Return the next entries of the rewrite, and how many rows they hold."""
        rewrite = self._position.rewrite
        assert rewrite
        (name, start, end), *rest = rewrite.remaining
        stop = min(start + limit, end)
        rows = start + state.tables[name].is_filled(slice(start, stop)).nonzero()[0]
        records = list(self._rows(state, name, rows))
        remaining = (*([(name, stop, end)] if stop < end else []), *rest)
        position = self._position
        if remaining:
            self._position = replace(position, rewrite=replace(rewrite, remaining=remaining))
        else:
            cost = position.cost - rewrite.cost_before
            self._position = replace(
                position, base=rewrite.base, erasures=rewrite.erasures, cost=cost, rewrite=None
            )
            records.append(self._append(self._entry()))
        return records, len(rows)

    def commit(self) -> None:
        if self._position.base != self._committed.base:
            self.base_offset = self._opening_offset
        self._committed = self._position

    def undo(self) -> None:
        self._position = self._committed

    def _opened(self, error: KafkaError | None, message: Message) -> None:
        # A write that was repeated after a lost answer may come back with no offset.
        if error is None:
            self._opening_offset = max(message.offset() or 0, self.base_offset)

    def _metadata(self, metadata: PartitionMetadata) -> Iterator[ProducerRecord]:
        """The first release cannot read parts, so they begin only where it would have failed."""
        limits, whole = self._limits, self._entry(metadata=metadata)
        most = (
            limits.value_bytes if self._position.splits_metadata else limits.changelog_value_bytes
        )
        self._position = replace(self._position, splits_metadata=len(whole) > most)
        if len(whole) <= most:
            yield self._append(whole)
            return
        content, size = serialize(metadata), limits.value_bytes - _AROUND_A_PART
        for start in range(0, len(content), size):
            part = MetadataPart(start, len(content), content[start : start + size])
            # Together they cost one entry, lest a log that was just rewritten look too long.
            yield self._append(self._entry(2, metadata_part=part), 0 if start else _ENTRY_COST)

    def _rows(self, state: State, table: str, rows: Ints) -> Iterator[ProducerRecord]:
        def serialized(start: int, stop: int) -> bytes:
            part = state.dump(table, rows[start:stop])
            customer, item = part.customer.astype(np.uint16), part.item.astype(np.uint16)
            stored = StoredRows(table, part.customers, customer, part.items, item, {**part.values})
            return self._entry(rows=stored)

        bounds, limits = np.arange(len(rows) + 1), (_ROWS_PER_ENTRY, self._limits.value_bytes)
        for value, count in serialize_in_chunks(serialized, bounds, *limits):
            yield self._append(value, count + _ENTRY_COST)

    def _entry(self, format_number: int = 1, **content: Any) -> bytes:
        at = self._position
        return serialize(
            ChangelogEntry(at.sequence, at.base, at.erasures, **content), format_number
        )

    def _append(self, value: bytes, cost: int = _ENTRY_COST) -> ProducerRecord:
        position = self._position
        cost += position.cost
        self._position = replace(position, sequence=position.sequence + 1, cost=cost)
        return ProducerRecord(self.tp.topic, value, partition=self.tp.partition)


class ChangelogTruncated(StreamCalibError):
    """A changelog has lost entries that the state rests on."""


class ChangelogLoader:
    """Builds the state of one partition from its committed entries."""

    _position: LogPosition

    def __init__(self, tp: TopicPartition, catalog: Catalog) -> None:
        self.tp = tp
        self._catalog = catalog
        self._begin(0)

    def feed(self, messages: list[Message]) -> None:
        parts: list[Rows] = []
        for message in messages:
            entry = deserialize(ChangelogEntry, message.value(), self.tp.topic)
            if entry.sequence != self._position.sequence:  # What came before has been purged.
                self._begin(entry.sequence)
                parts.clear()
            cost, part = self._position.cost, entry.metadata_part
            if entry.metadata or part:
                self._openings[entry.sequence] = message.offset() or 0, cost
                self._load_metadata(entry)
            cost += 0 if part and part.start else _ENTRY_COST
            if rows := entry.rows:
                parts.append(Rows(*msgspec.structs.astuple(rows)))
                cost += len(rows.customer)
            self._position = LogPosition(entry.sequence + 1, entry.base, entry.erasures, cost)
        self.state.load(parts)

    def finish(self, limits: TopicLimits | None = None, expect_state: bool = False) -> Changelog:
        position = self._position
        if self._first > position.base or (expect_state and not position.sequence):
            raise ChangelogTruncated(
                f"The changelog {self.tp} has lost entries that the state rests on: it was "
                "trimmed or made anew. Restore that topic, or start over under a new `name`."
            )
        offset, cost_before = self._openings.get(position.base, (0, 0))
        position = replace(
            position, cost=position.cost - cost_before, splits_metadata=bool(self._metadata_parts)
        )
        return Changelog(self.tp, position, limits or TopicLimits(1), offset)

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
        self.state = State(self._catalog)
        self._first = sequence
        self._metadata_parts = bytearray()
        self._position = LogPosition(sequence)
        self._openings: dict[int, tuple[int, int]] = {}
