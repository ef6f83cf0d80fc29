"""Cross-validation's folds, which are chosen by the rows' values and not by their places."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from raymesh.errors import ConfigError
from raymesh.lightgbm._data.shards import Shard
from raymesh.lightgbm._engine.arrays import Array, copy_numbers, mix_bits, stable_hash
from raymesh.lightgbm._engine.communicator import RankCommunicator
from raymesh.lightgbm._training.metrics import Evals

VALID = "valid"


class Folds(NamedTuple):
    """`nfold` is `None` if a column says how many there are."""

    nfold: int | None
    seed: int
    expanding: bool = False

    def sides(self, fold_of: Array, count: int) -> list[tuple[Array, Array]]:
        """For each model, the marks of the rows that it trains on, and of those it predicts."""
        if self.expanding:
            return [(fold_of < fold, fold_of == fold) for fold in range(1, count)]
        return [(fold_of != fold, fold_of == fold) for fold in range(count)]


def given_folds(comm: RankCommunicator, shard: Shard, folds: Folds) -> tuple[Array, int]:
    """Each row's fold as its column has it, and the count of the folds."""
    fold_of = shard.columns["fold"]
    is_split = False
    if "query" in shard.columns:
        _, first, query = np.unique(shard.columns["query"], return_index=True, return_inverse=True)
        is_split = bool((fold_of != fold_of[first][query]).any())
    found = comm.allgather((int(fold_of.max(initial=0)), is_split))
    count = 1 + max(highest for highest, _ in found)
    if any(is_split for _, is_split in found):
        raise ConfigError("the rows of one query are in several folds; give each query one fold")
    if count < 2:
        raise ConfigError("the fold column has one value only, and cv needs two folds or more")
    if folds.nfold not in (None, count):
        raise ConfigError(f"nfold is {folds.nfold}, but the fold column has {count} values")
    return fold_of, count


def deal_folds(
    comm: RankCommunicator, shard: Shard, folds: Folds, *, stratified: bool
) -> tuple[Array, int]:
    """As `given_folds`. Rows or whole queries are dealt out in turn, in their hashes' order.

    Copies of a row are numbered, and each falls by chance. If they were dealt out evenly, the
    labels of the rows that are trained on would give away those that are held out. Copies may
    change places with the sharding, which changes no fold's contents.
    """
    nfold = folds.nfold or 5
    columns, by_query = shard.columns, "query" in shard.columns
    keys, rows = columns["hash"], np.arange(len(shard))
    if by_query:
        keys, rows = np.unique(columns["query"], return_inverse=True)
    strata = columns["label"] if stratified and not by_query else np.zeros(len(keys), np.int8)
    answers = [np.empty(0, np.int32)] * comm.size
    if found := comm.gather((keys, strata)):
        all_keys, all_strata = map(np.concatenate, zip(*found, strict=True))
        all_keys += mix_bits(mix_bits(copy_numbers(all_keys)))
        shuffled = mix_bits(mix_bits(all_keys + np.uint64(stable_hash("folds", folds.seed))))
        order = np.lexsort((shuffled, all_strata))
        dealt = np.empty(len(order), np.int32)
        dealt[order] = np.arange(len(order)) % nfold
        answers = np.split(dealt, np.cumsum([len(some) for some, _ in found])[:-1])
    if (count := sum(comm.allgather(len(keys)))) < nfold:
        things = "queries" if by_query else "rows"
        raise ConfigError(f"nfold is {nfold}, but the data has only {count} {things}")
    mine: Array = comm.all_to_all(answers)[0]
    return mine[rows], nfold


def part_of(comm: RankCommunicator, shard: Shard, chosen: Array) -> Shard:
    matrices = [matrix[chosen[span]] for span, matrix in shard.blocks() if chosen[span].any()]
    columns = {key: values[chosen] for key, values in shard.columns.items()}
    return Shard(matrices, columns, sum(comm.allgather(int(chosen.sum()))), shard.workers)


def over_folds(evals: Sequence[Evals], start: int = 0) -> tuple[Evals, Evals]:
    """The mean and the standard deviation, for the rounds after `start`."""
    values = {
        metric: np.array([each[VALID][metric][start:] for each in evals])
        for metric in evals[0].get(VALID, ())
    }
    means = {metric: some.mean(axis=0).tolist() for metric, some in values.items()}
    return {VALID: means}, {VALID: {m: some.std(axis=0).tolist() for m, some in values.items()}}


def summarize_folds(evals: Sequence[Evals], rounds: int) -> dict[str, list[float]]:
    means, deviations = (each[VALID] for each in over_folds(evals))
    return {
        f"{VALID} {metric}-{name}": values[metric][:rounds]
        for metric in means
        for name, values in (("mean", means), ("stdv", deviations))
    }
