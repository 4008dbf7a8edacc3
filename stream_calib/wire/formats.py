"""Which format reads a source's values."""

from collections.abc import Iterable
from importlib.util import find_spec

from stream_calib.errors import UsageError
from stream_calib.settings import SourceSettings
from stream_calib.wire.avro.format import AvroFormat, load_schema
from stream_calib.wire.avro.framing import Framing
from stream_calib.wire.custom_format import CustomFormat
from stream_calib.wire.json_format import JsonFormat
from stream_calib.wire.paths import WHOLE, FieldPath
from stream_calib.wire.payloads import Format
from stream_calib.wire.schema_registry import SchemaRegistry
from stream_calib.wire.wrapping import BLANK_PREFIXES, Unwrapping


def format_of(
    settings: SourceSettings, paths: Iterable[FieldPath], registry: SchemaRegistry | None
) -> Format:
    if settings.schema_file and settings.format == "json":
        raise UsageError("`schema` is for Avro and Protobuf alone. Remove it.")
    if settings.message and settings.format != "protobuf":
        raise UsageError('`message` needs format = "protobuf".')
    chosen: Format
    if not settings.decoder:
        chosen = _built_in(settings, paths, registry)
    elif settings.schema_file or settings.format == "protobuf":
        chosen = CustomFormat(settings.decoder, _built_in(settings, [WHOLE], registry))
    else:
        chosen = CustomFormat(settings.decoder)
    return Unwrapping(chosen, settings.framing) if settings.framing in BLANK_PREFIXES else chosen


def _built_in(
    settings: SourceSettings, paths: Iterable[FieldPath], registry: SchemaRegistry | None
) -> Format:
    if settings.format == "json":
        as_written = any("text" in steps for steps in settings.convert.values())
        return JsonFormat(paths, as_written=as_written)
    is_wrapped = settings.framing in BLANK_PREFIXES
    if is_wrapped and not settings.schema_file:
        raise UsageError(f'framing = "{settings.framing}" needs the writer\'s `schema`.')
    if settings.format == "protobuf":
        if not all(map(find_spec, ("grpc_tools", "google"))):
            raise UsageError(
                "Protobuf needs the `protobuf` extra. "
                "Install it with: pip install 'stream-calib[protobuf]'"
            )
        from stream_calib.wire.protobuf.format import ProtobufFormat

        return ProtobufFormat(settings, registry)
    schema = load_schema(settings.schema_file) if settings.schema_file else None
    style = "none" if is_wrapped else settings.framing
    return AvroFormat(paths, Framing(registry, schema, style, settings.value_subject))
