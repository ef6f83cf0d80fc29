"""Passes a message's items through a channel, a window at a time.

While one window is on the channel, a device copies the next one out, or the last one in.
"""

import asyncio

from raymesh._memory.buffers import Window, batches
from raymesh._memory.devices import synchronize, wait_for_events
from raymesh._memory.write_guard import WriteGuard
from raymesh._values.staging import Item, StagedWindow
from raymesh.transport._interface import Channel, GuardedChannel


async def send_windows(
    channel: Channel, device: str, items: list[Item], size: int, owner: object
) -> None:
    def begin(batch: list[Item]) -> StagedWindow:
        window = StagedWindow(batch, device, pinned=True)
        window.exchange(writing=False)
        return window

    begun = map(begin, batches(items, size))
    window = next(begun, None)
    while window is not None:
        following = next(begun, None) if window.events else None
        await wait_for_events(window.events)
        await channel.send(Window(window.buffers, owner))
        del window  # Before the next one takes its memory.
        if (window := following or next(begun, None)) is not None:
            await asyncio.sleep(0)


async def receive_windows(
    channel: Channel,
    device: str,
    items: list[Item],
    size: int,
    owner: object,
    guard: WriteGuard,
    *,
    is_into: bool,
) -> None:
    apart = is_into and not isinstance(channel, GuardedChannel)
    copying: list[StagedWindow] = []  # Holds the stand-ins that a device still reads.
    try:
        for count, batch in enumerate(batches(items, size)):
            if count:
                await asyncio.sleep(0)
            window = StagedWindow(batch, device, pinned=True, apart=apart)
            await wait_for_events(window.events)
            await channel.recv(Window(window.buffers, owner, guard))
            if window.buffers is not batch:
                await wait_for_events(guard.events)
                with guard.writing():
                    try:
                        window.exchange(writing=True)
                    finally:
                        guard.events = window.events
                copying[:] = [window] if window.events else []
            del window
            guard.writes += 1  # For a channel that doesn't hold the guard itself.
        await wait_for_events(guard.events)
    finally:
        synchronize(guard.events)  # Or a copy could land in memory that has another use by then.
