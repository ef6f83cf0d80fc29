"""A file of rows with its hive keys, whether it is Parquet or text."""

import posixpath
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import numpy as np

from raymesh._log import Log
from raymesh.errors import ConfigError
from raymesh.lightgbm._data import csv_text, parquet
from raymesh.lightgbm._data.blocks import ColumnRoles, RowBlock, to_blocks
from raymesh.lightgbm._data.listing import FileListing, FileLocation, list_files

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class DataFile:
    """`keys` are the columns that its hive folders stand for. A text file's `rows` are unknown.

    The `outer` ones are above the data, such as `/runs/id=7`, and count only if they are named.
    """

    filesystem: Any
    path: str
    rows: int | None
    keys: dict[str, Any]
    outer: list[str]

    def read(self, roles: ColumnRoles, span: slice) -> Iterator[RowBlock]:
        keys = {
            key: self._key(key, roles) for key in roles.choose([*self.keys], self.path, self.outer)
        }
        if self.rows is None:
            batches = csv_text.read_columns(self.filesystem, self.path, roles)
        else:
            batches = parquet.read_columns(self.filesystem, self.path, roles, span)
        for columns in batches:
            rows = max(map(len, columns.values()))
            for key, value in keys.items():
                columns.setdefault(key, np.full(rows, value))
            yield from to_blocks(columns, roles, self.path)

    def _key(self, key: str, roles: ColumnRoles) -> Any:
        if self.keys[key] is None or roles.text is None:
            return self.keys[key]
        text = _keys_in(self.path)[key]
        return text if key in roles.text else _typed({text})[text]


def find_files(locations: Sequence[FileLocation]) -> list[list[DataFile]]:
    """The files of each location of one set of data. Only Parquet's footers are read."""
    if not locations:
        return []
    with ThreadPoolExecutor(8) as pool:
        listings = [_without_strays(each, pool) for each in list_files(locations, pool)]
        paths = [path for listing in listings for path in listing.paths]
        filesystems = [listing.filesystem for listing in listings for _ in listing.paths]
        details = zip(pool.map(_count_rows, filesystems, paths), _hive_keys(paths), strict=True)
    shared = _partition_keys(paths) if len(locations) > 1 else set()

    def describe(filesystem: Any, root: str, path: str) -> DataFile:
        rows, keys = next(details)
        inner = shared | _keys_in(path.removeprefix(root)).keys()
        return DataFile(filesystem, path, rows, keys, [key for key in keys if key not in inner])

    return [
        [describe(each.filesystem, each.root, path) for path in each.paths] for each in listings
    ]


def _without_strays(listing: FileListing, pool: Executor) -> FileListing:
    """A folder may hold notes beside its data. A file named as Parquet is never taken for one."""
    if listing.paths == [listing.root]:
        return listing
    texts = list(filter(csv_text.delimiter_of, listing.paths))
    others = [path for path in listing.paths if not csv_text.delimiter_of(path)]
    verdicts = pool.map(parquet.is_parquet, [listing.filesystem] * len(others), others)
    tables = [path for path, is_parquet in zip(others, verdicts, strict=True) if is_parquet]
    if texts and tables:
        raise ConfigError(
            f"{listing.root} holds both Parquet and text files, such as {tables[0]} and "
            f"{texts[0]}; choose with a glob, such as *.parquet"
        )
    if not (texts or tables):
        raise ConfigError(f"there is no Parquet, .csv or .tsv file at {listing.root}: {others[:3]}")
    if strays := sorted(set(others) - set(tables)):
        Log().warning("skipping files that hold no table", count=len(strays), such_as=strays[:3])
    return listing._replace(paths=texts or tables)


def _count_rows(filesystem: Any, path: str) -> int | None:
    return None if csv_text.delimiter_of(path) else parquet.count_rows(filesystem, path)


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
