"""Splits a value into a pickled skeleton and the tensors and arrays in it, and joins them again."""

import functools
import io
import pickle
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from raymesh.errors import ConfigError
from raymesh.transport import _leaves
from raymesh.transport._leaves import Spec
from raymesh.transport._memory import ADDRESS_SPACE, Pool
from raymesh.transport._staging import Item, Staged, copy, fence

Head = tuple[bytes, bytes]
"""The pickled skeleton and the pickled manifest: everything but the tensors' bytes."""


class Manifest(NamedTuple):
    """Describes the leaves, which are a value's tensors and arrays in pickling order."""

    specs: list[Spec]
    aliases: dict[int, int]
    """Maps a leaf to the earlier one whose memory it shares."""
    carried: list[int]
    """The leaves whose bytes travel."""
    lanes: dict[str, list[int]]
    """The same leaves, by device type."""
    nbytes: int


@functools.lru_cache(maxsize=32)
def read_manifest(pickled: bytes) -> Manifest:
    plain, aliases = pickle.loads(pickled) if pickled else ([], {})
    specs = [Spec(*spec) for spec in plain]
    carried = [index for index, spec in enumerate(specs) if spec.nbytes and index not in aliases]
    lanes: dict[str, list[int]] = {}
    for index in carried:
        lanes.setdefault(specs[index].device, []).append(index)
    return Manifest(specs, aliases, carried, lanes, sum(specs[i].nbytes for i in carried))


class Parcel:
    """A value in parts. `items[i]` gives access to the bytes of `leaves[i]`."""

    def __init__(self, head: Head, leaves: list[Any], items: list[Item], events: list[Any]):
        self.head = head
        self.manifest = read_manifest(head[1])
        self.leaves = leaves
        self.items = items
        self.events = events
        """Device work that must finish before the items are touched."""
        self.echoes: list[tuple[Item, Item]] = []
        """Copies still to make, where one carried leaf fills several tensors."""
        self.overwritten: list[Any] = []

    def carried(self, lane: str | None = None) -> list[Item]:
        indices = self.manifest.carried if lane is None else self.manifest.lanes[lane]
        return self.items if len(indices) == len(self.items) else [self.items[i] for i in indices]

    def open(self) -> Any:
        """The value, once the carried items are filled."""
        for source, target in self.echoes:
            copy([source], [target])
        if self.overwritten:
            # Writes through pointers are invisible to autograd's check for in-place changes.
            sys.modules["torch"].autograd.graph.increment_version(self.overwritten)
        try:
            if not self.leaves:
                return pickle.loads(self.head[0])
            joiner = _Joiner(io.BytesIO(self.head[0]))
            joiner.leaves = self.leaves
            return joiner.load()
        except Exception as error:
            raise ConfigError(f"the message can't be unpickled here: {error!r}") from error


def allocate(head: Head, device_type: str, pool: Pool) -> Parcel:
    """Fresh tensors and arrays for a message to be received in."""
    manifest = read_manifest(head[1])
    leaves: list[Any] = []
    items: list[Item] = []
    flats: list[Any] = []
    for index, spec in enumerate(manifest.specs):
        primary = manifest.aliases.get(index)
        flat = _leaves.empty(spec, device_type, pool) if primary is None else flats[primary]
        flats.append(flat)
        items.append(_leaves.item_of(flat) if primary is None else items[primary])
        leaves.append(_leaves.dress(flat, spec, shared=primary is not None))
    devices = {item.data.device for item in items if type(item) is Staged}
    return Parcel(head, leaves, items, fence(devices))


def leaf(index: int) -> Any:
    """Stands for a leaf in a skeleton."""
    raise pickle.UnpicklingError("a skeleton can't be read without its leaves")


class _Joiner(pickle.Unpickler):
    leaves: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        if name == "leaf" and module == __name__:
            return self.leaves.__getitem__
        return super().find_class(module, name)


@functools.cache
def splitter(base: type[pickle.Pickler] = pickle.Pickler) -> Callable[..., Parcel]:
    """The function that splits values. Members pass Ray's pickler, which knows their classes."""
    fall_back = getattr(base, "reducer_override", lambda _self, _value: NotImplemented)
    known: dict[Any, tuple[Any, ...]] = {}

    class Splitter(base):  # type: ignore[valid-type, misc]
        def __init__(self, file: io.BytesIO, filling: bool) -> None:
            super().__init__(file, protocol=5)
            self.filling = filling
            self.torch: Any = sys.modules.get("torch")
            self.tensor_types = _leaves.plain_tensor_types()
            self.leaves: list[Any] = []
            self.items: list[Item] = []
            self.specs: list[tuple[Any, ...]] = []
            self.aliases: dict[int, int] = {}
            self.places: dict[Any, int] = {}
            self.devices: set[Any] = set()

        def reducer_override(self, value: Any) -> Any:
            kind = type(value)
            if kind in self.tensor_types:
                # The common case, written out because it runs for each of thousands of tensors.
                if (
                    value.is_cpu
                    and value.layout is self.torch.strided
                    and not (value.is_quantized or value.is_nested or value.__dict__)
                    and value.is_contiguous()
                    and not (value.is_conj() or value.is_neg())
                ):
                    key = (value.dtype, value.shape, value.requires_grad, kind)
                    spec = known.get(key)
                    if spec is None:
                        if len(known) > 10_000:
                            known.clear()
                        spec = known[key] = tuple(_leaves.describe(value)[0])
                    start = value.data_ptr()
                    end = start + spec[0]
                    return self.add(value, spec, ADDRESS_SPACE[start:end], (start, end))
            elif value is leaf:
                return NotImplemented
            elif _leaves.is_plain_array(value):
                return self.add_any(value)
            elif not (self.tensor_types and isinstance(value, self.torch.Tensor)):
                return fall_back(self, value)
            return _leaves.reduce_tensor(value, self.add_any, filling=self.filling)

        def add_any(self, value: Any) -> tuple[Any, ...]:
            if self.filling:
                _leaves.check_fillable(value)
            spec, item, place = _leaves.describe(value)
            if spec.device != "cpu":
                self.devices.add(value.device)
            return self.add(value, tuple(spec), item, place)

        def add(self, value: Any, spec: tuple[Any, ...], item: Item, place: Any) -> tuple[Any, ...]:
            index = len(self.leaves)
            primary = self.places.setdefault(place, index)
            if primary != index and spec[0]:
                self.aliases[index] = primary
                if type(item) is memoryview:
                    item = self.items[primary]
            self.leaves.append(value)
            self.items.append(item)
            self.specs.append(spec)
            return leaf, (index,)

    def split(value: Any, *, filling: bool = False) -> Parcel:
        skeleton = io.BytesIO()
        parts = Splitter(skeleton, filling)
        try:
            parts.dump(value)
        except ConfigError:
            raise
        except Exception as error:
            what = "`into`" if filling else "the value"
            raise ConfigError(f"{what} can't be pickled: {error}") from error
        manifest = pickle.dumps((parts.specs, parts.aliases), 5) if parts.specs else b""
        head = (skeleton.getvalue(), manifest)
        return Parcel(head, parts.leaves, parts.items, fence(parts.devices))

    return split
