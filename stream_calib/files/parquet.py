"""Parquet files and data frames, through PyArrow."""

from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import numpy as np

from stream_calib.files.blocks import Block
from stream_calib.files.extras import require_analysis
from stream_calib.files.headers import OTHER, Headings, Unreadable
from stream_calib.files.records import BLOCK_ROWS, block_of_columns, needed_paths

_BLOCK_VALUES = 400_000
_MAX_ROW_VALUES = 1_000_000


def read_parquet(file: IO[bytes], headings: Headings) -> Iterator[Block]:
    require_analysis("Reading Parquet")
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        parquet = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        rows = _rows_per_block(parquet.metadata)
        yield from _blocks(
            parquet.schema_arrow,
            lambda names: parquet.iter_batches(rows, columns=names, use_threads=False),
            parquet.metadata.num_rows,
            headings,
        )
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
        block = block_of_columns(columns, paths, done + 1, len(batch), headings)
        done += len(batch)
        block.progress = done / rows
        yield block


def _rows_per_block(metadata: Any) -> int:
    """Fewer where rows hold long maps or lists, so that a block's memory stays the same."""
    widest = 1
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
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
    elif pa.types.is_string(column.type) or not (column.null_count or column.type.num_fields):
        values = column.to_numpy(zero_copy_only=False).tolist()
    elif pa.types.is_map(column.type):
        values = [None if pairs is None else dict(pairs) for pairs in column.to_pylist()]
    elif pa.types.is_struct(column.type):
        # A data frame's maps become one struct, with a null for each key that a row lacks.
        rows = column.to_pylist()
        values = [row and {k: v for k, v in row.items() if v is not None} for row in rows]
    else:
        values = column.to_pylist()
    return values
