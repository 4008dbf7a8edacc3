"""A table's rows, in chunks by customer. A chunk is bounded, and so is any work on all of one.

Rows are sorted by customer, so one customer's lie side by side and need no key. A column is stored
as one or more arrays, its lanes, and a lane that holds only zeros does not exist. So a column that
nobody uses takes no memory, and a time, whose top 16 bits are a lane of their own, takes 6 bytes.
"""

from bisect import bisect_right
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream_calib.columns import Bools, Hashes, Ints
from stream_calib.engine.store.arrays import (
    customer_of,
    distinct,
    expand,
    item_of,
    pair,
    run_starts,
)
from stream_calib.engine.store.index import KeyIndex
from stream_calib.engine.store.memory import GrowableArray

Lane = tuple[str, int]
"""A column, and the bit at which a part of it begins."""
Lanes = dict[Lane, NDArray[Any]]
_PARTS_OF_INTEGERS = {0: np.uint32, 32: np.uint16, 48: np.uint16}
MOVED_AT_ONCE = 1 << 15
"""A copy of a whole lane would miss the processor's cache, and leave a hole in the heap."""


class Marker(NamedTuple):
    """A row is empty where this lane is 0. It alone always exists."""

    lane: Lane
    dtype: str


def to_lanes(name: str, values: NDArray[Any], empty: np.generic) -> Lanes:
    if isinstance(empty, np.signedinteger):
        return _in_use(_integer_lanes(name, values, int(empty))) if len(values) else {}
    if isinstance(empty, np.floating):
        lane = ~values.view(np.uint64)
        lane[np.isnan(values)] = 0
    else:
        lane = values.astype(empty.dtype)
    return _in_use({(name, 0): lane})


def _integer_lanes(name: str, values: Ints, empty: int) -> Lanes:
    least, greatest = int(values.min()), int(values.max())
    if least == greatest == empty:
        return {}
    if empty < 0 <= least and greatest < 2**48 - 1:  # Times are like this.
        stored, bits = values + 1, [0, 32]
    else:
        stored, bits = np.where(values == empty, 0, values + (values >= 0)), [0, 32, 48]
    parts = {bit: stored >> bit if bit else stored for bit in bits}
    return {(name, bit): part.astype(_PARTS_OF_INTEGERS[bit]) for bit, part in parts.items()}


def _in_use(lanes: Lanes) -> Lanes:
    return {name: lane for name, lane in lanes.items() if len(lane) and (lane[0] or lane.any())}


def from_lanes(
    name: str, lanes: Mapping[Lane, NDArray[Any]], count: int, empty: np.generic
) -> NDArray[Any]:
    parts = {bit: part for (column, bit), part in lanes.items() if column == name}
    if not parts:
        return np.full(count, empty)
    if isinstance(empty, np.floating):
        return (~parts[0]).view(np.float64)  # All ones are a NaN.
    if not isinstance(empty, np.signedinteger):
        return parts[0]
    stored = np.zeros(count, dtype=np.int64)
    for bit, part in parts.items():
        stored |= np.left_shift(part, bit, dtype=np.int64)
    return np.where(stored, stored - (stored > 0), empty)


def taken(lanes: Lanes, at: Ints | slice) -> Lanes:
    return {name: e[at] if isinstance(at, slice) else e.take(at) for name, e in lanes.items()}


def joined(parts: Sequence[tuple[Hashes, Lanes]]) -> tuple[Hashes, Lanes]:
    if len(parts) == 1:
        return parts[0]
    kinds = {name: lane.dtype for _, lanes in parts for name, lane in lanes.items()}
    return np.concatenate([keys for keys, _ in parts]), {
        name: np.concatenate([e[name] if name in e else np.zeros(len(k), kind) for k, e in parts])
        for name, kind in kinds.items()
    }


