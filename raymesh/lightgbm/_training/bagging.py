"""Bagging and GOSS, by the rows' values and not by their places."""

import functools
from collections.abc import Callable

import numpy as np

from raymesh.lightgbm._data.shards import Shard
from raymesh.lightgbm._engine.arrays import Array, copy_numbers, hash_buckets, mix_bits
from raymesh.lightgbm._engine.communicator import RankCommunicator
from raymesh.lightgbm._engine.params import QUANTILES, TrainParams
from raymesh.lightgbm._training.exact_sums import quantiles

_BALANCED = ("pos_bagging_fraction", "neg_bagging_fraction")
_GOSS_SAMPLE = 20_000
"""GOSS finds out from this many rows which gradients are large."""
_SMALL_SHARE = 0.45
_FEWEST_DRAWN = 10_000


class RowSampler:
    """Every rank makes the same calls. `params` may change from round to round."""

    def __init__(self, comm: RankCommunicator, shard: Shard) -> None:
        self._comm, self._rows, self._total = comm, shard.columns, shard.total

    def share(self, params: TrainParams, number: int) -> float:
        """The part of all rows that the round of this number is expected to draw."""
        if params.uses_goss:
            is_early = number < int(1 / params.number("learning_rate", 0.1))
            return 1 if is_early or params.objective in QUANTILES else sum(_goss_rates(params))
        positive, negative = _fractions(params)
        if positive == negative:
            return positive
        return negative + (positive - negative) * self._share_of_positives

    def draws_few(self, params: TrainParams) -> bool:
        """Whether a bag is small enough to be worth a copy, and yet has rows on every rank."""
        lowest = _goss_rates(params)[1] if params.uses_goss else min(_fractions(params))
        return (
            self.share(params, params.rounds) < _SMALL_SHARE
            and lowest * self._total >= _FEWEST_DRAWN
            and "query" not in self._rows
        )

    def draw(self, params: TrainParams, number: int, seed: Callable[..., int]) -> Array:
        """Marks the rows of a bag."""
        bag = seed("bag", number // max(1, int(params.number("bagging_freq", 1))))
        positive, negative = _fractions(params)
        if params.flag("bagging_by_query"):
            return _chance(self._query_keys, bag, positive)
        drawn = _chance(self._keys, bag, negative)
        if positive != negative:
            is_positive = self._rows["label"] > 0
            drawn = (drawn & ~is_positive) | (_chance(self._keys, bag, positive) & is_positive)
        return drawn

    def draw_by_gradient(
        self, params: TrainParams, seed: int, gradients: Array, hessians: Array
    ) -> tuple[Array, float]:
        """GOSS keeps the rows with large gradients, and scales up a sample of the others.

        It returns the marks of both kinds of row, and the factor that it has applied.
        """
        top, other = _goss_rates(params)
        sizes = functools.reduce(np.add, map(np.abs, map(np.multiply, gradients, hessians)))
        some = sizes[self._goss_sample]
        one_group = np.zeros(len(some), np.intp)
        threshold = quantiles(self._comm, some, np.ones(len(some)), one_group, 1, 1 - top)
        is_large = sizes >= np.float32(threshold[0])
        factor = (1 - top) / other
        is_scaled = _chance(self._keys, seed, 1 / factor) & ~is_large
        factors = 1 + is_scaled * np.float32(factor - 1)
        gradients *= factors
        hessians *= factors
        return is_large | is_scaled, factor

    @functools.cached_property
    def _share_of_positives(self) -> float:
        return (
            float(self._comm.sum(np.array(np.count_nonzero(self._rows["label"] > 0)))) / self._total
        )

    @functools.cached_property
    def _goss_sample(self) -> Array:
        return np.flatnonzero(_chance(self._keys, 0, _GOSS_SAMPLE / self._total))

    @functools.cached_property
    def _query_keys(self) -> Array:
        return _short_keys(self._rows["query"])

    @functools.cached_property
    def _keys(self) -> Array:
        """Equal rows are numbered across the ranks, so that each is drawn by itself.

        Another sharding gives them each other's numbers, which changes no bag's contents.
        """
        comm, hashes = self._comm, self._rows["hash"]
        keys = np.empty(len(hashes), np.uint32)
        for rows in hash_buckets(hashes):
            owned = [rows[some] for some in comm.split_by_hash(hashes[rows])]
            asked = comm.all_to_all([hashes[some] for some in owned])
            together = np.concatenate(asked)
            numbered = _short_keys(together + mix_bits(mix_bits(copy_numbers(together))))
            answers = comm.all_to_all(np.split(numbered, np.cumsum([*map(len, asked)])[:-1]))
            keys[np.concatenate(owned)] = np.concatenate(answers)
        return keys


def _fractions(params: TrainParams) -> tuple[float, float]:
    """The parts of the positive rows and of the others that are drawn."""
    if params.number("bagging_freq", 0) <= 0:
        return 1, 1
    positive, negative = (params.number(name, 1) for name in _BALANCED)
    is_balanced = params.objective == "binary" and min(positive, negative) < 1
    if is_balanced and not params.flag("bagging_by_query"):
        return positive, negative
    return (params.number("bagging_fraction", 1),) * 2


def _goss_rates(params: TrainParams) -> tuple[float, float]:
    return params.number("top_rate", 0.2), params.number("other_rate", 0.1)


def _short_keys(keys: Array) -> Array:
    """Odd numbers of 32 bits, which a multiplication by another odd one shuffles."""
    return (mix_bits(mix_bits(keys + np.uint64(1))) >> np.uint64(32)).astype(np.uint32) | 1


def _chance(keys: Array, seed: int, fraction: float) -> Array:
    multiplier = np.uint32((seed * 2 + 1) * 0x9E3779B1 % 2**32)
    return np.asarray(keys * multiplier <= np.uint32(min(fraction, 1) * (2**32 - 1)))
