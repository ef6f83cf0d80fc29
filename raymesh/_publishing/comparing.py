"""Finds out whether ranks agree on the elements that several of them publish.

Rank 0 plans the comparisons once for a set of layouts. For each version, every rank then digests
its samples, and rank 0 compares the digests. Shards that don't overlap cost nothing.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from raymesh._memory.strided import View
from raymesh._values.catalog import Catalog, Comparison, Samples, Summary, Whole
from raymesh._values.documents import Document
from raymesh._values.samples import DIGEST_SIZE, digest_of_view, may_differ
from raymesh._values.tiles import Box, Tile, intersect, narrow
from raymesh.errors import ConfigError

_Holders = dict[int, Tile]
"""One box, as it lies at each rank that holds it."""


def take_samples(start: int, probes: dict[int, list[View]]) -> Samples:
    """`probes` is what a rank's document in the summary holds, and `start` its snapshot's."""
    return {
        number: b"".join([digest_of_view(start, view) for view in views])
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
                    f"can't publish {key!r}: {names[at // DIGEST_SIZE]} differs between ranks "
                    f"{first} and {rank}, and a version has room for only one. If it is a shard, "
                    "give it as a DTensor or a raymesh.Slice. If each rank has its own, use a key "
                    "for each"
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
        if not may_differ(whole.name, whole.shape):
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
