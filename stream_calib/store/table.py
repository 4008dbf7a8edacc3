"""Columns by customer and item, which remember each write until it is committed or undone."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream_calib.columns import Bools, Hashes, Ints
from stream_calib.store.arrays import GrowableArray, distinct
from stream_calib.store.index import KeyIndex

Values = Mapping[str, NDArray[Any]]


def pair(customer: Ints, item: Ints) -> Hashes:
    """Pack the number of a customer and that of a series or a segment into one key."""
    return ((customer << 32) | item).view(np.uint64)


def customer_of(pairs: Hashes) -> Ints:
    return pairs.view(np.int64) >> 32


def item_of(pairs: Hashes) -> Ints:
    return pairs.view(np.int64) & 0xFFFFFFFF


class StateTable:
    """Rows never move. An empty one holds the `empty` values, the first of which is NaN.

    Row 0 is always empty, and is what `find` gives for an unknown key.
    """

    def __init__(self, empty: Mapping[str, np.generic]) -> None:
        self.empty = empty
        self.filled = 0
        self._index = KeyIndex()
        self._columns = {name: GrowableArray(value) for name, value in empty.items()}
        self._marker = next(iter(empty))
        self._journal: list[tuple[Ints, Values]] = []

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._columns[name].values

    @property
    def keys(self) -> Hashes:
        return self._index.keys

    @property
    def nbytes(self) -> int:
        return self._index.nbytes + sum(self[name].nbytes for name in self._columns)

    def is_filled(self, rows: Ints | slice = slice(None)) -> Bools:
        filled: Bools = ~np.isnan(self[self._marker][rows])
        return filled

    def find(self, keys: Hashes) -> Ints:
        return self._index.find(keys)

    def add(self, keys: Hashes) -> Ints:
        before = len(self)
        rows = self._index.add(keys)
        if len(self) > before:
            for name, column in self._columns.items():
                column.extend(len(self) - before, self.empty[name])
        return rows

    def read(self, rows: Ints) -> Values:
        return {name: self[name].take(rows) for name in self._columns}

    def write(self, rows: Ints, values: Mapping[str, Any]) -> None:
        """Set every column of distinct rows."""
        if len(rows):
            self._journal.append((rows, self.read(rows)))
            self._set(rows, values)

    def clear(self, rows: Ints) -> None:
        self.write(rows, self.empty)

    def load(self, keys: Hashes, values: Values) -> None:
        """Take in committed rows. Of two with one key, the later stays."""
        rows = self.add(keys)
        for name in self._columns:
            self[name][rows] = values[name]
        self.filled = int(np.count_nonzero(self.is_filled()))

    def written(self) -> Ints:
        """The rows that have changed since the last commit."""
        if not self._journal:
            return np.empty(0, dtype=np.int64)
        return distinct(np.concatenate([rows for rows, _ in self._journal]))

    def commit(self) -> None:
        self._journal.clear()

    def undo(self) -> None:
        while self._journal:
            self._set(*self._journal.pop())

    def _set(self, rows: Ints, values: Mapping[str, Any]) -> None:
        self.filled -= int(np.count_nonzero(self.is_filled(rows)))
        for name in self._columns:
            self[name][rows] = values[name]
        self.filled += int(np.count_nonzero(self.is_filled(rows)))
