"""The `nccl` back end, from GPU to GPU.

NCCL's kernels spin until the other end's have started, so two processes that launch theirs in
different orders can deadlock. A member therefore runs one transfer at a time, which both ends agree
on first. No order can be agreed with the user's collectives, so next to those it must be asked for.
"""

import asyncio
import contextlib
import os
import secrets
import sys
import threading
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from raymesh._memory.devices import empty_bytes, own_device
from raymesh.transport._backends.libraries import environment
from raymesh.transport._backends.torch_groups import TIMEOUT, GroupChannel, TorchBackend
from raymesh.transport._interface import Ability, Channel, Host, OptInAbility, QueueingChannel
from raymesh.transport._net.address import interface_of
from raymesh.transport._net.wire import Wire

_POLL_SECONDS = 0.00005
_KERNEL_SECONDS = 90.0
"""The event loop notices a stall sooner, unless the user's code there waits for this kernel."""


def has_nccl_group() -> bool:
    """Whether a group that `torch.distributed` lists uses NCCL. The channels' aren't listed."""
    world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
    return any("nccl" in each for each in list(getattr(world, "pg_backend_config", {}).values()))


class Nccl(TorchBackend):
    name = "nccl"
    devices = frozenset({"cuda"})

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._turn = asyncio.Lock()
        self._id = secrets.token_hex(16)

    @classmethod
    def probe(cls, host: Host) -> Ability:
        if host.device_type not in cls.devices:
            return Ability(problem="there is no CUDA device")
        if has_nccl_group():
            note = "it could deadlock with the member's own NCCL group, so it must be asked for"
            return OptInAbility(speed=70, distinct_gpus=True, note=note)
        return Ability(speed=70, distinct_gpus=True, note="GPU to GPU")

    async def connect(self, wire: Wire, *, device: str, sending: bool) -> Channel:
        await wire.send(self._id)
        channel = _NcclChannel(device, sending, wire, self._turn, self._id < await wire.recv())
        await self._join(channel, wire, sending)
        return channel

    def _group(self, store: Any, rank: int) -> Any:
        if interface := interface_of(self.host.address):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        options = self._dist.ProcessGroupNCCL.Options()
        options._timeout = TIMEOUT
        # This starts no watchdog. In any of its modes, an error that it sees ends the process: at
        # once, or through a flag that the process's first group acts on 480 s later.
        with environment(TORCH_NCCL_BLOCKING_WAIT="1"):
            return self._dist.ProcessGroupNCCL(store, rank, 2, options)


class _NcclChannel(GroupChannel, QueueingChannel):
    def __init__(
        self, device: str, sending: bool, wire: Wire, turn: asyncio.Lock, first: bool
    ) -> None:
        super().__init__(device, sending)
        self._wire, self._turn, self._first = wire, turn, first
        self._aborted = False

    async def prove(self) -> None:
        """NCCL only connects at the first transfer."""
        byte, _ = await self.run(empty_bytes, 1, own_device(self._device))
        await self.recv([byte])

    async def send(self, buffers: Sequence[Any]) -> None:
        await self.recv(buffers)  # A cancelled sender's kernel must end within its turn too.

    async def recv(self, buffers: Sequence[Any]) -> None:
        self.is_queued = True
        async with self._turn_of_both_ends():
            self.is_queued = False
            await super().recv(buffers)

    @contextlib.asynccontextmanager
    async def _turn_of_both_ends(self) -> AsyncIterator[None]:
        """The end with the lower id takes its turn first, so no circle of members can wait."""
        if self._first:
            await self._wire.recv()
            async with self._turn:
                await self._wire.send(None)
                await self._wire.recv()
                yield
        else:
            await self._wire.send(None)
            await self._wire.recv()
            async with self._turn:
                await self._wire.send(None)
                yield

    def _wait(self, works: list[Any]) -> None:
        """An aborted kernel ends like any other. Only its work's `wait` tells, by raising."""
        deadline = time.monotonic() + _KERNEL_SECONDS
        for work in works:
            while not (self._aborted or work.is_completed()):  # `wait` polls far less often.
                if time.monotonic() > deadline:
                    self._aborted = True
                time.sleep(_POLL_SECONDS)
            if self._aborted:
                self._abort_group(self._group)  # Another thread's may have come too early.
                raise ConnectionAbortedError("the channel was closed, or the other end never came")
            work.wait()

    def _abort(self) -> None:
        """On a thread of its own, since the channel's may be stuck behind the kernel."""
        if not self._aborted:
            self._aborted = True
            abort = self._abort_group
            threading.Thread(
                target=abort, args=[self._group], name="raymesh-abort", daemon=True
            ).start()

    @staticmethod
    def _abort_group(group: Any) -> None:
        if group is not None:
            with contextlib.suppress(RuntimeError):
                group.abort()
