"""An unsharded state as it is committed, as the bytes of a checkpoint, and back from both."""

import functools
import io
import pickle
import pickletools
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from raymesh._values import pieces, tensors
from raymesh._values.packed import Joiner, PackedValue
from raymesh._values.serialize import (
    byte_array,
    carried_bytes,
    deserialize,
    serializer_class,
)
from raymesh._values.slices import Extent, SliceError, region_at
from raymesh._values.staging import copy
from raymesh.errors import ConfigError


@dataclass
class StoredState:
    """Its buffers are arrays where they are large, since carriers move those without pickling."""

    skeleton: Any
    manifest: bytes
    data: list[Any]
    """The bytes of each carried leaf."""
    source: PackedValue | None = None
    """Holds the user's tensors, for as long as `data` is their own memory."""

    @property
    def nbytes(self) -> int:
        return len(self.skeleton) + sum(map(len, self.data))

    def copied(self) -> "StoredState":
        return StoredState(bytes(self.skeleton), self.manifest, list(map(bytes, self.data)))

    def pickled(self) -> list[memoryview]:
        """What a file of format 2 holds: a call to `joined_state`. Large data isn't copied."""
        chunks: list[Any] = []
        skeleton, *data = map(pickle.PickleBuffer, [self.skeleton, *self.data])
        pickle.dump(
            _JoinCall(skeleton, self.manifest, data), SimpleNamespace(write=chunks.append), 5
        )
        return [memoryview(chunk) for chunk in chunks]

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredState, (self.skeleton, self.manifest, self.data)


def dump_state(state: Any, base: Any, *, keeps_overlaps: bool = True) -> StoredState | None:
    """Over the state's own memory. `None` if it has a piece that isn't all of its tensor."""
    serializer = _state_serializer(base)((), None)
    serializer.keeps_overlaps = keeps_overlaps
    try:
        packed = serializer.split(state)
    except (_PieceFound, SliceError):
        return None
    data = list(map(byte_array, carried_bytes(packed)))
    return StoredState(byte_array(packed.head[0]), packed.head[1], data, packed)


def load_state(stored: StoredState | bytes) -> Any:
    """The bytes are those of a checkpoint file of any format."""
    if isinstance(stored, StoredState):
        return joined_state(stored.skeleton, stored.manifest, stored.data)
    loader = _StateLoader(io.BytesIO(stored))
    loader.parts = {"joined_state": joined_state}
    return loader.load()


def with_plain_leaves(stored: StoredState | bytes, base: Any) -> StoredState:
    """The same state with a leaf for each tensor and array, as `restore(into=)` needs it.

    A file's arrays may not be leaves, and an expanded tensor's leaf is the memory under it.
    """
    if isinstance(stored, StoredState) and b"_overlapping" not in bytes(stored.skeleton):
        return stored
    plain = dump_state(load_state(stored), base, keeps_overlaps=False)
    assert plain is not None
    return plain


def joined_state(skeleton: bytes, manifest: bytes, data: Sequence[Any]) -> Any:
    return deserialize([skeleton, manifest, data, None, []], foreign_pieces=False)


class _PieceFound(Exception):
    pass


@functools.cache
def _state_serializer(base: Any) -> Any:
    class StateSerializer(serializer_class(base)):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            # `restore(into=)` outlines the skeleton, which needs a script's classes set apart.
            if isinstance(value, type):
                return self.reduce_class(value)
            if not tensors.is_plain_array(value):
                return super().reducer_override(value)
            reduced = self.add(value)
            self.places[-1] = object()  # As with pickle, two arrays come back as two.
            return reduced

        def reduce_dtensor(self, tensor: Any, local: Any) -> Any:
            if pieces.region_of(tensor):
                raise _PieceFound
            return super().reduce_dtensor(tensor, local)

        def reduce_slice(self, view: Any, extent: Extent) -> Any:
            if region_at(*extent):
                raise _PieceFound
            return super().reduce_slice(view, extent)

        def reduce_slices(self, views: list[Any], extents: list[Extent]) -> Any:
            if any(region_at(*extent) for extent in extents):
                raise _PieceFound
            return super().reduce_slices(views, extents)

    return StateSerializer


class _JoinCall:
    def __init__(self, *parts: Any) -> None:
        self._parts = parts

    def __reduce__(self) -> tuple[Any, ...]:
        return joined_state, self._parts


class _StateLoader(Joiner):
    """Format 1 is a plain pickle, with torch's own pickling in it."""

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if (module, name) == ("torch._tensor", "_rebuild_from_type_v2"):
            return lambda *arguments: _whole(found(*arguments))
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            return lambda saved: _untyped_storage(saved) or found(saved)
        return found


def _whole(tensor: Any) -> Any:
    if pieces.is_dtensor(tensor) and (pieces.region_of(tensor) or not pieces.adopt(tensor, None)):
        raise ConfigError(
            f"the checkpoint holds only rank 0's shard of a tensor of shape {list(tensor.shape)}, "
            "so it can't be restored. Resume from a whole one, or from an empty checkpoint_dir."
        )
    return tensor


def _untyped_storage(saved: bytes) -> Any:
    """torch saves the storage of a float8 or an unsigned tensor in a way that it can't load.

    That is five pickles, a size and the bytes. The fourth names the storage's class and device.
    """
    import torch

    file = io.BytesIO(saved)
    pickles = [[argument for _, argument, _ in pickletools.genops(file)] for _ in range(5)]
    if "torch.storage UntypedStorage" not in pickles[3]:
        return None
    data = memoryview(saved)[file.tell() + 8 :]
    flat = torch.empty(len(data), dtype=torch.uint8)
    copy([data], [tensors.item_of(flat)])
    device = [each for each in pickles[3] if isinstance(each, str)][-1]
    return _TypedStorage(flat.to(device).untyped_storage())


class _TypedStorage:
    """What torch's functions for rebuilding a tensor read of a typed storage."""

    def __init__(self, storage: Any) -> None:
        self._untyped_storage = storage
