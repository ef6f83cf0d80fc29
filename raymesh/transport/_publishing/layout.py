"""The layout of one rank's value: its tensors' paths, regions and places in a snapshot."""

import math
import sys
from typing import Any, NamedTuple

from raymesh.errors import ConfigError
from raymesh.transport._values.outline import Outline, outline_of
from raymesh.transport._values.packed import PackedValue
from raymesh.transport._values.pieces import OUTSIDE
from raymesh.transport._values.tensors import Spec
from raymesh.transport._values.tiles import aligned

UNNAMED = "a place that can't be named"
_MIN_SKELETON_ROOM = 4096


class Layout(NamedTuple):
    specs: list[Spec]
    aliases: dict[int, int]
    outline: Outline
    skeleton_room: int

    def offsets(self) -> tuple[list[int], int]:
        """Where each leaf starts in a snapshot, behind the skeleton, and where the last ends."""
        offsets: list[int] = []
        end = self.skeleton_room
        for index, spec in enumerate(self.specs):
            if index in self.aliases:
                offsets.append(offsets[self.aliases[index]])
            else:
                offsets.append(end)
                end += aligned(spec.nbytes)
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
    if dtype is not None:
        fixed = {each.leaf for each in outline.places.values() if each.in_attribute or each.wrapped}
        before = specs
        specs = [s if leaf in fixed else _converted(s, dtype) for leaf, s in enumerate(specs)]
        aliases = {
            alias: primary
            for alias, primary in aliases.items()
            if (before[alias].dtype, specs[alias].dtype)
            == (before[primary].dtype, specs[primary].dtype)
            or (specs[alias] is before[alias] and specs[primary] is before[primary])
        }
    return Layout(specs, aliases, outline, _room_for(len(packed.head[0])))


def itemsize_of(spec: Spec) -> int:
    if spec.kind == "array":
        return int(spec.dtype.itemsize)
    return spec.nbytes // math.prod(spec.shape) if spec.nbytes else 1


def is_floating(spec: Spec) -> bool:
    if spec.kind == "array":
        return bool(spec.dtype.kind == "f")
    return spec.dtype.startswith(("float", "bfloat")) and not spec.dtype.endswith("_x2")


def _converted(spec: Spec, dtype: Any) -> Spec:
    name = sys.intern(str(dtype).removeprefix("torch."))
    if spec.kind == "array" or not is_floating(spec) or spec.dtype == name:
        return spec
    return spec._replace(dtype=name, nbytes=math.prod(spec.shape) * dtype.itemsize)


def _room_for(size: int) -> int:
    """In steps of an eighth, so that a step counter or a metric doesn't change the layout."""
    step = max(1 << max(size.bit_length() - 4, 0), _MIN_SKELETON_ROOM)
    return -(-size // step) * step
