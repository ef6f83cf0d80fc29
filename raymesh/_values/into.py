"""Pairs a message's tensors with those of `into`, by their place in the structure."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from raymesh._memory.addresses import start_of_leaf
from raymesh._values import tensors
from raymesh._values.moves import make_moves, plan_moves
from raymesh._values.outline import Place, outline_of
from raymesh._values.packed import Head, Manifest, PackedValue, read_manifest
from raymesh._values.pieces import Region
from raymesh._values.shared_targets import (
    Filling,
    Overlaps,
    check_agreement,
    find_doubtful,
    trial_tensor,
)
from raymesh._values.staging import Item, copy, readable
from raymesh._values.tensors import Spec
from raymesh._values.tiles import (
    Runs,
    Tile,
    cover,
    dense_strides,
    tiles_of,
    whole_runs,
)
from raymesh.errors import ConfigError

_CACHED_SKELETON = 256 * 1024


class _Pairing(NamedTuple):
    """The leaves of `into` that one leaf of a message fills."""

    alike: list[int]
    smaller: list[tuple[int, Region | None, Region]]
    """Those that take a part of it, each with the message's region and its own."""


class _Match(NamedTuple):
    pairs: list[_Pairing]
    doubtful: list[list[Filling]]
    """Where `into` ties what the message doesn't, so that its bytes have to be compared."""
    places: dict[str, tuple[Place, Place]]
    """For those paths, the place in the message and that in `into`."""


def match_into(head: Head, into: PackedValue) -> PackedValue:
    """The message's value over `into`'s leaves. Raises on a mismatch, writing nothing."""
    if head == into.head and not (into.manifest.aliases or into.overlaps):
        packed = PackedValue(head, into.leaves, into.items, into.events)
        packed.value = into.value
    else:
        small = len(head[0]) + len(into.head[0]) <= _CACHED_SKELETON
        match = (_cached_match if small else _match)(head, into.head, into.overlaps)
        packed = _rearranged(head, into, match)
    packed.into = into
    return packed


def _rearranged(head: Head, into: PackedValue, match: _Match) -> PackedValue:
    """A message that may turn out not to fit goes to spare memory first."""
    packed = PackedValue(head, [], [], into.events)
    extra_copies: list[Callable[[], None]] = []
    spares: list[Any] = []
    for index, (spec, pairing) in enumerate(zip(packed.manifest.specs, match.pairs, strict=True)):
        items = [
            into.items[target]
            if into.manifest.specs[target].order == spec.order
            else tensors.item_of(into.leaves[target], spec.order)
            for target in pairing.alike
        ]
        if items and not match.doubtful:
            packed.items.append(items[0])
        else:
            spares.append(tensors.empty(spec, "cpu", None))
            packed.items.append(tensors.item_of(spares[-1]))
        if pairing.alike:
            packed.leaves.append(into.leaves[pairing.alike[0]])
        elif pairing.smaller:
            packed.leaves.append(into.leaves[pairing.smaller[0][0]])
        else:
            packed.leaves.append(tensors.restore_view(spares[-1], spec, shared=False))
        filled = packed.items[packed.manifest.aliases.get(index, index)]
        for item in items if spec.nbytes else ():
            if item is not filled:
                extra_copies.append(functools.partial(copy, [filled], [item]))
        for target, held, wanted in pairing.smaller:
            leaf = into.leaves[target]
            extra_copies.append(functools.partial(_copy_part, filled, spec, held, leaf, wanted))
    if match.doubtful:
        check = functools.partial(_check_ties, packed.manifest, packed.items, into, match)
        extra_copies.insert(0, check)
    packed.extra_copies, packed.spares = extra_copies, spares
    return packed


def _check_ties(message: Manifest, items: list[Item], into: PackedValue, match: _Match) -> None:
    for doubtful in match.doubtful:
        trials = [trial_tensor(into.manifest.specs[each.leaf]) for each in doubtful]
        for filling, trial in zip(doubtful, trials, strict=True):
            held, wanted = match.places[filling.path]
            spec, filled = (
                message.specs[held.leaf],
                items[message.aliases.get(held.leaf, held.leaf)],
            )
            if wanted.region and held.region != wanted.region:
                _copy_part(filled, spec, held.region, trial, wanted.region)
            else:
                copy([filled], [tensors.item_of(trial, spec.order)])
        check_agreement(doubtful, into.leaves, trials)


def _copy_part(filled: Any, spec: Spec, held: Region | None, leaf: Any, wanted: Region) -> None:
    import numpy

    flat = numpy.frombuffer(readable([filled])[0], numpy.uint8)
    strides = dense_strides(spec.shape, leaf.itemsize, spec.order)
    sources = tiles_of(0, _runs(held, spec), 0, strides, leaf.itemsize)
    targets = tiles_of(0, wanted.runs, 0, tensors.byte_strides(leaf), leaf.itemsize)
    typed = {} if tensors.is_plain_memory(leaf) else {0: spec.dtype}
    for window in plan_moves(cover(targets, [sources])[0], typed):
        make_moves(window, {0: start_of_leaf(flat)}, [start_of_leaf(leaf)], [leaf])


def _match(message: Head, into: Head, overlaps: Overlaps) -> _Match:
    sent, sent_settings, *_ = outline_of(message[0])
    wanted, kept_settings, *_ = outline_of(into[0])
    # Each piece of a `Slices` takes its region of a message's tensor, or that of its like.
    filled: dict[str, list[str]] = {}
    for path, place in wanted.items():
        filled.setdefault(path if path in sent else place.whole or path, []).append(path)
    for path, place in sent.items():
        if path not in filled and not place.in_attribute:
            raise _mismatch(f"the message has a tensor at {path}, and `into` has none")
    for path, own in filled.items():
        if path not in sent and not wanted[own[0]].in_attribute:
            raise _mismatch(f"`into` has a tensor at {path}, and the message has none")
    sources = {path: place for name, place in sent.items() for path in filled.get(name, ())}
    ours, theirs = read_manifest(message[1]).specs, read_manifest(into[1]).specs
    if len({place.leaf for place in sent.values()}) < len(ours):
        raise _mismatch("the message has a tensor in a place that can't be named")
    for path, setting in sent_settings.items():
        if kept_settings.get(path, setting) != setting:  # Such as the scale of quantized data.
            raise _mismatch(
                f"{path} differs, and would give the wrapper's new data another meaning"
            )
    pairs = [_Pairing([], []) for _ in ours]
    aliases = read_manifest(message[1]).aliases
    fillings = []
    for path, place in sources.items():
        target = wanted[path]
        have, want = ours[place.leaf], theirs[target.leaf]
        if want.nbytes:
            is_bytewise = place.region == target.region and have.order == want.order
            how = None if is_bytewise else (have, place.region, want, target.region)
            fillings.append(Filling(path, target.leaf, (aliases.get(place.leaf, place.leaf), how)))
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
    doubtful = find_doubtful(fillings, read_manifest(into[1]).aliases, overlaps)
    places = {
        each.path: (sources[each.path], wanted[each.path]) for tie in doubtful for each in tie
    }
    return _Match(pairs, doubtful, places)


_cached_match = functools.lru_cache(maxsize=16)(_match)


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
