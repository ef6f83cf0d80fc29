"""A file of rows with its hive keys, whether it is Parquet or text."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import numpy as np

from raymesh._log import Log
from raymesh.errors import ConfigError
from raymesh.lightgbm._data import parquet
from raymesh.lightgbm._data.arrow_errors import as_config_error
from raymesh.lightgbm._data.blocks import ColumnRoles, RowBlock, to_blocks
from raymesh.lightgbm._data.columns import NULL_WORDS
from raymesh.lightgbm._data.csv_rows import is_text_file
from raymesh.lightgbm._data.listing import FileListing, FileLocation, list_files

_ROW_BYTES = 64
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_OTHER_DATA = re.compile(r"\.((csv|tsv|parquet)\.(xz|zip|7z|gz|gzip|zstd|snappy)|orc|avro)$", re.I)
_NOTE = re.compile(r"\.(md|json|ya?ml|log|pdf|html|png|py|ipynb|sql)$", re.I)


@dataclass(frozen=True)
class DataFile:
    """`keys` are the columns that its hive folders stand for. A text file's `rows` are unknown,
    and only its `size` in bytes is known.

    The `outer` ones are above the data, such as `/runs/id=7`, and count only if they are named.
    """

    filesystem: Any
    path: str
    rows: int | None
    size: int
    keys: dict[str, Any]
    outer: list[str]

    @property
    def length(self) -> int:
        """Spans count in these units, which for a text file are of about a row's size."""
        return 1 + self.size // _ROW_BYTES if self.rows is None else self.rows

    def read(self, roles: ColumnRoles, span: slice) -> Iterator[RowBlock]:
        """For Parquet. Text files are read together, by `read_text_files`."""
        for columns in parquet.read_columns(self.filesystem, self.path, roles, span, self.rows):
            yield from self.blocks(columns, roles)

    def blocks(
        self, columns: dict[str, Any], roles: ColumnRoles, null_words: frozenset[str] | None = None
    ) -> Iterator[RowBlock]:
        rows = max(map(len, columns.values()))
        for key, own in roles.choose([*self.keys], self.path, self.outer).items():
            columns.setdefault(own, np.full(rows, self._key(key, roles)))
        for block in to_blocks(columns, roles, self.path):
            if null_words is not None:
                _mark_as_text_file(block, null_words)
            yield block

    def _key(self, key: str, roles: ColumnRoles) -> Any:
        if self.keys[key] is None or roles.text is None:
            return self.keys[key]
        text = _keys_in(self.path)[key]
        return text if key in roles.text else _typed({text})[text]


def _mark_as_text_file(block: RowBlock, null_words: frozenset[str]) -> None:
    """A column with nothing but words such as NA may be text or numbers, as other files show."""
    block.null_words = null_words
    targets = {name: column.categories for name, column in block.targets.items()}
    for name, categories in (block.categories | targets).items():
        if categories and NULL_WORDS.issuperset(categories):
            block.kinds[name] = "blank"


def find_files(locations: Sequence[FileLocation]) -> list[list[DataFile]]:
    """The files of each location of one set of data. Only Parquet's footers are read."""
    if not locations:
        return []
    with ThreadPoolExecutor(8) as pool:
        listings = [_without_strays(each, pool) for each in list_files(locations, pool)]
        paths = [path for listing in listings for path in listing.paths]
        filesystems = [listing.filesystem for listing in listings for _ in listing.paths]
        details = zip(pool.map(_measure, filesystems, paths), _hive_keys(paths), strict=True)
    shared = _partition_keys(paths) if len(locations) > 1 else set()

    def describe(filesystem: Any, root: str, path: str) -> DataFile:
        (rows, size), keys = next(details)
        inner = shared | _keys_in(path.removeprefix(root)).keys()
        return DataFile(
            filesystem, path, rows, size, keys, [key for key in keys if key not in inner]
        )

    return [
        [describe(each.filesystem, each.root, path) for path in each.paths] for each in listings
    ]


def _without_strays(listing: FileListing, pool: Executor) -> FileListing:
    """A folder may hold notes beside its data. A file named as Parquet is never taken for one."""
    if listing.paths == [listing.root]:
        return listing
    texts = list(filter(is_text_file, listing.paths))
    others = [path for path in listing.paths if not is_text_file(path)]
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
        _refuse_unread_data(strays, texts or tables)
        Log().warning("skipping files that hold no table", count=len(strays), such_as=strays[:3])
    return listing._replace(paths=texts or tables)


def _refuse_unread_data(strays: list[str], tables: list[str]) -> None:
    """A file that is named like the tables holds rows too, unless it only accompanies one."""
    stems = set(map(_stem, tables))
    series = {re.sub(r"\d+", "0", posixpath.basename(stem)) for stem in stems}
    for path in strays:
        is_in_series = re.sub(r"\d+", "0", posixpath.basename(_stem(path))) in series
        is_data = is_in_series or _OTHER_DATA.search(path)
        if is_data and _stem(path) not in stems and not _NOTE.search(path):
            raise ConfigError(
                f"{path} seems to hold rows as {tables[0]} does, but isn't Parquet, .csv or .tsv. "
                "Convert it, or choose the files with a glob"
            )


def _stem(path: str) -> str:
    folder, name = posixpath.split(path)
    return posixpath.join(folder, name.partition(".")[0])


def _measure(filesystem: Any, path: str) -> tuple[int | None, int]:
    """The rows of Parquet, or the bytes of text."""
    if not is_text_file(path):
        return parquet.count_rows(filesystem, path), 0
    with as_config_error(f"can't read {path}"):
        return None, filesystem.get_file_info(path).size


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
