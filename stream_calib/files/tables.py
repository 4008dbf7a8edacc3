"""The one way into a table: any format, plain or gzipped, as a stream of blocks."""

import gzip
import io
import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np

from stream_calib.errors import UsageError
from stream_calib.files.avro import read_avro
from stream_calib.files.blocks import Block, as_cells
from stream_calib.files.delimited import read_delimited
from stream_calib.files.frames import Frame, Source
from stream_calib.files.headers import FileLayout, Headings, Unreadable
from stream_calib.files.json_lines import read_json_lines
from stream_calib.files.options import ReadOptions
from stream_calib.files.parquet import read_arrow, read_parquet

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
    with reading(source, options.encoding):
        if isinstance(source, Frame):
            blocks = read_arrow(source.table, Headings(layout, options))
        else:
            blocks = _file_blocks(source, layout, options)
        for block in blocks:
            for name, value in options.constants.items():
                if name in layout.required + layout.optional + layout.one_of:
                    block.cells[name] = np.repeat(as_cells([value]), len(block))
            yield block


def _file_blocks(path: Path, layout: FileLayout, options: ReadOptions) -> Iterator[Block]:
    with ExitStack() as stack:
        raw = stack.enter_context(open(path, "rb"))
        size = os.fstat(raw.fileno()).st_size if raw.seekable() else 0
        gzipped = raw.peek(2).startswith(b"\x1f\x8b")
        file = stack.enter_context(gzip.GzipFile(fileobj=raw)) if gzipped else raw
        for block in _blocks(Path(path), file, layout, options, seekable=size > 0 and not gzipped):
            block.progress = block.progress or (raw.tell() / size if size else 0)
            yield block


def _blocks(
    path: Path, file: Any, layout: FileLayout, options: ReadOptions, *, seekable: bool
) -> Iterator[Block]:
    start = file.peek(4)[:4]
    if start in _OTHER_FORMATS:
        raise Unreadable(
            f"it is {_OTHER_FORMATS[start]}. Save it as CSV, JSON Lines, Parquet or Avro, "
            "plain or gzipped."
        )
    if start in _BINARY_READERS:
        read = _BINARY_READERS[start]
        headings = Headings(layout, options)
        return read(file, headings) if seekable else _from_copy(read, file, headings)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _JSON_SUFFIXES or start.startswith((b"{", b"\xef\xbb\xbf{")):
        return read_json_lines(_text(file, options, newline=None), Headings(layout, options))
    headings = Headings(layout, options, with_maps=False)
    return read_delimited(_text(file, options, newline=""), headings)


def _from_copy(
    read: Callable[[IO[bytes], Headings], Iterator[Block]], file: IO[bytes], headings: Headings
) -> Iterator[Block]:
    """For a library that seeks, given a pipe or gzip data."""
    with TemporaryFile() as copy:
        shutil.copyfileobj(file, copy)
        copy.seek(0)
        yield from read(copy, headings)


def _text(file: IO[bytes], options: ReadOptions, newline: str | None) -> IO[str]:
    return io.TextIOWrapper(file, options.encoding or "utf-8-sig", newline=newline)
