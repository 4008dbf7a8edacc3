"""Avro container files."""

from collections.abc import Iterator
from typing import IO, Any

from fastavro import parse_schema, schemaless_reader
from fastavro.read import BLOCK_READERS, HEADER_SCHEMA

from stream_calib.files.blocks import Block
from stream_calib.files.headers import Headings, Unreadable
from stream_calib.files.records import BLOCK_ROWS, block_of_records
from stream_calib.wire.avro.rows import RowDecoder
from stream_calib.wire.avro.schemas import Schema
from stream_calib.wire.values import Fault

_BLOCK_BYTES = 2 * 2**20


def read_avro(file: IO[bytes], headings: Headings) -> Iterator[Block]:
    records: dict[int, dict[str, Any]] = {}
    size = 0.0
    for number, (record, record_size) in enumerate(_sized_records(file), 1):
        records[number] = record if isinstance(record, dict) else {}
        size += record_size
        if len(records) == BLOCK_ROWS or size > _BLOCK_BYTES:
            yield block_of_records(records, headings)
            records, size = {}, 0
    if records:
        yield block_of_records(records, headings)


def _sized_records(file: Any) -> Iterator[tuple[Any, float]]:
    """fastavro's own reader has no limits, and refuses a schema with an invalid logical type."""
    try:
        header: Any = schemaless_reader(file, parse_schema(HEADER_SCHEMA))
        decoder = RowDecoder(Schema(header["meta"]["avro.schema"].decode()).root)
        read_block = BLOCK_READERS[header["meta"].get("avro.codec", b"null").decode()]
        while file.peek(1):
            count: Any = schemaless_reader(file, "long")
            block = read_block(file)
            if file.read(len(header["sync"])) != header["sync"]:
                raise ValueError("it is cut short or damaged")
            size = len(block.getvalue()) / max(count, 1)
            for _ in range(count):
                yield decoder.read(block), size
    except Exception as error:  # fastavro fails on damaged bytes with almost any type
        cause = error.detail if isinstance(error, Fault) else error
        raise Unreadable(f"it cannot be read as Avro: {cause}. Export it again.") from None
