"""What `gloo` and `nccl` share: a private group of two per channel, run by its own thread."""

import asyncio
import queue
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

from raymesh._future import Future, fail, finish
from raymesh._memory.buffers import batches, gather, scatter
from raymesh._memory.devices import copying, empty_bytes, own_device
from raymesh._tasks import defer_cancellation
from raymesh.transport._interface import Channel, Host, Transport
from raymesh.transport._net.handshake import listen
from raymesh.transport._net.wire import Wire

# Stalls are noticed from outside. This only ends the thread of a Gloo group, which has no abort.
TIMEOUT = timedelta(minutes=10)
_PACK = 1024 * 1024
_PACKED_BELOW = 128 * 1024


def open_store(address: str, timeout: timedelta) -> Any:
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


class TorchBackend(Transport):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        import torch.distributed

        self._dist: Any = torch.distributed
        if not getattr(self._dist, f"is_{self.name}_available")():
            raise RuntimeError(f"this build of torch has no {self.name}")

    @abstractmethod
    def _group(self, store: Any, rank: int) -> Any: ...

    async def _join(self, channel: "GroupChannel", wire: Wire, sending: bool) -> None:
        try:
            if sending:
                store = await channel.run(open_store, self.host.address, TIMEOUT)
                await wire.send((self.host.address, store.port))
            else:
                address, port = await wire.recv()
                store = await channel.run(
                    lambda: self._dist.TCPStore(address, port, timeout=TIMEOUT)
                )
            await channel.run(channel.join, self._group, store)
            await channel.prove()
        except BaseException:
            channel.close()
            raise


class GroupChannel(Channel):
    """Rank 1 sends to rank 0."""

    def __init__(self, device: str, sending: bool) -> None:
        self._device = device
        self._rank = int(sending)
        self._group: Any = None
        self._store: Any = None
        self._scratch: list[Any] = []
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
        self._store = store
        self._group = make_group(store, self._rank)

    async def prove(self) -> None:
        """For a library that hasn't connected when it has made its group."""

    async def send(self, buffers: Sequence[Any]) -> None:
        await self.run(self._transfer, buffers)

    async def recv(self, buffers: Sequence[Any]) -> None:
        try:
            await self.run(self._transfer, buffers)
        except asyncio.CancelledError:
            # The thread must not write over a later message.
            self._abort()
            await defer_cancellation(lambda: self.run(lambda: None))
            raise

    def close(self) -> None:
        self._abort()
        self._jobs.put(None)

    def _abort(self) -> None:
        """End the transfer under way, where the library can."""

    def _wait(self, works: list[Any]) -> None:
        for work in works:
            work.wait()

    def _work(self) -> None:
        while job := self._jobs.get():
            job()
            del job
        self._group = self._store = None

    def _transfer(self, buffers: Sequence[Any]) -> None:
        import torch

        post = self._group.send if self._rank else self._group.recv
        runs = list(_runs(buffers))
        packs = [run for run in runs if len(run) > 1]
        packed = [self._pack_buffer(index)[: sum(map(len, run))] for index, run in enumerate(packs)]
        with copying(buffers[0]):
            if self._rank:
                for run, flat in zip(packs, packed, strict=True):
                    gather(run, flat)
            works: list[Any] = []
            for flat in [*(run[0] for run in runs if len(run) == 1), *packed]:
                host = isinstance(flat, memoryview)
                tensor = torch.frombuffer(flat, dtype=torch.uint8) if host else flat
                works.append(post([tensor], 1 - self._rank, len(works)))
            self._wait(works)
            if not self._rank:
                for run, flat in zip(packs, packed, strict=True):
                    scatter(flat, run)

    def _pack_buffer(self, index: int) -> Any:
        if index == len(self._scratch):
            on_host, device = self._device == "cpu", own_device(self._device)
            self._scratch.append(
                memoryview(bytearray(_PACK)) if on_host else empty_bytes(_PACK, device)[0]
            )
        return self._scratch[index]


def _runs(buffers: Sequence[Any]) -> Iterator[list[Any]]:
    """Each message costs a round trip, so small buffers travel packed and large ones in place."""
    yield from ([buffer] for buffer in buffers if len(buffer) >= _PACKED_BELOW)
    yield from batches([buffer for buffer in buffers if len(buffer) < _PACKED_BELOW], _PACK)
