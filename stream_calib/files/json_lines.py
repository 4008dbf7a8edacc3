"""JSON Lines: an object a line."""

from collections.abc import Iterator
from typing import IO

from stream_calib.events import Reason, Rejection
from stream_calib.files.blocks import Block
from stream_calib.files.headers import Headings, Unreadable
from stream_calib.files.lines import read_block
from stream_calib.files.records import BLOCK_ROWS, block_of_records
from stream_calib.wire.json_text import JSON_ERRORS, decode_json


def read_json_lines(file: IO[str], headings: Headings) -> Iterator[Block]:
    first_line, is_empty = 1, True
    while text := read_block(file):
        if first_line == 1 and text.lstrip().startswith(("[", "{\n")):
            raise Unreadable(
                "it is one JSON document, and must be JSON Lines, an object a line. "
                "Convert an array with: jq -c '.[]'"
            )
        lines = text.removesuffix("\n").split("\n")
        for start in range(0, 0 if text.isspace() else len(lines), BLOCK_ROWS):
            yield _json_block(lines[start : start + BLOCK_ROWS], first_line + start, headings)
        first_line += len(lines)
        is_empty = is_empty and text.isspace()
    if is_empty:
        raise Unreadable("it is empty. It needs a JSON object on each line.")


def _json_block(lines: list[str], first_line: int, headings: Headings) -> Block:
    records, rejections = {}, []
    for number, line in enumerate(lines, first_line):
        try:
            if not isinstance(record := decode_json(line.encode(), as_written=True), dict):
                raise ValueError(f"it is a {type(record).__name__}")
            records[number] = record
        except JSON_ERRORS as error:
            if line.strip():
                detail = f"the line is not a JSON object ({error})"
                rejections.append(Rejection(number, Reason.UNDECODABLE, detail))
    block = block_of_records(records, headings)
    block.rejections = rejections
    decoded = block.original
    block.original = lambda n: decoded(n) if n in records else {"text": lines[n - first_line]}
    return block
