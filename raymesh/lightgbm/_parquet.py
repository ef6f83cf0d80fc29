"""Finding Parquet files, and reading a range of one's rows."""

import fnmatch
import glob
import itertools
import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import numpy as np

from raymesh.errors import ConfigError
from raymesh.lightgbm._blocks import Block, Roles, block_rows, cut, index_columns

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class ParquetFile:
    """`keys` are the columns that its hive folders stand for."""

    filesystem: Any
    path: str
    rows: int
    keys: dict[str, Any]

    def read(self, roles: Roles, span: slice) -> Iterator[Block]:
        with _opened(self.filesystem, self.path) as file:
            schema = file.schema_arrow
            names = roles.choose(schema.names, self.path, index_columns(schema))
            categories = _numbered_categories(schema)
            for columns in _batches(file, names, span):
                for name in categories & columns.keys():
                    columns[name] = columns[name].dictionary_encode()
                rows = max(map(len, columns.values()))
                for key, value in self.keys.items():
                    columns.setdefault(key, np.full(rows, value))
                yield from cut(columns, roles, self.path)


def _numbered_categories(schema: Any) -> set[str]:
    """pandas' categories of numbers, which Arrow reads back as plain numbers."""
    stored = (schema.pandas_metadata or {}).get("columns", [])
    named = {each.get("field_name") for each in stored if each.get("pandas_type") == "categorical"}
    return named & {field.name for field in schema if not str(field.type).startswith("dictionary")}


def find_files(location: str | os.PathLike[str]) -> list[ParquetFile]:
    """The files of a path, directory, glob or URI. Only their footers are read."""
    try:
        import pyarrow as pa
        import pyarrow.fs
    except ImportError:
        raise ConfigError("reading Parquet needs pyarrow: pip install 'raymesh[tables]'") from None

    location = os.fspath(location)
    try:
        if "://" in location:
            filesystem, pattern = pa.fs.FileSystem.from_uri(location)
        else:
            filesystem = pa.fs.LocalFileSystem()
            pattern = os.path.abspath(os.path.expanduser(location))
        root, paths = _list(filesystem, pattern.rstrip("/"))
    except (OSError, pa.ArrowException) as error:
        raise ConfigError(f"can't list {location}: {error}") from None
    if not paths:
        raise ConfigError(f"there is no Parquet file at {location}")

    def count_rows(path: str) -> int:
        with _opened(filesystem, path) as file:
            return int(file.metadata.num_rows)

    with ThreadPoolExecutor(8) as pool:
        counts = list(pool.map(count_rows, paths))
    keys = _hive_keys([path.removeprefix(root) for path in paths])
    return [ParquetFile(filesystem, *file) for file in zip(paths, counts, keys, strict=True)]


def _list(filesystem: Any, pattern: str) -> tuple[str, list[str]]:
    from pyarrow.fs import FileSelector, FileType

    found = filesystem.get_file_info(pattern)
    if found.is_file:
        return pattern, [pattern]
    parts = pattern.split("/")
    literal = parts
    if found.type == FileType.NotFound:
        literal = list(itertools.takewhile(lambda part: not glob.has_magic(part), parts))
    root = "/".join(literal)
    paths = []
    for file in filesystem.get_file_info(FileSelector(root, allow_not_found=True, recursive=True)):
        below = file.path.removeprefix(root).strip("/").split("/")
        hidden = any(part[0] == "." or (part[0] == "_" and "=" not in part) for part in below)
        if file.is_file and not hidden and _matches(below, parts[len(literal) :]):
            paths.append(file.path)
    return root, sorted(paths)


def _matches(path: Sequence[str], pattern: Sequence[str]) -> bool:
    """Whether the pattern names the path or a directory above it."""
    if not pattern or not path:
        return not pattern
    if pattern[0] == "**":
        return _matches(path, pattern[1:]) or _matches(path[1:], pattern)
    return fnmatch.fnmatchcase(path[0], pattern[0]) and _matches(path[1:], pattern[1:])


def _hive_keys(paths: list[str]) -> list[dict[str, Any]]:
    keys: list[dict[str, Any]] = []
    for path in paths:
        pairs = (folder.split("=", 1) for folder in path.split("/")[:-1] if "=" in folder)
        keys.append({unquote(name): unquote(value) for name, value in pairs})
    for name in set().union(*keys):
        typed = _typed({found[name] for found in keys if name in found} - {_HIVE_NULL})
        for found in keys:
            if name in found:
                found[name] = typed.get(found[name])
    return keys


def _typed(words: set[str]) -> dict[str, Any]:
    """A folder's name carries no type, so the narrowest that fits all of a key's values counts."""
    for parse in (int, float, lambda word: ("false", "true").index(word.lower())):
        with suppress(ValueError):
            if not any("_" in word for word in words):  # Python reads 1_2 as twelve
                return {word: parse(word) for word in words}
    return {word: word for word in words}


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
