"""The column-wise decoder: from the places that a walk finds to typed columns."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream_calib.columns import MAX_TEXT_BYTES, Bools, Ints, Texts
from stream_calib.store.hashing import hash_texts
from stream_calib.wire.avro.schemas import Node, to_millis
from stream_calib.wire.avro.walking import TEXT, ValueSpans, Walk
from stream_calib.wire.buffers import broken_texts, byte_rows, gather_texts, windows
from stream_calib.wire.limits import MAX_MAP_ENTRIES
from stream_calib.wire.paths import FieldPath, PathTree
from stream_calib.wire.tables import Column, Lists, Maps, Typed, as_list

_MAX_WEIGHT = 5000
"""A schema with more nodes is recursive, in practice, and leaves too few rows to each branch."""

_KEYS, _VALUES = PathTree(("keys",)), PathTree(("values",))
_HEX = np.array([b"%02x" % byte for byte in range(256)])


def decode_columns(
    root: Node, wanted: PathTree, buffer: bytes, starts: Ints, ends: Ints
) -> tuple[dict[FieldPath, Column], Bools]:
    """Return the columns that hold any value, and mark the rows whose values mean nothing."""
    if root.weight > _MAX_WEIGHT or wanted.path is not None:
        return {}, np.ones(len(starts), np.bool_)
    walk, rows = Walk(buffer, ends), np.arange(len(starts))
    # Only these events can pass the limit on entries, which the other decoder counts.
    walk.refuse(rows, ends - starts > MAX_MAP_ENTRIES)
    walk.refuse(rows, walk.over(root, rows, starts, wanted) != ends)
    return _columns(walk), walk.refused


def _columns(walk: Walk) -> dict[FieldPath, Column]:
    count = len(walk.ends)
    columns: dict[FieldPath, Column] = {}
    for path, spans in walk.spans.items():
        parts = [(place.rows, _read(walk, place)) for place in spans]
        if len(parts) == 1 and isinstance(parts[0][1], Typed | Maps):
            columns[path] = _spread(parts[0][1], parts[0][0], count)
            continue
        mixed: list[Any] = [None] * count
        for rows, part in parts:
            for row, value in zip(rows.tolist(), as_list(part), strict=True):
                mixed[row] = value
        columns[path] = mixed
    for tree, place in walk.lists.values():
        columns |= _lists(walk, tree, place)
    return columns


def _lists(walk: Walk, wanted: PathTree, place: ValueSpans) -> dict[FieldPath, Column]:
    counts, owners, starts = _entries(walk, place)
    items = Walk(walk.buffer, walk.ends[owners])
    items.over(place.node.children[0], np.arange(len(owners)), starts, wanted)
    columns = _columns(items)
    walk.refuse(owners, items.refused)
    whole = np.zeros(len(walk.ends), np.int64)
    whole[place.rows] = counts
    # The other decoder tells an empty list from none.
    walk.refuse(place.rows, counts == 0)
    given = [None] * len(whole)
    return {
        path: Lists(whole, columns.get(path) or [None] * len(owners), given)
        for path in wanted.paths()
    }


def _entries(walk: Walk, place: ValueSpans) -> tuple[Ints, Ints, Ints]:
    """For the rows that stand: how many entries each has, each entry's row, and its start."""
    kept = ~walk.refused[place.rows]
    counts = place.sizes * kept
    return counts, np.repeat(place.rows, counts), place.starts[np.repeat(kept, place.sizes)]


def _spread(part: Typed | Maps, rows: Ints, count: int) -> Column:
    """Make a whole column of the values of some rows. The others are null."""
    if len(rows) == count:
        return part
    values = part.counts if isinstance(part, Maps) else part.values
    whole, null = np.zeros(count, values.dtype), np.ones(count, np.bool_)
    whole[rows], null[rows] = values, False
    if isinstance(part, Maps):
        return Maps(whole, part.keys, part.values, null)
    return Typed(whole, null, part.instants)


def _read(walk: Walk, place: ValueSpans) -> Column:
    node, rows, starts, _ = place
    if node.kind == "map":
        return _maps(walk, place)
    if node.kind in ("int", "long"):
        numbers = walk.varints.read(starts)[0]
        if node.logical == "date":
            walk.refuse(rows, numbers != numbers.astype(np.int32))
        if node.logical:
            return Typed(to_millis(numbers, node.logical), instants=True)
        return Typed(numbers)
    if node.kind == "double":
        return Typed(windows(walk.buffer, "<f8")[starts])
    if node.kind == "float":
        with np.errstate(invalid="ignore"):
            return Typed(windows(walk.buffer, "<f4")[starts].astype(np.float64))
    if node.kind == "boolean":
        return Typed(windows(walk.buffer, np.uint8)[starts] != 0)
    if node.kind == "enum":
        symbols = np.array([*(name.encode() for name in node.names), b""])
        if symbols.itemsize <= MAX_TEXT_BYTES:
            return Typed(symbols.take(walk.varints.counts(starts)[0], mode="clip"))
    elif node.logical == "uuid":
        return Typed(_uuids(windows(walk.buffer, "S16")[starts]))
    elif node.logical is None:
        sizes = place.sizes if node.width is None else np.full(len(rows), node.width)
        return Typed(_texts(walk, rows, starts, sizes))
    walk.refused[rows] = True
    return [None] * len(rows)


def _texts(walk: Walk, rows: Ints, starts: Ints, sizes: NDArray[Any]) -> Texts:
    if sizes.itemsize > 1:
        walk.refuse(rows, sizes > MAX_TEXT_BYTES)
    if np.count_nonzero(walk.refused):
        sizes = np.where(walk.refused[rows], 0, sizes)
    texts = gather_texts(walk.buffer, starts, sizes)
    broken = broken_texts(texts, sizes)
    if broken is not None:
        walk.refuse(rows, broken)
        texts[broken] = b""
    return texts


def _uuids(raw: Texts) -> Texts:
    digits = _HEX.take(byte_rows(raw)).view(np.uint8)
    return np.insert(digits, [8, 12, 16, 20], ord("-"), axis=1).ravel().view("S36")


def _maps(walk: Walk, place: ValueSpans) -> Maps:
    counts, owners, starts = _entries(walk, place)
    if not len(owners):
        return Maps(counts, [], [])
    entries, rows = Walk(walk.buffer, walk.ends[owners]), np.arange(len(owners))
    entries.over(place.node.children[0], rows, entries.over(TEXT, rows, starts, _KEYS), _VALUES)
    columns = _columns(entries)
    keys = columns[("keys",)]
    assert isinstance(keys, Typed)
    walk.refuse(owners, entries.refused | _repeated(owners, keys.values))
    return Maps(counts, keys, columns.get(("values",)) or [None] * len(owners))


def _repeated(owners: Ints, keys: Texts) -> Bools:
    """Mark the keys that may stand twice in one map."""
    hashes = hash_texts(keys) + owners.view(np.uint64)
    ordered = np.sort(hashes)
    return np.isin(hashes, ordered[1:][ordered[1:] == ordered[:-1]])
