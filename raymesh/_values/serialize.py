"""Values that travel in one piece, and not between members: calls and their results.

They are split like messages, since torch's own pickling can't load float8, unties tensors and
repeats a storage for each view of it.
"""

import functools
import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any

from raymesh._memory.addresses import prefer_huge_pages
from raymesh._memory.devices import accelerator_type, synchronize
from raymesh._values import tensor_kinds, tensors
from raymesh._values.large_buffers import SkeletonFile, reduce_view
from raymesh._values.packed import Head, Joiner, PackedValue, allocate, read_manifest
from raymesh._values.split import splitter_class
from raymesh._values.staging import copy, readable

Serialized = list[Any]
"""The skeleton, the manifest, the tensors' bytes, other buffers, and the attachments."""
SMALL = 64 * 1024
"""Up to this size, a serialized value has no arrays, since they take longer to pickle."""
_LONG_SKELETON = 1024 * 1024


def size_of(serialized: Serialized) -> int:
    skeleton, manifest, data, buffers, _ = serialized
    return len(skeleton) + len(manifest) + sum(map(len, data)) + sum(map(len, buffers))


def snapshot(serialized: Serialized) -> Serialized:
    """The same with memory of its own."""
    skeleton, manifest, data, buffers, attachments = serialized
    if not (data or buffers):
        return serialized
    if size_of(serialized) <= SMALL:
        data = [each.tobytes() for each in data]
        buffers = [bytearray(each) if each.flags.writeable else each.tobytes() for each in buffers]
    else:
        data = [each.copy() for each in data]
        buffers = [each if type(each) is bytes else each.copy() for each in buffers]
    return [skeleton, manifest, data, buffers, attachments]


def serialize(
    value: Any, base: Any, attached: tuple[type, ...], keep: Callable[[Serialized], Any] = snapshot
) -> Any:
    """For a carrier that pickles. It sees the buffers, and objects of `attached` types.

    `keep` gives the result. It must copy the buffers, which are only valid until it returns.
    """
    serializer = serializer_class(base)(attached)
    packed = serializer.split(value)
    skeleton, manifest = packed.head
    synchronize(packed.events)
    data = list(map(_byte_array, readable(packed.carried())))
    # A view stands for a large `bytes` or `bytearray`, which travels as it is.
    others = [
        each.obj if type(each) is memoryview else _byte_array(each.raw()) for each in packed.buffers
    ]
    if len(skeleton) >= _LONG_SKELETON:
        skeleton = _byte_array(skeleton)
    return keep([skeleton, manifest, data, others, serializer.attachments])


def deserialize(serialized: Serialized, *, foreign_pieces: bool) -> Any:
    skeleton, manifest, data, buffers, attachments = serialized
    joiner = Joiner(io.BytesIO(skeleton), buffers=buffers)
    joiner.parts = _filled((skeleton, manifest), data).parts(foreign_pieces=foreign_pieces)
    joiner.parts["attachment"] = attachments.__getitem__
    return joiner.load()


def attachment(index: int) -> Any:
    """Stands for an attachment in a skeleton."""
    raise pickle.UnpicklingError("a skeleton can't be read without its attachments")


def _byte_array(buffer: Any) -> Any:
    """Carriers move arrays without pickling their bytes."""
    import numpy

    return numpy.frombuffer(buffer, numpy.uint8)


def _filled(head: Head, data: Sequence[Any]) -> PackedValue:
    device_type = "cpu" if read_manifest(head[1]).on_host else accelerator_type()
    packed = allocate(head, device_type, None)
    synchronize(packed.events)
    for item in packed.carried():
        if type(item) is memoryview:
            prefer_huge_pages(item)
    copy([memoryview(each).cast("B") for each in data], packed.carried())
    return packed


@functools.cache
def serializer_class(base: Any) -> Any:
    class Serializer(splitter_class(base)):  # type: ignore[misc]
        def __init__(self, attached: tuple[type, ...]) -> None:
            file = SkeletonFile()
            super().__init__(False, file, file.buffers.append)
            self.attached = attached
            self.attachments: list[Any] = []

        def reduce_view(self, view: memoryview) -> tuple[Any, ...]:
            return reduce_view(view, in_place=False)  # Ray's buffers arrive read-only.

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
