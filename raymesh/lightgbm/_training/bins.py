"""LightGBM's bins, from a sample that is chosen by the rows' values and not their places."""

from contextlib import ExitStack
from typing import Any

import numpy as np
import xxhash

from raymesh._libc import trim_heap
from raymesh.lightgbm._data.schema import FeatureSchema
from raymesh.lightgbm._data.shards import Shard
from raymesh.lightgbm._engine.arrays import (
    Array,
    Matrix,
    hash_buckets,
    is_sparse,
    stable_hash,
    uniform,
)
from raymesh.lightgbm._engine.c_api import BinSample, NativeDataset, format_param
from raymesh.lightgbm._engine.communicator import RankCommunicator
from raymesh.lightgbm._engine.params import TrainParams
from raymesh.lightgbm._training.forced_files import BINS, as_file

_ZERO = np.float32(1e-35)  # LightGBM takes anything this small for zero
_SAMPLE = 200_000
_SHAPING = (
    *("max_bin", "max_bin_by_feature", "min_data_in_bin", "bin_construct_sample_cnt"),
    *("use_missing", "zero_as_missing", "is_enable_sparse", "feature_pre_filter", "device_type"),
)


def bins_key(
    comm: RankCommunicator, shard: Shard, schema: FeatureSchema, params: TrainParams, forced: Any
) -> str:
    """Equal keys give the same bins and rows on this rank, but for what `filter_size` drops."""
    names = list(_SHAPING)
    if params.number("bin_construct_sample_cnt", _SAMPLE) < shard.total:
        names += ["seed", "data_random_seed"]
    if params.number("min_data_in_leaf", 20) < 2:  # LightGBM may then raise it.
        names += ["min_data_in_leaf", "path_smooth", "min_sum_hessian_in_leaf"]
    settings = {name: format_param(value) for name, value in params.only(*names).items()}
    rows = xxhash.xxh3_128_hexdigest(shard.columns["hash"].data), shard.total, shard.workers
    return repr((settings, forced, schema, rows, comm.rank, comm.size))


def filter_size(params: TrainParams) -> float:
    """Features that can't give two leaves of this many rows get no bins."""
    return params.number("min_data_in_leaf", 20) if params.flag("feature_pre_filter", True) else 0


def bin_rows(bins: NativeDataset, shard: Shard, stack: ExitStack) -> NativeDataset:
    """The shard's raw rows are let go as they are binned."""
    dataset, start = stack.enter_context(bins.with_same_bins(len(shard))), 0
    while shard.matrices:
        matrix = shard.matrices.pop(0)
        dataset.push(matrix, start)
        start += matrix.shape[0]
    return dataset


def draw_sample(
    comm: RankCommunicator, shard: Shard, schema: FeatureSchema, params: TrainParams
) -> BinSample:
    """The same rows on every rank, but only the columns that this one bins."""
    width = len(schema.names)
    fraction = params.number("bin_construct_sample_cnt", _SAMPLE) / shard.total
    seed = stable_hash(str(params.get("seed")), str(params.get("data_random_seed")))
    chosen = _sample_rows(comm, shard.columns["hash"], fraction, seed)
    column_ranges = [_column_range(rank, shard, schema) for rank in range(comm.size)]
    outgoing: list[list[Matrix]] = [[] for _ in column_ranges]
    for span, matrix in shard.blocks():
        first, last = np.searchsorted(chosen, [span.start, span.stop])
        for parts, columns in zip(outgoing, column_ranges, strict=True):
            parts.append(matrix[chosen[first:last] - span.start, columns])
    parts = [part for source in comm.all_to_all(outgoing) for part in source]
    del outgoing
    trim_heap()
    counts = np.zeros(width, np.int64)
    rows = sum(part.shape[0] for part in parts)
    values, counts[column_ranges[comm.rank]] = _non_zeros(parts)
    sample = BinSample(
        values, counts, max(rows, 1)
    )  # LightGBM crashes on none; this one is all zeros
    _zero_columns_without_codes(sample, schema.categorical)
    return sample


def find_bins(
    sample: BinSample,
    rank: int,
    shard: Shard,
    schema: FeatureSchema,
    params: TrainParams,
    forced: list[Any],
) -> NativeDataset:
    """Needs LightGBM's network. The result has no rows of its own, and others copy its bins.

    LightGBM looks forced bins up by a column's place in this rank's range. It drops those whose
    place is a categorical column's number, so it hears of this range's categorical columns only.
    """
    mine = range(len(schema.names))[_column_range(rank, shard, schema)]
    categorical = [position for position in schema.categorical if position in mine]
    shifted = [
        entry | {"feature": entry["feature"] - mine.start}
        for entry in forced
        if entry["feature"] in mine
    ]
    with as_file(shifted) as path:
        settings = params.stock | {"categorical_feature": categorical, BINS: path}
        return NativeDataset.from_sample(sample, 1, shard.total, settings)


def _column_range(rank: int, shard: Shard, schema: FeatureSchema) -> slice:
    """The columns that LightGBM, with its network up, has a rank bin."""
    step = -(-len(schema.names) // shard.workers)
    return slice(rank * step, (rank + 1) * step)


def _zero_columns_without_codes(sample: BinSample, categorical: list[int]) -> None:
    """LightGBM crashes sending the bins of a column whose codes are all null or negative."""
    ends = np.cumsum(sample.counts)
    for position in categorical:
        codes = sample.values[ends[position] - sample.counts[position] : ends[position]]
        if len(codes) == sample.rows and not (codes >= 0).any():
            codes[:] = 0


def _sample_rows(comm: RankCommunicator, hashes: Array, fraction: float, seed: int) -> Array:
    """Row numbers, repeated where a row stands for its copies on other ranks too.

    Equal rows have one hash. Taking all of them or none would hide whole values from the bins, so
    they are counted across the ranks, and drawn in proportion.
    """
    if fraction >= 1:
        return np.arange(len(hashes))
    chosen = []
    for rows in hash_buckets(hashes):
        unique, first, copies = np.unique(hashes[rows], return_index=True, return_counts=True)
        owned = comm.split_by_hash(unique)
        asked = comm.all_to_all([(unique[some], copies[some]) for some in owned])
        keys, counts = map(np.concatenate, zip(*asked, strict=True))
        keys, holders, inverse = np.unique(keys, return_index=True, return_inverse=True)
        draws = np.zeros(len(counts), np.int32)
        draws[holders] = np.bincount(inverse, counts) * fraction + uniform(keys, seed)
        answers = comm.all_to_all(np.split(draws, np.cumsum([len(some) for some, _ in asked])[:-1]))
        chosen.append(np.repeat(rows[first[np.concatenate(owned)]], np.concatenate(answers)))
    return np.sort(np.concatenate(chosen))


def _non_zeros(parts: list[Matrix]) -> tuple[Array, Array]:
    if any(map(is_sparse, parts)):
        from scipy import sparse

        matrix = sparse.vstack([sparse.csr_matrix(part) for part in parts]).tocsc()
        matrix.data[np.abs(matrix.data) <= _ZERO] = 0
        matrix.eliminate_zeros()
        return matrix.data.astype(np.float64), np.diff(matrix.indptr)
    values = np.empty(sum(part.size for part in parts))
    counts, end = np.zeros(parts[0].shape[1], np.int64), 0
    for position in range(len(counts)):
        column = np.concatenate([part[:, position] for part in parts])
        # NumPy sorts several times faster than LightGBM, which is quick on sorted values.
        column = np.sort(column[~(np.abs(column) <= _ZERO)])
        values[end : end + len(column)] = column
        counts[position], end = len(column), end + len(column)
    return values, counts
