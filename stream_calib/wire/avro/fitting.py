"""Our values in the types of another team's schema, ready for fastavro to write."""

from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec

from stream_calib.wire.avro.schemas import NANOS_PER_UNIT, Node
from stream_calib.wire.paths import FieldPath, format_path


def fit(node: Node, value: Any, path: FieldPath = ()) -> Any:
    """Raise ValueError, naming the field, for a value that has no place or the wrong type."""
    kind = node.kind
    if kind == "union":
        failure = ValueError(f"{format_path(path)} cannot hold {value!r}")
        # Text before numbers, so that `007` stays as it is.
        for branch in sorted(node.children, key=lambda branch: branch.kind != "string"):
            if (branch.kind == "null") == (value is None):
                try:
                    return fit(branch, value, path)
                except ValueError as error:
                    failure = error
        raise failure
    if kind == "record" and isinstance(value, dict):
        types, record = dict(zip(node.names, node.children, strict=True)), {}
        for name, item in value.items():
            if name in types:
                record[name] = fit(types[name], item, (*path, name))
            elif item is not None:
                raise ValueError(f"it has no field {format_path((*path, name))}")
        return record
    if kind == "map" and isinstance(value, dict):
        return {k: fit(node.children[0], v, (*path, k)) for k, v in value.items()}
    if kind == "array" and isinstance(value, list):
        (item,) = node.children
        filler = 0.0 if item.kind in ("float", "double") else None
        return [
            fit(item, filler if v is None else v, (*path, index)) for index, v in enumerate(value)
        ]
    if kind == "string" and isinstance(value, dict | list):
        return msgspec.json.encode(value).decode()
    try:
        return _scalar(node, value)
    except (ValueError, ArithmeticError):
        raise ValueError(f"{format_path(path)} cannot hold {value!r}") from None


def _scalar(node: Node, value: Any) -> Any:
    kind, text = node.kind, str(value)
    if kind == "null" or (kind == "boolean" and isinstance(value, bool)):
        return value
    if isinstance(value, bytes) and kind in ("bytes", "fixed"):
        return value
    if not isinstance(value, str | int | float):
        raise ValueError
    if node.logical == "uuid":
        return UUID(text).bytes
    if node.logical == "decimal":
        return round(Decimal(text), node.scale)
    if node.logical:
        units, rest = divmod(int(text) * 10**6, NANOS_PER_UNIT[node.logical])
        if rest:
            raise ValueError
        return units
    if kind in ("float", "double"):
        return float(value)
    if kind in ("int", "long") and str(int(text)) == text:
        if int(text).bit_length() < (32 if kind == "int" else 64):
            return int(text)
    elif kind == "string" or (kind == "enum" and text in node.names):
        return text
    elif kind == "bytes" or (kind == "fixed" and len(text.encode()) == node.width):
        return text.encode()
    raise ValueError
