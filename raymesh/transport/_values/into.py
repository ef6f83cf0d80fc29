"""Pairs a message's tensors with those of `into`, by their place in the structure."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from raymesh.errors import ConfigError
from raymesh.transport._memory.addresses import start_of_leaf
from raymesh.transport._values import tensors
from raymesh.transport._values.moves import make_moves, plan_moves
from raymesh.transport._values.outline import outline_of
from raymesh.transport._values.packed import Head, PackedValue, read_manifest
from raymesh.transport._values.pieces import Region
from raymesh.transport._values.staging import copy, readable
from raymesh.transport._values.tensors import Spec
from raymesh.transport._values.tiles import (
    Runs,
    Tile,
    cover,
    dense_strides,
    tiles_of,
    whole_runs,
)

_CACHED_SKELETON = 256 * 1024


class _Pairing(NamedTuple):
    """The leaves of `into` that one leaf of a message fills."""

    alike: list[int]
    smaller: list[tuple[int, Region | None, Region]]
    """Those that take a part of it, each with the message's region and its own."""


def match_into(head: Head, into: PackedValue) -> PackedValue:
    """The message's value over `into`'s leaves. Raises on a mismatch, writing nothing."""
    if head == into.head and not into.manifest.aliases:
        packed = PackedValue(head, into.leaves, into.items, into.events)
        packed.value = into.value
    else:
        small = len(head[0]) + len(into.head[0]) <= _CACHED_SKELETON
        packed = _rearranged(head, into, (_cached_pairs if small else _pairs)(head, into.head))
    packed.into = into
    return packed


def _rearranged(head: Head, into: PackedValue, pairs: list[_Pairing]) -> PackedValue:
    packed = PackedValue(head, [], [], into.events)
    extra_copies: list[Callable[[], None]] = []
    spares: list[Any] = []
    for index, (spec, pairing) in enumerate(zip(packed.manifest.specs, pairs, strict=True)):
        items = [
            into.items[target]
            if into.manifest.specs[target].order == spec.order
            else tensors.item_of(into.leaves[target], spec.order)
            for target in pairing.alike
        ]
        if pairing.alike:
            packed.leaves.append(into.leaves[pairing.alike[0]])
        else:
            spare = tensors.empty(spec, "cpu", None)
            items = [tensors.item_of(spare)]
            if pairing.smaller:
                packed.leaves.append(into.leaves[pairing.smaller[0][0]])
            else:
                packed.leaves.append(tensors.restore_view(spare, spec, shared=False))
            spares.append(spare)
        packed.items.append(items[0])
        filled = packed.items[packed.manifest.aliases.get(index, index)]
        for item in items if spec.nbytes else ():
            if item is not filled:
                extra_copies.append(functools.partial(copy, [filled], [item]))
        for target, held, wanted in pairing.smaller:
            leaf = into.leaves[target]
            extra_copies.append(functools.partial(_copy_part, filled, spec, held, leaf, wanted))
    packed.extra_copies, packed.spares = extra_copies, spares
    return packed


def _copy_part(filled: Any, spec: Spec, held: Region | None, leaf: Any, wanted: Region) -> None:
    import numpy

    flat = numpy.frombuffer(readable([filled])[0], numpy.uint8)
    strides = dense_strides(spec.shape, leaf.itemsize, spec.order)
    sources = tiles_of(0, _runs(held, spec), 0, strides, leaf.itemsize)
    targets = tiles_of(0, wanted.runs, 0, tensors.byte_strides(leaf), leaf.itemsize)
    typed = {} if tensors.is_plain_memory(leaf) else {0: spec.dtype}
    for window in plan_moves(cover(targets, [sources])[0], typed):
        make_moves(window, {0: start_of_leaf(flat)}, [start_of_leaf(leaf)], [leaf])


def _pairs(message: Head, into: Head) -> list[_Pairing]:
    (sent, sent_settings, _), (wanted, kept_settings, _) = map(outline_of, (message[0], into[0]))
    for path, place in sent.items():
        if path not in wanted and not place.in_attribute:
            raise _mismatch(f"the message has a tensor at {path}, and `into` has none")
    for path, place in wanted.items():
        if path not in sent and not place.in_attribute:
            raise _mismatch(f"`into` has a tensor at {path}, and the message has none")
    ours, theirs = read_manifest(message[1]).specs, read_manifest(into[1]).specs
    if len({place.leaf for place in sent.values()}) < len(ours):
        raise _mismatch("the message has a tensor in a place that can't be named")
    for path, setting in sent_settings.items():
        if kept_settings.get(path, setting) != setting:  # Such as the scale of quantized data.
            raise _mismatch(
                f"{path} differs, and would give the wrapper's new data another meaning"
            )
    pairs = [_Pairing([], []) for _ in ours]
    for path, place in sent.items():
        if (target := wanted.get(path)) is None:
            continue
        have, want = ours[place.leaf], theirs[target.leaf]
        if place.region == target.region:
            if target.leaf not in pairs[place.leaf].alike:
                pairs[place.leaf].alike.append(target.leaf)
        elif target.region and _contains(place.region, have, target.region, want):
            pairs[place.leaf].smaller.append((target.leaf, place.region, target.region))
            want = want._replace(shape=have.shape)
        else:
            raise _mismatch(
                f"at {path} the message has {place.region or f'a whole {have}'} and `into` "
                f"{target.region or f'a whole {want}'}. A piece is only filled from the same "
                "region of the whole: to gather pieces from several ranks, publish them together"
            )
        if str(have) != str(want):
            raise _mismatch(
                f"at {path} the message has a {have} and `into` a {theirs[target.leaf]}"
            )
    return pairs


_cached_pairs = functools.lru_cache(maxsize=16)(_pairs)


def _contains(held: Region | None, have: Spec, wanted: Region, want: Spec) -> bool:
    held = held or Region(have.shape, whole_runs(have.shape), ())
    if held.shape != wanted.shape or held.terms or wanted.terms:
        return False
    if (held.sizes, wanted.sizes) != (have.shape, want.shape):
        return False
    return not cover(_boxes(wanted), [_boxes(held)])[1]


def _boxes(region: Region) -> list[Tile]:
    return list(tiles_of(0, region.runs, 0, (0,) * len(region.runs), 1))


def _runs(region: Region | None, spec: Spec) -> Runs:
    return region.runs if region else whole_runs(spec.shape)


def _mismatch(detail: str) -> ConfigError:
    return ConfigError(f"`into` doesn't match: {detail}. Nothing was written or consumed.")
