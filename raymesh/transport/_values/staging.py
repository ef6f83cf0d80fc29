"""Moves tensors that a channel can't use as they are, a bounded window at a time."""

import asyncio
import contextlib
import functools
import math
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from raymesh.transport._memory.buffers import batches
from raymesh.transport._memory.copier import Copier
from raymesh.transport._memory.pins import check_storage, resizing

WINDOW = 16 * 1024 * 1024
_copier = Copier()


class Staged:
    """A byte range of a tensor or array that is strided, or isn't in host memory.

    It has a length and slices like a `memoryview`, counting bytes in row-major order.
    """

    def __init__(self, data: Any, start: int = 0, stop: int | None = None) -> None:
        self.data = data
        self._start = start
        self._stop: int = math.prod(data.shape) * data.itemsize if stop is None else stop

    def __len__(self) -> int:
        return self._stop - self._start

    def __getitem__(self, part: slice) -> "Staged":
        start, stop, _ = part.indices(len(self))
        return Staged(self.data, self._start + start, self._start + stop)

    def direct(self, device: str) -> Any:
        """These bytes as a flat tensor, if they already lie in order on such a device."""
        data = self.data
        if device == "cpu" or _is_array(data) or data.device.type != device:
            return None
        if not data.is_contiguous() or data.is_conj() or data.is_neg():
            return None
        import torch

        return data.reshape(-1).view(torch.uint8)[self._start : self._stop]

    def exchange(self, flat: Any, *, writing: bool) -> None:
        """Copy this range into `flat`, or from it when `writing`."""
        with resizing:
            if not _is_array(self.data):
                check_storage(self.data)
            self._exchange(flat, writing)

    def _exchange(self, flat: Any, writing: bool) -> None:
        data = _as_plain_numbers(self.data)
        with side_stream(data, flat):
            if _is_array(data):
                import numpy

                host = flat if isinstance(flat, memoryview) else flat.cpu().numpy()
                elements = numpy.frombuffer(host, data.dtype)
            else:
                elements = _as_tensor(flat).view(data.dtype)
            position = 0
            for block in _blocks(data, self._start // data.itemsize, self._stop // data.itemsize):
                count = math.prod(block.shape)
                part = elements[position : position + count].reshape(block.shape)
                if writing:
                    block[...] = part
                else:
                    part[...] = block
                position += count


Item = memoryview | Staged


def readable(window: list[Any], device: str = "cpu") -> list[Any]:
    """The window's bytes as buffers that a channel on `device` can send."""
    buffers, stand_ins = _stand_ins(window, device)
    for item, flat in stand_ins:
        item.exchange(flat, writing=False)
    return buffers


def writable(window: list[Any], device: str = "cpu") -> tuple[list[Any], Callable[[], None]]:
    """Buffers that a channel on `device` can fill, and the step that completes the window."""
    buffers, stand_ins = _stand_ins(window, device)

    def complete() -> None:
        for item, flat in stand_ins:
            item.exchange(flat, writing=True)

    return buffers, complete


def copy_by_window(sources: Sequence[Item], targets: Sequence[Item]) -> Iterator[None]:
    """Copy items of equal lengths within this process, pausing after each window."""
    for ours, theirs in zip(batches(sources, WINDOW), batches(targets, WINDOW), strict=True):
        for source, target in zip(readable(ours), theirs, strict=True):
            if type(target) is memoryview:
                _copier.copy(target, source)
            else:
                target.exchange(source, writing=True)
        yield


def copy_item(source: Item, target: memoryview) -> None:
    if type(source) is memoryview:
        _copier.copy(target, source)
    else:
        source.exchange(target, writing=False)


def copy(sources: Sequence[Item], targets: Sequence[Item]) -> None:
    for _ in copy_by_window(sources, targets):
        pass


def run_in_threads(jobs: Sequence[Callable[[], object]], threads: int) -> None:
    """For a caller that is blocked meanwhile: one core can't use all of the memory's bandwidth."""
    if threads == 1 or len(jobs) <= 2:
        for job in jobs:
            job()
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(operator.call, jobs))


