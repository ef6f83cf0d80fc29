"""The `nixl` back end: the receiver reads from the sender's registered arena into its own.

Registering pins memory on RDMA hardware and GPUs, which is slow and unsafe to keep for tensors that
may be freed. Elsewhere it pins nothing, so there large host buffers are read in place.
"""

import asyncio
import contextlib
import functools
import importlib
import logging.config
import os
import secrets
import socket
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from raymesh._fork import keep_from_children
from raymesh._future import Future, shield
from raymesh._log import Log
from raymesh._memory.addresses import USER_SPACE, Regions, regions_of
from raymesh._memory.arena import SLOT, SLOTS, Arena
from raymesh._memory.buffers import batches
from raymesh._tasks import TaskOwner, defer_cancellation, in_thread
from raymesh.transport._backends import rdma
from raymesh.transport._backends.libraries import default_environment, is_installed
from raymesh.transport._interface import Ability, Channel, Host, OptInAbility, Transport
from raymesh.transport._net.address import interface_of
from raymesh.transport._net.stream import Stream
from raymesh.transport._net.wire import Wire, stream_of

_IN_PLACE_FROM = 128 * 1024
_RDMA_TRIAL_SECONDS = 10.0
_EXPOSED = "over TCP anybody could read the member's memory, so it must be asked for"
_WITHOUT_TCP = "^tcp"
_SIGNAL = [b"\x01"]
_import_lock = threading.Lock()


def _import_bindings() -> Any:
    # The import would otherwise reconfigure `logging` and close the program's handlers.
    with _import_lock:
        configure = logging.config.dictConfig
        importer = threading.get_ident()

        def configure_for_others(config: Any) -> None:
            if threading.get_ident() != importer:
                configure(config)

        logging.config.dictConfig = configure_for_others
        try:
            return importlib.import_module("nixl")._bindings
        finally:
            logging.config.dictConfig = configure


class Nixl(Transport):
    name = "nixl"
    devices = frozenset({"cpu", "cuda"})
    _rdma_is_unused = False
    """Only known once UCX has started in this process."""

    @classmethod
    def probe(cls, host: Host) -> Ability:
        if not is_installed("nixl"):
            return Ability(problem="nixl isn't installed: install raymesh with its [nixl] extra")
        if rdma.has_usable_port() and not Nixl._rdma_is_unused:
            return Ability(speed=80, note="RDMA")
        lack = "UCX can't use the RDMA hardware" if Nixl._rdma_is_unused else "no RDMA hardware"
        return OptInAbility(speed=20, note=f"{lack}, and {_EXPOSED}")

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.api = _import_bindings()
        self.has_rdma = False
        if rdma.has_usable_port() and not self._rdma_is_unused:
            with contextlib.suppress(self.api.nixlBackendError):
                if self._opens_a_card():
                    self._start({}, UCX_TLS=_WITHOUT_TCP)
                    self.has_rdma = True
            Nixl._rdma_is_unused |= not self.has_rdma
        self._starting: Future[None] | None = None
        # Arenas stay registered and are reused, since peers keep the keys that they have loaded.
        self.spare: dict[str, list[_RegisteredArena]] = {"cpu": [], "cuda": []}
        self.broken: set[bytes] = set()
        """The agents from which a read has failed."""
        self.everything: bytes | None = None
        """The metadata for all of this process's host memory."""

    def _opens_a_card(self) -> bool:
        """A trial. With neither a card nor TCP, UCX starts only if it needn't handle errors."""
        before = rdma.open_devices()
        self._start({"ucx_error_handling_mode": "none"}, UCX_TLS=_WITHOUT_TCP)
        opened = rdma.open_devices() - before
        del self.agent, self.backends
        return bool(opened)

    def _start(self, parameters: dict[str, str], **settings: str | None) -> None:
        config = self.api.nixlAgentConfig()
        config.useProgThread = True  # Without it, reads over TCP stall until the source polls.
        config.pthrDelay = 100_000  # At the default of 0 that thread spins a core forever.
        config.syncMode = self.api.NIXL_THREAD_SYNC_STRICT
        with default_environment(**settings):
            self.agent = self.api.nixlAgent(f"raymesh-{secrets.token_hex(8)}", config)
            self.backends = [self.agent.createBackend("UCX", parameters)]

    def _start_over_tcp(self) -> None:
        """Only once it has been named, since UCX then listens for anybody."""
        self._start(
            {},
            UCX_NET_DEVICES=interface_of(self.host.address),
            UCX_TCP_TX_SEG_SIZE="1M",
            UCX_TCP_RX_SEG_SIZE="1M",
            UCX_TCP_TX_BUFS_GROW="4",
            UCX_TCP_RX_BUFS_GROW="4",
        )
        with contextlib.suppress(Exception):
            self.everything = self.register(self.api.DRAM_SEG, USER_SPACE, 0)

    @functools.cached_property
    def tasks(self) -> TaskOwner:
        """For reads that outlast their channel. It is never closed, as they can't be stopped."""
        return TaskOwner(asyncio.get_running_loop(), Log().task_failed)

    def register(self, kind: Any, span: tuple[int, int], device_index: int) -> bytes:
        region = self.api.nixlRegDList(kind, [(*span, device_index, "")])
        self.agent.registerMem(region, self.backends)
        return bytes(self.agent.getLocalPartialMD(region, True, self.backends))

    def load(self, metadata: bytes) -> bytes:
        """The other agent's name. NIXL only dials again once it has forgotten that agent."""
        name: bytes = self.agent.loadRemoteMD(metadata)
        if name in self.broken:
            self.broken.discard(name)
            self.agent.invalidateRemoteMD(name)
            self.agent.loadRemoteMD(metadata)
        return name

    async def connect(self, wire: Wire, *, device: str, sending: bool) -> Channel:
        if not self.has_rdma:
            self._starting = self._starting or in_thread(self._start_over_tcp)
            await shield(self._starting)
        spare = self.spare[device]
        arena = spare.pop() if spare else await in_thread(lambda: _RegisteredArena(self, device))
        channel = _NixlChannel(self, stream_of(wire), arena)
        try:
            await channel.exchange_metadata(sending)
            await channel.try_reading(sending)
        except BaseException:
            channel.close()
            raise
        return channel


