"""Scores as the messages that a source expects: its mapping, run backwards."""

from collections.abc import Iterator
from functools import cache
from io import BytesIO
from itertools import repeat
from typing import Any

import msgspec
import numpy as np
from fastavro import schemaless_writer

from stream_calib.columns import Ints
from stream_calib.errors import UsageError
from stream_calib.events import Scores
from stream_calib.settings import SourceSettings
from stream_calib.wire.avro.encoding import encode_columns
from stream_calib.wire.avro.fitting import fit
from stream_calib.wire.avro.format import load_schema
from stream_calib.wire.avro.schemas import Schema, own_schema
from stream_calib.wire.buffers import decode_texts
from stream_calib.wire.conditions import spelling
from stream_calib.wire.mapping import FieldMapping
from stream_calib.wire.paths import HEADER, KEY, TIMESTAMP, FieldPath, in_envelope
from stream_calib.wire.schema_registry import SchemaRegistry
from stream_calib.wire.values import to_number, to_text, to_time

Headers = list[tuple[str, bytes]] | None
Outgoing = tuple[bytes, bytes, Headers]

_OWN = {"score": "raw_score", "scores": "raw_scores", "class_scores": "raw_class_scores"}


class ScoreWriter:
    """Raises UsageError for scores that the source would not read back as they are."""

    def __init__(self, settings: SourceSettings, registry: SchemaRegistry | None = None) -> None:
        self._settings = settings
        self._registry = registry
        if settings.decoder:
            raise self._unfit("its `decoder` can only read")
        self._mapping = FieldMapping("scores", settings.fields, settings.constants, settings.where)
        paths = self._mapping.paths
        self._own_fields = all(path == (name,) or in_envelope(path) for name, path in paths.items())
        self._writer_schema = cache(self._find_schema)

    def encode(self, scores: Scores) -> list[Outgoing]:
        """Return a key, a value and headers for each event."""
        self._check_constants(scores)
        settings, mapping = self._settings, self._mapping
        plain = settings.format == "avro" and not settings.schema_file and not mapping.where
        flat = "score" in mapping.shapes and not scores.class_count.any()
        if plain and flat and not settings.fields:
            schema, prefix = self._writer_schema("score")
            values = encode_columns(schema.root, vars(scores), prefix)
            return list(zip(scores.customer_id.tolist(), values, repeat(None)))
        return [self._message(shape, fields) for shape, fields in self._events(scores)]

    def timestamps(self, scores: Scores) -> list[int] | None:
        """The Kafka timestamp for each event of `encode`, if the source reads `$timestamp`."""
        if self._mapping.paths.get("event_time") != TIMESTAMP:
            return None
        times: list[int] = scores.event_time[self._first_rows(scores)].tolist()
        return times

    def _first_rows(self, scores: Scores) -> Ints:
        first = np.ones(len(scores), np.bool_)
        first[1:] = scores.origin[1:] != scores.origin[:-1]
        if "score" in self._mapping.shapes:
            first |= scores.class_count == 0
        return np.flatnonzero(first)

    def _events(self, scores: Scores) -> Iterator[tuple[str, dict[str, Any]]]:
        names = ("customer_id", "model", "model_version")
        texts = {name: decode_texts(getattr(scores, name)) for name in names}
        targets, values = decode_texts(scores.target), scores.score.tolist()
        times, classes = scores.event_time.tolist(), scores.class_count.tolist()
        starts = self._first_rows(scores).tolist()
        single = "score" if "score" in self._mapping.shapes else "scores"
        for start, end in zip(starts, [*starts[1:], len(scores)], strict=False):
            fields: dict[str, Any] = {name: column[start] for name, column in texts.items()}
            shape = "class_scores" if classes[start] else single
            if shape not in self._mapping.shapes:
                raise self._unfit(f"it reads only {' and '.join(self._mapping.shapes)}")
            if shape == "score":
                fields |= {"target": targets[start] or None, "score": values[start]}
            else:
                fields[shape] = dict(zip(targets[start:end], values[start:end], strict=True))
            yield shape, fields | {"event_time": times[start]}

    def _message(self, shape: str, fields: dict[str, Any]) -> Outgoing:
        mapping = self._mapping
        placed = {path: fields[name] for name, path in mapping.paths.items() if name in fields}
        for path in mapping.where.keys() & placed.keys():
            if spelling(placed[path]) != spelling(mapping.where[path]):
                raise self._unfit(f"its `where` would skip the scores with {placed[path]!r}")
        key, headers = fields["customer_id"].encode(), []
        record: dict[Any, Any] = {}
        for path, value in (mapping.where | placed).items():
            if not in_envelope(path):
                _place(record, path, value)
            elif value is not None:
                text = value.encode() if isinstance(value, str) else msgspec.json.encode(value)
                if path == KEY:
                    key = text
                elif path[0] == HEADER:
                    headers.append((str(path[1]), text))
        if self._settings.format == "json":
            return key, msgspec.json.encode(record), headers or None
        schema, prefix = self._writer_schema(shape)
        # A schema may have a field of our name that the source does not read.
        unread = {
            name: value
            for name, value in fields.items()
            if name in schema.root.names and mapping.paths.get(name) != (name,)
        }
        stream = BytesIO()
        try:
            schemaless_writer(stream, schema.parsed, fit(schema.root, unread | record))
        except (ValueError, TypeError) as error:
            raise self._unfit(f"the scores do not fit its Avro schema ({error})") from None
        return key, prefix + stream.getvalue(), headers or None

    def _find_schema(self, shape: str) -> tuple[Schema, bytes]:
        settings, registry = self._settings, self._registry
        subject = settings.value_subject
        if settings.schema_file:
            schema = load_schema(settings.schema_file)
            if settings.framing == "confluent":
                return schema, registry.prefix(subject, schema) if registry else bytes(5)
            return schema, schema.marker if settings.framing == "single-object" else b""
        if registry and not (self._own_fields and all(map(in_envelope, self._mapping.where))):
            return registry.latest(subject)
        schema = own_schema(_OWN[shape])
        if registry is None:
            return schema, schema.marker
        # The three shapes are not compatible with each other, so they cannot share a subject.
        if shape != "score":
            subject = f"{subject.removesuffix('-value')}-stream_calib.{shape}"
        return schema, registry.prefix(subject, schema)

    def _check_constants(self, scores: Scores) -> None:
        for name, constant in self._mapping.constants.items():
            column = getattr(scores, name)
            convert = {"score": to_number, "event_time": to_time}.get(name, to_text)
            if (column != convert(constant)).any():
                raise self._unfit(f"its {name} is always {constant!r}, and the scores have another")

    def _unfit(self, cause: str) -> UsageError:
        return UsageError(
            f"Cannot write to source {self._settings.topic}: {cause}. "
            "Add a source with the default settings, and name its topic with --topic."
        )


def _place(record: Any, path: FieldPath, value: Any) -> None:
    for step, following in zip(path, [*path[1:], None], strict=True):
        if isinstance(step, int):
            record += [None] * (step + 1 - len(record))
        else:
            record.setdefault(step, None)
        if following is None:
            record[step] = value
        elif record[step] is None:
            record[step] = [] if isinstance(following, int) else {}
        record = record[step]
