"""Copies tensors that can't be used as they are: strided ones, and those on a device."""

import asyncio
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from raymesh._memory.buffers import batches
from raymesh._memory.copier import Copier
from raymesh._memory.devices import (
    copying,
    devices_of,
    empty_bytes,
    fence,
    own_device,
    queueing,
    synchronize,
)
from raymesh._memory.pins import check_storage, resizing
from raymesh._memory.write_guard import WriteGuard

WINDOW = 16 * 1024 * 1024
_ALIGNMENT = 16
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
        """These bytes as a flat tensor, if they already lie in order on a channel's device."""
        data = self.data
        if device == "cpu" or _is_array(data) or data.device != own_device(device):
            return None
        if not data.is_contiguous() or data.is_conj() or data.is_neg():
            return None
        import torch

        # Over a storage of its own, which keeps the address if the tensor's is resized.
        with resizing:
            check_storage(data)
            start = data.storage_offset() * data.itemsize
            memory = data.untyped_storage()[start + self._start : start + self._stop]
        flat = torch.empty(0, dtype=torch.uint8, device=data.device)
        return flat.set_(memory, 0, [len(self)], [1])

    def exchange(self, flat: Any, *, writing: bool) -> None:
        """Copy this range into `flat`, or from it when `writing`."""
        with copying(self.data, flat):
            self.queue(flat, writing=writing)

    def queue(self, flat: Any, *, writing: bool) -> None:
        """The same on the current streams, where the copy may still be under way afterwards."""
        with resizing:
            if _is_array(self.data):
                self._exchange_array(flat, writing)
            else:
                check_storage(self.data)
                data = _as_plain_numbers(self.data)
                # torch would conjugate on the host before the bytes have arrived there.
                lazy = data.is_conj() or data.is_neg()
                for block, part in self._pairs(data, _as_tensor(flat).view(data.dtype)):
                    target, source = (block, part) if writing else (part, block)
                    target.copy_(source, non_blocking=not lazy)

    def _exchange_array(self, flat: Any, writing: bool) -> None:
        import numpy

        data = _as_plain_numbers(self.data)
        host = flat if isinstance(flat, memoryview) else flat.cpu().numpy()
        for block, part in self._pairs(data, numpy.frombuffer(host, data.dtype)):
            target, source = (block, part) if writing else (part, block)
            target[...] = source

    def _pairs(self, data: Any, elements: Any) -> Iterator[tuple[Any, Any]]:
        position = 0
        for block in _blocks(data, self._start // data.itemsize, self._stop // data.itemsize):
            count = math.prod(block.shape)
            yield block, elements[position : position + count].reshape(block.shape)
            position += count


Item = memoryview | Staged


class StagedWindow:
    """Items as `buffers` that a channel on `device` can use, with stand-ins where needed."""

    events: Sequence[Any] = ()
    """Work on a device that must end before the buffers are used or let go."""
    _views: Sequence[memoryview] = ()
    """The items, where all are plain host memory and have stand-ins all the same."""

    def __init__(self, items: list[Any], device: str, *, pinned: bool, apart: bool = False) -> None:
        """With `apart`, every item gets a stand-in."""
        self.buffers = items
        self._stand_ins: list[tuple[Staged, Any]] = []
        if device == "cpu" and Staged not in map(type, items):
            if apart:
                self._views = items
                self.buffers = _stand_ins_for(items)
            return
        if device != "cpu" or apart:
            wrap = _as_array if device == "cpu" else _as_tensor
            items = [each if type(each) is Staged else Staged(wrap(each)) for each in items]
        if apart:
            self.buffers = [None] * len(items)
        else:
            self.buffers = [each.direct(device) if type(each) is Staged else each for each in items]
        places = [place for place, buffer in enumerate(self.buffers) if buffer is None]
        if not places:
            return
        sizes = [len(items[place]) for place in places]
        starts = [0, *itertools.accumulate(size + -size % _ALIGNMENT for size in sizes)]
        if device != "cpu" or (pinned and devices_of([items[place].data for place in places])):
            memory, self.events = empty_bytes(starts[-1], own_device(device))
        else:
            import numpy

            memory = numpy.empty(starts[-1], numpy.uint8).data
        for place, start, size in zip(places, starts, sizes, strict=False):
            flat = memory[start : start + size]
            self._stand_ins.append((items[place], flat))
            self.buffers[place] = flat.numpy().data if getattr(flat, "is_cpu", False) else flat

    def exchange(self, *, writing: bool) -> None:
        """Begin to fill the stand-ins from the items, or the items from them when `writing`."""
        if self._views:
            pairs = (self._views, self.buffers) if writing else (self.buffers, self._views)
            for target, source in zip(*pairs, strict=True):
                _copier.copy(target, source)
        elif self._stand_ins:
            operands = [each for item, flat in self._stand_ins for each in (item.data, flat)]
            with queueing(operands) as devices:
                try:
                    for item, flat in self._stand_ins:
                        item.queue(flat, writing=writing)
                finally:
                    self.events = fence(devices)


def readable(items: list[Any]) -> list[Any]:
    """The items' bytes in host memory."""
    if Staged not in map(type, items):
        return items
    window = StagedWindow(items, "cpu", pinned=False)  # torch never frees pinned memory.
    window.exchange(writing=False)
    synchronize(window.events)
    return window.buffers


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


async def copy_yielding(
    sources: Sequence[Item], targets: Sequence[Item], guard: WriteGuard
) -> None:
    windows = copy_by_window(sources, targets)
    while True:
        with guard.writing():
            if next(windows, True):
                return
        await asyncio.sleep(0)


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


def _stand_ins_for(views: list[memoryview]) -> list[memoryview]:
    import numpy

    ends = list(itertools.accumulate(map(len, views)))
    memory = numpy.empty(ends[-1], numpy.uint8).data
    return list(map(memory.__getitem__, map(slice, [0, *ends], ends)))


def _as_array(view: memoryview) -> Any:
    import numpy

    return numpy.frombuffer(view, numpy.uint8)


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
