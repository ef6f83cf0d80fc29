"""A member's shard of the rows: encoded, then evened out among the members."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from raymesh.errors import ConfigError
from raymesh.lightgbm._data.blocks import RowBlock
from raymesh.lightgbm._data.schema import FeatureSchema, check_codes
from raymesh.lightgbm._data.targets import TargetReader
from raymesh.lightgbm._data.vocabulary import UnknownCategories
from raymesh.lightgbm._engine.arrays import Array, Matrix, hash_rows, mix_bits
from raymesh.lightgbm._engine.communicator import RankCommunicator
from raymesh.lightgbm._engine.limits import check_row_count

_Rows = tuple[Matrix, dict[str, Array]]


@dataclass
class Shard:
    """`columns` has the label and the hash of each row, and may have weight, query, offset, fold.

    The hash covers all of a row's values, so it names the row whichever member holds it. Only the
    first `workers` ranks have rows.
    """

    matrices: list[Matrix]
    columns: dict[str, Array]
    total: int
    workers: int

    def __len__(self) -> int:
        return len(self.columns["hash"])

    def blocks(self) -> Iterator[tuple[slice, Matrix]]:
        start = 0
        for matrix in self.matrices:
            yield slice(start, start + matrix.shape[0]), matrix
            start += matrix.shape[0]


def make_shard(
    comm: RankCommunicator,
    blocks: list[RowBlock],
    schema: FeatureSchema,
    reader: TargetReader,
    name: str,
    training: Shard | None = None,
    *,
    alone: bool = False,
) -> Shard:
    """Empties `blocks` as it goes. A validation set's rows keep their order across the ranks."""
    has_weights = any(reader.roles.weight in block.targets for block in blocks)
    summaries = comm.allgather((sum(map(len, blocks)), has_weights))
    counts = [count for count, _ in summaries]
    if not (total := sum(counts)):
        raise ConfigError(f"{name} has no rows")
    check_row_count(total, name)
    weighted = training is None or any(found for _, found in summaries)
    parts = []
    unknown = UnknownCategories()
    while blocks:
        parts.append(_encode(blocks.pop(0), schema, reader, weighted, unknown))
    if training is not None:
        _check_validation_set(comm, parts, unknown, schema, name)

    limit = 1 if alone or reader.params.serial_only else min(comm.size, total)
    if training is None and reader.roles.group is not None:
        edges = _query_edges(comm, parts, limit)
        workers = len(edges) + 1
        parts = _redistribute(
            comm, parts, lambda rows, _: np.searchsorted(edges, rows["query"], "right")
        )
    else:
        workers = min(limit if training is None else training.workers, total)
        if reader.folds:  # Each rank needs rows of every fold, and data is often in their order.
            parts = _redistribute(comm, parts, lambda rows, _: rows["hash"] % np.uint64(workers))
        elif any(counts[workers:]) or min(counts[:workers]) < 0.9 * total / workers:
            first = sum(counts[: comm.rank])
            parts = _redistribute(
                comm, parts, lambda _, places: (first + places) * workers // total
            )

    # A rank that has rows shows those without any which columns there are.
    own = {key: values[:0] for _, rows in parts[:1] for key, values in rows.items()}
    empty = next(filter(None, comm.allgather(own)))
    columns = {
        key: np.concatenate([none, *(rows.pop(key) for _, rows in parts)])
        for key, none in empty.items()
    }
    return Shard([matrix for matrix, _ in parts], columns, total, workers)


def _check_validation_set(
    comm: RankCommunicator,
    parts: list[_Rows],
    unknown: UnknownCategories,
    schema: FeatureSchema,
    name: str,
) -> None:
    has_weight = any("weight" not in rows or rows["weight"].any() for _, rows in parts)
    found = comm.allgather((has_weight, unknown))
    if not any(has_weight for has_weight, _ in found):
        raise ConfigError(f"every weight of {name} is zero")
    everywhere = UnknownCategories()
    for _, some in found:
        everywhere.include(some)
    everywhere.check(schema.vocabularies, name, is_whole=True)


def _encode(
    block: RowBlock,
    schema: FeatureSchema,
    reader: TargetReader,
    weighted: bool,
    unknown: UnknownCategories,
) -> _Rows:
    rows = reader.read(block, weighted=weighted)
    matrix = schema.encode(block, unknown)
    check_codes(matrix, schema, block.source)
    numbers = np.column_stack(
        [values for key, values in rows.items() if key not in ("query", "fold")]
    )
    hashes = hash_rows(matrix) + hash_rows(numbers, first_column=matrix.shape[1])
    rows["hash"] = mix_bits(mix_bits(hashes) + rows.get("query", np.uint64(0)))
    return matrix, rows


def _query_edges(comm: RankCommunicator, parts: list[_Rows], max_ranks: int) -> Array:
    """The first query of each rank from 1 up, which gives each about as many rows."""
    mine = np.concatenate([np.empty(0, np.uint64), *(rows["query"] for _, rows in parts)])
    edges = np.empty(0, np.uint64)
    if found := comm.gather(np.unique(mine, return_counts=True)):
        keys, counts = map(np.concatenate, zip(*found, strict=True))
        queries, inverse = np.unique(keys, return_inverse=True)
        ends = np.cumsum(np.bincount(inverse, counts))
        workers = min(max_ranks, len(queries))
        ranks = np.arange(1, workers)
        ideal = np.searchsorted(ends, ends[-1] * ranks / workers, "right")
        # However large one query is, every rank gets at least one.
        spare = np.clip(ideal - ranks, 0, len(queries) - workers)
        edges = queries[np.maximum.accumulate(spare) + ranks]
    return comm.broadcast(edges)


def _redistribute(
    comm: RankCommunicator,
    parts: list[_Rows],
    destination: Callable[[dict[str, Array], Array], Array],
) -> list[_Rows]:
    """Sends each row where it belongs, a block at a time so that none is held twice for long."""
    arrived: list[list[_Rows]] = [[] for _ in range(comm.size)]
    start = 0
    for _ in range(max(comm.allgather(len(parts)))):
        outgoing: list[_Rows | None] = [None] * comm.size
        if parts:
            matrix, rows = parts.pop(0)
            ranks = destination(rows, start + np.arange(matrix.shape[0]))
            start += matrix.shape[0]
            for rank in np.unique(ranks).tolist():
                chosen = np.flatnonzero(ranks == rank)
                outgoing[rank] = matrix[chosen], {key: rows[key][chosen] for key in rows}
        for source, part in enumerate(comm.all_to_all(outgoing)):
            if part is not None:
                arrived[source].append(part)
    return [part for source in arrived for part in source]
