"""The `nixl` back end: the receiver reads from the sender's registered arena into its own."""

import asyncio
import contextlib
import importlib
import os
import secrets
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from raymesh.transport._interface import Ability, Channel, Host, Transport
from raymesh.transport._memory import Pool, address_of, batches, pack, unpack
from raymesh.transport._system import default_environment, interface_of, is_installed
from raymesh.transport._wire import Wire

_SLOT = 2 * 1024 * 1024
_SLOTS = 8
_BELL = [b"\x01"]


def has_rdma() -> bool:
    for state in Path("/sys/class/infiniband").glob("*/ports/*/state"):
        with contextlib.suppress(OSError):
            if "ACTIVE" in state.read_text():
                return os.path.isdir("/dev/infiniband")
    return False


class Nixl(Transport):
    name = "nixl"
    devices = frozenset({"cpu", "cuda"})

    @classmethod
    def probe(cls, host: Host) -> Ability:
        if not is_installed("nixl"):
            return Ability(problem="nixl isn't installed: install raymesh with its [nixl] extra")
        if has_rdma():
            return Ability(speed=80, note="RDMA")
        return Ability(speed=20, note="no RDMA hardware")

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        # The import would otherwise reconfigure `logging` and close the program's handlers.
        with mock.patch("logging.config.dictConfig"):
            self.api: Any = importlib.import_module("nixl")._bindings
        config = self.api.nixlAgentConfig()
        config.useProgThread = True  # Without it, reads over TCP stall until the source polls.
        config.pthrDelay = 100_000  # At the default of 0 that thread spins a core forever.
        config.syncMode = self.api.NIXL_THREAD_SYNC_STRICT
        with default_environment(
            UCX_NET_DEVICES=None if has_rdma() else interface_of(host.address),
            UCX_TCP_TX_SEG_SIZE="1M",
            UCX_TCP_RX_SEG_SIZE="1M",
            UCX_TCP_TX_BUFS_GROW="4",
            UCX_TCP_RX_BUFS_GROW="4",
        ):
            self.agent = self.api.nixlAgent(f"raymesh-{secrets.token_hex(8)}", config)
            self.backends = [self.agent.createBackend("UCX", {})]
        # Arenas stay registered and are reused, since peers keep the keys that they have loaded.
        self.spare: dict[str, list[_Arena]] = {"cpu": [], "cuda": []}
        self.abandoned: list[_Arena] = []

    async def connect(self, wire: Wire, *, device: str, sending: bool) -> Channel:
        spare = self.spare[device]
        arena = spare.pop() if spare else await asyncio.to_thread(_Arena, self, device)
        channel = _NixlChannel(self, wire, arena)
        try:
            await channel.meet(sending)
        except BaseException:
            channel.close()
            raise
        return channel


class _Arena:
    def __init__(self, nixl: Nixl, device: str) -> None:
        self.device = device
        self.memory: Any
        self.stream: Any = None
        if device == "cpu":
            self.memory = Pool().take(_SLOT * _SLOTS).data
            self.address, self.index = address_of(self.memory), 0
        else:
            import torch

            self.stream = torch.cuda.Stream()
            with self.stream:
                self.memory = torch.empty(_SLOT * _SLOTS, dtype=torch.uint8, device=device)
            self.address, self.index = self.memory.data_ptr(), self.memory.device.index
        self.kind = nixl.api.DRAM_SEG if device == "cpu" else nixl.api.VRAM_SEG
        region = nixl.api.nixlRegDList(self.kind, [(self.address, _SLOT * _SLOTS, self.index, "")])
        nixl.agent.registerMem(region, nixl.backends)
        self.metadata = nixl.agent.getLocalPartialMD(region, True, nixl.backends)

    def copy(self, slot: int, buffers: Sequence[Any], *, outgoing: bool) -> None:
        flat = self.memory[slot * _SLOT : (slot + 1) * _SLOT]
        with self.stream or contextlib.nullcontext():
            if outgoing:
                pack(buffers, flat)
            else:
                unpack(flat, buffers)
        if self.stream is not None:
            self.stream.synchronize()


class _NixlChannel(Channel):
    """One byte on the wire says that a slot is full, and one in reply that it is free."""

    def __init__(self, nixl: Nixl, wire: Wire, arena: _Arena) -> None:
        self._nixl = nixl
        self._wire = wire
        self._arena = arena
        self._turn = 0
        self._free = _SLOTS
        self._full = 0
        self._reads: deque[tuple[int, int, list[Any]]] = deque()

    async def meet(self, sending: bool) -> None:
        await self._wire.send((self._arena.metadata, self._arena.address, self._arena.index))
        metadata, self._their_address, self._their_index = await self._wire.recv()
        if not sending:
            self._their_name = await asyncio.to_thread(self._nixl.agent.loadRemoteMD, metadata)

    async def send(self, buffers: Sequence[Any]) -> None:
        for batch in batches(buffers, _SLOT):
            if not self._free:
                self._free = len(await self._wire._read_some(_SLOTS))
            self._arena.copy(self._next_slot(), batch, outgoing=True)
            self._free -= 1
            await self._wire.write(_BELL)

    async def recv(self, buffers: Sequence[Any]) -> None:
        for batch in batches(buffers, _SLOT):
            if len(self._reads) >= _SLOTS // 2:
                await self._finish_read()
            if not self._full:
                self._full = len(await self._wire._read_some(_SLOTS))
            self._full -= 1
            self._start_read(self._next_slot(), batch)
        while self._reads:
            await self._finish_read()

    def close(self) -> None:
        # A read that is under way may still land, so its arena can be neither reused nor freed.
        home = self._nixl.abandoned if self._reads else self._nixl.spare[self._arena.device]
        home.append(self._arena)

    def _start_read(self, slot: int, batch: list[Any]) -> None:
        api, agent, arena = self._nixl.api, self._nixl.agent, self._arena
        offset, size = slot * _SLOT, sum(map(len, batch))
        ours = api.nixlXferDList(arena.kind, [(arena.address + offset, size, arena.index)])
        theirs = api.nixlXferDList(
            arena.kind, [(self._their_address + offset, size, self._their_index)]
        )
        request = agent.createXferReq(
            api.NIXL_READ, ours, theirs, self._their_name, b"", self._nixl.backends
        )
        self._reads.append((request, slot, batch))
        agent.postXferReq(request, b"")

    async def _finish_read(self) -> None:
        api, agent = self._nixl.api, self._nixl.agent
        request, slot, batch = self._reads[0]
        began = time.monotonic()
        while (status := agent.getXferStatus(request)) == api.NIXL_IN_PROG:
            # NIXL has nothing to wait on. Poll, and stop spinning if the peer has gone quiet.
            os.sched_yield()
            await asyncio.sleep(0 if time.monotonic() - began < 0.05 else 0.005)
        if status != api.NIXL_SUCCESS:
            raise ConnectionError(f"a NIXL read ended with {status}")
        agent.releaseXferReq(request)
        self._reads.popleft()
        self._arena.copy(slot, batch, outgoing=False)
        await self._wire.write(_BELL)

    def _next_slot(self) -> int:
        self._turn += 1
        return self._turn % _SLOTS
