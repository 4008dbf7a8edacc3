"""A topic's messages as our events, read as its settings say."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic

from stream_calib.errors import UsageError
from stream_calib.events import Outcomes, Rejection, Scores, Suppressions
from stream_calib.settings import SourceSettings
from stream_calib.wire.assembly import Assembler, E
from stream_calib.wire.avro.format import AvroFormat, load_schema
from stream_calib.wire.avro.framing import Framing
from stream_calib.wire.conditions import matching
from stream_calib.wire.custom_format import CustomFormat
from stream_calib.wire.envelope import with_envelope
from stream_calib.wire.json_format import JsonFormat
from stream_calib.wire.mapping import FieldMapping, InputKind
from stream_calib.wire.paths import in_envelope
from stream_calib.wire.payloads import Format, Payloads
from stream_calib.wire.schema_registry import SchemaRegistry
from stream_calib.wire.tables import Message, Table


@dataclass(frozen=True)
class Decoded(Generic[E]):
    events: E
    """An `origin` is the index of a message."""
    rejections: list[Rejection]
    skipped_null: int
    skipped_where: int


class Source(Generic[E]):
    """Raises UsageError for settings that could read no event."""

    _kind: ClassVar[InputKind]
    _events: type[E]

    def __init__(self, settings: SourceSettings, registry: SchemaRegistry | None = None) -> None:
        self.settings = settings
        try:
            self._mapping = mapping = FieldMapping(
                self._kind, settings.fields, settings.constants, settings.where
            )
            self._format = _format_of(settings, mapping, registry)
        except UsageError as error:
            raise UsageError(f"Source {settings.topic}: {error}") from None
        self._envelope_where = {p: v for p, v in mapping.where.items() if in_envelope(p)}
        self._value_where = {p: v for p, v in mapping.where.items() if not in_envelope(p)}

    def read(self, messages: Sequence[Message]) -> Decoded[E]:
        """Raises Unavailable while a schema is out of reach; the same messages can be retried."""
        payloads = Payloads(messages)
        assembler = Assembler(self._events, self._mapping)
        # The envelope comes first, since the values of other teams' events may not decode.
        unread = with_envelope(Table(payloads.rows, lambda _: None), messages)
        rows = matching(unread, self._envelope_where).origins
        skipped = len(payloads.rows) - len(rows)
        rows = payloads.within_limit(rows)
        for table in self._format.tables(payloads, rows) if len(rows) else ():
            ours = matching(table, self._value_where)
            skipped += len(table.origins) - len(ours.origins)
            assembler.add(with_envelope(ours, messages))
        assembler.rejections += payloads.rejections
        events, rejections = assembler.result()
        nulls = len(messages) - len(payloads.rows)
        return Decoded(events, rejections, nulls, skipped + payloads.skipped)


class ScoreSource(Source[Scores]):
    _kind, _events = "scores", Scores


class SuppressionSource(Source[Suppressions]):
    _kind, _events = "suppressions", Suppressions


class OutcomeSource(Source[Outcomes]):
    _kind, _events = "outcomes", Outcomes


def _format_of(
    settings: SourceSettings, mapping: FieldMapping, registry: SchemaRegistry | None
) -> Format:
    if settings.schema_file and (settings.decoder or settings.format == "json"):
        raise UsageError("`schema` is for Avro alone. Remove it.")
    if settings.decoder:
        return CustomFormat(settings.decoder)
    if settings.format == "json":
        return JsonFormat(mapping.value_paths)
    schema = load_schema(settings.schema_file) if settings.schema_file else None
    framing = Framing(registry, schema, settings.framing, settings.value_subject)
    return AvroFormat(mapping.value_paths, framing)
