"""Kafka Connect's JSON envelope, whose `schema` says what the values of its `payload` mean."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import msgspec

from stream_calib.wire.paths import FieldPath
from stream_calib.wire.steps import applied, from_decimal, from_epoch_days
from stream_calib.wire.tables import Column, Lists, as_list

_DATES = ("org.apache.kafka.connect.data.Date", "io.debezium.time.Date")
_Reader = Callable[[Any], Any]


def with_connect_types(column: Column, schemas: list[Any], path: FieldPath) -> Column:
    """Read the decimals and dates at this path of the payloads."""
    of_text = cache(lambda text: _reader(text, path))
    readers = [
        of_text(bytes(schema)) if type(schema) is msgspec.Raw else schema and _reader(schema, path)
        for schema in schemas
    ]
    return _read(column, readers) if any(readers) else column


def _read(column: Column, readers: list[Any]) -> Column:
    if isinstance(column, Lists):
        pairs = zip(readers, column.counts.tolist(), strict=True)
        return replace(column, items=_read(column.items, [r for r, n in pairs for _ in range(n)]))
    values = zip(as_list(column), readers, strict=True)
    return [applied(reader, value) if reader else value for value, reader in values]


def _reader(schema: Any, path: FieldPath) -> _Reader | None:
    try:
        schema = msgspec.json.decode(schema) if isinstance(schema, bytes) else schema
        for step in path:
            if not isinstance(step, str):
                schema = schema["items"]
            elif schema["type"] == "map":
                schema = schema["values"]
            else:
                schema = next(each for each in schema["fields"] if each["field"] == step)
        if schema["name"] == "org.apache.kafka.connect.data.Decimal":
            return partial(from_decimal, int(schema["parameters"]["scale"]))
        if schema["name"] == "io.debezium.data.VariableScaleDecimal":
            return lambda value: from_decimal(int(value["scale"]), value["value"])
        return from_epoch_days if schema["name"] in _DATES else None
    except (KeyError, TypeError, ValueError, OverflowError, StopIteration):
        return None
