"""A value as a pickled skeleton plus the tensors and arrays in it, and how it is joined again."""

import asyncio
import copy
import functools
import io
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from raymesh._future import Future
from raymesh._memory.addresses import start_of
from raymesh._memory.buffers import Pool
from raymesh._memory.devices import fence
from raymesh._memory.pins import Pin
from raymesh._public_names import name_as_stored
from raymesh._values import fsdp, pieces, tensor_kinds, tensors
from raymesh._values.contents import contents
from raymesh._values.large_buffers import rebuild_view
from raymesh._values.shared_targets import Overlaps
from raymesh._values.slices import Slice, Slices, rebuild_slice, rebuild_slices
from raymesh._values.staging import Item, Staged
from raymesh._values.tensors import Spec
from raymesh.errors import ConfigError

Head = tuple[bytes, bytes]
"""The pickled skeleton and the pickled manifest: everything but the tensors' bytes."""


class Manifest(NamedTuple):
    """Describes the leaves, which are a value's tensors and arrays in pickling order."""

    specs: list[Spec]
    aliases: dict[int, int]
    """Maps a leaf to the earlier one whose memory it shares."""
    carried: list[int]
    """The leaves whose bytes travel."""
    by_device: dict[str, list[int]]
    """The same leaves, by device type."""
    nbytes: int
    on_host: bool
    tensors: list[int]
    """The leaves that aren't arrays."""


@functools.lru_cache(maxsize=32)
def read_manifest(pickled: bytes) -> Manifest:
    plain, aliases = pickle.loads(pickled) if pickled else ([], {})
    specs = [Spec(*spec) for spec in plain]
    carried = [index for index, spec in enumerate(specs) if spec.nbytes and index not in aliases]
    by_device: dict[str, list[int]] = {}
    for index in carried:
        by_device.setdefault(specs[index].device, []).append(index)
    nbytes = sum(specs[index].nbytes for index in carried)
    tensors = [index for index, spec in enumerate(specs) if spec.kind != "array"]
    return Manifest(
        specs, aliases, carried, by_device, nbytes, by_device.keys() <= {"cpu"}, tensors
    )


