"""Splits any picklable value into a `PackedValue`."""

import functools
import io
import pickle
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from raymesh._memory.addresses import bare_view, start_of, start_of_leaf
from raymesh._memory.devices import fence
from raymesh._memory.pins import check_extents
from raymesh._values import fsdp, pieces, tensor_kinds, tensors
from raymesh._values.contents import contents, path_to
from raymesh._values.large_buffers import SkeletonFile, reduce_view
from raymesh._values.packed import PackedValue, leaf, load_class, piece, piece_list
from raymesh._values.sharded_tensors import is_sharded_tensor, slices_of
from raymesh._values.shared_targets import find_overlaps, may_overlap
from raymesh._values.slices import (
    Extent,
    Slice,
    SliceError,
    Slices,
    open_slice,
    open_slices,
    rebuild_slice,
    rebuild_slices,
    region_at,
)
from raymesh._values.split_cache import SplitCache
from raymesh._values.staging import Item, Staged
from raymesh.errors import ConfigError

_STAND_INS = frozenset(map(id, (leaf, piece, piece_list, rebuild_slice, rebuild_slices)))
_LARGEST_EXPANDED = 64 << 20
"""A smaller view is stored element by element, so that any `into` of its shape can take it."""


@functools.cache
def splitter(
    base: Any = pickle.Pickler, *, numbered: bool = False, compact: bool = False
) -> Callable[..., PackedValue]:
    """The function that splits values. Members pass Ray's pickler, which knows their classes.

    With `numbered`, the skeleton has a number for each piece, and so is the same on every rank.
    With `compact`, a very large view whose elements overlap gives only the memory under it.
    """
    kind = _numbering(splitter_class(base)) if numbered else splitter_class(base)
    kind = _compacting(kind) if compact else kind

    def split(
        value: Any, filling: bool, message: bool, copies: fsdp.GatheredCopies | None = None
    ) -> PackedValue:
        pickler = kind(filling, SkeletonFile() if message else io.BytesIO())
        pickler.gathered_copies = copies
        try:
            return pickler.split(value)  # type: ignore[no-any-return]
        except SliceError as error:
            where = path_to(value, error.piece).replace("value", "into" if filling else "value", 1)
            raise ConfigError(f"the {type(error.piece).__name__} at {where} {error}") from None
        except ConfigError:
            raise
        except Exception as error:
            what = "`into`" if filling else "the value"
            sharded_model = "c10d.ProcessGroup" in str(error)
            hint = ". In place of a distributed model, give its state_dict()" * sharded_model
            raise ConfigError(f"{what} can't be pickled: {error}{hint}") from error

    return SplitCache(split)


