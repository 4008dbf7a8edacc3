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
from stream_calib.topics.serde import deserialize, serialize, serialize_in_chunks
from stream_calib.topics.transactions import ProducerRecord

_ROWS_PER_ENTRY = 16_384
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


class ChangelogEntry(msgspec.Struct, omit_defaults=True):
    sequence: int
    base: int
    """The entries from this one on give the whole state."""
    erasures: int
    """How many of the metadata's erasures came before the base."""
    metadata: PartitionMetadata | None = msgspec.field(default=None, name="standing")
    rows: StoredRows | None = None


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


class Changelog:
    def __init__(self, tp: TopicPartition, at: LogPosition, max_bytes: int, base: int) -> None:
        self.tp = tp
        self.base_offset = self._opening_offset = base
        """Nothing before this offset is needed."""
        self._position = self._committed = at
        self._max_bytes = max_bytes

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
            yield self._append(self._entry(metadata=state.metadata))
        for name, table in state.tables.items():
            if len(rows := table.written()):
                yield from self._rows(state, name, rows)

    def begin_rewrite(self, state: State) -> ProducerRecord:
        remaining = tuple((name, 0, len(table)) for name, table in state.tables.items())
        position = self._position
        rewrite = Rewrite(position.sequence, state.metadata.erasures, position.cost, remaining)
        self._position = replace(position, rewrite=rewrite)
        opening = self._append(self._entry(metadata=state.metadata))
        return opening._replace(on_delivery=self._opened)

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
            self._position = LogPosition(position.sequence, rewrite.base, rewrite.erasures, cost)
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

    def _rows(self, state: State, table: str, rows: Ints) -> Iterator[ProducerRecord]:
        def serialized(start: int, stop: int) -> bytes:
            part = state.dump(table, rows[start:stop])
            customer, item = part.customer.astype(np.uint16), part.item.astype(np.uint16)
            stored = StoredRows(table, part.customers, customer, part.items, item, {**part.values})
            return self._entry(rows=stored)

        bounds, limits = np.arange(len(rows) + 1), (_ROWS_PER_ENTRY, self._max_bytes)
        for value, count in serialize_in_chunks(serialized, bounds, *limits):
            yield self._append(value, count)

    def _entry(self, **content: Any) -> bytes:
        at = self._position
        return serialize(ChangelogEntry(at.sequence, at.base, at.erasures, **content))

    def _append(self, value: bytes, rows: int = 0) -> ProducerRecord:
        position = self._position
        cost = position.cost + rows + _ENTRY_COST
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
            if entry.metadata:
                self.state.load_metadata(entry.metadata)
                self._openings[entry.sequence] = message.offset() or 0, self._position.cost
            cost = self._position.cost + _ENTRY_COST
            if rows := entry.rows:
                parts.append(Rows(*msgspec.structs.astuple(rows)))
                cost += len(rows.customer)
            self._position = LogPosition(entry.sequence + 1, entry.base, entry.erasures, cost)
        self.state.load(parts)

    def finish(self, max_bytes: int = 0, expect_state: bool = False) -> Changelog:
        position = self._position
        if self._first > position.base or (expect_state and not position.sequence):
            raise ChangelogTruncated(
                f"The changelog {self.tp} has lost entries that the state rests on: it was "
                "trimmed or made anew. Restore that topic, or start over under a new `name`."
            )
        offset, cost_before = self._openings.get(position.base, (0, 0))
        position = replace(position, cost=position.cost - cost_before)
        return Changelog(self.tp, position, max_bytes, offset)

    def _begin(self, sequence: int) -> None:
        self.state = State(self._catalog)
        self._first = sequence
        self._position = LogPosition(sequence)
        self._openings: dict[int, tuple[int, int]] = {}