class PackedValue:
    """A value in parts. `items[i]` gives access to the bytes of `leaves[i]`."""

    extra_copies: Sequence[Callable[[], None]] = ()
    """Still to make, where a carried leaf fills several tensors, or a part of it fills one."""
    buffers: Sequence[Any] = ()
    """Large `bytes` and the like, which a message's skeleton leaves out."""
    spares: Sequence[Any] = ()
    """The memory of those items that aren't a leaf of `into`."""
    regions: Sequence[pieces.Region | None] = ()
    """Those of the skeleton's numbered pieces."""
    value: Any = None
    """The whole value, where it exists already."""
    filling = False
    """Whether the leaves are those of an `into`."""
    wrappers: tensor_kinds.Wrappers | None = None
    starts: list[int] | None = None
    """The tensors' addresses, where splitting has looked them up."""
    storages: Sequence[Any] = ()
    """The tensors' storages, where splitting has looked them up."""
    overlaps: Overlaps = ()
    """The leaves of an `into` that share memory without being aliases."""
    fsdp_groups: Sequence[Any] = ()
    """The groups of FSDP2's parameters that have shards among the leaves of an `into`."""
    refusal: ConfigError | None = None
    """Why an `into` can't take the message, where only the message's bytes could show that."""
    is_simple = False
    """Whether it is an `into` that a message with the same head fills by plain copies alone."""
    pinned: Pin | None = None
    into: "PackedValue | None" = None
    """The `into` whose leaves this one has borrowed."""

    def __init__(self, head: Head, leaves: list[Any], items: list[Item], events: list[Any]):
        self.head = head
        self.manifest = read_manifest(head[1])
        self.leaves = leaves
        self.items = items
        self.events = events
        """Device work that must finish before the items are touched."""

    def carried(self, device: str | None = None) -> list[Item]:
        return pick(
            self.items, self.manifest.carried if device is None else self.manifest.by_device[device]
        )

    def pin(self, outcome: Future[Any]) -> None:
        """Keep the tensors' memory for a call that will go on after it has returned."""
        if self.starts is not None:
            self.pinned = Pin(self.leaves, self.starts, outcome, self.storages)
        elif self.manifest.tensors:
            own = pick(self.leaves, self.manifest.tensors)
            self.pinned = Pin(own, None, outcome, self.storages)

    def is_intact(self) -> bool:
        """Whether the tensors still have the pinned memory. If not, their call has failed."""
        own = self.into or self
        if own.pinned is None:
            return True
        if own.wrappers and not all(map(own.is_still_wrapped, own.leaves)):
            own.pinned.fail()
            return False
        return own.pinned.is_intact(own.filling)

    def stop_unless_intact(self) -> None:
        """For the task that fills it, whose call has then failed already."""
        if not self.is_intact():
            raise asyncio.CancelledError

    def make_extra_copies(self) -> None:
        extra_copies, self.extra_copies = self.extra_copies, ()
        try:
            for extra_copy in extra_copies:
                extra_copy()
        except ConfigError as error:
            # `open` raises it, which leaves the message for the next call.
            self.refusal = ConfigError(f"{error}. Nothing was consumed.")

    def open(self) -> Any:
        """The value, once the carried items are filled."""
        self.make_extra_copies()
        if self.refusal is not None:
            raise copy.copy(self.refusal)
        if self.filling or self.into is not None:
            (self.into or self).mark_written()
        return self.join() if self.value is None else self.value

    def mark_written(self) -> None:
        """Tells autograd and FSDP2 of writes through pointers, which they can't see."""
        if self.fsdp_groups:
            fsdp.drop_copies_before_use(self.fsdp_groups)
        if self.manifest.tensors:
            tensors = pick(self.leaves, self.manifest.tensors)
            if self.wrappers:
                outer = map(self.outermost, tensors)
                tensors = [
                    *tensors,
                    *(each for each in outer if not isinstance(each, Slice | Slices)),
                ]
            sys.modules["torch"].autograd.graph.increment_version(tensors)

    def join(self) -> Any:
        """A new value around the leaves."""
        parts = self.parts(foreign_pieces=False) if self.leaves else None
        return join(self.head[0], parts, self.buffers)

    def parts(self, *, foreign_pieces: bool) -> dict[str, Callable[..., Any]]:
        """What the names in the skeleton stand for."""
        into = self.into or (self if self.filling else None)
        if into is None:
            return parts_around(self.leaves, foreign_pieces=foreign_pieces)
        return parts_around_own(list(map(into.outermost, self.leaves)))

    def outermost(self, view: Any) -> Any:
        while self.wrappers and id(view) in self.wrappers:
            view = self.wrappers[id(view)]
        return view

    def is_still_wrapped(self, view: Any) -> bool:
        outer = self.outermost(view)
        start = start_of(view)
        if outer is view or not start:
            return True
        if self.wrappers and isinstance(own := self.wrappers[id(view)], Slice):
            return start_of(own.tensor) == start
        return any(start_of(inner) == start for _, inner in contents(outer))


def join(
    skeleton: bytes, parts: dict[str, Callable[..., Any]] | None, buffers: Sequence[Any] = ()
) -> Any:
    try:
        if parts is None and "ray" in sys.modules:
            return pickle.loads(skeleton, buffers=buffers)
        joiner = Joiner(io.BytesIO(skeleton), buffers=buffers)
        joiner.parts = parts or {}
        return joiner.load()
    except pieces.RegionError:
        raise
    except (Exception, SystemExit) as error:
        raise ConfigError(f"the message can't be unpickled here: {error!r}") from error


def parts_around(leaves: list[Any], *, foreign_pieces: bool) -> dict[str, Callable[..., Any]]:
    """For new leaves, which get the sender's classes and attributes."""
    rebuild = pieces.any_dtensor if foreign_pieces else pieces.own_dtensor
    return _PARTS | {"leaf": leaves.__getitem__, "_dtensor": rebuild}


