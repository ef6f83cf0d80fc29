"""Publishing from an iterator, which may reuse or free a tensor once the next one is drawn.

The layout isn't known before the last pair. So each tensor goes where its like went in the last
version's snapshot, or else to private memory. If the layout turns out the same, that snapshot is
complete without a second copy.
"""

import copy
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

from raymesh._libc import trim_heap
from raymesh._memory.addresses import start_of_leaf
from raymesh._memory.buffers import POOLED_FROM
from raymesh._memory.segments import private_memory
from raymesh._memory.threads import copying_threads, run_in_threads
from raymesh._publishing.snapshots import PART, Snapshot
from raymesh._publishing.state import PublishingState
from raymesh._values import pieces, tensors
from raymesh._values.capture import SnapshotPlan
from raymesh._values.contents import contents
from raymesh._values.layout import converted, is_scale
from raymesh._values.packed import PackedValue
from raymesh._values.sharded_tensors import is_sharded_tensor, slices_of
from raymesh._values.slices import Slice, Slices
from raymesh._values.tensor_kinds import awaited
from raymesh._values.tensors import Spec
from raymesh.errors import ConfigError

_TRIM_BYTES = 128 << 20
"""The small objects that are kept of each tensor split the heap's free blocks, so an iterator that
makes new tensors would leave a whole copy's worth of them behind."""


class _LastDrawn(NamedTuple):
    layout: str
    size: int
    places: dict[int, tuple[Spec, int]]
    """The spec and the offset of the n-th tensor, if the snapshot has it as it was copied."""


class Drawing:
    """One iterator on its way into a snapshot. Leaving its block frees what hasn't been used."""

    def __init__(self, state: PublishingState, key: str, dtype: Any) -> None:
        self._store = state.store
        self._cache = state.plans[key]
        self._key = key
        self._dtype = dtype
        self._last: _LastDrawn = self._cache.last_drawn or _LastDrawn("", 0, {})
        self._snapshot: Snapshot | None = None
        self._copies: list[tuple[Spec, int]] = []
        """The spec and the address of each."""
        self._untrimmed = 0

    def __enter__(self) -> "Drawing":
        return self

    def __exit__(self, *_error: object) -> None:
        if self._snapshot is not None:
            self._store.release([self._snapshot.id])
            self._store.done(self._snapshot)

    def draw(self, pairs: Iterator[Any]) -> dict[Any, Any]:
        value: dict[Any, Any] = {}
        for pair in pairs:
            if not (isinstance(pair, tuple | list) and len(pair) == 2):
                raise ConfigError(
                    f"an iterator must give (name, tensor) pairs, and its item {len(value)} is "
                    f"a {type(pair).__name__} that isn't one"
                )
            name = pair[0]
            if not isinstance(name, str):
                raise ConfigError(f"the names in an iterator's pairs are strings, not {name!r:.80}")
            if name in value:
                raise ConfigError(f"the iterator gives {name!r} twice")
            value[name] = self._copy_of(name, pair[1])
            del pair  # The iterator may need that memory for its next tensor.
            if self._untrimmed >= _TRIM_BYTES:
                self._untrimmed = 0
                trim_heap()
        return value

    def with_devices(self, packed: PackedValue) -> PackedValue:
        """The copies are on the host, but a reader is to learn where the tensors were."""
        devices = {start: spec.device for spec, start in self._copies if spec.device != "cpu"}
        if not devices:
            return packed
        specs = [
            tuple(spec._replace(device=devices.get(start_of_leaf(leaf), spec.device)))
            for leaf, spec in zip(packed.leaves, packed.manifest.specs, strict=True)
        ]
        head = packed.head[0], pickle.dumps((specs, packed.manifest.aliases), 5)
        relabelled = PackedValue(head, packed.leaves, packed.items, packed.events)
        relabelled.regions = packed.regions
        return relabelled

    def take_snapshot(
        self, packed: PackedValue, layout: str, plan: SnapshotPlan
    ) -> tuple[Snapshot, SnapshotPlan] | None:
        """The snapshot that the tensors have gone to, if it fits, and what it still lacks."""
        starts = list(map(start_of_leaf, packed.leaves))
        steps = [step for window in plan.windows for step in window if step.converted is None]
        offsets = {starts[step.leaf]: step.offset for step in steps}
        places = {
            number: (spec, offsets[start])
            for number, (spec, start) in enumerate(self._copies)
            if start in offsets
        }
        drawn = self._cache.last_drawn = _LastDrawn(layout, plan.size, places)
        snapshot = self._snapshot
        if snapshot is None or drawn != self._last:
            return None
        self._snapshot = None
        base = snapshot.segment.start
        windows = [
            [step for step in window if starts[step.leaf] != base + step.offset]
            for window in plan.windows
        ]
        return snapshot, plan._replace(windows=[window for window in windows if window])

    def _copy_of(self, name: str, value: Any) -> Any:
        if type(value) is Slice:
            return Slice(
                self._copy_of(name, value.tensor), *copy.deepcopy((value.offsets, value.shape))
            )
        if type(value) is Slices:
            return Slices(self._copy_of(name, each) for each in value.slices)
        if is_sharded_tensor(value):
            return self._copy_of(name, slices_of(value))
        if tensors.is_plain_array(value):
            return self._copy_elements(name, value)
        value = awaited(value)
        if pieces.is_dtensor(value):
            copied = pieces.with_local(value, lambda local: self._copy_of(name, local))
        elif _is_plain_tensor(value):
            copied = self._copy_elements(name, value)
        else:
            return _deep_copy(name, value)
        for attribute, part in vars(value).items():
            has_elements = any(contents(part, through_callables=False))
            vars(copied)[attribute] = _deep_copy(name, part) if has_elements else part
        return copied

    def _copy_elements(self, name: str, leaf: Any) -> Any:
        spec = tensors.describe(leaf)[0]
        # A small tensor is kept exact as well as converted, so it is converted later.
        if self._dtype is not None and len(spec.shape) > 1 and not is_scale(name):
            spec = converted(spec, self._dtype)
        expected, offset = self._last.places.get(len(self._copies), (None, 0))
        if spec == expected:
            memory = tensors.over(self._room(), offset, spec)
        elif spec.nbytes >= POOLED_FROM:  # Unlike the heap's, these pages go back when it is freed.
            memory = tensors.over(private_memory(spec.nbytes), 0, spec)
        else:
            memory = tensors.empty(spec, "cpu", None)
        if spec.kind == "array":
            memory[...] = tensors.arranged(leaf, spec.order)
        else:
            memory.copy_(tensors.arranged(leaf.detach(), spec.order))
        self._untrimmed += leaf.nbytes if spec.device == "cpu" else 0
        self._copies.append((spec, start_of_leaf(memory)))
        return tensors.restore_view(memory, spec, shared=False)

    def _room(self) -> Any:
        if self._snapshot is None:
            self._snapshot = self._store.allocate(
                self._key, PART, self._last.layout, self._last.size
            )
            steps = self._snapshot.segment.allocation_steps(self._last.size)
            run_in_threads(steps, copying_threads())
        return self._snapshot.segment.memory


def _is_plain_tensor(value: Any) -> bool:
    if type(value) not in tensors.plain_tensor_types():
        return False
    is_special = value.is_quantized or value.is_nested or value.is_meta
    return not is_special and str(value.layout) == "torch.strided"


def _deep_copy(name: str, value: Any) -> Any:
    try:
        return copy.deepcopy(value)
    except Exception as error:
        raise ConfigError(f"the value of {name!r} can't be copied: {error}") from error