@functools.cache
def splitter_class(base: Any) -> Any:
    plain_specs: dict[Any, tuple[Any, ...]] = {}

    class Splitter(base):  # type: ignore[misc]
        fall_back = getattr(base, "reducer_override", lambda _self, _value: NotImplemented)
        gathered_copies: fsdp.GatheredCopies | None = None
        """For an `into`, in a process that has FSDP2 models."""
        has_stand_ins = False

        def __init__(self, filling: bool, file: io.BytesIO, buffer_callback: Any = None) -> None:
            self.file = file
            super().__init__(self.file, protocol=5, buffer_callback=buffer_callback)
            self.wrappers: tensor_kinds.Wrappers | None = {} if filling else None
            self.has_objects = False
            self.tensor_types = tensors.plain_tensor_types()
            self.leaves: list[Any] = []
            self.items: list[Item] = []
            self.specs: list[tuple[Any, ...]] = []
            self.places: list[Any] = []
            self.unchecked: list[Any] = []
            self.ends: list[int] = []
            self.devices: set[Any] = set()

        def split(self, value: Any) -> PackedValue:
            self.dump(value)
            check_extents(self.unchecked, self.ends)
            aliases = self.find_aliases()
            manifest = pickle.dumps((self.specs, aliases), 5) if self.specs else b""
            head = (self.file.getvalue(), manifest)
            packed = PackedValue(head, self.leaves, self.items, fence(self.devices))
            if isinstance(self.file, SkeletonFile):
                packed.buffers, self.file.buffers = self.file.buffers, []
            if self.wrappers is not None:
                packed.filling, packed.wrappers = True, self.wrappers
                all_are_plain = len(self.ends) == len(self.leaves)
                if not all_are_plain or may_overlap(self.places, self.ends):
                    packed.overlaps = find_overlaps(self.leaves, self.items, aliases)
                if self.has_stand_ins:
                    return packed
                if not self.has_objects or _is_filled_in_place(value, packed):
                    packed.value = value
                    is_tied = bool(aliases or packed.overlaps)
                    packed.is_simple = not is_tied and Staged not in map(type, self.items)
            return packed

        def reducer_override(self, value: Any) -> Any:
            if self.gathered_copies is not None and isinstance(value, self.tensor_types):
                shard = self.gathered_copies.shard_for(value)
                if shard is not None:
                    self.has_stand_ins = True
                    value = shard
            kind = type(value)
            if kind in self.tensor_types:
                # A kind of host tensor seen before. This runs for each of thousands of tensors.
                try:
                    key = (value.dtype, value.shape, value.requires_grad, kind)
                    plain = value.is_cpu and value.is_contiguous() and not value.is_neg()
                    start = start_of_leaf(value)
                except RuntimeError:  # Sparse and nested tensors lack some of these.
                    plain = False
                if plain and not value.__dict__:
                    if spec := plain_specs.get(key):
                        self.unchecked.append(value)
                        self.ends.append(start + spec[0])
                        self.leaves.append(value)
                        self.items.append(bare_view(start, spec[0]))
                        self.specs.append(spec)
                        self.places.append(start)
                        return leaf, (len(self.places) - 1,)
                    if not (value.is_quantized or value.is_complex()):
                        if len(plain_specs) > 10_000:
                            plain_specs.clear()
                        plain_specs[key] = tuple(tensors.describe(value)[0])
                        return self.reducer_override(value)
            elif id(value) in _STAND_INS:
                return NotImplemented
            elif tensors.is_plain_array(value):
                return self.add(value)
            elif not isinstance(value, self.tensor_types):
                return self.reduce_object(value)
            elif is_sharded_tensor(value):
                return self.reduce_sharded_tensor(value)
            reduced = tensor_kinds.reduce_tensor(
                value, self.add, self.reduce_dtensor, self.wrappers
            )
            self.has_objects |= reduced is NotImplemented
            return reduced

        def reduce_dtensor(self, tensor: Any, local: Any) -> tuple[Any, ...]:
            return pieces.reduce_dtensor(tensor, local)

        def reduce_slice(self, view: Any, extent: Extent) -> tuple[Any, ...]:
            return rebuild_slice, (view, *extent)

        def reduce_slices(self, views: list[Any], extents: list[Extent]) -> tuple[Any, ...]:
            return rebuild_slices, (views, list(map(tuple, extents)))

        def reduce_sharded_tensor(self, tensor: Any) -> Any:
            slices = slices_of(tensor)
            if self.wrappers is not None:
                self.wrappers[id(slices)] = tensor
            return self.reduce_object(slices)

        def note_slice(self, view: Any, outer: Slice) -> None:
            if self.gathered_copies is not None:
                self.gathered_copies.refuse(view)
            if self.wrappers is not None:
                self.wrappers[id(view)] = outer

        def reduce_view(self, view: memoryview) -> tuple[Any, ...]:
            return reduce_view(view, in_place=True)

        def reduce_object(self, value: Any) -> Any:
            if isinstance(value, Slice):
                view, extent = open_slice(value)
                self.note_slice(view, value)
                return self.reduce_slice(view, extent)
            if isinstance(value, Slices):
                views, extents = open_slices(value, may_overlap=self.wrappers is not None)
                for view, given in zip(views, value.slices, strict=True):
                    # The caller's Slice may also be in another Slices, or stand alone.
                    own = Slice(given.tensor, given.offsets, given.shape)
                    self.note_slice(view, own)
                    if self.wrappers is not None:
                        self.wrappers[id(own)] = value
                return self.reduce_slices(views, extents)
            if type(value) is memoryview:
                if self.wrappers is not None:
                    raise ConfigError("`into` can't fill a memoryview: give numpy.asarray(view)")
                return self.reduce_view(value)
            if isinstance(value, type):
                return self.reduce_class(value)
            if pieces.is_device_mesh(value):
                return pieces.reduce_device_mesh(value)
            self.has_objects |= type(value) is not OrderedDict
            if isinstance(value, tensors.array_types()):
                return tensor_kinds.reduce_array_subclass(value, self.wrappers)
            return self.fall_back(value)

        def reduce_class(self, kind: type) -> Any:
            """One that goes by value is pickled apart: tensors in its code aren't the value's."""
            if self.fall_back(kind) is NotImplemented:
                return NotImplemented
            file = io.BytesIO()
            base(file, protocol=5).dump(kind)
            return load_class, (file.getvalue(),)

        def add(self, value: Any) -> tuple[Any, ...]:
            if self.wrappers is not None:
                tensors.check_fillable(value)
            spec, item, place = tensors.describe(value)
            if spec.device != "cpu":
                self.devices.add(value.device)
            self.leaves.append(value)
            self.items.append(item)
            self.specs.append(tuple(spec))
            self.places.append(place)
            return leaf, (len(self.places) - 1,)

        def find_aliases(self) -> dict[int, int]:
            aliases: dict[int, int] = {}
            if len(set(self.places)) < len(self.places):
                first: dict[Any, int] = {}
                for index, (place, spec) in enumerate(zip(self.places, self.specs, strict=True)):
                    primary = first.setdefault((place, spec[0]), index)
                    if primary != index and spec[0]:
                        aliases[index] = primary
                        if type(self.items[index]) is memoryview:
                            self.items[index] = self.items[primary]
            return aliases

    return Splitter


