"""The `gloo` and `nccl` back ends: a private group of two per channel, run by its own thread."""

import asyncio
import contextlib
import os
import queue
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

from raymesh._future import Future, fail, finish
from raymesh._tasks import defer_cancellation
from raymesh.transport._backends.libraries import default_environment, is_installed
from raymesh.transport._interface import Ability, Channel, Host, Transport
from raymesh.transport._memory.buffers import batches, gather, scatter
from raymesh.transport._net.address import interface_of
from raymesh.transport._net.handshake import listen
from raymesh.transport._net.wire import Wire

# Stalls are noticed from outside. This only ends the thread of a Gloo group, which has no abort.
_TIMEOUT = timedelta(minutes=10)
_PACK = 1024 * 1024
_PACKED_BELOW = 128 * 1024


def host_store(address: str, timeout: timedelta) -> Any:
    """A `TCPStore` on a free port of one address."""
    import torch.distributed

    listener = listen(address)
    port = listener.getsockname()[1]
    return torch.distributed.TCPStore(
        address,
        port,
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


class _TorchBackend(Transport):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        import torch.distributed

        self._dist: Any = torch.distributed
        if not getattr(self._dist, f"is_{self.name}_available")():
            raise RuntimeError(f"this build of torch has no {self.name}")

    @abstractmethod
    def _group(self, store: Any, rank: int) -> Any: ...

    async def connect(self, wire: Wire, *, device: str, sending: bool) -> Channel:
        channel = _GroupChannel(device, rank=int(sending))
        try:
            if sending:
                store = await channel.run(host_store, self.host.address, _TIMEOUT)
                await wire.send((self.host.address, store.port))
            else:
                address, port = await wire.recv()
                store = await channel.run(
                    lambda: self._dist.TCPStore(address, port, timeout=_TIMEOUT)
                )
            await channel.run(channel.join, self._group, store)
        except BaseException:
            channel.close()
            raise
        return channel


class Gloo(_TorchBackend):
    name = "gloo"

    @classmethod
    def probe(cls, host: Host) -> Ability:
        if not is_installed("torch"):
            return Ability(problem="torch isn't installed")
        return Ability(speed=30, note="a socket, behind two more threads")

    def _group(self, store: Any, rank: int) -> Any:
        gloo = self._dist.ProcessGroupGloo
        options = gloo._Options()  # The only way to choose the address that Gloo binds.
        options._devices = [gloo.create_device(hostname=self.host.address)]
        options._timeout = _TIMEOUT
        options._threads = 1
        return gloo(store, rank, 2, options)


class Nccl(_TorchBackend):
    name = "nccl"
    devices = frozenset({"cuda"})

    @classmethod
    def probe(cls, host: Host) -> Ability:
        if host.device_type != "cuda":
            return Ability(problem="there is no CUDA device")
        return Ability(speed=70, distinct_gpus=True, note="GPU to GPU")

    def _group(self, store: Any, rank: int) -> Any:
        if interface := interface_of(self.host.address):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        options = self._dist.ProcessGroupNCCL.Options()
        options._timeout = _TIMEOUT
        # 2 aborts the communicator on an error. The default would end the process.
        with default_environment(TORCH_NCCL_ASYNC_ERROR_HANDLING="2"):
            return self._dist.ProcessGroupNCCL(store, rank, 2, options)


class _GroupChannel(Channel):
    """Rank 1 sends to rank 0."""

    def __init__(self, device: str, rank: int) -> None:
        self._device = device
        self._rank = rank
        self._group: Any = None
        self._store: Any = None
        self._stream: Any = None
        self._scratch: list[Any] = []
        self._closed = False
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        # A daemon, because a wait on a frozen peer can't be interrupted.
        threading.Thread(target=self._work, name="raymesh-collective", daemon=True).start()

    async def run(self, function: Callable[..., Any], *args: Any) -> Any:
        outcome: Future[Any] = Future()

        def job() -> None:
            try:
                finish(outcome, function(*args))
            except Exception as error:
                fail(outcome, error)

        self._jobs.put(job)
        return await outcome

    def join(self, make_group: Callable[[Any, int], Any], store: Any) -> None:
        import torch

        self._store = store
        self._group = make_group(store, self._rank)
        if self._device == "cuda":
            self._stream = torch.cuda.Stream()
            self._transfer([torch.empty(1, dtype=torch.uint8, device="cuda")])  # NCCL dials lazily.

    async def send(self, buffers: Sequence[Any]) -> None:
        await self.run(self._transfer, buffers)

    async def recv(self, buffers: Sequence[Any]) -> None:
        try:
            await self.run(self._transfer, buffers)
        except asyncio.CancelledError:
            # The thread can't be stopped, and must not write over a later message.
            await defer_cancellation(lambda: self.run(lambda: None))
            raise

    def close(self) -> None:
        self._closed = True
        self._jobs.put(None)

    def _work(self) -> None:
        while job := self._jobs.get():
            job()
            del job
        if self._stream is not None:
            self._group.abort()
        self._group = self._store = None

    def _transfer(self, buffers: Sequence[Any]) -> None:
        import torch

        post = self._group.send if self._rank else self._group.recv
        with self._stream or contextlib.nullcontext():
            packs: list[tuple[Any, list[Any]]] = []
            works: list[Any] = []
            for run in _runs(buffers):
                flat = run[0]
                if len(run) > 1:
                    flat = self._pack_buffer(len(packs))[: sum(map(len, run))]
                    packs.append((flat, run))
                    if self._rank:
                        gather(run, flat)
                if isinstance(flat, memoryview):
                    flat = torch.frombuffer(flat, dtype=torch.uint8)
                works.append(post([flat], 1 - self._rank, len(works)))
            for work in works:
                work.wait()
            if not self._rank:
                for flat, run in packs:
                    scatter(flat, run)
        while self._stream is not None and not self._stream.query():
            if self._closed:
                raise ConnectionAbortedError("the channel was closed")
            time.sleep(0.00005)

    def _pack_buffer(self, index: int) -> Any:
        import torch

        if index == len(self._scratch):
            tensor = torch.empty(_PACK, dtype=torch.uint8, device=self._device)
            self._scratch.append(tensor.numpy().data if tensor.is_cpu else tensor)
        return self._scratch[index]


def _runs(buffers: Sequence[Any]) -> Iterator[list[Any]]:
    """Each message costs a round trip, so small buffers travel packed and large ones in place."""
    yield from ([buffer] for buffer in buffers if len(buffer) >= _PACKED_BELOW)
    yield from batches([buffer for buffer in buffers if len(buffer) < _PACKED_BELOW], _PACK)
