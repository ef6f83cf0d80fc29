"""Values that travel in one piece, and not between members: calls and their results.

They are split like messages, since torch's own pickling can't load float8, unties tensors and
repeats a storage for each view of it.
"""

import functools
import io
import pickle
from collections.abc import Sequence
from typing import Any

from raymesh._memory.devices import accelerator_type, synchronize
from raymesh._values import tensor_kinds, tensors
from raymesh._values.large_buffers import reduce_view
from raymesh._values.packed import Head, Joiner, PackedValue, allocate, read_manifest
from raymesh._values.split import splitter_class
from raymesh._values.staging import copy, readable

Serialized = list[Any]
"""The skeleton, the manifest, the tensors' bytes, other buffers, and the attachments."""
_LONG_SKELETON = 1024 * 1024


def serialize(value: Any, base: Any, attached: tuple[type, ...]) -> Serialized:
    """For a carrier that pickles. It sees the buffers, and objects of `attached` types."""
    buffers: list[pickle.PickleBuffer] = []
    serializer = serializer_class(base)(attached, buffers)
    packed = serializer.split(value)
    skeleton, manifest = packed.head
    data = [byte_array(bytes(each)) for each in carried_bytes(packed)]
    others = [byte_array(each.raw()) for each in buffers]
    inline = len(skeleton) < _LONG_SKELETON
    return [
        skeleton if inline else byte_array(skeleton),
        manifest,
        data,
        others,
        serializer.attachments,
    ]


def deserialize(serialized: Serialized, *, foreign_pieces: bool) -> Any:
    skeleton, manifest, data, buffers, attachments = serialized
    joiner = Joiner(io.BytesIO(skeleton), buffers=buffers)
    joiner.parts = _filled((skeleton, manifest), data).parts(foreign_pieces=foreign_pieces)
    joiner.parts["attachment"] = attachments.__getitem__
    return joiner.load()


def attachment(index: int) -> Any:
    """Stands for an attachment in a skeleton."""
    raise pickle.UnpicklingError("a skeleton can't be read without its attachments")


def byte_array(buffer: Any) -> Any:
    """Carriers move arrays without pickling their bytes."""
    import numpy

    return numpy.frombuffer(buffer, numpy.uint8)


def carried_bytes(packed: PackedValue) -> list[Any]:
    synchronize(packed.events)
    return readable(packed.carried())


def _filled(head: Head, data: Sequence[Any]) -> PackedValue:
    device_type = "cpu" if read_manifest(head[1]).on_host else accelerator_type()
    packed = allocate(head, device_type, None)
    synchronize(packed.events)
    copy([memoryview(each).cast("B") for each in data], packed.carried())
    return packed


@functools.cache
def serializer_class(base: Any) -> Any:
    class Serializer(splitter_class(base)):  # type: ignore[misc]
        def __init__(
            self, attached: tuple[type, ...], buffers: list[pickle.PickleBuffer] | None
        ) -> None:
            super().__init__(False, io.BytesIO(), None if buffers is None else buffers.append)
            self.attached = attached
            self.attachments: list[Any] = []

        def reduce_view(self, view: memoryview) -> tuple[Any, ...]:
            return reduce_view(view, in_place=False)  # A carrier's buffers arrive read-only.

        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, self.attached):
                self.attachments.append(value)
                return attachment, (len(self.attachments) - 1,)
            # Arrays pickle well, and so reach their readers without a copy.
            if isinstance(value, tensors.array_types()):
                return NotImplemented
            # A class stays in the skeleton, where the attachments in its code are seen.
            if isinstance(value, type):
                return self.fall_back(value)
            overlapping = tensor_kinds.reduce_overlapping(value)
            return overlapping or super().reducer_override(value)

    return Serializer
