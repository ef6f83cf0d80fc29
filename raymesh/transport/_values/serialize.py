"""Values that travel in one piece, and not between members: calls, results and commits.

They are split like messages, since torch's own pickling can't load float8, unties tensors and
repeats a storage for each view of it.
"""

import functools
import io
import pickle
import pickletools
from collections.abc import Sequence
from typing import Any

from raymesh.errors import ConfigError
from raymesh.transport._values import pieces as _pieces
from raymesh.transport._values import tensor_kinds as _kinds
from raymesh.transport._values import tensors as _leaves
from raymesh.transport._values.packed import Head, Joiner, Parcel, allocate, read_manifest
from raymesh.transport._values.split import splitter_class
from raymesh.transport._values.staging import copy, readable

Packed = list[Any]
"""The skeleton, the manifest, the tensors' bytes, other buffers, and the attachments."""
_LONG_SKELETON = 1024 * 1024


def pack(value: Any, base: Any, attached: tuple[type, ...]) -> Packed:
    """For a carrier that pickles. It gets to see the buffers, and objects of `attached` types."""
    buffers: list[pickle.PickleBuffer] = []
    packer = _packer_class(base)(attached, buffers)
    parcel = packer.split(value)
    skeleton, manifest = parcel.head
    data = [_array(bytes(each)) for each in _bytes_of(parcel)]
    others = [_array(each.raw()) for each in buffers]
    inline = len(skeleton) < _LONG_SKELETON
    return [skeleton if inline else _array(skeleton), manifest, data, others, packer.attachments]


def unpack(packed: Packed, *, foreign_pieces: bool) -> Any:
    skeleton, manifest, data, buffers, attachments = packed
    joiner = Joiner(io.BytesIO(skeleton), buffers=buffers)
    joiner.parts = _filled((skeleton, manifest), data).parts(foreign_pieces=foreign_pieces)
    joiner.parts["attachment"] = attachments.__getitem__
    return joiner.load()


def attachment(index: int) -> Any:
    """Stands for an attachment in a skeleton."""
    raise pickle.UnpicklingError("a skeleton can't be read without its attachments")


def dump_state(state: Any, base: Any) -> bytes:
    """A pickle of a call to `joined_state`, which is what checkpoints of format 2 hold."""
    packer = _packer_class(base)((), None)
    parcel = packer.split(state)
    if packer.piece is not None:
        raise ConfigError(
            f"commit() stores rank 0's state, in which a DTensor holds only {packer.piece}. "
            "Gather the state first: full_tensor(), or get_state_dict with full_state_dict=True."
        )
    data = list(map(pickle.PickleBuffer, _bytes_of(parcel)))
    return pickle.dumps(_State(*parcel.head, data), 5)


def load_state(pickled: bytes) -> Any:
    """The state in a checkpoint of any format."""
    loader = _StateLoader(io.BytesIO(pickled))
    loader.parts = {"joined_state": joined_state}
    return loader.load()


def joined_state(skeleton: bytes, manifest: bytes, data: Sequence[Any]) -> Any:
    return unpack([skeleton, manifest, data, None, []], foreign_pieces=False)


class _State:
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
    if _pieces.is_dtensor(tensor) and (
        _pieces.region_of(tensor) or not _pieces.adopt(tensor, None)
    ):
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
    copy([data], [_leaves.item_of(flat)])
    device = [each for each in pickles[3] if isinstance(each, str)][-1]
    return _Wrapped(flat.to(device).untyped_storage())


class _Wrapped:
    """What torch's functions for rebuilding a tensor read of a typed storage."""

    def __init__(self, storage: Any) -> None:
        self._untyped_storage = storage


def _array(buffer: Any) -> Any:
    """Carriers move arrays without pickling their bytes."""
    import numpy

    return numpy.frombuffer(buffer, numpy.uint8)


def _bytes_of(parcel: Parcel) -> list[Any]:
    for event in parcel.events:
        event.synchronize()
    return readable(parcel.carried())


def _filled(head: Head, data: Sequence[Any]) -> Parcel:
    device_type = "cpu"
    if not read_manifest(head[1]).on_host:
        import torch

        device_type = getattr(torch.accelerator.current_accelerator(True), "type", "cpu")
    parcel = allocate(head, device_type, None)
    for event in parcel.events:
        event.synchronize()
    copy([memoryview(each).cast("B") for each in data], parcel.carried())
    return parcel


@functools.cache
def _packer_class(base: Any) -> Any:
    class Packer(splitter_class(base)):  # type: ignore[misc]
        def __init__(
            self, attached: tuple[type, ...], buffers: list[pickle.PickleBuffer] | None
        ) -> None:
            super().__init__(False, None if buffers is None else buffers.append)
            self.attached = attached
            self.attachments: list[Any] = []
            self.piece: _pieces.Region | None = None

        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, self.attached):
                self.attachments.append(value)
                return attachment, (len(self.attachments) - 1,)
            if _pieces.is_dtensor(value):
                self.piece = self.piece or _pieces.region_of(value)
            # Arrays pickle well, and so reach their readers without a copy. A class stays in the
            # skeleton, where the attachments in its code are seen.
            if isinstance(value, _leaves.array_types()):
                return NotImplemented
            if isinstance(value, type):
                return self.fall_back(value)
            return _kinds.reduce_overlapping(value) or super().reducer_override(value)

    return Packer
