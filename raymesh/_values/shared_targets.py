"""Tensors of an `into` that share memory. They can be filled only from sources that agree there."""

import bisect
import functools
import math
import operator
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from raymesh._memory.addresses import USER_SPACE, start_of_buffer, start_of_leaf
from raymesh._memory.strided import View, array_at
from raymesh._values import tensors
from raymesh._values.staging import Item, Staged
from raymesh._values.tensors import Spec
from raymesh.errors import ConfigError

Overlaps = tuple[tuple[int, ...], ...]
"""Sets of leaves that share some of their memory. Of leaves that share all, only the first."""


class Filling(NamedTuple):
    """One path's source on its way to a leaf of `into`."""

    path: str
    leaf: int
    source: Hashable
    """Equal for paths that put the same bytes in the same order."""


def find_overlaps(leaves: list[Any], items: list[Item], aliases: dict[int, int]) -> Overlaps:
    """Interleaved views, such as the columns of a fused tensor, share nothing."""
    if len(leaves) < 2:
        return ()
    spans = []
    for index, (leaf, item) in enumerate(zip(leaves, items, strict=True)):
        if len(item) and index not in aliases:
            start = start_of_leaf(leaf)
            low, high = (
                _bounds(_view_of(leaf)) if type(item) is Staged else (start, start + len(item))
            )
            spans.append((low, high, index))
    clusters: list[list[int]] = []
    end = 0
    for low, high, index in sorted(spans):
        if low >= end:
            clusters.append([])
        clusters[-1].append(index)
        end = max(end, high)
    overlaps = []
    for cluster in clusters:
        if len(cluster) > 1:
            sharing = _sharing(_footprints([leaves[index] for index in cluster]))
            overlaps += [tuple(cluster[each] for each in sharing)] if sharing else []
    return tuple(overlaps)


def may_overlap(starts: list[int], ends: list[int]) -> bool:
    """A quick test for dense leaves. Those that share all of their memory count too."""
    return any(map(operator.gt, sorted(ends), sorted(starts)[1:]))


def find_doubtful(
    fillings: Sequence[Filling], aliases: dict[int, int], overlaps: Overlaps
) -> list[list[Filling]]:
    """The sets of fillings that write to the same memory, and aren't known to write the same."""
    first_of = {leaf: leaves[0] for leaves in overlaps for leaf in leaves}
    by_memory = defaultdict(list)
    for filling in fillings:
        primary = aliases.get(filling.leaf, filling.leaf)
        by_memory[first_of.get(primary, primary)].append(filling)
    return [
        found
        for found in by_memory.values()
        if len(found) > 1 and len({(aliases.get(f.leaf, f.leaf), f.source) for f in found}) > 1
    ]


def trial_tensor(spec: Spec) -> Any:
    """Row-major host memory, to be filled in a leaf's place and given to `check_agreement`."""
    return tensors.empty(spec._replace(order=None), "cpu", None)


def check_agreement(doubtful: list[Filling], leaves: Sequence[Any], trials: Sequence[Any]) -> None:
    """Raises unless each of the leaves would hold its trial's elements after all were written."""
    import numpy

    footprints = _footprints([leaves[each.leaf] for each in doubtful])
    sources = [_elements(0, _view_of(trial)) for trial in trials]
    if len(set(footprints)) == 1:
        results = [sources[-1]] * len(sources)
    else:
        memory = numpy.empty(max(_bounds(each)[1] for each in footprints), numpy.uint8)
        results = [_elements(start_of_buffer(memory), each) for each in footprints]
        for result, source in zip(results, sources, strict=True):
            result[...] = source
    for index, (result, source) in enumerate(zip(results, sources, strict=True)):
        if result is not source and not numpy.array_equal(result, source):
            later = range(len(results) - 1, index, -1)
            other = next(i for i in later if numpy.shares_memory(result, results[i]))
            raise ConfigError(
                f"`into` doesn't match: it ties {doubtful[index].path} to {doubtful[other].path}, "
                "but their sources differ. Give each its own memory, or tie them at the source too"
            )


def _view_of(leaf: Any) -> View:
    return View(start_of_leaf(leaf), leaf.itemsize, tuple(leaf.shape), tensors.byte_strides(leaf))


def _bounds(view: View) -> tuple[int, int]:
    """Its first byte, and the one behind its last. An array's strides may be negative."""
    reaches = [(size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True)]
    backwards = sum(each for each in reaches if each < 0)
    return view.offset + backwards, view.offset + view.run + sum(reaches) - backwards


def _footprints(leaves: list[Any]) -> tuple[View, ...]:
    """Where the leaves lie, counted from the first byte of any."""
    views = list(map(_view_of, leaves))
    lowest = min(_bounds(view)[0] for view in views)
    return tuple([view._replace(offset=view.offset - lowest) for view in views])


def _elements(start: int, view: View) -> Any:
    """As unsigned numbers, so that equal bits are equal whatever the dtype."""
    width = math.gcd(view.run, 8)
    words = View(view.offset, width, (*view.shape, view.run // width), (*view.strides, width))
    return array_at(start, words, f"u{width}")


@functools.lru_cache(maxsize=1024)
def _sharing(footprints: tuple[View, ...]) -> tuple[int, ...]:
    """Those that have a byte in common with another. They must be sorted by their first bytes."""
    import numpy

    arrays = [array_at(USER_SPACE[0], each) for each in footprints]  # NumPy reads none of them.
    bounds = list(map(_bounds, footprints))
    sharing: set[int] = set()
    for one, (_, end) in enumerate(bounds):
        for other in range(one + 1, bisect.bisect_left(bounds, (end,))):
            if numpy.shares_memory(arrays[one], arrays[other]):
                sharing |= {one, other}
    return tuple(sorted(sharing))
