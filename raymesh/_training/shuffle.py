"""A shuffle of any number of rows, of which any part is computed without the rest.

A run resumes in the middle of an epoch, so this order must stay the same in every release.
"""

import hashlib
import math
from collections.abc import Iterable

import numpy

_ROUNDS = 8
_MULTIPLIERS = numpy.uint64(0xBF58476D1CE4E5B9), numpy.uint64(0x94D049BB133111EB)
_HALF = numpy.uint64(32)


def shuffled(places: Iterable[int], rows: int, seed: int, epoch: int) -> list[int]:
    """The rows that stand at these places in an epoch's order."""
    digest = hashlib.blake2b(f"{seed} {epoch}".encode(), digest_size=8 * _ROUNDS).digest()
    keys = numpy.frombuffer(digest, "<u8")
    width = math.isqrt(rows - 1) + 1
    sides = width, -(-rows // width)
    found = _permute(numpy.fromiter(places, numpy.uint64), sides, keys)
    # The rectangle has a few more cells than there are rows. Those are passed on until they fit.
    while (outside := numpy.flatnonzero(found >= rows)).size:
        found[outside] = _permute(found[outside], sides, keys)
    return list(found.tolist())


def _permute(cells: numpy.ndarray, sides: tuple[int, int], keys: numpy.ndarray) -> numpy.ndarray:
    """A Feistel network on a rectangle: each round shifts one coordinate by a hash of the other."""
    first, second = map(numpy.uint64, sides)
    left, right = numpy.divmod(cells, second)
    for key in keys:
        mixed = (right + key) * _MULTIPLIERS[0]
        mixed ^= mixed >> _HALF
        mixed *= _MULTIPLIERS[1]
        left, right = right, (left + (mixed >> _HALF)) % first
        first, second = second, first
    permuted: numpy.ndarray = left * second + right
    return permuted
