"""A partition's state as a log of entries, and the rewrite that keeps that log short.

Entries are numbered without gaps. A rewrite logs every row that is held, in slices between live
entries; its last entry moves the `base`, and all before the base can be purged. Unlike
compaction, that takes effect at once, which an erasure needs, and a reader can tell a whole log
from one that has lost its beginning.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import msgspec
import numpy as np
from confluent_kafka import KafkaError, Message

from stream_calib.broker.cluster import Place
from stream_calib.columns import Ints
from stream_calib.errors import StreamCalibError
from stream_calib.segments.metadata import Standing
from stream_calib.segments.plan import Catalog
from stream_calib.segments.state import Rows, State
from stream_calib.topics.serde import in_pieces, pack, unpack
from stream_calib.topics.transactions import Record

_ROWS_PER_ENTRY = 16_384
_ENTRY_COST = 200
"""Restoring an entry costs about as much as this many of its rows."""
_MOST_SURPLUS = 0.5
"""Rewrite once the log costs this much more to restore than a fresh one would."""
LEAST_SURPLUS_ROWS = 20_000


class StoredRows(msgspec.Struct):
    table: str
    customers: np.ndarray
    customer: np.ndarray
    items: np.ndarray
    item: np.ndarray
    values: dict[str, np.ndarray]


class Entry(msgspec.Struct, omit_defaults=True):
    sequence: int
    base: int
    """The entries from this one on give the whole state."""
    erasures: int
    """How many of the standing's erasures came before the base."""
    standing: Standing | None = None
    rows: StoredRows | None = None


@dataclass(frozen=True)
class Rewrite:
    base: int
    erasures: int
    cost_before: int
    remaining: tuple[tuple[str, int, int], ...]
    """For each table, the rows that are still to be logged."""


@dataclass(frozen=True)
class Ledger:
    sequence: int = 0
    base: int = 0
    erasures: int = 0
    cost: int = 0
    rewrite: Rewrite | None = None


class Changelog:
    def __init__(self, place: Place, ledger: Ledger, most_bytes: int, base_offset: int) -> None:
        self.place = place
        self.base_offset = base_offset
        """Nothing before this offset is needed."""
        self._ledger = self._committed = ledger
        self._most_bytes = most_bytes
        self._opening_offset = base_offset

    @property
    def is_rewriting(self) -> bool:
        return self._ledger.rewrite is not None

    def holds_erased(self, state: State) -> bool:
        return state.standing.erasures > self._ledger.erasures

    def is_overgrown(self, state: State) -> bool:
        surplus = self._ledger.cost - state.filled
        return surplus > _MOST_SURPLUS * state.filled + LEAST_SURPLUS_ROWS

    def changes(self, state: State) -> Iterator[Record]:
        if state.standing is not state.committed_standing:
            yield self._append(self._entry(standing=state.standing))
        for name, table in state.tables.items():
            if len(rows := table.written()):
                yield from self._rows(state, name, rows)

    def begin_rewrite(self, state: State) -> Record:
        remaining = tuple((name, 0, len(table)) for name, table in state.tables.items())
        ledger = self._ledger
        rewrite = Rewrite(ledger.sequence, state.standing.erasures, ledger.cost, remaining)
        self._ledger = replace(ledger, rewrite=rewrite)
        opening = self._append(self._entry(standing=state.standing))
        return opening._replace(on_delivery=self._opened)

    def rewrite_slice(self, state: State, limit: int) -> tuple[list[Record], int]:
        """Return the next entries of the rewrite, and how many rows they hold."""
        rewrite = self._ledger.rewrite
        assert rewrite
        (name, start, end), *rest = rewrite.remaining
        stop = min(start + limit, end)
        rows = start + state.tables[name].is_filled(slice(start, stop)).nonzero()[0]
        records = list(self._rows(state, name, rows))
        remaining = (*([(name, stop, end)] if stop < end else []), *rest)
        ledger = self._ledger
        if remaining:
            self._ledger = replace(ledger, rewrite=replace(rewrite, remaining=remaining))
        else:
            cost = ledger.cost - rewrite.cost_before
            self._ledger = Ledger(ledger.sequence, rewrite.base, rewrite.erasures, cost)
            records.append(self._append(self._entry()))
        return records, len(rows)

    def commit(self) -> None:
        if self._ledger.base != self._committed.base:
            self.base_offset = self._opening_offset
        self._committed = self._ledger

    def undo(self) -> None:
        self._ledger = self._committed

    def _opened(self, error: KafkaError | None, message: Message) -> None:
        # A write that was repeated after a lost answer may come back with no offset.
        if error is None:
            self._opening_offset = max(message.offset() or 0, self.base_offset)

    def _rows(self, state: State, table: str, rows: Ints) -> Iterator[Record]:
        def packed(start: int, stop: int) -> bytes:
            part = state.dump(table, rows[start:stop])
            customer, item = part.customer.astype(np.uint16), part.item.astype(np.uint16)
            stored = StoredRows(table, part.customers, customer, part.items, item, {**part.values})
            return self._entry(rows=stored)

        bounds = np.arange(len(rows) + 1)
        for value, count in in_pieces(packed, bounds, _ROWS_PER_ENTRY, self._most_bytes):
            yield self._append(value, count)

    def _entry(self, standing: Standing | None = None, rows: StoredRows | None = None) -> bytes:
        ledger = self._ledger
        return pack(Entry(ledger.sequence, ledger.base, ledger.erasures, standing, rows))

    def _append(self, value: bytes, rows: int = 0) -> Record:
        ledger = self._ledger
        cost = ledger.cost + rows + _ENTRY_COST
        self._ledger = replace(ledger, sequence=ledger.sequence + 1, cost=cost)
        return Record(self.place.topic, value, partition=self.place.partition)


class Incomplete(StreamCalibError):
    """A changelog has lost entries that the state rests on."""


class Replay:
    """Builds the state of one partition from its committed entries."""

    _ledger: Ledger

    def __init__(self, place: Place, catalog: Catalog) -> None:
        self.place = place
        self._catalog = catalog
        self._begin(0)

    def feed(self, messages: list[Message]) -> None:
        parts: list[Rows] = []
        for message in messages:
            entry = unpack(Entry, message.value(), self.place.topic)
            if entry.sequence != self._ledger.sequence:  # What came before has been purged.
                self._begin(entry.sequence)
                parts.clear()
            if entry.standing:
                self.state.load_standing(entry.standing)
                self._openings[entry.sequence] = message.offset() or 0, self._ledger.cost
            cost = self._ledger.cost + _ENTRY_COST
            if rows := entry.rows:
                parts.append(Rows(*msgspec.structs.astuple(rows)))
                cost += len(rows.customer)
            self._ledger = Ledger(entry.sequence + 1, entry.base, entry.erasures, cost)
        self.state.load(parts)

    def finish(self, most_bytes: int = 0, expect_state: bool = False) -> Changelog:
        ledger = self._ledger
        if self._first > ledger.base or (expect_state and not ledger.sequence):
            raise Incomplete(
                f"The changelog {self.place} has lost entries that the state rests on: it was "
                "trimmed or made anew. Restore that topic, or start over under a new `name`."
            )
        offset, cost_before = self._openings.get(ledger.base, (0, 0))
        ledger = replace(ledger, cost=ledger.cost - cost_before)
        return Changelog(self.place, ledger, most_bytes, offset)

    def _begin(self, sequence: int) -> None:
        self.state = State(self._catalog)
        self._first = sequence
        self._ledger = Ledger(sequence)
        self._openings: dict[int, tuple[int, int]] = {}
