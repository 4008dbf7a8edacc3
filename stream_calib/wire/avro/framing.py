"""Which schema wrote each message, and where its Avro bytes begin."""

from collections.abc import Iterator
from typing import NamedTuple
from uuid import UUID

import numpy as np

from stream_calib.columns import Bools, Ints
from stream_calib.events import Reason
from stream_calib.wire.avro.schemas import OWN_INPUTS, OWN_OUTPUTS, Schema, own_schema
from stream_calib.wire.buffers import windows
from stream_calib.wire.envelope import header_values
from stream_calib.wire.payloads import Payloads
from stream_calib.wire.schema_registry import PREFIX_SIZES, SchemaRegistry
from stream_calib.wire.values import Fault

_SINGLE_OBJECT = 0xC3
_SIZES = PREFIX_SIZES | {_SINGLE_OBJECT: 10}
ID_HEADER = "__value_schema_id"

_UNFRAMED = (
    "the value has neither Confluent's nor single-object framing; for bare Avro set `schema`, "
    'and for JSON set format = "json"'
)


class Group(NamedTuple):
    schema: Schema
    rows: Ints
    prefix_size: int


class Framing:
    """With a schema given, `style` says how it is framed. Without, each message tells."""

    def __init__(
        self,
        registry: SchemaRegistry | None,
        schema: Schema | None = None,
        style: str = "none",
        subject: str | None = None,
    ) -> None:
        self._registry = registry
        self._subject = subject
        self._schema = schema
        self._style = style
        self._marked: dict[bytes, Schema] = {}
        if schema is None:
            self._marked = {own.marker: own for own in map(own_schema, OWN_INPUTS + OWN_OUTPUTS)}
        elif style == "single-object":
            self._marked = {schema.marker: schema}

    def groups(self, payloads: Payloads, rows: Ints) -> Iterator[Group]:
        """Reject the rows whose schema is unknown, and group the others by theirs."""
        if self._schema and self._style == "none":
            yield Group(self._schema, rows, 0)
            return
        for prefix, chosen, size in self._prefixes(payloads, rows):
            try:
                schema = self._schema_of(prefix)
            except Fault as fault:
                payloads.reject(chosen, fault.reason, fault.detail)
            else:
                yield Group(schema, chosen, size)

    def _prefixes(self, payloads: Payloads, rows: Ints) -> Iterator[tuple[bytes, Ints, int]]:
        if self._style == "confluent" if self._schema else self._registry:
            ids = header_values(payloads.messages, rows, ID_HEADER)
            if ids is not None:
                named: dict[bytes | None, list[int]] = {}
                for row, schema_id in zip(rows.tolist(), ids, strict=True):
                    named.setdefault(schema_id, []).append(row)
                rows = np.array(named.pop(None, []), np.int64)
                yield from ((key or b"", np.array(some), 0) for key, some in named.items())
        for _ in range(len(_SIZES) + 1):
            if not len(rows):
                return
            first = payloads.values[rows[0]]
            size = _SIZES.get(first[0], 0) if first else 0
            if not 0 < size <= len(first):
                break
            same = begin_with(payloads, rows, first[:size])
            if np.count_nonzero(same) == len(rows):
                yield first[:size], rows, size
                return
            yield first[:size], rows[same], size
            rows = rows[~same]
        # Peeling off one prefix at a time suits a few schemas, but not a mass of stray ones.
        magic, sizes = payloads.bytes[payloads.starts[rows]], payloads.sizes[rows]
        framed = np.zeros(len(rows), np.bool_)
        for byte, size in _SIZES.items():
            marks = (magic == byte) & (sizes >= size)
            framed |= marks
            some = rows[marks]
            prefixes = windows(payloads.buffer, f"S{size}")[payloads.starts[some]]
            order = prefixes.argsort(kind="stable")
            changes = np.flatnonzero(prefixes[order[1:]] != prefixes[order[:-1]]) + 1
            for group in np.split(some[order], changes) if len(some) else ():
                yield payloads.values[group[0]][:size], group, size
        yield b"", rows[~framed], 0

    def _schema_of(self, prefix: bytes) -> Schema:
        if not prefix or len(prefix) != _SIZES.get(prefix[0]):
            unframed = f"the value does not have {self._style} framing"
            raise Fault(Reason.UNDECODABLE, unframed if self._schema else _UNFRAMED)
        if self._schema and (prefix[0] == _SINGLE_OBJECT) != (self._style == "single-object"):
            raise Fault(Reason.UNDECODABLE, f"the value does not have {self._style} framing")
        if prefix[0] == _SINGLE_OBJECT:
            if prefix not in self._marked:
                raise Fault(
                    Reason.UNKNOWN_SCHEMA,
                    f"no known schema has the fingerprint {prefix[2:].hex()}; name the writer's "
                    'in `schema`, with framing = "single-object"',
                )
            return self._marked[prefix]
        if self._schema:
            return self._schema
        schema_id = int.from_bytes(prefix[1:]) if len(prefix) == 5 else UUID(bytes=prefix[1:])
        if self._registry is None:
            raise Fault(
                Reason.UNKNOWN_SCHEMA,
                f"the value names schema {schema_id} of a Schema Registry; set "
                '[schema_registry], or `schema` with framing = "confluent"',
            )
        return self._registry.schema(schema_id, self._subject)


def begin_with(payloads: Payloads, rows: Ints, prefix: bytes) -> Bools:
    whole = len(rows) == len(payloads.starts)
    starts = payloads.starts if whole else payloads.starts[rows]
    same: Bools = (payloads.sizes if whole else payloads.sizes[rows]) >= len(prefix)
    # Integers compare much faster than texts. The last word may overlap the one before.
    size = 8 if len(prefix) >= 8 else 4
    for offset in {*range(0, len(prefix) - size, size), len(prefix) - size}:
        words = windows(payloads.buffer, f"<u{size}")[offset:][starts]
        same &= words == int.from_bytes(prefix[offset : offset + size], "little")
    return same
