"""An offer that a receiver on the same host reads by itself, which saves two round trips.

The offer has the value's addresses, and that of a *seal* in the sender's memory. The sender breaks
the seal before anybody can see that the `send` has ended. So a receiver that finds the seal whole
after its read has the value as it was sent. In any other case it pulls the offer as usual.
"""

import asyncio
import itertools
import secrets
import time
from typing import Any, NamedTuple

from raymesh._future import Future, before_end
from raymesh._memory.addresses import starts_of_buffers
from raymesh._memory.write_guard import WriteGuard
from raymesh._values.packed import PackedValue
from raymesh._values.staging import Staged
from raymesh.transport._interface import SharingChannel

_MOST_BUFFERS = 4096
_FRESH_SECONDS = 0.02
"""The sender checks only once that its tensors still have that memory. A pull checks again."""
_words = itertools.count(secrets.randbits(112))


class OpenOffer(NamedTuple):
    starts: list[int]
    seal_at: int
    seal: bytes
    made_at: float


def open_offer(
    channel: SharingChannel, packed: PackedValue, outcome: Future[None]
) -> OpenOffer | None:
    """Call this on the sender's loop. `None` if the value can't be read as it lies."""
    items: list[Any] = packed.carried()
    if packed.events or len(items) > _MOST_BUFFERS or Staged in map(type, items):
        return None
    if not channel.is_worth_reading(items, packed.manifest.nbytes):
        return None
    word = next(_words).to_bytes(15)
    memory = memoryview(bytearray(1 + len(word)))

    def seal() -> None:
        if not outcome.done() and packed.is_intact():
            memory[1:] = word

    def break_seal(_: object = None) -> None:
        memory[0] = 1

    before_end(outcome, break_seal)
    outcome.add_done_callback(break_seal)  # Another thread may be ending it just now.
    asyncio.get_running_loop().call_soon(seal)  # After the code that has sent it yields.
    seal_at, *starts = starts_of_buffers([memory, *items])
    return OpenOffer(starts, seal_at, b"\0" + word, time.monotonic())


async def read_offer(
    channel: SharingChannel, offer: OpenOffer, targets: list[Any], guard: WriteGuard
) -> bool:
    """Whether the targets have the value."""

    def is_sealed() -> bool:
        return channel.peek(offer.seal_at, len(offer.seal)) == offer.seal

    return (
        abs(time.monotonic() - offer.made_at) < _FRESH_SECONDS
        and list(map(type, targets)) == [memoryview] * len(offer.starts)
        and is_sealed()
        and await channel.read_from(offer.starts, targets, guard)
        and is_sealed()
    )
