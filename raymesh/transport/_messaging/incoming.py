"""A message at its receiver, and the receive that waits for one."""

import asyncio
import pickle
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from raymesh._future import Future
from raymesh.transport._memory.buffers import scatter
from raymesh.transport._messaging.flow_control import CREDIT
from raymesh.transport._messaging.peer import Peer
from raymesh.transport._values.packed import Head, PackedValue, read_manifest
from raymesh.transport._values.staging import Item

NOT_SO_SIMPLE = object()


@dataclass(eq=False, slots=True)
class Incoming:
    """A message that is in `data`, in `held`, or still at its sender as `offer`."""

    peer: Peer
    tag: Hashable
    generation: int | None
    head: Any
    data: bytes | memoryview | None = None
    credit: int = 0
    offer: int | None = None
    forced: str | None = None
    held: PackedValue | None = None
    room: int = 0
    """What it takes of the inbox's capacity."""
    task: "asyncio.Task[None] | None" = None
    """Only one thing at a time happens to a letter."""


@dataclass(eq=False, slots=True)
class PendingRecv:
    outcome: Future[Any]
    into: PackedValue | None
    generation: int | None
    busy: bool = False
    """Whether a transfer may still write to `into`."""


def open_at_once(head: Head, data: bytes, receipt: PendingRecv) -> Any:
    """The two commonest deliveries, at a fraction of the general path's cost."""
    into = receipt.into
    if receipt.outcome.done() or receipt.busy:
        return NOT_SO_SIMPLE
    if into is None:
        if not head[1]:
            try:
                return pickle.loads(head[0])
            except (Exception, SystemExit):  # The general path reports it.
                return NOT_SO_SIMPLE
    elif into.is_simple and head == into.head and into.is_intact():
        scatter(memoryview(data), into.items)
        into.mark_written()
        return into.value
    return NOT_SO_SIMPLE


def give_credit(peer: Peer, cost: int) -> None:
    """Credit normally rides on a letter going the other way."""
    peer.taken += cost
    if peer.taken >= CREDIT // 2:
        peer.post(("credit", peer.taken))
        peer.taken = 0


def size_of(letter: Incoming) -> int:
    if isinstance(letter.head[0], int):
        return int(sum(letter.head))
    return len(letter.head[0]) + read_manifest(letter.head[1]).nbytes


def sources_of(letter: Incoming) -> list[Item]:
    if letter.held is not None:
        return letter.held.carried()
    manifest = read_manifest(letter.head[1])
    data, start = memoryview(letter.data or b""), 0
    sources: list[Item] = []
    for index in manifest.carried:
        end = start + manifest.specs[index].nbytes
        sources.append(data[start:end])
        start = end
    return sources
