"""Keeps transfers off memory that a tensor has given up.

FSDP and offloading free a tensor's bytes with `storage.resize_(0)` and keep its shape, or give the
tensor other memory. Transfers go by raw addresses, so they would read or overwrite somebody else's.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Sequence
from typing import Any

from raymesh._future import Future, fail
from raymesh.errors import ConfigError

resizing = threading.RLock()
"""Held while a storage that a transfer uses is resized."""

resizes = 0
"""Rises whenever any storage is resized, once that is watched."""

_pins: set["weakref.ref[Pin]"] = set()  # A WeakSet is slower, and unsafe between threads.
_forget = _pins.discard


def span_of(tensor: Any) -> int:
    """How many elements of its storage lie from a strided tensor's first to its last."""
    if tensor.is_contiguous() or not tensor.numel():
        return int(tensor.numel())
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + int(sum((size - 1) * stride for size, stride in steps))


def check_storage(tensor: Any) -> None:
    """Raises unless the storage holds all of a strided tensor's elements."""
    count = span_of(tensor)
    needed = (tensor.storage_offset() + count) * tensor.itemsize if count else 0
    if (held := tensor.untyped_storage().nbytes()) < needed:
        raise ConfigError(
            f"a tensor of shape {list(tensor.shape)} needs {needed} bytes of storage and has "
            f"{held}: its memory was freed, as FSDP and offloading do. Use the model's "
            "state_dict(), or bring the tensor back first."
        )


def check_extents(tensors: list[Any], ends: list[int]) -> None:
    """The same, but quicker, for contiguous tensors whose bytes end at those addresses."""
    for tensor, end in zip(tensors, ends, strict=True):
        storage = tensor.untyped_storage()
        if end > storage.data_ptr() + storage.nbytes():
            check_storage(tensor)


def storages_of(tensors: list[Any]) -> list[Any]:
    return list(map(sys.modules["torch"].Tensor.untyped_storage, tensors)) if tensors else []


class Pin:
    """A pending call's claim on its tensors' memory, which stays for as long as this does."""

    __slots__ = ("__weakref__", "_ids", "_outcome", "_starts", "_storages", "_taken", "_tensors")

    def __init__(
        self,
        tensors: list[Any],
        starts: list[int] | None,
        outcome: Future[Any],
        storages: Sequence[Any] = (),
    ) -> None:
        base = watch_resizing()
        self._tensors = tensors
        self._storages = storages or storages_of(tensors)
        self._starts = starts or list(map(base.data_ptr, tensors))
        self._outcome = weakref.ref(outcome)  # A cycle would delay the memory's release.
        self._taken: tuple[Any, ...] = ()
        self._ids: set[int] | None = None
        _pins.add(weakref.ref(self, _forget))

    def is_intact(self, writing: bool) -> bool:
        """Whether the addresses still hold. If they don't, this fails the call."""
        if list(map(watch_resizing().data_ptr, self._tensors)) == self._starts and not self._taken:
            return True
        # A tensor that was given other memory can still be sent from the old.
        if not (writing or self._taken) and all(map(_contains, self._storages, self._starts)):
            return True
        self.fail()
        return False

    def fail(self) -> None:
        if (outcome := self._outcome()) is not None:
            fail(
                outcome,
                ConfigError(
                    "a tensor's memory was freed or replaced while this call was pending, as FSDP "
                    "and offloading do. No message was sent or consumed. Wait for the call first."
                ),
            )

    def uses(self, storage: Any) -> bool:
        self._ids = self._ids or set(map(id, self._storages))
        return id(storage) in self._ids

    def take_over(self, memory: Any) -> None:
        self._taken += (memory,)


def _contains(storage: Any, address: int) -> bool:
    return bool(0 <= address - storage.data_ptr() <= storage.nbytes())


@functools.cache
def watch_resizing() -> Any:
    """Wraps `resize_`, and returns `torch.Tensor`.

    A check before each copy wouldn't do: a thread or the kernel may be in the middle of one.
    """
    storage_type = sys.modules["torch"].UntypedStorage
    resize = storage_type.resize_

    @functools.wraps(resize)
    def resize_(storage: Any, size: int) -> Any:
        global resizes
        resizes += 1
        pins = [pin for each in list(_pins) if (pin := each()) and pin.uses(storage)]
        if not pins or not storage.resizable():
            return resize(storage, size)
        if size == storage.nbytes():
            return storage
        for pin in pins:
            pin.fail()
        with resizing:
            old = storage_type(0, device=storage.device)
            for pin in pins:
                pin.take_over(old)
            old._swap_data_ptr_(storage)
            resize(storage, size)
            if kept := min(size, old.nbytes()):
                storage[:kept].copy_(old[:kept])
        return storage

    storage_type.resize_ = resize_
    return sys.modules["torch"].Tensor
