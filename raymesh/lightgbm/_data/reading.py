"""The partitions of the user's data, and reading all of them in this process. It needs no Ray."""

import os
from collections.abc import Iterator
from typing import Any, TypeGuard

from raymesh.lightgbm._data.blocks import ColumnRoles, RowBlock, to_blocks
from raymesh.lightgbm._data.csv_text import read_text_files
from raymesh.lightgbm._data.files import DataFile, find_files


def read_whole(data: Any, roles: ColumnRoles, source: str) -> Iterator[RowBlock]:
    parts = with_files(data, source)
    # Once training has settled the columns, the files needn't be held together.
    for group in [parts] if roles.text is None else [[part] for part in parts]:
        spans = [(part, slice(0, part.length)) for _, part in group if is_text(part)]
        texts = iter(read_text_files(spans, roles, alone))
        for name, part in group:
            if isinstance(part, DataFile):
                yield from next(texts) if is_text(part) else part.read(roles, slice(0, part.rows))
            elif callable(part):
                yield from read_whole(part(), roles, name)
            else:
                yield from to_blocks(part, roles, name)


def alone(value: Any) -> list[Any]:
    """An all-gather within one process."""
    return [value]


def is_text(part: Any) -> TypeGuard[DataFile]:
    return isinstance(part, DataFile) and part.rows is None


def with_files(data: Any, source: str) -> list[tuple[str, Any]]:
    """The partitions, with each location's files in its place."""
    parts = list(partitions(data, source))
    files = iter(find_files([part for _, part in parts if is_location(part)]))
    return [
        (name, each)
        for name, part in parts
        for each in (next(files) if is_location(part) else [part])
    ]


def is_ray_dataset(data: Any) -> bool:
    return hasattr(data, "iter_internal_ref_bundles")


def partitions(data: Any, source: str) -> Iterator[tuple[str, Any]]:
    if isinstance(data, list):
        for position, part in enumerate(data):
            yield from partitions(part, f"{source}[{position}]")
    else:
        yield source, data


def is_location(part: Any) -> bool:
    return isinstance(part, str | os.PathLike)
