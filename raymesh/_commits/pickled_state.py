"""Opens the state in a checkpoint of format 1 or 2, which is one pickle."""

import io
import pickletools
from collections.abc import Sequence
from typing import Any

from raymesh._values import pieces, tensors
from raymesh._values.packed import Joiner
from raymesh._values.serialize import deserialize
from raymesh._values.staging import copy
from raymesh.errors import ConfigError


def load_state(stored: bytes) -> Any:
    loader = _StateLoader(io.BytesIO(stored))
    loader.parts = {"joined_state": _joined_state}
    return loader.load()


def _joined_state(skeleton: bytes, manifest: bytes, data: Sequence[Any]) -> Any:
    """Format 2 is a call to this, with the bytes of each leaf."""
    return deserialize([skeleton, manifest, data, None, []], foreign_pieces=False)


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
