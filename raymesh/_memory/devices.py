"""Streams, events and pinned memory: all that transfers ask of an accelerator."""

import asyncio
import contextlib
import functools
import re
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from raymesh.errors import ConfigError

_SPIN_SECONDS = 0.001
_HIGH_PRIORITY = -1
_EXPANDABLE = re.compile(r"expandable_segments\s*:\s*True")

_settings_lock = threading.Lock()
_pools: list[Any] = []
"""A pool must outlive its memory, and a library keeps that registered for good."""

_own_index = 0
"""A member sees only its own devices. A guest may see all of its host's."""


def own_device(device_type: str) -> Any:
    """This process's device. Without an index, torch would take each thread's current one."""
    import torch

    return torch.device("cpu") if device_type == "cpu" else torch.device(device_type, _own_index)


def adopt_current_device() -> str:
    """Make this thread's accelerator the process's own, if it uses one. Gives the device's type."""
    global _own_index
    torch = sys.modules.get("torch")
    if torch is None:
        return "cpu"
    # Asking whether one is available would initialise it, which breaks later forks.
    device = torch.accelerator.current_accelerator()
    runtime = device and torch.get_device_module(device)
    if not getattr(runtime, "is_initialized", bool)():
        return "cpu"
    _own_index = torch.accelerator.current_device_index()
    return str(device.type)


@functools.cache
def accelerator_type() -> str:
    """Of the devices that torch can use in this process, or `cpu`."""
    import torch

    return str(getattr(torch.accelerator.current_accelerator(True), "type", "cpu"))


def check_device(device: Any) -> None:
    """Lazy devices, such as XLA's, have neither bytes to copy nor a stream to wait for."""
    if device.type not in ("cpu", accelerator_type()):
        raise ConfigError(
            f"a tensor on {device} can't be read or filled in place, as that device has no streams "
            "in torch.accelerator. Use a tensor on the CPU, and copy to or from it yourself."
        )


def device_uuid(device_type: str) -> str | None:
    """Of `own_device`. Indices differ between containers. This initialises the device's runtime."""
    import torch

    if accelerator_type() != device_type:
        return None
    properties = getattr(torch.get_device_module(device_type), "get_device_properties", None)
    uuid = getattr(properties(_own_index), "uuid", None) if properties else None
    return None if uuid is None else str(uuid)


def fence(devices: Iterable[Any]) -> list[Any]:
    """Mark the work that this thread has queued on its current streams."""
    if not devices:
        return []
    import torch

    return [torch.accelerator.current_stream(device).record_event() for device in devices]


def synchronize(events: Iterable[Any]) -> None:
    for event in events:
        event.synchronize()


async def wait_for_events(events: Iterable[Any]) -> None:
    began = time.monotonic()
    for event in events:
        while not event.query():
            # The loop's shortest sleep is a millisecond, longer than most copies.
            await asyncio.sleep(0 if time.monotonic() - began < _SPIN_SECONDS else 0.001)


def devices_of(operands: Iterable[Any]) -> set[Any]:
    """Those other than the CPU, of tensors, arrays and buffers."""
    return {each.device for each in operands if getattr(each, "is_cpu", True) is False}


@contextlib.contextmanager
def copying(*operands: Any) -> Iterator[None]:
    """For copies between these, which have ended when the block has."""
    with queueing(operands) as devices:
        try:
            yield
        finally:
            synchronize(fence(devices))


@contextlib.contextmanager
def queueing(operands: Sequence[Any]) -> Iterator[set[Any]]:
    """The same for copies that may go on afterwards, on the devices that this gives."""
    if not any(hasattr(each, "is_cpu") for each in operands):
        yield set()
        return
    import torch

    devices = devices_of(operands)
    with torch.inference_mode(), _side_streams(devices):  # That mode may write to any tensor.
        yield devices


@contextlib.contextmanager
def _side_streams(devices: Iterable[Any]) -> Iterator[None]:
    """This thread's work on these devices doesn't queue behind the user's kernels meanwhile."""
    import torch

    with contextlib.ExitStack() as stack:
        for stream in map(_side_stream, devices):
            # A stream object remembers what to go back to, so threads can't share one.
            stack.enter_context(
                torch.Stream(
                    stream_id=stream.stream_id,
                    device_index=stream.device_index,
                    device_type=stream.device_type,
                )
            )
        yield


@functools.cache
def _side_stream(device: Any) -> Any:
    """torch hands out 32 streams of each priority in turn, and few programs ask for high ones."""
    import torch

    return torch.Stream(device, priority=_HIGH_PRIORITY)


def empty_bytes(size: int, device: Any) -> tuple[Any, list[Any]]:
    """Memory from one of torch's caches, and the events after which its last user is done with it.

    On the CPU it is pinned, so that copies to and from a device needn't block.
    """
    import torch

    if device.type == "cpu":
        return torch.empty(size, dtype=torch.uint8, device=device, pin_memory=True), []
    with _side_streams([device]):
        return torch.empty(size, dtype=torch.uint8, device=device), fence([device])


def registrable_bytes(size: int, device: Any) -> tuple[Any, list[Any]]:
    """The same, outside torch's expandable segments, which NIXL fails to register or reads slowly.

    Only a setting of the whole process turns those off. A pool of its own keeps the allocation from
    reusing a free part of one.
    """
    import torch

    configure = torch._C._accelerator_setAllocatorSettings  # noqa: SLF001
    with _settings_lock:
        settings = torch._C._accelerator_getAllocatorSettings()  # noqa: SLF001
        if not _EXPANDABLE.search(settings):
            return empty_bytes(size, device)
        runtime = torch.get_device_module(device)
        _pools.append(runtime.MemPool())
        # torch resets some options that a new setting doesn't name.
        configure(_EXPANDABLE.sub("expandable_segments:False", settings))
        try:
            with runtime.use_mem_pool(_pools[-1], device):
                return empty_bytes(size, device)
        finally:
            configure(settings)
