"""A message at its receiver, and the receive that waits for one."""

import asyncio
import pickle
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from raymesh._future import Future
from raymesh.transport._memory.buffers import scatter
from raymesh.transport._messaging.peer import Peer
from raymesh.transport._messaging.protocol import Credit, HeadSizes, Terms
from raymesh.transport._values.copies import items_in
from raymesh.transport._values.packed import Head, PackedValue, read_manifest
from raymesh.transport._values.staging import Item

NOT_SIMPLE = object()


@dataclass(eq=False, slots=True)
class Incoming:
    """A message that is in `data`, in `held`, or still at its sender as `offer`."""

    peer: Peer
    tag: Hashable
    generation: int | None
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


@dataclass(eq=False, slots=True)
class PendingRecv:
    outcome: Future[Any]
    into: PackedValue | None
    generation: int | None
    busy: bool = False
    """Whether a transfer may still write to `into`."""
    is_promised: bool = False
    """Whether its message comes even from a rank that has returned."""


def open_at_once(head: Head, data: bytes | memoryview, recv: PendingRecv) -> Any:
    """The two commonest deliveries, at a fraction of the general path's cost."""
    into = recv.into
    if recv.outcome.done() or recv.busy:
        return NOT_SIMPLE
    if into is None:
        if not head[1]:
            try:
                return pickle.loads(head[0])
            except (Exception, SystemExit):  # The general path reports it.
                return NOT_SIMPLE
    elif into.is_simple and head == into.head and into.is_intact():
        scatter(memoryview(data), into.items)
        into.mark_written()
        return into.value
    return NOT_SIMPLE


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
