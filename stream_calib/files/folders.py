"""The files that a path stands for: itself, a folder's parts, or a copy of what a pipe gives."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from urllib.parse import unquote

from stream_calib.files.headers import Unreadable

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class Part(NamedTuple):
    path: Path
    name: str
    """Its path within the folder; empty for a file that stands alone."""
    columns: dict[str, str]
    """From the `key=value` folders that it lies in."""


@contextmanager
def parts_of(path: Path) -> Iterator[list[Part]]:
    """Each part can be read again, since a later row may settle how an earlier one is read."""
    is_stdin = str(path) == "-"
    if not is_stdin and (path.is_dir() or path.is_file()):
        yield _folder_parts(path) if path.is_dir() else [Part(path, "", {})]
        return
    with TemporaryDirectory() as folder:
        copy = Path(folder, path.name)
        pipe = nullcontext(sys.stdin.buffer) if is_stdin else path.open("rb")
        with pipe as given, copy.open("wb") as file:
            shutil.copyfileobj(given, file)
        yield [Part(copy, "", {})]


def _folder_parts(root: Path) -> list[Part]:
    parts = []
    for folder, folders, files in os.walk(root, onerror=_raise):
        if not {"_delta_log", ".hoodie"}.isdisjoint(folders):
            raise Unreadable(
                "it is a Delta or Hudi table, which also keeps the rows that were replaced. "
                "Export it as Parquet."
            )
        folders[:] = sorted(filter(_holds_data, folders))
        inner = Path(folder).relative_to(root)
        pairs = (name.split("=", 1) for name in inner.parts if "=" in name)
        columns = {unquote(k): "" if v == _NULL_PARTITION else unquote(v) for k, v in pairs}
        for name in sorted(filter(_holds_data, files)):
            if (path := Path(folder, name)).is_file() and path.stat().st_size:
                parts.append(Part(path, str(inner / name), columns))
    if not parts:
        raise Unreadable("it is a folder with no files of data.")
    return parts


def _holds_data(name: str) -> bool:
    """Spark and Hive keep their notes under names such as `_SUCCESS` and `.part-0.crc`."""
    return not name.endswith(".crc") and name[0] != "." and (name[0] != "_" or "=" in name)


def _raise(error: OSError) -> None:
    raise error
