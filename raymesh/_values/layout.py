"""The layout of one rank's value: its tensors' paths, regions and places in a snapshot."""

import math
import sys
from typing import Any, NamedTuple

from raymesh._values.outline import Outline, outline_of
from raymesh._values.packed import PackedValue
from raymesh._values.pieces import OUTSIDE
from raymesh._values.tensors import Spec
from raymesh._values.tiles import aligned
from raymesh.errors import ConfigError

UNNAMED = "a place that can't be named"
_MIN_SKELETON_ROOM = 4096


class Layout(NamedTuple):
    specs: list[Spec]
    aliases: dict[int, int]
    outline: Outline
    skeleton_room: int
    exact: dict[int, int]
    """For a small leaf that `dtype=` has rounded, the extra leaf with its values as they were."""
    absent: frozenset[int] = frozenset()
    """The leaves that the snapshot leaves out, since a lower rank's has their elements."""

    @property
    def sources(self) -> list[int]:
        """For each leaf, that of the value from which it is copied."""
        return [*range(len(self.specs) - len(self.exact)), *self.exact]

    def all_but(self, kept: set[int]) -> frozenset[int]:
        """The leaves that a snapshot with these can leave out. It has those tied to them too."""
        memories = {self.aliases.get(leaf, leaf) for leaf in kept}
        return frozenset(
            leaf
            for leaf, spec in enumerate(self.specs)
            if spec.nbytes and self.aliases.get(leaf, leaf) not in memories
        )

    def offsets(self) -> tuple[list[int], int]:
        """Where each leaf starts in a snapshot, behind the skeleton, and where the last ends."""
        offsets: list[int] = []
        end = self.skeleton_room
        for index, spec in enumerate(self.specs):
            if index in self.aliases:
                offsets.append(offsets[self.aliases[index]])
            else:
                offsets.append(end)
                end += 0 if index in self.absent else aligned(spec.nbytes)
        return offsets, end


def layout_of(packed: PackedValue, skeleton: str, dtype: Any = None) -> Layout:
    """`skeleton` is that one's digest. `dtype` is what floating-point tensors are stored as."""
    specs, aliases = packed.manifest.specs, packed.manifest.aliases
    outline = outline_of(packed.head[0], packed.regions)
    for path, place in outline.places.items():
        if place.region and place.region.terms not in ((), (OUTSIDE,)):
            name = path.replace("value", "into", 1) if packed.filling else path
            raise ConfigError(
                f"{name} is placed as {'; '.join(place.region.terms)}, which is no region of "
                "its whole. Redistribute it to Shard or Replicate first"
            )
    for leaf in set(range(len(specs))) - {place.leaf for place in outline.places.values()}:
        # With the digest in it, such a path only matches the same place of an equal skeleton.
        outline.add_place(f"{UNNAMED} ({skeleton[:12]}, {leaf})", leaf)
    layout = Layout(specs, aliases, outline, _room_for(len(packed.head[0])), {})
    return layout if dtype is None else _stored_as(layout, dtype)


def itemsize_of(spec: Spec) -> int:
    if spec.kind == "array":
        return int(spec.dtype.itemsize)
    return spec.nbytes // math.prod(spec.shape) if spec.nbytes else 1


def is_floating(spec: Spec) -> bool:
    if spec.kind == "array":
        return bool(spec.dtype.kind == "f")
    return spec.dtype.startswith(("float", "bfloat")) and not spec.dtype.endswith("_x2")


def is_float8(dtype: Any) -> bool:
    """Such elements mean nothing without their scales."""
    return str(dtype).removeprefix("torch.").startswith("float8")


def is_scale(path: str) -> bool:
    return "scale" in path.lower()


def _stored_as(layout: Layout, dtype: Any) -> Layout:
    before, places = layout.specs, layout.outline.places
    fixed = {each.leaf for each in places.values() if each.in_attribute or each.wrapped}
    specs = [s if leaf in fixed else converted(s, dtype) for leaf, s in enumerate(before)]
    aliases = {
        alias: primary
        for alias, primary in layout.aliases.items()
        if (before[alias].dtype, specs[alias].dtype)
        == (before[primary].dtype, specs[primary].dtype)
        or (specs[alias] is before[alias] and specs[primary] is before[primary])
    }
    # A float8 tensor's scales are named so, or share a tuple or an object with it.
    quantized = {each.entry for each in places.values() if is_float8(before[each.leaf].dtype)}
    small = {
        place.leaf
        for path, place in places.items()
        if len(before[place.leaf].shape) < 2 or is_scale(path) or place.entry in quantized
    }
    rounded = [leaf for leaf in sorted(small) if specs[leaf] is not before[leaf]]
    exact = {leaf: extra for extra, leaf in enumerate(rounded, len(specs))}
    for alias, primary in layout.aliases.items():
        if alias in exact and primary in exact:
            aliases[exact[alias]] = exact[primary]
    specs += [before[leaf] for leaf in exact]
    return layout._replace(specs=specs, aliases=aliases, exact=exact)


def converted(spec: Spec, dtype: Any) -> Spec:
    name = sys.intern(str(dtype).removeprefix("torch."))
    if spec.kind == "array" or not is_floating(spec) or is_float8(spec.dtype) or spec.dtype == name:
        return spec
    return spec._replace(dtype=name, nbytes=math.prod(spec.shape) * dtype.itemsize)


def _room_for(size: int) -> int:
    """In steps of an eighth, so that a step counter or a metric doesn't change the layout."""
    step = max(1 << max(size.bit_length() - 4, 0), _MIN_SKELETON_ROOM)
    return -(-size // step) * step
