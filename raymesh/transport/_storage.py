"""Keeps transfers off memory that a tensor has given up.

FSDP and offloading free a tensor's bytes with `storage.resize_(0)` and keep its shape, or give the
tensor other memory. Transfers go by raw addresses, so they would read or overwrite somebody else's.
"""

import functools
import sys
import threading
import weakref
from typing import Any

from raymesh._future import Future
from raymesh.errors import ConfigError

resizing = threading.RLock()
"""Held while a storage that a transfer uses is resized."""

_pins: "weakref.WeakSet[Pin]" = weakref.WeakSet()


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


class Pin:
    """A pending call's claim on its tensors' memory, which stays for as long as this does."""

    def __init__(
        self, tensors: list[Any], storages: list[Any], starts: list[int], outcome: Future[Any]
    ) -> None:
        self._tensors = tensors
        self._storages = storages
        self._starts = starts
        self._outcome = weakref.ref(outcome)  # A cycle would delay the memory's release.
        self._taken_over: list[Any] = []
        _intercept_resizing()
        _pins.add(self)

    def is_intact(self, *, writing: bool) -> bool:
        """Whether the addresses still hold. If they don't, this fails the call."""
        starts = list(map(sys.modules["torch"].Tensor.data_ptr, self._tensors))
        if starts == self._starts and not self._taken_over:
            return True
        # A tensor that was given other memory can still be sent from the old.
        if not (writing or self._taken_over) and all(map(_contains, self._storages, self._starts)):
            return True
        self.fail()
        return False

    def fail(self) -> None:
        if (outcome := self._outcome()) is not None:
            outcome._fail(
                ConfigError(
                    "a tensor's memory was freed or replaced while this call was pending, as FSDP "
                    "and offloading do. No message was sent or consumed. Wait for the call first."
                )
            )

    def uses(self, storage: Any) -> bool:
        return id(storage) in self._storage_ids

    def take_over(self, memory: Any) -> None:
        self._taken_over.append(memory)

    @functools.cached_property
    def _storage_ids(self) -> set[int]:
        return set(map(id, self._storages))


def _contains(storage: Any, address: int) -> bool:
    return bool(0 <= address - storage.data_ptr() <= storage.nbytes())


@functools.cache
def _intercept_resizing() -> None:
    """A check before each copy wouldn't do: a thread or the kernel may be in the middle of one."""
    storage_type = sys.modules["torch"].UntypedStorage
    resize = storage_type.resize_

    @functools.wraps(resize)
    def resize_(storage: Any, size: int) -> Any:
        pins = [pin for pin in _live_pins() if pin.uses(storage)]
        if not pins or not storage.resizable():
            return resize(storage, size)
        if size == storage.nbytes():
            return storage
        if not hasattr(storage, "_swap_data_ptr_"):  # Before torch 2.12.
            raise ConfigError("a pending send, recv or fetch uses this storage: wait for it first")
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


def _live_pins() -> list[Pin]:
    while True:
        try:
            return list(_pins)
        except RuntimeError:  # Another thread added one meanwhile.
            continue
