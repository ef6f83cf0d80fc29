"""Reading a range of a Parquet file's rows."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from raymesh.errors import ConfigError
from raymesh.lightgbm._data.arrow_errors import as_config_error
from raymesh.lightgbm._data.blocks import ColumnRoles, block_rows, index_columns

_MAGIC = b"PAR1"
_SUFFIXES = (".parquet", ".parq", ".pq")


def is_parquet(filesystem: Any, path: str) -> bool:
    """Or is meant to be, and damaged. Hive and Impala give their files no suffix."""
    if path.lower().endswith(_SUFFIXES):
        return True
    with as_config_error(f"can't read {path}"), filesystem.open_input_file(path) as stream:
        return bool(stream.read(len(_MAGIC)) == _MAGIC)


def count_rows(filesystem: Any, path: str) -> int:
    with _opened(filesystem, path) as file:
        return int(file.metadata.num_rows)


def column_names(filesystem: Any, path: str) -> list[str]:
    """A file without rows counts as having none."""
    with _opened(filesystem, path) as file:
        return list(file.schema_arrow.names) if file.metadata.num_rows else []


def read_columns(
    filesystem: Any, path: str, roles: ColumnRoles, span: slice, rows: int | None = None
) -> Iterator[dict[str, Any]]:
    """`rows` is what `count_rows` gave when the file was divided."""
    with _opened(filesystem, path) as file:
        if rows not in (None, file.metadata.num_rows):
            raise ConfigError(
                f"{path} had {rows} rows when it was listed, and has {file.metadata.num_rows} "
                "here and now. Every node needs the same file, unchanged until training ends"
            )
        schema = file.schema_arrow
        names = list(roles.choose(schema.names, path, index_columns(schema)))
        categories = _numbered_categories(schema)
        for columns in _batches(file, names, span, _is_local(filesystem)):
            for name in categories & columns.keys():
                columns[name] = columns[name].dictionary_encode()
            yield columns


def _is_local(filesystem: Any) -> bool:
    return bool(filesystem.type_name == "local")


def _numbered_categories(schema: Any) -> set[str]:
    """pandas' categories of numbers, which Arrow reads back as plain numbers."""
    stored = (schema.pandas_metadata or {}).get("columns", [])
    named = {each.get("field_name") for each in stored if each.get("pandas_type") == "categorical"}
    return named & {field.name for field in schema if not str(field.type).startswith("dictionary")}


@contextmanager
def _opened(filesystem: Any, path: str) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    problem = f"can't read {path} as Parquet (every node needs it under that name)"
    is_named = str(path).lower().endswith(_SUFFIXES)
    hint = "" if is_named else " (text is read only from files named .csv or .tsv)"
    try:
        with as_config_error(problem, hint=hint), filesystem.open_input_file(path) as stream:
            if _is_local(filesystem):  # Small buffers keep a large row group from being held whole.
                yield pq.ParquetFile(stream, buffer_size=1 << 16, pre_buffer=False)
            else:  # Each request takes long, so Arrow joins a row group's into a few.
                yield pq.ParquetFile(stream, pre_buffer=True)
    finally:
        pa.default_memory_pool().release_unused()


def _batches(file: Any, names: list[str], span: slice, is_local: bool) -> Iterator[dict[str, Any]]:
    """On a disk, a column at a time within a row group, as each open one holds megabytes."""
    import pyarrow as pa

    names = names or file.schema_arrow.names[:1]  # the rows count even if no column does
    step, start = block_rows(len(names)), 0
    for group in range(file.num_row_groups):
        rows = file.metadata.row_group(group).num_rows
        part = slice(max(span.start - start, 0), min(span.stop - start, rows))
        start += rows
        if part.start < part.stop and not is_local:
            table = file.read_row_group(group, names)[part]
            yield {name: table[name] for name in names}
        elif part.start < part.stop:
            columns = {name: deque(_slices(file, group, name, part, step)) for name in names}
            while columns[names[0]]:
                yield {name: slices.popleft() for name, slices in columns.items()}
                pa.default_memory_pool().release_unused()


def _slices(file: Any, group: int, name: str, part: slice, step: int) -> Iterator[Any]:
    position = 0
    for batch in file.iter_batches(step, [group], [name], use_threads=False):
        if position + len(batch) > part.start:
            yield batch.column(name)[max(part.start - position, 0) : part.stop - position]
        position += len(batch)
        if position >= part.stop:
            return