class _RegisteredArena(Arena):
    def __init__(self, nixl: Nixl, device: str) -> None:
        super().__init__(device)
        self.kind = nixl.api.DRAM_SEG if device == "cpu" else nixl.api.VRAM_SEG
        self.in_place = device == "cpu" and nixl.everything is not None
        covering = nixl.everything if self.in_place else None
        self.metadata = covering or nixl.register(self.kind, self.whole.spans[0], self.device_index)


class _Read(NamedTuple):
    request: Any
    target: Regions
    slot: int | None
    """`None` for a read in place."""
    buffers: Sequence[Any]


class _NixlChannel(Channel):
    """One byte on the stream says that a slot is full, and one in reply that a read has ended."""

    def __init__(self, nixl: Nixl, stream: Stream, arena: _RegisteredArena) -> None:
        self._nixl = nixl
        self._stream = stream
        self._arena = arena
        self._turn = 0
        self._free = SLOTS
        self._reads: deque[_Read] = deque()
        self._lent: tuple[Regions, socket.socket] | None = None

    async def exchange_metadata(self, sending: bool) -> None:
        arena = self._arena
        await self._stream.send(
            (arena.metadata, arena.slots.spans, arena.device_index, arena.in_place)
        )
        metadata, self._their_slots, self._their_index, in_place = await self._stream.recv()
        self._in_place = in_place and arena.in_place
        if not sending:
            self._their_name = await in_thread(lambda: self._nixl.load(metadata))

    async def try_reading(self, sending: bool) -> None:
        """Two working cards may be on fabrics that aren't joined, and a read has no time-out."""
        if sending:
            await self._stream.read(1)
            return
        ours = Regions([(self._arena.slots.spans[0][0], 1)], self._arena)
        try:
            self._start_read(ours, [(self._their_slots[0][0], 1)], None, [])
            async with asyncio.timeout(_RDMA_TRIAL_SECONDS if self._nixl.has_rdma else None):
                await self._finish_read()
        except Exception as error:
            self._nixl.broken.add(self._their_name)
            raise ConnectionError(f"a first NIXL read failed: {error!r}") from error

    async def send(self, buffers: Sequence[Any]) -> None:
        large, small = self._sort(buffers)
        if large:
            own = self._stream.connection  # Under TLS, it has no `dup`.
            twin = socket.fromfd(own.fileno(), own.family, own.type | socket.SOCK_NONBLOCK)
            self._lent = (regions_of(large, buffers), twin)
            keep_from_children(self._lent[1])
            await self._stream.send(self._lent[0].spans)
            self._free -= 1
        for batch in batches(small, SLOT):
            while self._free <= 0:
                self._free += len(await self._stream.read_some(SLOTS))
            self._arena.copy(self._next_slot(), batch, outgoing=True)
            self._free -= 1
            await self._stream.write(_SIGNAL)
        if self._lent is not None:
            while self._free < SLOTS:
                self._free += len(await self._stream.read_some(SLOTS))
            self._lent[1].close()
            self._lent = None

    async def recv(self, buffers: Sequence[Any]) -> None:
        try:
            await self._read(buffers)
        except BaseException as error:
            if isinstance(error, Exception):
                self._nixl.broken.add(self._their_name)
            # A read can't be stopped, and must not write over a later message.
            await defer_cancellation(self._until_reads_end)
            raise

    async def _read(self, buffers: Sequence[Any]) -> None:
        large, small = self._sort(buffers)
        if large:
            self._start_read(regions_of(large, buffers), await self._stream.recv(), None, large)
        for batch in batches(small, SLOT):
            if len(self._reads) >= SLOTS // 2:
                await self._finish_read()
            await self._stream.read(1)
            slot, size = self._next_slot(), sum(map(len, batch))
            ours = Regions([(self._arena.slots.spans[slot][0], size)], self._arena)
            self._start_read(ours, [(self._their_slots[slot][0], size)], slot, batch)
        while self._reads:
            await self._finish_read()

    def close(self) -> None:
        self._nixl.tasks.start(self._release_after_reads())

    async def _until_reads_end(self) -> None:
        agent, busy = self._nixl.agent, self._nixl.api.NIXL_IN_PROG
        pause = 0.0005
        for read in self._reads:
            with contextlib.suppress(Exception):  # A failed read raises.
                while agent.getXferStatus(read.request) == busy:
                    await asyncio.sleep(pause := min(2 * pause, 0.1))

    async def _release_after_reads(self) -> None:
        """NIXL can't cancel a read, so its memory has to stay until it has ended, at both ends."""
        await self._until_reads_end()
        for read in self._reads:
            with contextlib.suppress(Exception):
                self._nixl.agent.releaseXferReq(read.request)
        if self._lent is not None:
            with self._lent[1] as connection, contextlib.suppress(OSError):
                while await asyncio.get_running_loop().sock_recv(connection, SLOTS):
                    pass
            await asyncio.sleep(5)  # For the reads that the receiver had posted before it left.
        self._nixl.spare[self._arena.device].append(self._arena)

    def _sort(self, buffers: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        limit = _IN_PLACE_FROM if self._in_place else float("inf")
        return [b for b in buffers if len(b) >= limit], [b for b in buffers if len(b) < limit]

    def _start_read(
        self,
        target: Regions,
        source: list[tuple[int, int]],
        slot: int | None,
        buffers: Sequence[Any],
    ) -> None:
        api, agent, arena = self._nixl.api, self._nixl.agent, self._arena
        ours = api.nixlXferDList(arena.kind, [(*span, arena.device_index) for span in target.spans])
        theirs = api.nixlXferDList(arena.kind, [(*span, self._their_index) for span in source])
        request = agent.createXferReq(
            api.NIXL_READ, ours, theirs, self._their_name, b"", self._nixl.backends
        )
        self._reads.append(_Read(request, target, slot, buffers))
        agent.postXferReq(request, b"")

    async def _finish_read(self) -> None:
        api, agent = self._nixl.api, self._nixl.agent
        read = self._reads[0]
        began = time.monotonic()
        while (status := agent.getXferStatus(read.request)) == api.NIXL_IN_PROG:
            # NIXL has nothing to wait on. Poll, and stop spinning if the peer has gone quiet.
            os.sched_yield()
            await asyncio.sleep(0 if time.monotonic() - began < 0.05 else 0.005)
        if status != api.NIXL_SUCCESS:
            raise ConnectionError(f"a NIXL read ended with {status}")
        agent.releaseXferReq(read.request)
        self._reads.popleft()
        if read.slot is not None:
            self._arena.copy(read.slot, read.buffers, outgoing=False)
        await self._stream.write(_SIGNAL)

    def _next_slot(self) -> int:
        self._turn += 1
        return self._turn % SLOTS
