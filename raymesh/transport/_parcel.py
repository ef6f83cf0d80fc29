"""A value as a pickled skeleton plus the tensors and arrays in it, and how it is joined again."""

import functools
import io
import pickle
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from raymesh.errors import ConfigError
from raymesh.transport import _leaves
from raymesh.transport._leaves import Spec
from raymesh.transport._memory import Pool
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
    on_host: bool
    tensors: list[int]
    """The leaves that aren't arrays."""


@functools.lru_cache(maxsize=32)
def read_manifest(pickled: bytes) -> Manifest:
    plain, aliases = pickle.loads(pickled) if pickled else ([], {})
    specs = [Spec(*spec) for spec in plain]
    carried = [index for index, spec in enumerate(specs) if spec.nbytes and index not in aliases]
    lanes: dict[str, list[int]] = {}
    for index in carried:
        lanes.setdefault(specs[index].device, []).append(index)
    nbytes = sum(specs[index].nbytes for index in carried)
    tensors = [index for index, spec in enumerate(specs) if spec.kind != "array"]
    return Manifest(specs, aliases, carried, lanes, nbytes, lanes.keys() <= {"cpu"}, tensors)


class Parcel:
    """A value in parts. `items[i]` gives access to the bytes of `leaves[i]`."""

    echoes: Sequence[tuple[Item, Item]] = ()
    """Copies still to make, where one carried leaf fills several tensors."""
    overwritten: Sequence[Any] = ()
    storages: Sequence[Any] = ()
    value: Any = None
    """The whole value, where it exists already."""

    def __init__(self, head: Head, leaves: list[Any], items: list[Item], events: list[Any]):
        self.head = head
        self.manifest = read_manifest(head[1])
        self.leaves = leaves
        self.items = items
        self.events = events
        """Device work that must finish before the items are touched."""

    def carried(self, lane: str | None = None) -> list[Item]:
        return pick(
            self.items, self.manifest.carried if lane is None else self.manifest.lanes[lane]
        )

    def open(self) -> Any:
        """The value, once the carried items are filled."""
        for source, target in self.echoes:
            copy([source], [target])
        if self.overwritten:
            # Writes through pointers are invisible to autograd's check for in-place changes.
            sys.modules["torch"].autograd.graph.increment_version(self.overwritten)
        if self.value is not None:
            return self.value
        try:
            if not self.leaves:
                return pickle.loads(self.head[0])
            joiner = _Joiner(io.BytesIO(self.head[0]))
            joiner.leaves = self.leaves
            return joiner.load()
        except Exception as error:
            raise ConfigError(f"the message can't be unpickled here: {error!r}") from error


def pick(values: list[Any], indices: list[int]) -> list[Any]:
    return values if len(indices) == len(values) else [values[index] for index in indices]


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
