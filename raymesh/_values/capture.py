"""Copies a value into a snapshot, on the caller's thread."""

import functools
import math
import sys
from typing import NamedTuple

from raymesh._memory.addresses import bare_view
from raymesh._memory.devices import synchronize
from raymesh._memory.segments import Segment
from raymesh._memory.threads import run_in_threads
from raymesh._values import tensors
from raymesh._values.layout import Layout
from raymesh._values.packed import PackedValue
from raymesh._values.staging import WINDOW, Staged, copy_item
from raymesh._values.tensors import Spec


class _Step(NamedTuple):
    """Some bytes of a leaf, on their way to an offset in the snapshot."""

    leaf: int
    offset: int
    part: slice
    """Of its bytes, or of its first axis if it is converted."""
    converted: Spec | None


class SnapshotPlan(NamedTuple):
    size: int
    nbytes: int
    windows: list[list[_Step]]
    converts: bool


def plan_snapshot(packed: PackedValue, layout: Layout) -> SnapshotPlan:
    offsets, size = layout.offsets()
    windows: list[list[_Step]] = []
    room, nbytes = 0, len(packed.head[0])
    for leaf, (spec, source) in enumerate(zip(layout.specs, layout.sources, strict=True)):
        if not spec.nbytes or leaf in layout.aliases or leaf in layout.absent:
            continue
        nbytes += spec.nbytes if leaf == source else 0
        converted = None if spec == packed.manifest.specs[source] else spec
        length = math.prod(tensors.travelling_shape(spec)[:1]) if converted else spec.nbytes
        unit = spec.nbytes // length
        step = max(WINDOW // unit, 1)
        for start in range(0, length, step):
            part = slice(start, min(start + step, length))
            if room <= 0:
                windows.append([])
                room = WINDOW // 2
            windows[-1].append(_Step(source, offsets[leaf], part, converted))
            room -= (part.stop - start) * unit
    converts = layout.specs != packed.manifest.specs
    return SnapshotPlan(size, nbytes, windows, converts)


def fill_snapshot(segment: Segment, packed: PackedValue, plan: SnapshotPlan, threads: int) -> None:
    synchronize(packed.events)
    skeleton = packed.head[0]
    run_in_threads(segment.allocation_steps(plan.size), threads)
    memory = bare_view(segment.start, plan.size)
    memory[: len(skeleton)] = skeleton

    def write(window: list[_Step]) -> None:
        for leaf, offset, part, spec in window:
            if spec is None:
                target = memory[offset + part.start : offset + part.stop]
                copy_item(packed.items[leaf][part], target)
            else:
                source = tensors.arranged(packed.leaves[leaf].detach(), spec.order)
                whole = tensors.over(memory, offset, spec)
                whole[part if spec.shape else ...].copy_(source[part if spec.shape else ...])

    # Devices belong to the caller's thread, and torch may have threads of its own.
    alone = bool(packed.events) or Staged in map(type, packed.items)
    alone |= plan.converts and sys.modules["torch"].get_num_threads() > 1
    run_in_threads(
        [functools.partial(write, window) for window in plan.windows], 1 if alone else threads
    )
