"""Parquet files with their hive keys, and reading a range of one's rows."""

import posixpath
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import numpy as np

from raymesh.errors import ConfigError
from raymesh.lightgbm._data.blocks import (
    ColumnRoles,
    RowBlock,
    block_rows,
    index_columns,
    to_blocks,
)
from raymesh.lightgbm._data.listing import ParquetLocation, list_files

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class ParquetFile:
    """`keys` are the columns that its hive folders stand for.

    The `outer` ones are above the data, such as `/runs/id=7`, and count only if they are named.
    """

    filesystem: Any
    path: str
    rows: int
    keys: dict[str, Any]
    outer: list[str]

    def read(self, roles: ColumnRoles, span: slice) -> Iterator[RowBlock]:
        keys = roles.choose(list(self.keys), self.path, self.outer)
        with _opened(self.filesystem, self.path) as file:
            schema = file.schema_arrow
            names = roles.choose(schema.names, self.path, index_columns(schema))
            categories = _numbered_categories(schema)
            for columns in _batches(file, names, span):
                for name in categories & columns.keys():
                    columns[name] = columns[name].dictionary_encode()
                rows = max(map(len, columns.values()))
                for key in keys:
                    columns.setdefault(key, np.full(rows, self.keys[key]))
                yield from to_blocks(columns, roles, self.path)


def _numbered_categories(schema: Any) -> set[str]:
    """pandas' categories of numbers, which Arrow reads back as plain numbers."""
    stored = (schema.pandas_metadata or {}).get("columns", [])
    named = {each.get("field_name") for each in stored if each.get("pandas_type") == "categorical"}
    return named & {field.name for field in schema if not str(field.type).startswith("dictionary")}


def find_files(locations: Sequence[ParquetLocation]) -> list[list[ParquetFile]]:
    """The files of each location of one set of data. Only their footers are read."""
    if not locations:
        return []
    with ThreadPoolExecutor(8) as pool:
        listings = list_files(locations, pool)
        paths = [path for listing in listings for path in listing.paths]
        filesystems = [listing.filesystem for listing in listings for _ in listing.paths]
        details = zip(pool.map(_count_rows, filesystems, paths), _hive_keys(paths), strict=True)
    shared = _partition_keys(paths) if len(locations) > 1 else set()

    def describe(filesystem: Any, root: str, path: str) -> ParquetFile:
        rows, keys = next(details)
        inner = shared | _keys_in(path.removeprefix(root)).keys()
        return ParquetFile(filesystem, path, rows, keys, [key for key in keys if key not in inner])

    return [
        [describe(each.filesystem, each.root, path) for path in each.paths] for each in listings
    ]


def _count_rows(filesystem: Any, path: str) -> int:
    with _opened(filesystem, path) as file:
        return int(file.metadata.num_rows)


def _keys_in(path: str) -> dict[str, Any]:
    pairs = (folder.split("=", 1) for folder in path.split("/")[:-1] if "=" in folder)
    return {unquote(name): unquote(value) for name, value in pairs}


def _partition_keys(paths: list[str]) -> set[str]:
    """The keys of the partitioned directory that the files were picked from, if there is one."""
    paths = [path.lstrip("/") for path in paths]
    top = posixpath.commonpath(list(map(posixpath.dirname, paths)))
    while "=" in posixpath.basename(top):
        top = posixpath.dirname(top)
    keys = [_keys_in(path.removeprefix(top)) for path in paths]
    names = set(keys[0]).intersection(*keys)
    differ = any(found[name] != keys[0][name] for found in keys for name in names)
    return names if differ else set()


def _hive_keys(paths: list[str]) -> list[dict[str, Any]]:
    keys = list(map(_keys_in, paths))
    for name in set().union(*keys):
        typed = _typed({found[name] for found in keys if name in found} - {_HIVE_NULL})
        for found in keys:
            if name in found:
                found[name] = typed.get(found[name])
    return keys


def _typed(texts: set[str]) -> dict[str, Any]:
    """A folder's name carries no type, so the narrowest that fits all of a key's values counts."""
    for parse in (int, float, lambda text: ("false", "true").index(text.lower())):
        with suppress(ValueError):
            if not any("_" in text for text in texts):  # Python reads 1_2 as twelve
                return {text: parse(text) for text in texts}
    return {text: text for text in texts}


@contextmanager
def _opened(filesystem: Any, path: str) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with filesystem.open_input_file(path) as stream:
            # Small buffers keep a large row group from being held whole.
            yield pq.ParquetFile(stream, buffer_size=1 << 16, pre_buffer=False)
    except (OSError, pa.ArrowException) as error:
        raise ConfigError(
            f"can't read {path} as Parquet (every node needs it under that name): {error}"
        ) from None
    finally:
        pa.default_memory_pool().release_unused()


def _batches(file: Any, names: list[str], span: slice) -> Iterator[dict[str, Any]]:
    """A column at a time within a row group, since each open column holds megabytes of pages."""
    import pyarrow as pa

    names = names or file.schema_arrow.names[:1]  # the rows count even if no column does
    step, start = block_rows(len(names)), 0
    for group in range(file.num_row_groups):
        rows = file.metadata.row_group(group).num_rows
        part = slice(max(span.start - start, 0), min(span.stop - start, rows))
        start += rows
        if part.start < part.stop:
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
