"""Sums and quantiles over all ranks that don't depend on which rank holds which row."""

import numpy as np

from raymesh.lightgbm._engine.arrays import Array
from raymesh.lightgbm._engine.communicator import RankCommunicator


def round_to_grid(values: Array, magnitude: float) -> None:
    """Rounds in place so that float64 adds the values exactly, in any order.

    `magnitude` is the sum of their absolute values on all ranks. Every partial sum is then a whole
    number of steps, below 2**53, and no value moves by more than 2**-52 of the magnitude.
    """
    exponent = min(52 - int(np.frexp(magnitude)[1]), 120)  # float32 must hold the scale
    values *= 2.0**exponent
    np.rint(values, out=values)
    values *= 2.0**-exponent


def on_grid(comm: RankCommunicator, values: Array) -> Array:
    values = values.astype(np.float64)
    round_to_grid(values, float(comm.sum(np.abs(values).sum())))
    return values


def exact_sum(comm: RankCommunicator, values: Array) -> float:
    return float(comm.sum(on_grid(comm, values).sum()))


def quantiles(
    comm: RankCommunicator, values: Array, weights: Array, groups: Array, count: int, alpha: float
) -> Array:
    """The weighted quantile of each of `count` groups, for weights that are `on_grid`.

    The ranks find it a byte at a time, from histograms, so that no values travel.
    """
    bits = values.astype(np.float32).view(np.uint32)
    keys = bits ^ _sign_flip(bits >> 31)
    found = np.zeros(count, np.uint32)
    below = np.zeros(count)
    every = np.arange(count)
    for shift in (24, 16, 8, 0):
        digits = (keys >> shift).astype(np.uint8)
        histogram = np.bincount(groups * 256 + digits, weights, count * 256)
        running = below[:, None] + comm.sum(histogram).reshape(count, 256).cumsum(axis=1)
        if shift == 24:
            totals = running[:, -1]
        digit = (running > alpha * totals[:, None]).argmax(axis=1)
        below = np.where(digit > 0, running[every, digit - 1], below)
        found |= digit.astype(np.uint32) << shift
        left = np.flatnonzero(digits == digit[groups])
        keys, weights, groups = keys[left], weights[left], groups[left]
    found ^= _sign_flip(1 - (found >> 31))
    found[totals == 0] = 0
    return found.view(np.float32).astype(np.float64)


def _sign_flip(negative: Array) -> Array:
    """The mask that turns a float32's bits into an integer of the same order, and back."""
    return negative * np.uint32(0x7FFFFFFF) | np.uint32(0x80000000)
