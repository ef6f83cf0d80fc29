"""A message at its receiver, and the receive that waits for one."""

import asyncio
import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from raymesh._future import Future, before_end
from raymesh._memory.devices import synchronize
from raymesh._memory.write_guard import WriteGuard
from raymesh._values.copies import items_in
from raymesh._values.packed import PackedValue, allocate, read_manifest
from raymesh._values.staging import Item, copy
from raymesh.transport._messaging.peer import Peer
from raymesh.transport._messaging.protocol import Credit, HeadSizes, Terms


@dataclass(eq=False, slots=True)
class Incoming:
    """A message that is in `data`, in `held`, or still at its sender as `offer`."""

    peer: Peer
    tag: Hashable
    generation: int | None
    call: str
    """The group call that sent it, if its receiver is part of that call too."""
    serial: int
    """Its place among its sender's messages."""
    head: Any
    data: bytes | memoryview | None = None
    credit: int = 0
    offer: Terms | None = None
    held: PackedValue | None = None
    buffers: Sequence[Any] = ()
    """The large ones that were pulled with the head."""
    room: int = 0
    """What it takes of the inbox's capacity."""
    task: "asyncio.Task[None] | None" = None
    """Only one thing at a time happens to a message."""
    interruptions: int = 0
    """How many receives were cancelled while it filled their `into`."""


class IntoLock:
    """Keeps a call from ending while another thread writes to its `into`.

    The loop holds `lock` around a write that it does in one go. A longer one has a `guard`.
    """

    __slots__ = ("guard", "is_closed", "lock")

    def __init__(self, outcome: Future[Any]) -> None:
        self.lock = threading.RLock()
        self.is_closed = False
        self.guard: WriteGuard | None = None
        before_end(outcome, self.close)

    def close(self) -> None:
        with self.lock:
            self.is_closed = True
        if (guard := self.guard) is not None:
            guard.stop()


class PendingRecv:
    __slots__ = (
        "busy",
        "call",
        "generation",
        "into",
        "is_promised",
        "outcome",
        "sent_in",
        "writing",
    )

    def __init__(
        self,
        outcome: Future[Any],
        into: PackedValue | None,
        generation: int | None = None,
        call: str = "",
        *,
        is_promised: bool = False,
    ) -> None:
        self.outcome = outcome
        self.into = into
        self.generation = generation
        self.call = call
        """The group call that made it."""
        self.sent_in = ""
        """The group call that sent the message which it got."""
        self.is_promised = is_promised
        """Whether its message comes even from a rank that has returned."""
        self.busy = False
        """Whether a transfer may still write to `into`."""
        self.writing = None if into is None else IntoLock(outcome)

    def has_ended(self) -> bool:
        return self.outcome.done() or (self.writing is not None and self.writing.is_closed)


def unconsumed(message: Incoming, packed: PackedValue | None, device_type: str) -> Incoming:
    """A delivered message as it was before. `packed` has the bytes that it was delivered in."""
    if packed is None:
        packed = PackedValue(message.head, [], [], [])
    elif packed.filling or packed.into is not None:
        # Copied now, as `into` may be reused, and outside the pool, which is the loop's.
        filled, packed = packed, allocate(packed.head, device_type, None)
        synchronize(packed.events)
        copy(filled.carried(), packed.carried())
    origin = message.peer, message.tag, message.generation, message.call, message.serial
    return Incoming(*origin, packed.head, held=packed, buffers=message.buffers)


def give_credit(peer: Peer, cost: int) -> None:
    if owed := peer.credit.take(cost):
        peer.post(Credit(owed))


def size_of(message: Incoming) -> int:
    if isinstance(message.head, HeadSizes):
        return sum(size for size, _ in message.head.parts) + message.head.nbytes
    skeleton, manifest = message.head
    return len(skeleton) + sum(map(len, message.buffers)) + read_manifest(manifest).nbytes


def sources_of(message: Incoming) -> list[Item]:
    if message.held is not None:
        return message.held.carried()
    return items_in(message.head, message.data or b"")