class Chunk:
    """Row 0 is empty. The sorted rows follow, by customer and item, and then the recent ones.

    A sorted row has no key: each customer has one offset, and the row has a code for its item, as
    narrow as the chunk's items allow. Recent rows are found by a hash table, until the next merge.
    """

    def __init__(self, first_customer: int, marker: Marker, folder: Path | None) -> None:
        self.first_customer = first_customer
        self.filled = self.sorted_rows = self.first_weight = 0
        self._marker, self._folder = marker.lane, folder
        self._lanes = {marker.lane: GrowableArray(1, marker.dtype, folder)}
        self._recent = KeyIndex(folder)
        self._starts = GrowableArray(1, np.uint32, folder)
        self._starts.values[0] = 1
        self._codes = GrowableArray(1, np.uint8, folder)
        self._set_items(np.zeros(1, dtype=np.int64))

    def __len__(self) -> int:
        return self.sorted_rows + self.recent_rows

    @property
    def recent_rows(self) -> int:
        return len(self._recent) - 1

    @property
    def weight(self) -> int:
        """What work on the whole chunk costs. A customer with no rows has an offset too."""
        return len(self) + len(self._starts.values)

    @property
    def middle_customer(self) -> int:
        starts = self._starts.values
        weights = starts + np.arange(len(starts), dtype=np.uint32)
        return self.first_customer + max(1, int(weights.searchsorted(weights[-1] // 2)))

    @property
    def items(self) -> Ints:
        """Those that have rows, filled or not. They may repeat."""
        return np.concatenate([self._items[1:], item_of(self._recent.keys)])

    @property
    def nbytes(self) -> int:
        arrays = self._starts, self._codes, *self._lanes.values()
        return self._recent.nbytes + self._code_of.nbytes + sum(e.values.nbytes for e in arrays)

    def find(self, keys: Hashes) -> Ints:
        """The row of each key, or 0."""
        rows = np.zeros(len(keys), dtype=np.int64)
        if self.sorted_rows and customer_of(keys.min(keepdims=True))[0] < self._end_of_sorted:
            code = self._code_of.take(item_of(keys), mode="clip")
            at, is_known = self._search(customer_of(keys), code)
            rows = at * (is_known & (self._codes.values.take(at, mode="clip") == code) & (code > 0))
        if self.recent_rows and len(missing := (rows == 0).nonzero()[0]):
            numbers = self._recent.find(keys.take(missing))
            rows[missing] = numbers + self.sorted_rows * (numbers > 0)
        return rows

    def add(self, keys: Hashes) -> Ints:
        """Make empty rows for keys that are not among the sorted ones."""
        rows = self.sorted_rows + self._recent.add(keys)
        self._grow_lanes(len(self))
        return rows

    def read(self, rows: Ints, columns: Container[str]) -> Lanes:
        return {n: lane.values.take(rows) for n, lane in self._lanes.items() if n[0] in columns}

    def write(self, rows: Ints | slice, lanes: Lanes) -> None:
        self.filled -= int(np.count_nonzero(self._lanes[self._marker].values[rows]))
        self._write_empty(rows, lanes)

    def _write_empty(self, rows: Ints | slice, lanes: Lanes) -> None:
        """Reading a new page before writing it would fault it in twice."""
        self.filled += int(np.count_nonzero(lanes.get(self._marker, 0)))
        length = len(self._lanes[self._marker].values)
        for name in lanes.keys() - self._lanes.keys():
            self._lanes[name] = GrowableArray(length, lanes[name].dtype, self._folder)
        for name, lane in self._lanes.items():
            lane.values[rows] = lanes.get(name, 0)

    def begins_filled(self, customers: Ints) -> Bools:
        """Whether each has a sorted row, and the first is filled."""
        start, count = self._spans(customers)
        filled: Bools = self._lanes[self._marker].values.take(start * (count > 0)) > 0
        return filled

    def rows_of(self, customers: Ints) -> tuple[Hashes, Ints]:
        """The keys and the filled rows of distinct customers, who are in ascending order."""
        start, count = self._spans(customers)
        rows, _ = expand(start, count)
        owners = customer_of(self._recent.keys)
        is_theirs = customers.take(customers.searchsorted(owners), mode="clip") == owners
        return self._filled(customers.repeat(count), rows, is_theirs.nonzero()[0])

    def rows_from(self, customer: int, stop: int, limit: int) -> tuple[Hashes, Ints, int]:
        """As `rows_of`, for a run of customers with about `limit` rows; also say who comes next."""
        starts = self._starts.values[customer - self.first_customer :]
        if len(starts) and (beyond := int(starts[0]) + limit) < starts[-1]:
            stop = min(stop, customer + max(1, int(starts.searchsorted(np.uint32(beyond)))))
        owners = customer_of(self._recent.keys)
        recent = ((owners >= customer) & (owners < stop)).nonzero()[0]
        if len(recent) > limit:
            stop = int(np.partition(owners.take(recent), limit)[limit]) + 1
            recent = recent[owners.take(recent) < stop]
        starts = starts[: stop - customer + 1].astype(np.int64)
        rows = np.arange(starts[0], starts[-1]) if len(starts) else starts
        owners = np.arange(customer, customer + len(starts) - 1).repeat(np.diff(starts))
        return *self._filled(owners, rows, recent), stop

    def rows_after(self, keys: Hashes) -> int:
        """How many rows a merge of these keys would move, at most."""
        return len(self) + 1 - int(self._spans(customer_of(keys.min(keepdims=True)))[0][0])

    def insert(self, keys: Hashes, lanes: Lanes) -> None:
        """Add rows for distinct new keys straight to the sorted ones, and merge."""
        self._grow_lanes(len(self) + len(keys))
        self._write_empty(slice(len(self) + 1, None), lanes)
        self._merge(np.concatenate([self._recent.keys, keys]) if self.recent_rows else keys)

    def merge(self) -> None:
        self._merge(self._recent.keys)

    def renumber(self, numbers: Ints) -> None:
        """Give the items new numbers, in the same order."""
        keys, self._recent = self._recent.keys, KeyIndex(self._folder)
        self._recent.add(pair(customer_of(keys), numbers.take(item_of(keys))))
        self._set_items(numbers.take(self._items))

    @property
    def _end_of_sorted(self) -> int:
        """No customer from this one on has a sorted row."""
        return self.first_customer + len(self._starts.values) - 1

    def _merge(self, keys: Hashes) -> None:
        """Sort the rows after the sorted ones in. Those before the first of them do not move."""
        if not len(keys):
            return
        if self.recent_rows:
            self._recent = KeyIndex(self._folder)
        codes = self._encode(item_of(keys))
        self._codes.extend(codes)
        is_ordered = (keys[1:] > keys[:-1]).all()
        order = None if is_ordered else keys.argsort(kind="stable")
        customer = customer_of(keys if order is None else keys.take(order))
        if order is not None or customer[0] < self._end_of_sorted:
            places = np.arange(len(keys)) if order is None else order
            self._move_into_place(customer, self.sorted_rows + 1 + places)
        self._shift_starts(customer)
        self.sorted_rows += len(keys)

    def _move_into_place(self, customer: Ints, rows: Ints) -> None:
        codes = self._codes.values
        at, is_known = self._search(customer, code := codes.take(rows))
        at += is_known & (codes.take(at) < code)
        at += np.arange(len(at))
        arrays = [codes, *(lane.values for lane in self._lanes.values())]
        new = [array.take(rows) for array in arrays]
        # Each old row moves up by the number of new ones before it, so begin at the end.
        for start in reversed(range(at[0], len(codes), MOVED_AT_ONCE)):
            stop = min(start + MOVED_AT_ONCE, len(codes))
            first, last = at.searchsorted([start, stop])
            steps = np.ones(stop - start, dtype=np.int64)
            steps[at[first:last] - start] = 0
            steps[0] += start - first - 1
            source = steps.cumsum()
            for array in arrays:
                array[start:stop] = array.take(source)
        for array, values in zip(arrays, new, strict=True):
            array[at] = values

    def _spans(self, customer: Ints) -> tuple[Ints, Ints]:
        starts = self._starts.values
        place = np.minimum(customer - self.first_customer, len(starts) - 1)
        start = starts.take(place).astype(np.int64)
        return start, starts.take(np.minimum(place + 1, len(starts) - 1)) - start

    def _search(self, customer: Ints, code: NDArray[np.uint32]) -> tuple[Ints, Bools]:
        """Each customer's last sorted row up to the code, or else their first; and if any is."""
        codes, (at, count) = self._codes.values, self._spans(customer)
        is_known, width = count > 0, len(self._items) - 1
        if 2 * self.sorted_rows > width * len(self._starts.values):
            # Where most have most items, a code all but tells its row.
            skipped = np.maximum(count + code - (width + 1), 0)
            at, count = at + skipped, np.minimum(count, code) - skipped
        for _ in range((int(count.max(initial=1)) - 1).bit_length()):
            half = count >> 1
            count -= half
            half *= codes.take(at + half, mode="clip") <= code
            at += half
        return at, is_known

    def _filled(self, customer: Ints, rows: Ints, recent: Ints) -> tuple[Hashes, Ints]:
        keys = pair(customer, self._items.take(self._codes.values.take(rows)))
        if len(recent):
            keys = np.concatenate([keys, self._recent.keys.take(recent)])
            rows = np.concatenate([rows, self.sorted_rows + 1 + recent])
        if self.filled == len(self):
            return keys, rows
        is_filled = self._lanes[self._marker].values.take(rows) > 0
        return keys[is_filled], rows[is_filled]

    def _grow_lanes(self, rows: int) -> None:
        for lane in self._lanes.values():
            lane.grow_to(rows + 1)

    def _encode(self, items: Ints) -> NDArray[np.uint32]:
        """A new item changes the codes of those after it, and may widen all."""
        codes = self._code_of.take(items, mode="clip")
        if codes.all():
            return codes
        old_items, old_codes = self._items, self._codes.values
        self._set_items(distinct(np.concatenate([old_items, items[codes == 0]])))
        self._codes = GrowableArray(0, self._code_of.dtype, self._folder)
        self._codes.extend(self._code_of.take(old_items).take(old_codes))
        return self._code_of.take(items)

    def _set_items(self, items: Ints) -> None:
        self._items = items
        self._code_of = np.zeros(int(items.max()) + 2, dtype=np.min_scalar_type(len(items) - 1))
        self._code_of[items] = np.arange(len(items))

    def _shift_starts(self, customer: Ints) -> None:
        """For a new row of each. They are in ascending order."""
        runs = run_starts(customer).nonzero()[0]
        places = customer.take(runs) - self.first_customer
        known, first = len(self._starts.values), int(places[0])
        self._starts.grow_to(max(known, int(places[-1]) + 2))
        starts = self._starts.values
        starts[known:] = starts[known - 1]
        gained = np.append(runs[1:], len(customer)).astype(np.uint32)
        if len(places) < len(starts) - first - 1:
            gained = gained.repeat(np.diff(places, append=len(starts) - 1))
        starts[first + 1 :] += gained


MAX_WEIGHT = 1 << 21
MIN_DIRTY_ROWS = 1 << 14
_SORTED_PER_RECENT, _FILLED_PER_EMPTY = 16, 8
_COPIED_AT_ONCE = 1 << 17
_NO_CUSTOMER = 2**31


class Chunks:
    """Compaction changes no value, so it can wait for a good moment, and go a chunk at a time."""

    def __init__(self, marker: Marker, columns: Container[str], folder: Path | None) -> None:
        self.marker, self._columns, self.folder = marker, columns, folder
        self._chunks = [Chunk(0, marker, folder)]
        self._bounds = [0, _NO_CUSTOMER]
        self.moves = 0
        """Counts the times that rows have changed their places."""

    def __iter__(self) -> Iterator[Chunk]:
        return iter(self._chunks)

    @property
    def dirty_ratio(self) -> float:
        """A chunk is due for compaction at 1 or more."""
        return max(map(_dirty_ratio, self._chunks))

    def around(self, customer: int) -> tuple[Chunk, int]:
        """A customer's chunk, and the first customer after it."""
        place = bisect_right(self._bounds, customer)
        return self._chunks[place - 1], self._bounds[place]

    def holding(self, customers: Ints) -> Iterator[tuple[Chunk, Ints | slice]]:
        """Each chunk that some of these belong to, with their places, in the order given."""
        if len(self._chunks) == 1:
            yield from [(self._chunks[0], slice(None))] if len(customers) else []
            return
        order = None
        if (customers[1:] >= customers[:-1]).all():
            ends = customers.searchsorted(self._bounds)
        else:
            place = np.searchsorted(self._bounds, customers, side="right").astype(np.uint16)
            order = place.argsort(kind="stable")
            ends = np.bincount(place, minlength=len(self._bounds)).cumsum()
        for chunk, (start, stop) in zip(self._chunks, pairwise(ends.tolist()), strict=True):
            if start < stop:
                yield chunk, slice(start, stop) if order is None else order[start:stop]

    def compact(self, budget: float = inf) -> int:
        """The worst first, until about `budget` rows have been moved; return how many were."""
        effort = 0
        while effort < budget and _dirty_ratio(chunk := max(self._chunks, key=_dirty_ratio)) >= 1:
            effort, self.moves = effort + chunk.weight, self.moves + 1
            chunk.merge()
            if _dirty_ratio(chunk) >= 1:
                effort += self._rebuild(chunk)
        return effort

    def shed(self, is_unused: Bools) -> int:
        """Purge one chunk that has empty rows of these items, if any has; return the effort."""
        chunk = next((each for each in self._chunks if is_unused.take(each.items).any()), None)
        return 0 if chunk is None else self._rebuild(chunk)

    def append(self, slices: Iterable[tuple[Hashes, Lanes]]) -> None:
        """Slices of whole customers, by key, who come after all that have rows."""
        self._fill(len(self._chunks) - 1, slices)

    def replace(self, chunk: Chunk, slices: Iterable[tuple[Hashes, Lanes]]) -> None:
        place = self._chunks.index(chunk)
        self._chunks[place] = Chunk(chunk.first_customer, self.marker, self.folder)
        self._fill(place, slices)

    def _fill(self, place: int, slices: Iterable[tuple[Hashes, Lanes]]) -> None:
        """Leave each chunk room to grow, before it must be split."""
        self.moves += 1
        for keys, lanes in slices:
            if self._chunks[place].weight > 0.75 * MAX_WEIGHT:
                place, first = place + 1, int(customer_of(keys[:1])[0])
                self._chunks.insert(place, Chunk(first, self.marker, self.folder))
                self._bounds.insert(place, first)
            self._chunks[place].insert(keys, _in_use(lanes))

    def _rebuild(self, chunk: Chunk) -> int:
        """Copy the filled rows to a new chunk, or to two."""
        place = self._chunks.index(chunk)
        first, stop = self._bounds[place : place + 2]
        middle = [chunk.middle_customer] if chunk.weight > MAX_WEIGHT else []
        bounds = sorted({first, *middle, stop})
        self._chunks[place : place + 1] = [self._copy(chunk, *each) for each in pairwise(bounds)]
        self._bounds[place : place + 2] = bounds
        self.moves += 1
        return 2 * chunk.weight

    def _copy(self, chunk: Chunk, customer: int, stop: int) -> Chunk:
        copy = Chunk(customer, self.marker, self.folder)
        while customer < stop:
            keys, rows, customer = chunk.rows_from(customer, stop, _COPIED_AT_ONCE)
            copy.insert(keys, _in_use(chunk.read(rows, self._columns)))
        copy.first_weight = copy.weight
        return copy


def _dirty_ratio(chunk: Chunk) -> float:
    """A chunk that one customer fills cannot be split, so it must grow before the next try."""
    return max(
        chunk.recent_rows / max(MIN_DIRTY_ROWS, chunk.sorted_rows // _SORTED_PER_RECENT),
        (len(chunk) - chunk.filled) / max(MIN_DIRTY_ROWS, chunk.filled // _FILLED_PER_EMPTY),
        chunk.weight / max(MAX_WEIGHT + 1, 1.25 * chunk.first_weight),
    )
