"""Finding the columns that Ray Data fills with nulls because a Parquet file lacks them."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from raymesh.errors import ConfigError
from raymesh.lightgbm._data import parquet
from raymesh.lightgbm._data.blocks import ColumnRoles
from raymesh.lightgbm._data.columns import library_of
from raymesh.lightgbm._data.listing import files_under


def absent_columns(dataset: Any) -> dict[str, str]:
    """Maps each column that only some of the Dataset's Parquet files have to a file without it."""
    absent: dict[str, str] = {}
    with ThreadPoolExecutor(8) as pool:
        for listing in _parquet_listings(dataset):
            filesystem = listing.filesystem
            paths = [path for each in listing.paths for path in files_under(filesystem, each)]
            if listing.file_extensions:
                paths = [path for path in paths if path.endswith(tuple(listing.file_extensions))]
            if listing.partition_filter is not None:
                paths = listing.partition_filter(paths)
            found = pool.map(_stored_names, [filesystem] * len(paths), paths)
            examples = {names: path for names, path in zip(found, paths, strict=True) if names}
            everywhere = frozenset[str]().union(*examples)
            for names, path in examples.items():
                absent |= dict.fromkeys(everywhere - names, path)
    return absent


def refuse_filled_columns(table: Any, absent: dict[str, str], roles: ColumnRoles) -> None:
    """A column passes if it isn't read, or if the Dataset has dealt with its nulls."""
    if not absent:
        return
    is_pandas = library_of(table) == "pandas"
    names = [name for name in column_names(table) if name in absent]
    for name in roles.choose(names, "the Dataset"):
        if table[name].hasnans if is_pandas else table[name].null_count:
            raise ConfigError(
                f"{absent[name]} has no column {name!r}, unlike other files of the Dataset. If "
                "its rows are meant to have nulls there, pass merge_schema=True to read_parquet"
            )


def column_names(block: Any) -> list[str]:
    return list(block.columns if library_of(block) == "pandas" else block.column_names)


def _parquet_listings(dataset: Any) -> Iterator[Any]:
    """Ray Data tells which files it reads only in its plan. `input_files()` is empty for them."""
    for step in dataset._logical_plan.dag.post_order_iter():  # noqa: SLF001
        if getattr(step, "datasource_name", "").startswith("Parquet"):
            listing = step.input_dependencies[0]
            # Only `merge_schema=True` lists the files in advance.
            if listing.filesystem is not None and listing.prelisted_file_infos is None:
                yield listing


def _stored_names(filesystem: Any, path: str) -> frozenset[str]:
    """It is empty for a file without rows, and for one that Ray Data will skip or report."""
    try:
        return frozenset(parquet.column_names(filesystem, path))
    except ConfigError:
        return frozenset()
