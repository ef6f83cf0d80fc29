"""Finds out whether ranks agree on the elements that several of them publish.

Rank 0 plans the comparisons once for a set of layouts. For each version, every rank then digests
its samples, and rank 0 compares the digests. Shards that don't overlap cost nothing.
"""

import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from raymesh._memory.strided import View, array_at
from raymesh._values.catalog import Catalog, Comparison, Samples, Summary, Whole
from raymesh._values.documents import Document
from raymesh._values.tiles import Box, Tile, intersect, narrow
from raymesh.errors import ConfigError

_WHOLE_UP_TO = 64 * 1024
_SAMPLED = 512
_DIGEST = 8
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
_QUICK_DTYPES = {1: "u1", 2: "u2", 4: "u4", 8: "u8"}
_RUNNING_STATISTIC = re.compile(r"running_(mean|var)('\])?$")

_Holders = dict[int, Tile]
"""One box, as it lies at each rank that holds it."""


def take_samples(start: int, probes: dict[int, list[View]]) -> Samples:
    """`probes` is what a rank's document in the summary holds, and `start` its snapshot's."""
    import xxhash

    return {
        number: b"".join([xxhash.xxh3_64_digest(_sample(start, view)) for view in views])
        for number, views in probes.items()
    }


def compare(key: str, comparisons: Sequence[Comparison], samples: Sequence[Samples]) -> None:
    """`samples` are by rank."""
    for number, ((first, *others), names) in enumerate(comparisons):
        for rank in others:
            ours, theirs = samples[first][number], samples[rank][number]
            if ours != theirs:
                at = next(at for at in range(len(ours)) if ours[at] != theirs[at])
                raise ConfigError(
                    f"can't publish {key!r}: {names[at // _DIGEST]} differs between ranks {first} "
                    f"and {rank}, and a version has room for only one. If it is a shard, give it "
                    "as a DTensor or a raymesh.Slice. If each rank has its own, use a key for each"
                )


def with_comparisons(summary: Summary, catalog: Catalog) -> Summary:
    """Scalars and a norm layer's running statistics may differ, and come from the lowest rank."""
    held: defaultdict[int, defaultdict[Box, _Holders]] = defaultdict(lambda: defaultdict(dict))
    for rank, tiles in enumerate(catalog.parts):
        for tile in tiles:
            held[tile.tensor][tile.box][rank] = tile
    by_ranks: defaultdict[tuple[int, ...], list[tuple[str, _Holders]]] = defaultdict(list)
    for tensor, boxes in held.items():
        whole = catalog.wholes[tensor]
        if whole.shape and not _RUNNING_STATISTIC.search(whole.name):
            for holders in _held_twice(whole, boxes):
                by_ranks[tuple(sorted(holders))].append((whole.name, holders))
    comparisons = []
    probes: defaultdict[int, dict[int, list[View]]] = defaultdict(dict)
    for number, (ranks, found) in enumerate(by_ranks.items()):
        comparisons.append(Comparison(ranks, tuple([name for name, _ in found])))
        for rank in ranks:
            own = (holders[rank] for _, holders in found)
            probes[rank][number] = [View(t.offset, t.itemsize, t.shape, t.strides) for t in own]
    documents = {rank: Document.of(each) for rank, each in probes.items()}
    return summary._replace(comparisons=tuple(comparisons), probes=documents)


def _held_twice(whole: Whole, boxes: Mapping[Box, _Holders]) -> Iterator[_Holders]:
    yield from (holders for holders in boxes.values() if len(holders) > 1)
    volume = sum(math.prod(stop - start for start, stop in box) for box in boxes)
    if volume > math.prod(whole.shape):
        lowest = [min(holders.items()) for holders in boxes.values()]
        for (rank, tile), (other, its_tile) in itertools.combinations(lowest, 2):
            if rank != other and (common := intersect(tile.box, its_tile.box)):
                yield {rank: narrow(tile, common), other: narrow(its_tile, common)}


def _sample(start: int, view: View) -> bytes:
    elements = array_at(start, view, _QUICK_DTYPES.get(view.run))
    if view.nbytes > _WHOLE_UP_TO:
        elements = elements[_positions(view.shape)]
    return bytes(elements.tobytes())


@functools.lru_cache(maxsize=256)
def _positions(shape: tuple[int, ...]) -> Any:
    """The first element, the last, and others that are spread evenly but in no row or column."""
    import numpy

    count = math.prod(shape)
    spread = (numpy.arange(_SAMPLED - 1) * _GOLDEN_RATIO % 1 * count).astype(numpy.int64)
    return numpy.unravel_index(numpy.append(numpy.sort(spread), count - 1), shape)
