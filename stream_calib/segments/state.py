"""All that one join partition must not lose, and its rows as they travel to a changelog."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from stream_calib.columns import Ints, Texts, texts
from stream_calib.events import NEVER
from stream_calib.segments.metadata import PartitionMetadata
from stream_calib.segments.plan import Catalog
from stream_calib.store.arrays import factorize
from stream_calib.store.scores import ScoreStore
from stream_calib.store.table import StateTable, Values, customer_of, item_of, pair

MEMBER, EMITTED, WITHHELD = 1, 2, 4
"""On the membership topic; on the segments topic; a member, but on the control topic alone."""
INSIDE = MEMBER | WITHHELD
_COMPACT_FROM_ROWS = 10_000


@dataclass(frozen=True)
class Rows:
    """Rows of one table, by name and not by this process's numbers. An empty row is a deletion."""

    table: str
    customers: Texts
    customer: Ints
    items: Texts
    item: Ints
    values: Values


class State:
    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.store = ScoreStore()
        self.candidates = StateTable(
            {
                "probability": np.float64("nan"),
                "digest": np.uint64(0),
                "expires_at": np.int64(NEVER),
                "flags": np.uint8(0),
            }
        )
        """Each combined customer of each segment, with enough to tell what was last emitted."""
        self.tables = {"scores": self.store.scores, "candidates": self.candidates}
        self._items = {"scores": catalog.series, "candidates": catalog.segments}
        self.metadata = self.committed_metadata = PartitionMetadata()
        self.next_expiry = NEVER
        """No candidate's row expires before this."""

    def note_timers(self, expires_at: Ints) -> None:
        self.next_expiry = int(expires_at.min(initial=self.next_expiry))

    @property
    def filled(self) -> int:
        return self.store.scores.filled + self.candidates.filled

    @property
    def nbytes(self) -> int:
        return self.store.customers.nbytes + sum(each.nbytes for each in self.tables.values())

    @property
    def is_mostly_empty(self) -> bool:
        return sum(map(len, self.tables.values())) > 2 * self.filled + _COMPACT_FROM_ROWS

    def commit(self) -> None:
        self.committed_metadata = self.metadata
        for table in self.tables.values():
            table.commit()

    def undo(self) -> None:
        self.metadata = self.committed_metadata
        for table in self.tables.values():
            table.undo()

    def dump(self, name: str, rows: Ints) -> Rows:
        table = self.tables[name]
        keys = table.keys.take(rows)
        customers, customer = factorize(customer_of(keys))
        items, item = factorize(item_of(keys))
        return Rows(
            table=name,
            customers=self.store.customers.texts(customers),
            customer=customer,
            items=self._items[name].texts(items),
            item=item,
            values=table.read(rows),
        )

    def load(self, parts: Sequence[Rows]) -> None:
        """Take in committed rows, oldest first."""
        if not parts:
            return
        customers = self.store.customers.add(np.concatenate([p.customers for p in parts]))
        numbered = np.split(customers, np.cumsum([len(part.customers) for part in parts])[:-1])
        for name, table in self.tables.items():
            own = [
                (p, numbers) for p, numbers in zip(parts, numbered, strict=True) if p.table == name
            ]
            if not own:
                continue
            items = self._items[name].add(np.concatenate([part.items for part, _ in own]))
            first = np.cumsum([0, *(len(part.items) for part, _ in own)])
            keys = np.concatenate(
                [
                    pair(numbers.take(part.customer), items[start:].take(part.item))
                    for (part, numbers), start in zip(own, first, strict=False)
                ]
            )
            table.load(
                keys, {c: np.concatenate([p.values[c] for p, _ in own]) for c in table.empty}
            )
            if table is self.store.scores:
                self.store.note_loaded(keys)

    def load_metadata(self, metadata: PartitionMetadata) -> None:
        self.catalog.segments.add(texts(metadata.fingerprints.keys() | metadata.sweeping))
        self.metadata = self.committed_metadata = metadata

    def compacted(self, catalog: Catalog) -> "State":
        """A copy without the empty rows, and the customers that only they name."""
        copy = State(catalog)
        for part in self._filled_rows():
            copy.load([part])
        copy.load_metadata(self.metadata)
        return copy

    def _filled_rows(self) -> Iterator[Rows]:
        for name, table in self.tables.items():
            filled = table.is_filled().nonzero()[0]
            for start in range(0, len(filled), 1 << 16):
                yield self.dump(name, filled[start : start + (1 << 16)])
