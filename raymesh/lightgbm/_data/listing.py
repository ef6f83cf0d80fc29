"""The files that a path, a directory, a glob or a URI stands for."""

import fnmatch
import glob
import itertools
import os
import posixpath
import re
from collections.abc import Sequence
from concurrent.futures import Executor
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import quote

from raymesh._log import Log
from raymesh._uris import is_uri, shown, split_uri
from raymesh.errors import ConfigError
from raymesh.lightgbm._data.arrow_errors import as_config_error

FileLocation = str | os.PathLike[str]

# The folder in which each table format says which files are current, and the reader that obeys it.
_TABLE_FORMATS = {
    "_delta_log": ("Delta", "ray.data.read_delta"),
    ".hoodie": ("Hudi", "ray.data.read_hudi"),
    "metadata": ("Iceberg", "ray.data.read_iceberg"),
}
_ICEBERG_VERSION = re.compile(r"v?\d.*\.metadata\.json(\.gz)?")


class FileListing(NamedTuple):
    """`root` is the location up to its first wildcard.

    `table_candidates` are the folders above the files that may be a table's.
    """

    filesystem: Any
    root: str
    paths: list[str]
    table_candidates: list[str]


def list_files(locations: Sequence[FileLocation], pool: Executor) -> list[FileListing]:
    try:
        import pyarrow.fs  # noqa: F401
    except ImportError:
        raise ConfigError("reading files needs pyarrow: pip install 'raymesh[tables]'") from None

    listings = list(pool.map(_list, map(os.fspath, locations)))
    _refuse_tables(listings, pool)
    return listings


def files_under(filesystem: Any, path: str) -> list[str]:
    with as_config_error(f"can't list {path}"):
        return _search(filesystem, path).paths


def _list(location: str) -> FileListing:
    with as_config_error(f"can't list {shown(location)}", location=location):
        listing = _search(*_resolve(location))
    if not listing.paths:
        raise ConfigError(f"there is no Parquet, .csv or .tsv file at {shown(location)}")
    return listing


def _resolve(location: str) -> tuple[Any, str]:
    from pyarrow.fs import FileSystem, LocalFileSystem

    if not is_uri(location):
        # Arrow lists files with forward slashes, on Windows too.
        return LocalFileSystem(), os.path.abspath(os.path.expanduser(location)).replace(os.sep, "/")
    origin, path, query = split_uri(location)
    filesystem, pattern = FileSystem.from_uri(origin + quote(path, safe="/%") + query)
    return filesystem, pattern.rstrip("/")


def _search(filesystem: Any, pattern: str) -> FileListing:
    from pyarrow.fs import FileSelector, FileType

    found = filesystem.get_file_info(pattern)
    if found.is_file:
        return FileListing(filesystem, pattern, [pattern], _folders_above(pattern))
    parts = pattern.split("/")
    literal = parts
    if found.type == FileType.NotFound:
        literal = list(itertools.takewhile(lambda part: not glob.has_magic(part), parts))
    root = "/".join(literal)
    paths, with_log = [], set()
    for file in filesystem.get_file_info(FileSelector(root, allow_not_found=True, recursive=True)):
        below = file.path.removeprefix(root).strip("/").split("/")
        hidden = any(part[0] == "." or (part[0] == "_" and "=" not in part) for part in below)
        if file.is_file and not hidden and _matches(below, parts[len(literal) :]):
            paths.append(file.path)
        elif file.base_name in _TABLE_FORMATS:
            with_log.add(posixpath.dirname(file.path))
    with_log &= {folder for path in paths for folder in _folders_above(path)}
    return FileListing(filesystem, root, sorted(paths), [*sorted(with_log), *_folders_above(root)])


def _folders_above(path: str) -> list[str]:
    return [str(folder) for folder in PurePosixPath(path).parents if folder.name]


def _matches(path: Sequence[str], pattern: Sequence[str]) -> bool:
    """Whether the pattern names the path or a directory above it."""
    if not pattern or not path:
        return not pattern
    if pattern[0] == "**":
        return _matches(path, pattern[1:]) or _matches(path[1:], pattern)
    return fnmatch.fnmatchcase(path[0], pattern[0]) and _matches(path[1:], pattern[1:])


def _refuse_tables(listings: list[FileListing], pool: Executor) -> None:
    """Files that are named one by one may come from the table's log, so they only get a warning."""
    filesystems = {folder: each.filesystem for each in listings for folder in each.table_candidates}
    searched = {
        folder for each in listings if each.paths != [each.root] for folder in each.table_candidates
    }
    log_folders = pool.map(_table_log_folder, filesystems.values(), filesystems)
    for folder, log_folder in zip(filesystems, log_folders, strict=True):
        if log_folder is not None:
            name, reader = _TABLE_FORMATS[log_folder]
            problem = f"the {name} table {folder} keeps the files of removed and changed rows"
            if folder in searched:
                raise ConfigError(f"{problem}; read it with {reader}, and pass that Dataset")
            Log().warning(f"{problem}; name only current files, or read it with {reader}")


def _table_log_folder(filesystem: Any, folder: str) -> str | None:
    from pyarrow.fs import FileSelector, FileType

    for log_folder in _TABLE_FORMATS:
        with suppress(OSError):  # a folder above the data may be closed to this user
            path = f"{folder}/{log_folder}"
            if filesystem.get_file_info(path).type != FileType.Directory:
                continue
            if log_folder != "metadata" or any(
                _ICEBERG_VERSION.fullmatch(file.base_name)
                for file in filesystem.get_file_info(FileSelector(path))
            ):
                return log_folder
    return None
