"""The user's data as fragments that a member can read for itself."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import raymesh
from raymesh.errors import ConfigError
from raymesh.lightgbm._data.blocks import ColumnRoles, RowBlock, to_blocks
from raymesh.lightgbm._data.csv_text import read_text_files
from raymesh.lightgbm._data.files import DataFile
from raymesh.lightgbm._data.ray_datasets import absent_columns, refuse_filled_columns
from raymesh.lightgbm._data.reading import (
    is_location,
    is_ray_dataset,
    is_text,
    partitions,
    read_whole,
    with_files,
)
from raymesh.lightgbm._engine.communicator import RankCommunicator
from raymesh.lightgbm._engine.limits import check_row_count


@dataclass(frozen=True)
class StoredFragment:
    """A block, a table or a loader in Ray's object store. Only a loader's rows are unknown.

    `node_id` is the node that is known to have it. `absent` is from `absent_columns`.
    """

    source: str
    reference: Any
    rows: int | None
    node_id: str | None = None
    absent: dict[str, str] = field(default_factory=dict)

    def _fetch(self) -> Any:
        if self.node_id in (None, _this_node()) or raymesh.context().generation == 0:
            return self.reference.future().result()  # `ray.get` would warn of blocking an actor
        # A lost node may have had a copy. Ray would try that one too, and wait 10 s for it.
        on_that_node = NodeAffinitySchedulingStrategy(self.node_id, soft=True)
        return (
            _copy.options(scheduling_strategy=on_that_node).remote(self.reference).future().result()
        )

    def read(self, roles: ColumnRoles, span: slice) -> Iterator[RowBlock]:
        value = self._fetch()
        if self.rows is None:
            yield from read_whole(value, roles, self.source)
        elif isinstance(value, RowBlock):
            yield value.part(span)
        else:
            table = getattr(value, "iloc", value)[span]
            refuse_filled_columns(table, self.absent, roles)
            yield from to_blocks(table, roles, self.source)


Fragment = DataFile | StoredFragment


@dataclass(frozen=True)
class StoredPartition:
    """A table, an array or a loader once it has been copied, or else why it couldn't be."""

    fragments: list[StoredFragment]
    error: Exception | None = None


def store_tables(roles: ColumnRoles, data: Any, source: str) -> Any:
    """The data with a `StoredPartition` in the place of each one that the caller could change.

    `find_fragments` raises any error, so that all errors about the data come from the fit's future.
    """
    try:
        # Arrays may be mapped from disk, so they are counted before any is copied.
        check_row_count(sum(_rows_in_memory(part) for _, part in partitions(data, source)), source)
        return _stored(data, roles, source)
    except Exception as error:
        return StoredPartition([], error)


def find_fragments(data: Any, source: str) -> list[Fragment]:
    """Takes what `store_tables` gave. It runs in the driver, which reads no rows."""
    fragments = [
        fragment for name, part in with_files(data, source) for fragment in _fragments(part, name)
    ]
    check_row_count(sum(fragment.rows or 0 for fragment in fragments), source)
    return fragments


def read_shard(
    comm: RankCommunicator, fragments: Sequence[Fragment], roles: ColumnRoles
) -> list[RowBlock]:
    """A rank's range of the rows. The ranks' ranges follow each other in the data's order."""
    parts = list(_own_parts(fragments, comm.rank, comm.size))
    texts: list[list[RowBlock]] = []
    if any(map(is_text, fragments)):
        spans = [(fragment, span) for fragment, span in parts if is_text(fragment)]
        texts = read_text_files(spans, roles, comm.allgather)
    return [
        block
        for fragment, span in parts
        for block in (texts.pop(0) if is_text(fragment) else fragment.read(roles, span))
    ]


def _own_parts(
    fragments: Sequence[Fragment], rank: int, size: int
) -> Iterator[tuple[Fragment, slice]]:
    lengths = [each.length if isinstance(each, DataFile) else each.rows for each in fragments]
    known = list(filter(None, lengths))
    guess = max(2, sum(known) // max(len(known), 1))
    sizes = [guess if length is None else length for length in lengths]
    start, stop = (sum(sizes) * edge // size for edge in (rank, rank + 1))
    for fragment, length, rows in zip(fragments, lengths, sizes, strict=True):
        span = slice(max(start, 0), min(stop, rows))
        # A loader can't be divided: it goes to the rank that has its middle.
        if start <= rows // 2 < stop if length is None else span.start < span.stop:
            yield fragment, span
        start, stop = start - rows, stop - rows


def _rows_in_memory(part: Any) -> int:
    x = part[0] if isinstance(part, tuple) and part else part
    rows = next(iter(getattr(x, "shape", ())), 0)
    return rows if isinstance(rows, int) else 0  # `to_blocks` refuses a lazy table


def _stored(part: Any, roles: ColumnRoles, source: str) -> Any:
    if isinstance(part, list):
        return [_stored(each, roles, f"{source}[{place}]") for place, each in enumerate(part)]
    if is_location(part) or is_ray_dataset(part):
        return part
    node = _this_node()
    if callable(part):
        return StoredPartition([StoredFragment(source, _put_loader(part, source), None, node)])
    blocks = to_blocks(part, roles, source)
    return StoredPartition([StoredFragment(source, ray.put(b), len(b), node) for b in blocks])


def _fragments(part: Any, source: str) -> Sequence[Fragment]:
    if isinstance(part, DataFile):
        return [part]
    if not isinstance(part, StoredPartition):
        return list(_dataset_fragments(part, source))
    if part.error is not None:
        raise part.error
    return part.fragments


def _dataset_fragments(dataset: Any, source: str) -> Iterator[StoredFragment]:
    absent = absent_columns(dataset)
    # Materialized first: the members may take the CPUs that its tasks need.
    for bundle in dataset.materialize().iter_internal_ref_bundles():
        for reference, metadata in zip(bundle.block_refs, bundle.metadata, strict=True):
            yield StoredFragment(f"a block of {source}", reference, metadata.num_rows, None, absent)


def _put_loader(loader: Any, source: str) -> Any:
    try:
        return ray.put(loader)
    except TypeError as error:
        raise ConfigError(f"the loader {source} can't be sent to a member: {error}") from None


def _this_node() -> str:
    return str(ray.get_runtime_context().get_node_id())


@ray.remote(num_cpus=0)
def _copy(value: Any) -> Any:
    return value
