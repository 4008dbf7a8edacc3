"""Writing files whole or not at all, and tables as CSV or Parquet."""

import gzip
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Self
from uuid import uuid4

import numpy as np
from numpy.typing import NDArray

from stream_calib.columns import Columns
from stream_calib.errors import UsageError
from stream_calib.events import NEVER
from stream_calib.files.csv_text import csv_lines
from stream_calib.files.extras import require_analysis

_TIME_COLUMNS = ("event_time", "expires_at", "changed_at")


@contextmanager
def atomic_output(path: Path) -> Iterator[Path]:
    """Give a draft path to write to. It takes the place of `path` only if the block succeeds."""
    if path.is_dir():
        raise UsageError(f"{path} is a folder. Name a file to write.")
    if path.exists() and not path.is_file():
        yield path  # a pipe or a device, such as /dev/stdout, cannot be replaced
        return
    final = path.resolve()
    # The draft keeps the suffixes, which choose a table's format.
    draft = final.with_name(f".{uuid4().hex[:12]}{''.join(path.suffixes[-2:])}")
    try:
        new_folders = [folder for folder in final.parents if not folder.exists()]
        final.parent.mkdir(parents=True, exist_ok=True)
        draft.touch(exist_ok=False)
        if final.exists():
            draft.chmod(final.stat().st_mode)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
    try:
        yield draft
        os.replace(draft, final)
    except BaseException:
        draft.unlink(missing_ok=True)
        with suppress(OSError):  # a folder stays once it holds something else
            for folder in new_folders:
                folder.rmdir()
        raise


class TableWriter:
    """Writes batches of columns. As a context manager, it leaves the whole file or none.

    A path that ends in `.parquet` gets Parquet, any other CSV (`.tsv` with tabs, `.gz` gzipped).
    An open binary stream gets CSV. Empty text, NaN and `NEVER` are null. A column may also be a
    list of `str` or None.
    """

    def __init__(self, output: Path | IO[bytes], names: Sequence[str]) -> None:
        self.rows = 0
        self._output = output
        self._names = list(names)
        suffixes = [each.lower() for each in output.suffixes] if isinstance(output, Path) else []
        self._is_parquet = suffixes[-1:] == [".parquet"]
        self._is_gzipped = suffixes[-1:] == [".gz"]
        self._separator = b"\t" if ".tsv" in suffixes[-2:] else b","
        self._parquet: Any = None
        if self._is_parquet:
            require_analysis("Writing Parquet")

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._file: Any = self._output
            if isinstance(self._output, Path):
                draft = stack.enter_context(atomic_output(self._output))
                self._file = stack.enter_context(draft.open("wb"))
            if self._is_gzipped:
                self._file = stack.enter_context(gzip.GzipFile("", "wb", 4, self._file, mtime=0))
            if self._is_parquet:
                stack.callback(self._finish_parquet)
            else:
                self._write_csv({name: [name] for name in self._names})
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *failure: Any) -> None:
        self._stack.__exit__(*failure)

    def write(self, batch: Columns | Mapping[str, Any]) -> None:
        given = vars(batch) if isinstance(batch, Columns) else batch
        columns = {name: _typed(name, given[name]) for name in self._names}
        if self._is_parquet:
            self._write_parquet(columns)
        else:
            self._write_csv(columns)
        self.rows += len(columns[self._names[0]])

    def _write_csv(self, columns: Mapping[str, NDArray[Any] | list[str]]) -> None:
        for text in csv_lines(list(columns.values()), self._separator):
            self._file.write(text)
        self._file.flush()  # a full disk must show before any of a command's tables is in place

    def _write_parquet(self, columns: Mapping[str, NDArray[Any] | list[str]]) -> None:
        import pyarrow.parquet as pq

        table = as_arrow(columns)
        self._parquet = self._parquet or pq.ParquetWriter(self._file, table.schema)
        self._parquet.write_table(table)

    def _finish_parquet(self) -> None:
        if self._parquet is None:
            self._write_parquet({name: [] for name in self._names})
        self._parquet.close()


def as_arrow(columns: Mapping[str, Any]) -> Any:
    """A PyArrow table, with the nulls and the types of a Parquet file."""
    import pyarrow as pa

    arrays = {}
    for name, given in columns.items():
        column = _typed(name, given)
        if isinstance(column, list):
            arrays[name] = pa.array([value or None for value in column], pa.string())
        elif column.dtype.kind == "S":
            arrays[name] = pa.array(column, pa.binary(), mask=column == b"").cast(pa.string())
        elif column.dtype.kind == "M":
            arrays[name] = pa.array(column, pa.timestamp("ms", "UTC"), from_pandas=True)
        else:
            arrays[name] = pa.array(column, from_pandas=True)
    return pa.table(arrays)


def _typed(name: str, column: Any) -> NDArray[Any] | list[str]:
    if not isinstance(column, np.ndarray) or column.dtype.kind in "UOT":
        return ["" if value is None else str(value) for value in column]
    if name in _TIME_COLUMNS and column.dtype.kind == "i":
        return np.where(column == NEVER, np.datetime64("NaT"), column.astype("datetime64[ms]"))
    return column