def _numbering(base: Any) -> Any:
    class NumberingSplitter(base):  # type: ignore[misc]
        def __init__(self, filling: bool, file: io.BytesIO) -> None:
            super().__init__(filling, file)
            self.regions: list[pieces.Region | None] = []
            self.known: dict[Any, pieces.Region | None] = {}

        def split(self, value: Any) -> PackedValue:
            packed: PackedValue = super().split(value)
            packed.regions = self.regions
            return packed

        def reduce_dtensor(self, tensor: Any, local: Any) -> tuple[Any, ...]:
            if (cut := pieces.cut_of(tensor)) not in self.known:
                self.known[cut] = pieces.region_of(tensor)
            self.regions.append(self.known[cut])
            return piece, (local, len(self.regions) - 1, tensor.requires_grad)

        def reduce_slice(self, view: Any, extent: Extent) -> tuple[Any, ...]:
            self.regions.append(region_at(*extent))
            return piece, (view, len(self.regions) - 1, False)

        def reduce_slices(self, views: list[Any], extents: list[Extent]) -> tuple[Any, ...]:
            self.regions += [region_at(*extent) for extent in extents]
            return piece_list, (views, len(self.regions) - len(views))

    return NumberingSplitter


def _compacting(base: Any) -> Any:
    class CompactingSplitter(base):  # type: ignore[misc]
        def add(self, value: Any) -> tuple[Any, ...]:
            is_large = self.wrappers is None and value.nbytes > _LARGEST_EXPANDED
            reduced = tensor_kinds.reduce_overlapping(value) if is_large else None
            return reduced[:2] if reduced else super().add(value)  # The caller adds attributes.

    return CompactingSplitter


def _is_filled_in_place(into: Any, packed: PackedValue) -> bool:
    """Whether writing to the leaves updates all of `into`. Raises if it would miss a tensor.

    A class may hand pickle copies of its tensors, or tensors that it makes for the occasion.
    """
    held = {path: (start_of(tensor), type(tensor)) for path, tensor in contents(into)}
    written = set(map(start_of, packed.leaves))
    missed = {path: start for path, (start, _) in held.items() if start not in written}
    if missed:
        # What doesn't come back from pickling, such as a cache, isn't part of the value.
        for path, tensor in contents(packed.join()):
            if path in missed and missed[path] != start_of(tensor):
                raise ConfigError(
                    f"`into` can't be filled in place: the {held[path][1].__name__} at {path} is "
                    "pickled as a copy. Nothing was consumed. Put plain tensors or arrays in "
                    "`into`, or receive without it."
                )
    return written - {0} <= {start for start, _ in held.values()}
