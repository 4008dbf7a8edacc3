"""Blocks from decoded records, for the formats whose values have types and may be nested."""

from contextlib import suppress
from datetime import date
from decimal import Decimal
from functools import lru_cache
from typing import Any
from uuid import UUID

import numpy as np

from stream_calib.events import Reason
from stream_calib.files.blocks import Block, as_cells
from stream_calib.files.csv_text import number_cells
from stream_calib.files.headers import OTHER, Headings
from stream_calib.times import format_time
from stream_calib.wire.paths import FieldPath, follow, parse_path
from stream_calib.wire.values import EARLIEST, LATEST, Instant

BLOCK_ROWS = 16_384
_Paths = dict[str, FieldPath]
"""Our name for a field, to the steps that lead to it in a record."""


def _found_paths(keys: tuple[str, ...], headings: Headings) -> _Paths:
    paths: _Paths = {ours: (keys[place],) for ours, place in headings.find(keys).items()}
    for ours, theirs in headings.theirs.items():
        with suppress(ValueError):
            if ours not in paths and (path := parse_path(theirs))[0] in keys:
                paths[ours] = path
    return paths


def needed_paths(keys: tuple[str, ...], headings: Headings) -> _Paths:
    """Like `_found_paths`, but the file is refused where a needed field is not among the keys."""
    paths = _found_paths(keys, headings)
    if headings.missing(paths):
        raise headings.refusal(keys, paths)
    return paths


def block_of_records(records: dict[int, dict[str, Any]], headings: Headings) -> Block:
    shapes = dict.fromkeys(map(tuple, records.values()))
    if next(iter(records), None) == 1:
        needed_paths(tuple(dict.fromkeys(key for shape in shapes for key in shape)), headings)
    find = lru_cache(None)(lambda keys: _found_paths(keys, headings))
    columns: dict[str, list[Any]] = {}
    if len(shapes) == 1:
        whole = list(records.values())
        columns = {ours: follow(whole, path) for ours, path in find(*shapes).items()}
    else:
        for row, record in enumerate(records.values()):
            for ours, path in find(tuple(record)).items():
                if ours not in columns:
                    columns[ours] = [None] * len(records)
                columns[ours][row] = follow([record], path)[0]

    def original(line: int) -> dict[str, Any]:
        record = records[line]
        return record | {
            ours: follow([record], path)[0] for ours, path in find(tuple(record)).items()
        }

    block = Block(np.array(list(records), dtype=np.int64), {}, original)
    return _filled(block, columns, headings)


def block_of_columns(
    theirs: dict[str, list[Any]], paths: _Paths, first_line: int, rows: int, headings: Headings
) -> Block:
    columns = {ours: follow(theirs[str(path[0])], path[1:]) for ours, path in paths.items()}

    def original(line: int) -> dict[str, Any]:
        return {name: values[line - first_line] for name, values in (theirs | columns).items()}

    block = Block(np.arange(first_line, first_line + rows), {}, original)
    return _filled(block, columns, headings)


def _filled(block: Block, columns: dict[str, list[Any]], headings: Headings) -> Block:
    """Turn typed values into the text that a CSV file would have, so that one reader serves all."""
    for name, values in columns.items():
        if name in headings.layout.maps:
            block.maps[name] = values
            continue
        is_name = name in headings.layout.names
        kinds = set(map(type, values))
        if kinds <= {str}:
            block.cells[name] = as_cells(values)
        elif kinds == {int}:
            block.cells[name] = as_cells(list(map(repr, values)))
        elif kinds == {float} and not is_name:
            block.cells[name] = number_cells(np.array(values), nan=b"nan")
        else:
            spelt = [_as_text(value, is_name) for value in values]
            if name.startswith(OTHER):  # No row is lost for it. A NUL marks the cell as not text.
                spelt = ["\0" if text is None else text for text in spelt]
            for row in (row for row, text in enumerate(spelt) if text is None):
                needed = "text or a whole number" if is_name else "one value"
                detail = f"{name} is a {type(values[row]).__name__}, and must be {needed}"
                block.reject_row(row, Reason.INVALID_FIELD, detail)
            block.cells[name] = as_cells([text or "" for text in spelt])
    return block


def _as_text(value: Any, is_name: bool) -> str | None:
    if value is None:
        return ""
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, bool | float):
        return None if is_name else str(value)
    if isinstance(value, Instant) and EARLIEST <= value <= LATEST:
        return format_time(value)
    if isinstance(value, date):
        return value.isoformat()
    return str(value) if isinstance(value, str | int | Decimal | UUID) else None
