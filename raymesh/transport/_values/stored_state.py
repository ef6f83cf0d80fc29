"""A committed state as the bytes that a checkpoint holds, and back from every format."""

import io
import pickle
import pickletools
from collections.abc import Sequence
from typing import Any

from raymesh.errors import ConfigError
from raymesh.transport._values import pieces, tensors
from raymesh.transport._values.packed import Joiner
from raymesh.transport._values.serialize import carried_bytes, deserialize, serializer_class
from raymesh.transport._values.staging import copy


def dump_state(state: Any, base: Any) -> bytes:
    """A pickle of a call to `joined_state`, which is what checkpoints of format 2 hold."""
    serializer = serializer_class(base)((), None)
    packed = serializer.split(state)
    if serializer.piece is not None:
        raise ConfigError(
            f"commit() stores rank 0's state, in which a tensor holds only {serializer.piece}. "
            "Gather the state first: full_tensor(), or get_state_dict with full_state_dict=True."
        )
    data = list(map(pickle.PickleBuffer, carried_bytes(packed)))
    return pickle.dumps(_StoredState(*packed.head, data), 5)


def load_state(pickled: bytes) -> Any:
    """The state in a checkpoint of any format."""
    loader = _StateLoader(io.BytesIO(pickled))
    loader.parts = {"joined_state": joined_state}
    return loader.load()


def joined_state(skeleton: bytes, manifest: bytes, data: Sequence[Any]) -> Any:
    return deserialize([skeleton, manifest, data, None, []], foreign_pieces=False)


class _StoredState:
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
