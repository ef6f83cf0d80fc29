"""What a back end implements."""

import mmap
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from raymesh._memory.write_guard import WriteGuard
from raymesh.transport._net.stream import Stream
from raymesh.transport._net.wire import Wire

MAPPED_AS = "shm"
"""The transport under which `status` shows the bytes of a value that its receiver has mapped."""


@dataclass(frozen=True)
class Host:
    """Where a member runs."""

    address: str
    """The node's IP address, the only one that a back end should bind."""
    device_type: str = "cpu"
    """The type of the member's accelerator, as torch names it."""
    gpu: str | None = None
    """Names the member's GPU, uniquely in the cluster: by its UUID, once a route needs it."""


@dataclass(frozen=True, kw_only=True)
class Ability:
    """What a back end can do in one process."""

    problem: str | None = None
    """Why it can't run here, or `None`."""
    speed: int = 0
    """The highest wins, and a pair has the lower of its two ends'. `tcp` has 50 and `shm` 100."""
    domain: str | None = None
    """Both ends must report the same, for example a host's identity."""
    distinct_gpus: bool = False
    """Whether it refuses two ends on one GPU."""
    note: str = ""
    """A few words for a route's reasons."""


class SharingAbility(Ability):
    """That of a back end whose domain is the memory that a process can share."""


class OptInAbility(Ability):
    """That of a back end which, for the reason in `note`, is only used if named."""


class Channel(ABC):
    """Carries bytes one way between two members, one call at a time.

    Each `send` meets a `recv` whose buffers have the same lengths. Buffers are non-empty, at most
    16 MiB in all, and valid only during the call: `memoryview`s on a `cpu` channel, and flat
    `uint8` tensors on any other. Calls run on an event loop and must not block it. After
    an exception or a cancellation the channel is closed and never used again.
    """

    @abstractmethod
    async def send(self, buffers: Sequence[Any]) -> None: ...

    @abstractmethod
    async def recv(self, buffers: Sequence[Any]) -> None: ...

    def close(self) -> None:  # noqa: B027 (optional)
        """Free what the channel holds. Its wire is closed for it."""


class QueueingChannel(Channel):
    """One whose transfers may wait for those of other pairs. It isn't public."""

    is_queued = False
    """Meanwhile it hasn't stalled."""


class GuardedChannel(Channel):
    """One that holds its `Window`'s guard around each write. It isn't public.

    Only such a channel writes straight to an `into`, since any other may go on after `cancel()`.
    """


class WideningChannel(GuardedChannel):
    """One that can use more connections than its wire. It isn't public."""

    widen: Callable[[], None]
    """At the receiving end: has one more dialled, which both ends then adopt."""

    @abstractmethod
    def adopt(self, stream: Stream) -> None: ...


class SharingChannel(GuardedChannel):
    """One whose ends can also map the same memory.

    Messaging uses that for push rings and published values. It also takes calls of any size.
    It isn't public.
    """

    note = ""
    """At the receiving end: what it has found out about the pair, for the route's reason."""

    @abstractmethod
    def is_worth_reading(self, buffers: Sequence[memoryview], nbytes: int) -> bool:
        """Whether the receiver can read these from the sender's memory, and gains by it."""

    @abstractmethod
    def peek(self, start: int, size: int) -> bytes | None:
        """At the receiving end, at any time: a few of the sender's bytes."""

    @abstractmethod
    async def read_from(
        self, starts: Sequence[int], buffers: Sequence[memoryview], guard: WriteGuard
    ) -> bool:
        """The same for whole buffers. Returns whether the kernel allowed it."""

    @abstractmethod
    def share(self, descriptor: int) -> None:
        """At the sending end, between transfers."""

    @abstractmethod
    async def receive_shared(self) -> int:
        """The descriptor that the other end shares next, for the caller to close."""

    async def map_shared(self) -> mmap.mmap:
        """Its memory, read-only."""
        descriptor = await self.receive_shared()
        try:
            return mmap.mmap(descriptor, 0, prot=mmap.PROT_READ)
        finally:
            os.close(descriptor)


class Transport(ABC):
    """A back end. It is created on first use, off the event loop that it then serves.

    A member has two loops: its own for messages, and another for published values.
    """

    name: ClassVar[str]
    devices: ClassVar[frozenset[str]] = frozenset({"cpu"})
    is_private: ClassVar[bool] = False
    """Whether tensors leave the host only through the `Wire`, or encrypted in another way.

    If not, a mesh that has Ray's TLS uses it only where it is named.
    """

    def __init__(self, host: Host) -> None:
        self.host = host

    @classmethod
    def probe(cls, host: Host) -> Ability:
        """Say what this process can do, quickly and without importing a heavy library."""
        return Ability()

    @abstractmethod
    async def connect(self, wire: Wire, *, device: str, sending: bool) -> Channel:
        """Open a channel. Both ends call this at once, and `wire` joins them and is its own."""


class WireTransport(Transport):
    """One that opens no network sockets of its own, and costs little to open. It isn't public."""

    is_private = True
