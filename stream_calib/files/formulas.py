"""Keeping text such as =1+1 as text in a spreadsheet, in a way that our reader can undo.

A cell that a spreadsheet would run gets an apostrophe in front. So does one that already looks
escaped, which makes the rule reversible. A plain negative number is left alone.
"""

import re

import numpy as np

from stream_calib.columns import Texts
from stream_calib.wire.buffers import byte_rows

_NEEDS_ESCAPE = re.compile(
    rb"(?!-[0-9]+(?:\.[0-9]+)?(?:e-?[0-9]+)?\Z)'*(?:[=+\-@\t\r\n]| +[=+\-@])"
)
FIRST_BYTES = b"'=+-@\t\r\n "


def escaped(cell: bytes) -> bytes:
    return b"'" + cell if _NEEDS_ESCAPE.match(cell) else cell


def unescaped(cells: Texts) -> Texts:
    """Undo `escaped`, in place."""
    for row in np.flatnonzero(byte_rows(cells)[:, 0] == ord("'")).tolist():
        if _NEEDS_ESCAPE.match(cells[row]):
            cells[row] = cells[row][1:]
    return cells
