"""Pairs a message's tensors with those of `into`, by their place in the structure."""

import functools
from collections.abc import Callable, Iterator, Sequence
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
    TileIndex,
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
    smaller: list[tuple[int, Region | None, Region | None]]
    """Those that take a part of it, each with the message's region and its own."""


class _Match(NamedTuple):
    pairs: list[_Pairing]
    doubtful: list[list[Filling]]
    """Where `into` ties what the message doesn't, so that its bytes have to be compared."""
    places: dict[str, tuple[list[Place], Place]]
    """For those paths, the places in the message and that in `into`."""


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
            sources, wanted = match.places[filling.path]
            for held in sources:
                spec = message.specs[held.leaf]
                filled = items[message.aliases.get(held.leaf, held.leaf)]
                if held.region == wanted.region:
                    copy([filled], [tensors.item_of(trial, spec.order)])
                else:
                    _copy_part(filled, spec, held.region, trial, wanted.region)
        check_agreement(doubtful, into.leaves, trials)


def _copy_part(
    filled: Any, spec: Spec, held: Region | None, leaf: Any, wanted: Region | None
) -> None:
    import numpy

    if not spec.nbytes:
        return
    flat = numpy.frombuffer(readable([filled])[0], numpy.uint8)
    strides = dense_strides(spec.shape, leaf.itemsize, spec.order)
    sources = tiles_of(0, _runs(held, spec.shape), 0, strides, leaf.itemsize)
    targets = tiles_of(0, _runs(wanted, leaf.shape), 0, tensors.byte_strides(leaf), leaf.itemsize)
    typed = {} if tensors.is_plain_memory(leaf) else {0: spec.dtype}
    for window in plan_moves(cover(targets, [sources])[0], typed):
        make_moves(window, {0: start_of_leaf(flat)}, [start_of_leaf(leaf)], [leaf])


def _match(message: Head, into: Head, overlaps: Overlaps) -> _Match:
    outlines = outline_of(message[0]), outline_of(into[0])
    (sent, sent_settings, *_), (wanted, kept_settings, *_) = outlines
    sent_paths, wanted_paths = (each.by_whole() for each in outlines)
    for name, paths in sent_paths.items():
        if name not in wanted_paths and not sent[paths[0]].in_attribute:
            raise _mismatch(f"the message has a tensor at {name}, and `into` has none")
    for name, paths in wanted_paths.items():
        if name not in sent_paths and not wanted[paths[0]].in_attribute:
            raise _mismatch(f"`into` has a tensor at {name}, and the message has none")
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
    places: dict[str, tuple[list[Place], Place]] = {}
    for name, paths in sent_paths.items():
        held = [sent[path] for path in paths]
        targets = {path: wanted[path] for path in wanted_paths.get(name, ())}
        for path, sources in _sources(name, held, ours, targets, theirs).items():
            target = targets[path]
            want = theirs[target.leaf]
            places[path] = sources, target
            origins = []
            for place in sources:
                have = ours[place.leaf]
                is_alike = place.region == target.region
                if str(have) != str(want if is_alike else want._replace(shape=have.shape)):
                    raise _mismatch(f"at {name} the message has a {have} and `into` a {want}")
                if not is_alike:
                    pairs[place.leaf].smaller.append((target.leaf, place.region, target.region))
                elif target.leaf not in pairs[place.leaf].alike:
                    pairs[place.leaf].alike.append(target.leaf)
                is_bytewise = is_alike and have.order == want.order
                how = None if is_bytewise else (have, place.region, want, target.region)
                origins.append((aliases.get(place.leaf, place.leaf), how))
            if want.nbytes:
                fillings.append(Filling(path, target.leaf, tuple(origins)))
    doubtful = find_doubtful(fillings, read_manifest(into[1]).aliases, overlaps)
    return _Match(
        pairs, doubtful, {each.path: places[each.path] for tie in doubtful for each in tie}
    )


def _sources(
    name: str, held: list[Place], ours: list[Spec], targets: dict[str, Place], theirs: list[Spec]
) -> dict[str, list[Place]]:
    """For each of `into`'s pieces of one whole, the message's pieces that fill it."""
    by_region = {place.region: place for place in held}
    index = None
    sources = {}
    for path, target in targets.items():
        if target.region in by_region:
            sources[path] = [by_region[target.region]]
            continue
        index = index or TileIndex(
            [[tile for n, p in enumerate(held) for tile in _boxes(p, ours, n)]]
        )
        has_one_shape = _whole_shape(held[0], ours) == _whole_shape(target, theirs)
        are_boxes = _is_boxes(held[0], ours) and _is_boxes(target, theirs)
        found, gaps = cover(_boxes(target, theirs), index) if has_one_shape else ([], [])
        if gaps or not (has_one_shape and are_boxes):
            has = held[0].region or f"a whole {ours[held[0].leaf]}"
            more = f" and {len(held) - 1} more," * (len(held) > 1)
            raise _mismatch(
                f"at {name} the message has {has}{more} and `into` "
                f"{target.region or f'a whole {theirs[target.leaf]}'}. A piece is only filled from "
                "the same region of the whole: to gather pieces from several ranks, publish them "
                "together"
            )
        sources[path] = [held[number] for number in sorted({each.source.buffer for each in found})]
    for path in list(targets)[:1]:  # The message's first piece stands for all in the result.
        if not any(held[0] in each for each in sources.values()):
            sources[path].append(held[0])
    return sources


_cached_match = functools.lru_cache(maxsize=16)(_match)


def _whole_shape(place: Place, specs: list[Spec]) -> tuple[int, ...]:
    return place.region.shape if place.region else specs[place.leaf].shape


def _is_boxes(place: Place, specs: list[Spec]) -> bool:
    region = place.region
    return region is None or (not region.terms and region.sizes == specs[place.leaf].shape)


def _boxes(place: Place, specs: list[Spec], number: int = 0) -> Iterator[Tile]:
    runs = _runs(place.region, specs[place.leaf].shape)
    return tiles_of(0, runs, 0, (0,) * len(runs), 1, number)


def _runs(region: Region | None, shape: Sequence[int]) -> Runs:
    return region.runs if region else whole_runs(shape)


def _mismatch(detail: str) -> ConfigError:
    return ConfigError(f"`into` doesn't match: {detail}. Nothing was written or consumed.")