def parts_around_own(own: list[Any]) -> dict[str, Callable[..., Any]]:
    """For `into`'s own objects, which stay as they are whatever the sender's were, or `None`."""
    own_ids = set(map(id, own))

    def unless_own(rebuild: Callable[..., Any]) -> Callable[..., Any]:
        return lambda local, *rest: local if id(local) in own_ids else rebuild(local, *rest)

    def unless_absent(parts: list[Any], *rest: Any) -> Any:
        return None if any(each is None for each in parts) else _PARTS["_sparse"](parts, *rest)

    return _PARTS | {
        "leaf": own.__getitem__,
        "piece": unless_own(piece),
        "_sparse": unless_absent,
        "_subclassed": lambda _kind, inner, _requires_grad: inner,
        "_array_subclassed": lambda _kind, inner: inner,
        "_set_attributes": lambda _tensor, _attributes: None,
        "_dtensor": unless_own(pieces.as_sent),
        "_slice": unless_own(rebuild_slice),
        "_slices": lambda views, _extents: views[0],
    }


def pick(values: list[Any], indices: list[int]) -> list[Any]:
    return values if len(indices) == len(values) else [values[index] for index in indices]


def allocate(
    head: Head, device_type: str, pool: Pool | None, given: dict[int, Any] | None = None
) -> PackedValue:
    """Fresh tensors and arrays for a message to be received in, but for those that are `given`."""
    manifest = read_manifest(head[1])
    leaves: list[Any] = []
    items: list[Item] = []
    flats: list[Any] = []
    for index, spec in enumerate(manifest.specs):
        primary = manifest.aliases.get(index)
        if primary is not None:
            flat = flats[primary]
        elif given and index in given:
            flat = given[index]
        else:
            flat = tensors.empty(spec, device_type, pool)
        flats.append(flat)
        items.append(tensors.item_of(flat) if primary is None else items[primary])
        leaves.append(tensors.restore_view(flat, spec, shared=primary is not None))
    devices = {item.data.device for item in items if type(item) is Staged}
    return PackedValue(head, leaves, items, fence(devices))


def leaf(index: int) -> Any:
    """Stands for a leaf in a skeleton."""
    raise pickle.UnpicklingError("a skeleton can't be read without its leaves")


def piece(whole: Any, _number: int, requires_grad: bool) -> Any:
    """Stands for a numbered piece, which only ever comes back as the whole tensor."""
    return whole.requires_grad_() if requires_grad else whole


def piece_list(wholes: list[Any], _first_number: int) -> Any:
    """Stands for the numbered pieces of a `Slices`, each of which comes back as the same whole."""
    return wholes[0]


def load_class(pickled: bytes) -> Any:
    """Stands for a class that travels by value."""
    loader = Joiner(io.BytesIO(pickled))
    loader.parts = {}
    return loader.load()


# By name alone, so that a stored skeleton loads wherever the functions live.
_REBUILDERS: list[Any] = [
    *tensor_kinds.REBUILDERS,
    *pieces.REBUILDERS,
    rebuild_slice,
    rebuild_slices,
    rebuild_view,
    load_class,
    piece,
    piece_list,
]
_PARTS: dict[str, Callable[..., Any]] = {each.__name__: each for each in _REBUILDERS}
name_as_stored(leaf, *_REBUILDERS)


class Joiner(pickle.Unpickler):
    parts: dict[str, Callable[..., Any]]

    def is_part(self, module: str, name: str) -> bool:
        return name in self.parts and module.partition(".")[0] == "raymesh"

    def find_class(self, module: str, name: str) -> Any:
        if self.is_part(module, name):
            return self.parts[name]
        if module.startswith("ray.cloudpickle") and "ray" not in sys.modules:
            module = "cloudpickle.cloudpickle"  # A guest gets a member's classes without Ray.
        return super().find_class(module, name)
