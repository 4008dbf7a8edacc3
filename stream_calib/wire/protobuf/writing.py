"""Records as the Protobuf events of a source."""

from io import BytesIO
from typing import Any

from fastavro import schemaless_writer
from google.protobuf.json_format import ParseDict, ParseError

from stream_calib.settings import SourceSettings
from stream_calib.wire.protobuf.fields import fit
from stream_calib.wire.protobuf.format import ProtobufFormat
from stream_calib.wire.protobuf.schemas import registered_schema
from stream_calib.wire.schema_registry import SchemaRegistry


class ProtobufWriter:
    """Raises ValueError for a record that the message cannot hold."""

    def __init__(self, settings: SourceSettings, registry: SchemaRegistry | None) -> None:
        schema, prefix = ProtobufFormat(settings, registry).schema, b""
        if settings.framing in ("glue", "apicurio"):
            raise ValueError(f"only {settings.framing}'s own serializer writes its Protobuf")
        if registry and (schema is None or settings.framing == "confluent"):
            subject = settings.value_subject
            schema, prefix = registry.latest_parsed(subject, "PROTOBUF", registered_schema)
        elif settings.framing == "confluent":
            prefix = bytes(5)
        assert schema
        if not settings.message and len(schema.names) > 1:
            raise ValueError(f"`message` must say which of {', '.join(schema.names)} to write")
        self._kind = schema.named(settings.message) if settings.message else schema.at([0])
        if self._kind is None:
            raise ValueError(f"its schema has no message {settings.message}")
        stream = BytesIO()
        if prefix:
            places = schema.indexes(self._kind)
            for number in [0] if places == [0] else [len(places), *places]:
                schemaless_writer(stream, "int", number)
        self._prefix = prefix + stream.getvalue()

    def encode(self, record: Any) -> bytes:
        try:
            message = ParseDict(fit(self._kind.DESCRIPTOR, record), self._kind())
        except (ParseError, TypeError) as error:
            cause = str(error).partition("\n")[0]
            raise ValueError(f"the scores do not fit its Protobuf message ({cause})") from None
        return self._prefix + bytes(message.SerializeToString())
