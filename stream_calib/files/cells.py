"""Typed columns from a block's text. A cell at fault rejects its row."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from stream_calib.columns import MAX_TEXT_BYTES, Bools, Floats, Ints, Texts
from stream_calib.errors import UsageError
from stream_calib.events import Reason
from stream_calib.files.blocks import NOT_TEXT, Block
from stream_calib.files.dates import TimeReader
from stream_calib.files.frames import Source
from stream_calib.files.numbers import Ambiguous, NumberReader
from stream_calib.files.options import ReadOptions

_AMOUNTS = ("revenue", "weight", "positive_weight")
"""The numbers that can have a thousands separator."""


class CellReader:
    """Reads the columns of one file. What earlier blocks showed settles what later ones mean."""

    def __init__(self, path: Source, options: ReadOptions) -> None:
        self._path = path
        self._options = options
        self._times = TimeReader(options)
        self._numbers: dict[str, NumberReader] = {}

    def text(self, block: Block, name: str, *, required: Bools | bool = True) -> Texts:
        cells = block.column(name)
        block.reject((cells == b"") & required, Reason.MISSING_FIELD, f"{name} is empty")
        block.reject(cells == NOT_TEXT, Reason.INVALID_FIELD, f"{name} holds a NUL, or is not text")
        if cells.itemsize > MAX_TEXT_BYTES:
            too_long = np.strings.str_len(cells) > MAX_TEXT_BYTES
            block.reject(too_long, Reason.INVALID_FIELD, f"{name} is over {MAX_TEXT_BYTES} bytes")
            cells = np.where(too_long, b"", cells)
            cells = cells.astype(f"S{max(np.strings.str_len(cells).max(), 1)}")
        return cells

    def number(self, block: Block, name: str, *, required: Bools | bool = True) -> Floats:
        """NaN where an optional cell is empty."""
        cells = self.text(block, name, required=required)
        reader = self._numbers.setdefault(
            name, NumberReader(self._options.decimal, may_be_large=name in _AMOUNTS)
        )
        with self._settled(block, name):
            numbers, faulty = reader.read(cells, point_is_usual=block.separator != ";")
        reason = Reason.INVALID_SCORE if name.endswith("score") else Reason.INVALID_FIELD
        block.reject(faulty, reason, f"{name} is not a number", cells)
        return numbers

    def time(self, block: Block, name: str) -> Ints:
        cells = self.text(block, name)
        with self._settled(block, name):
            times, faulty = self._times.read(cells, from_spreadsheet=bool(block.separator))
        detail = f"{name} is not a time such as 2026-03-04T10:30:00Z"
        block.reject(faulty, Reason.INVALID_FIELD, detail, cells)
        return times

    def choice(
        self, block: Block, name: str, meanings: Mapping[bytes, int], rows: Bools | bool = True
    ) -> Ints:
        """The meaning of each cell, in any case. Only the given rows must have one."""
        cells = self.text(block, name)
        distinct, index = np.unique(cells, return_inverse=True)
        codes = [meanings.get(cell.lower(), -1) for cell in distinct.tolist()]
        chosen = np.array(codes, dtype=np.int64)[index]
        known = ", ".join(word.decode() for word in list(meanings)[:6])
        block.reject((chosen < 0) & rows, Reason.INVALID_FIELD, f"{name} is none of {known}", cells)
        return chosen

    @contextmanager
    def _settled(self, block: Block, name: str) -> Iterator[None]:
        try:
            yield
        except Ambiguous as doubt:
            line = block.lines[np.argmax(block.cells[name] == doubt.cell)]
            raise UsageError(
                f"{self._path}, line {line}: {name} {doubt.cell.decode()!r} {doubt.remedy}"
            ) from None
