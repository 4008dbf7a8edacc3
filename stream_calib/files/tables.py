"""The one way into a table: any format, plain or gzipped, as a stream of blocks."""

import gzip
import io
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from stream_calib.columns import Texts
from stream_calib.errors import UsageError
from stream_calib.files.avro import read_avro
from stream_calib.files.blocks import Block
from stream_calib.files.delimited import read_delimited
from stream_calib.files.folders import Part, parts_of
from stream_calib.files.frames import Frame, Source
from stream_calib.files.headers import FileLayout, Headings, Unreadable
from stream_calib.files.json_lines import read_json_lines
from stream_calib.files.options import ReadOptions
from stream_calib.files.parquet import read_arrow, read_parquet
from stream_calib.files.shaping import shaped

_JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
_BINARY_READERS = {b"PAR1": read_parquet, b"Obj\x01": read_avro}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zX": "compressed with xz",
}


@contextmanager
def reading(path: Source, encoding: str | None = None) -> Iterator[None]:
    """Turn every failure to read the file into a message that names it."""
    try:
        yield
    except Unreadable as error:
        raise UsageError(f"{path}: {error}") from None
    except UnicodeError:
        raise UsageError(
            f"{path} is not {encoding or 'UTF-8'} text. Save it as UTF-8, or name its encoding, "
            "such as --encoding cp1252 or --encoding utf-16."
        ) from None
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise UsageError(f"{path}: its gzip data is cut short or damaged. Copy it again.") from None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror or error}.") from None


def read_table(source: Source, layout: FileLayout, options: ReadOptions) -> Iterator[Block]:
    with reading(source, options.encoding), ExitStack() as stack:
        parts = [] if isinstance(source, Frame) else stack.enter_context(parts_of(Path(source)))

        def blocks() -> Iterator[Block]:
            if not isinstance(source, Frame):
                return _joined(source, parts, layout, options)
            headings = Headings(layout, options, {})
            return (shaped(block, headings) for block in read_arrow(source.table, headings))

        def survey(name: str) -> Iterator[Texts]:
            with reading(source, options.encoding):
                yield from (block.column(name) for block in blocks())

        for block in blocks():
            block.survey = survey
            yield block


def _joined(
    source: Path, parts: list[Part], layout: FileLayout, options: ReadOptions
) -> Iterator[Block]:
    sizes = [part.path.stat().st_size for part in parts]
    total, done, last_line = max(sum(sizes), 1), 0, 0
    for part, size in zip(parts, sizes, strict=True):
        before = last_line
        with reading(part.path if part.name else source, options.encoding), ExitStack() as stack:
            raw = stack.enter_context(open(part.path, "rb"))
            gzipped = raw.peek(2).startswith(b"\x1f\x8b")
            file = stack.enter_context(gzip.GzipFile(fileobj=raw)) if gzipped else raw
            blocks, headings = _blocks(part, file, layout, options, seekable=not gzipped)
            for block in blocks:
                block = _moved(block, before) if before else block
                lines = [*block.lines[-1:].tolist(), *(each.origin for each in block.rejections)]
                last_line, block.part = max([last_line, *lines]), part.name
                block.progress = (done + (block.progress * size or raw.tell())) / total
                yield shaped(block, headings)
        done += size


def _moved(block: Block, before: int) -> Block:
    return replace(
        block,
        lines=block.lines + before,
        original=lambda line: block.original(line - before),
        rejections=[each._replace(origin=each.origin + before) for each in block.rejections],
        lines_before=before,
    )


def _blocks(
    part: Part, file: Any, layout: FileLayout, options: ReadOptions, *, seekable: bool
) -> tuple[Iterator[Block], Headings]:
    start = file.peek(4)[:4]
    if start in _OTHER_FORMATS:
        raise Unreadable(
            f"it is {_OTHER_FORMATS[start]}. Save it as CSV, JSON Lines, Parquet or Avro, "
            "plain or gzipped."
        )
    headings = Headings(layout, options, part.columns)
    if start in _BINARY_READERS:
        read = _BINARY_READERS[start]
        return read(file, headings) if seekable else _from_copy(read, file, headings), headings
    suffix = Path(part.path.name.lower().removesuffix(".gz")).suffix
    if suffix in _JSON_SUFFIXES or start.startswith((b"{", b"\xef\xbb\xbf{")):
        return read_json_lines(_text(file, options, newline=None), headings), headings
    headings = Headings(layout, options, part.columns, with_maps=False)
    return read_delimited(_text(file, options, newline=""), headings), headings


def _from_copy(
    read: Callable[[IO[bytes], Headings], Iterator[Block]], file: IO[bytes], headings: Headings
) -> Iterator[Block]:
    """For a library that seeks, given gzip data."""
    with TemporaryFile() as copy:
        shutil.copyfileobj(file, copy)
        copy.seek(0)
        yield from read(copy, headings)


def _text(file: IO[bytes], options: ReadOptions, newline: str | None) -> IO[str]:
    return io.TextIOWrapper(file, options.encoding or "utf-8-sig", newline=newline)
