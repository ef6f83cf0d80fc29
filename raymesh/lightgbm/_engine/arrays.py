"""Array types, and hashes that are the same in every process."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Matrix = Any  # a two-dimensional NumPy array, or SciPy's CSR, of float32 or float64


def is_sparse(matrix: object) -> bool:
    return hasattr(matrix, "tocsr")


def spans(count: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def writable(array: Array) -> Array:
    return array if array.flags.writeable else array.copy()


def stable_hash(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())


def mix_bits(bits: Array) -> Array:
    """A bijection on uint64 that spreads every bit, and leaves zero alone."""
    bits = bits ^ (bits >> np.uint64(32))
    bits *= np.uint64(0x9E3779B97F4A7C15)
    bits ^= bits >> np.uint64(29)
    return np.asarray(bits)


def uniform(keys: Array, seed: int) -> Array:
    """A number in [0, 1) for each key."""
    bits = mix_bits(mix_bits(keys + np.uint64(stable_hash(seed))))
    return np.asarray((bits >> np.uint64(11)) / 2.0**53)


def hash_rows(matrix: Matrix, first_column: int = 0) -> Array:
    """A hash of each row's values, whether they are stored dense or sparse, in 32 bits or 64."""
    rows, width = matrix.shape
    columns = np.arange(first_column + 1, first_column + width + 1, dtype=np.uint64)
    keys = mix_bits(mix_bits(columns)) | np.uint64(1)
    if is_sparse(matrix):
        running = np.zeros(matrix.nnz + 1, np.uint64)
        np.cumsum(_hash_values(matrix.data) * keys[matrix.indices], out=running[1:])
        return np.asarray(np.diff(running[matrix.indptr]))
    hashes = np.empty(rows, np.uint64)
    for span in spans(rows, 1 + 32_768 // width):
        hashes[span] = _hash_values(matrix[span]) @ keys
    return hashes


def _hash_values(values: Array) -> Array:
    canonical = np.add(values, 0.0, dtype=np.float64)  # turns -0.0 into 0.0
    canonical[np.isnan(canonical)] = np.nan
    return mix_bits(canonical.view(np.uint64))


def hash_buckets(hashes: Array) -> Iterator[Array]:
    """The row numbers in eight parts, equal hashes together, to bound the memory of a sort."""
    parts = hashes.astype(np.uint8) % 8
    return (np.flatnonzero(parts == part) for part in range(8))


def copy_numbers(keys: Array) -> Array:
    """Numbers the keys of each value from 0 up, in their order."""
    numbers = np.zeros(len(keys), np.uint64)
    in_order = np.sort(keys)
    if (in_order[1:] == in_order[:-1]).any():  # Only then is the slower, stable sort needed.
        places = np.arange(len(keys)) - np.searchsorted(in_order, in_order)
        numbers[np.argsort(keys, kind="stable")] = places
    return numbers
