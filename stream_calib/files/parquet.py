"""Parquet files and data frames, through PyArrow."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import IO, Any

import numpy as np

from stream_calib.columns import MAX_TEXT_BYTES
from stream_calib.files.blocks import Block
from stream_calib.files.extras import require_analysis
from stream_calib.files.headers import OTHER, Headings, Unreadable
from stream_calib.files.records import BLOCK_ROWS, block_of_columns, needed_paths

_BLOCK_VALUES = 400_000
_MAX_ROW_VALUES = 1_000_000
_BLOCK_BYTES = 32 * 2**20
_MAX_CELL_BYTES = 2**16


def read_parquet(file: IO[bytes], headings: Headings) -> Iterator[Block]:
    require_analysis("Reading Parquet")
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        parquet = pq.ParquetFile(
            file,
            buffer_size=2**20,
            pre_buffer=False,
            coerce_int96_timestamp_unit="ms",  # Nanoseconds overflow after the year 2262.
        )
        groups = list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))

        def batches(names: list[str]) -> Iterator[Any]:
            longest = _longest_repeated(file, parquet, names, headings)
            rows = min(_rows_per_block(groups), _BLOCK_BYTES // longest or 1)
            yield from parquet.iter_batches(rows, columns=names, use_threads=False)

        yield from _blocks(parquet.schema_arrow, batches, sum(g.num_rows for g in groups), headings)
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise Unreadable(f"it cannot be read as Parquet: {error}. Export it again.") from None


def read_arrow(table: Any, headings: Headings) -> Iterator[Block]:
    return _blocks(
        table.schema, lambda names: table.select(names).to_batches(BLOCK_ROWS), len(table), headings
    )


def _blocks(
    schema: Any, batches: Callable[[list[str]], Iterable[Any]], rows: int, headings: Headings
) -> Iterator[Block]:
    paths = needed_paths(tuple(schema.names), headings)
    # A nested column is not carried along, so it need not be read.
    needed = {
        str(path[0])
        for ours, path in paths.items()
        if not (ours.startswith(OTHER) and len(path) == 1 and schema.field(path[0]).type.num_fields)
    }
    done = 0
    for batch in batches(sorted(needed)):
        columns: dict[str, list[Any]] = {str(path[0]): [()] * len(batch) for path in paths.values()}
        columns |= {name: _from_arrow(batch.column(name)) for name in needed}
        block = block_of_columns(columns, paths, done + 1, len(batch))
        done += len(batch)
        block.progress = done / max(rows, done, 1)
        yield block


def _longest_repeated(file: IO[bytes], parquet: Any, names: list[str], headings: Headings) -> int:
    """The size of the longest text in a dictionary, from which a few bytes can fill every row."""
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    paths = needed_paths(tuple(parquet.schema_arrow.names), headings)
    cells = {path for ours, path in paths.items() if not ours.startswith(OTHER)}
    cells = cells - {path[:1] for path in cells if len(path) > 1}
    texts = [each.path for each in parquet.schema if each.physical_type == "BYTE_ARRAY"]
    probe = pq.ParquetFile(
        file, metadata=parquet.metadata, read_dictionary=texts, buffer_size=2**20
    )
    longest = 1
    for group in range(parquet.num_row_groups):
        chunks = map(parquet.metadata.row_group(group).column, range(len(parquet.schema)))
        for chunk in chunks:
            path = chunk.path_in_schema
            is_read = path in texts and any(f"{path}.".startswith(f"{name}.") for name in names)
            if not is_read or not any("DICTIONARY" in each for each in chunk.encodings):
                continue
            for batch in islice(probe.iter_batches(1, [group], [path], use_threads=False), 1):
                for words in _dictionaries(batch.column(0)):
                    longest = max(longest, size := pc.max(pc.binary_length(words)).as_py() or 0)
                    is_nested = path not in names and size * chunk.num_values > 8 * _BLOCK_BYTES
                    if size > _MAX_CELL_BYTES and ((path,) in cells or is_nested):
                        raise Unreadable(
                            f"its column {path!r} has a value of {size:,} bytes. "
                            f"An id or a name may have {MAX_TEXT_BYTES}."
                        )
    return longest


def _dictionaries(column: Any) -> Iterator[Any]:
    if hasattr(column, "dictionary"):
        yield column.dictionary
    elif hasattr(column, "values"):
        yield from _dictionaries(column.values)
    elif column.type.num_fields:
        for part in column.flatten():
            yield from _dictionaries(part)


def _rows_per_block(groups: list[Any]) -> int:
    """Fewer where rows hold long maps or lists, so that a block's memory stays the same."""
    widest = 1
    for group in groups:
        values = sum(group.column(place).num_values for place in range(group.num_columns))
        widest = max(widest, values // max(group.num_rows, 1))
    if widest > _MAX_ROW_VALUES:
        raise Unreadable(f"its rows hold over {_MAX_ROW_VALUES:,} values each, which is the limit.")
    return min(BLOCK_ROWS, _BLOCK_VALUES // widest or 1)


def _from_arrow(column: Any) -> list[Any]:
    import pyarrow as pa

    values: list[Any]
    if pa.types.is_timestamp(column.type):
        moments = column.to_numpy(zero_copy_only=False).astype("datetime64[ms]")
        distinct, index = np.unique(moments.view(np.int64), return_inverse=True)
        spelt = np.datetime_as_string(distinct.view(moments.dtype)).astype(object)
        values = np.where(np.isnat(moments), "", spelt[index]).tolist()
    elif isinstance(column.type, pa.BaseExtensionType):
        values = column.to_pylist()
    elif pa.types.is_string(column.type) or not (column.null_count or column.type.num_fields):
        values = column.to_numpy(zero_copy_only=False).tolist()
    elif pa.types.is_struct(column.type):
        # A data frame's maps become one struct, with a null for each key that a row lacks.
        rows = column.to_pylist(maps_as_pydicts="lossy")
        values = [row and {k: v for k, v in row.items() if v is not None} for row in rows]
    else:
        values = column.to_pylist(maps_as_pydicts="lossy")
    return values