def copying_threads(processes: int = 1) -> int:
    """For each of that many processes that copy on this host at once."""
    return min(max((os.cpu_count() or 1) // processes, 1), 4)


async def copy_yielding(sources: Sequence[Item], targets: Sequence[Item]) -> None:
    for _ in copy_by_window(sources, targets):
        await asyncio.sleep(0)


def fence(devices: set[Any]) -> list[Any]:
    """Mark the work that the caller has queued on its current streams."""
    if not devices:
        return []
    import torch

    return [torch.accelerator.current_stream(device).record_event() for device in devices]


async def wait_for_events(events: list[Any]) -> None:
    for event in events:
        while not event.query():
            await asyncio.sleep(0.0005)


def _stand_ins(window: list[Any], device: str) -> tuple[list[Any], list[tuple[Staged, Any]]]:
    if device == "cpu" and Staged not in map(type, window):
        return window, []
    buffers, stand_ins = [], []
    for item in window:
        if type(item) is memoryview:
            if device == "cpu":
                buffers.append(item)
                continue
            item = Staged(_as_tensor(item))
        flat = item.direct(device)
        if flat is None:
            flat = _empty(len(item), device)
            stand_ins.append((item, flat))
        buffers.append(flat)
    return buffers, stand_ins


def _empty(size: int, device: str) -> Any:
    if device == "cpu":
        import numpy

        return numpy.empty(size, numpy.uint8).data
    import torch

    with _stream(torch.device(device)):
        return torch.empty(size, dtype=torch.uint8, device=device)


def _blocks(data: Any, start: int, stop: int) -> Iterator[Any]:
    """The fewest views that cover the elements from `start` to `stop`, in row-major order."""
    if stop - start == math.prod(data.shape):
        yield data
        return
    row = math.prod(data.shape[1:])
    first, last = -(-start // row), stop // row
    if first > last:
        yield from _blocks(data[last], start - last * row, stop - last * row)
        return
    if start < first * row:
        yield from _blocks(data[first - 1], start - (first - 1) * row, row)
    if first < last:
        yield data[first:last]
    if stop > last * row:
        yield from _blocks(data[last], 0, stop - last * row)


def _as_plain_numbers(data: Any) -> Any:
    """View as integers: not every dtype has a copy kernel, or a size that divides a window."""
    if _is_array(data):
        return data[..., None].view(f"u{math.gcd(data.itemsize, 8)}")
    import torch

    if data.is_conj() or data.is_neg() or data.itemsize > 8:
        return data
    return data.view(getattr(torch, f"int{8 * data.itemsize}"))


def _as_tensor(flat: Any) -> Any:
    import torch

    if not isinstance(flat, memoryview):
        return flat
    # Read-only bytes come from a packed message: torch warns of them, and they may be unaligned.
    if flat.readonly:
        flat = memoryview(bytearray(flat))
    return torch.frombuffer(flat, dtype=torch.uint8)


def _is_array(data: Any) -> bool:
    return not hasattr(data, "is_contiguous")


@contextlib.contextmanager
def side_stream(*operands: Any) -> Iterator[None]:
    """Finish device copies on a stream of our own, so they never queue behind user kernels."""
    devices = [each.device for each in operands if getattr(each, "is_cpu", True) is False]
    with contextlib.ExitStack() as stack:
        if not _is_array(operands[0]):
            import torch

            stack.enter_context(torch.inference_mode())  # Allows writes to any kind of tensor.
        if devices:
            stream = _stream(devices[0])
            stack.enter_context(stream)
            stack.callback(stream.synchronize)
        yield


@functools.cache
def _stream(device: Any) -> Any:
    import torch

    return torch.Stream(device)
