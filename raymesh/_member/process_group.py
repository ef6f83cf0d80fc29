"""The default `torch.distributed` group of one generation."""

import contextlib
import gc
import os
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from raymesh.errors import ConfigError
from raymesh.transport._collective import host_store
from raymesh.transport._system import interface_of

if TYPE_CHECKING:
    from raymesh._member.context import Context

_BACKENDS = {"cuda": "cpu:gloo,cuda:nccl", "xpu": "cpu:gloo,xpu:xccl"}


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Collecting takes a quarter of torch's import, and every rank waits for a joiner's."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class ProcessGroup:
    def __init__(self) -> None:
        self.active = False

    def start(
        self,
        me: "Context",
        device_type: str,
        backend: str | None,
        timeout: float | timedelta | None,
        exchange: Callable[[Any], list[Any]],
    ) -> None:
        with _collector_paused():
            import torch.distributed as dist

        self.stop()
        if dist.is_initialized():
            raise ConfigError(
                "torch.distributed already has a default group that raymesh didn't make. "
                "Call torch.distributed.destroy_process_group() first."
            )
        if timeout is not None and not isinstance(timeout, timedelta):
            timeout = timedelta(seconds=timeout)
        patience = timeout or dist.default_pg_timeout
        store = host_store(me.address, patience) if me.rank == 0 else None
        address, port = exchange(store and (me.address, store.port))[0]
        # Left alone, Gloo binds whatever the host name resolves to.
        if interface := interface_of(me.address):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        ranks = {"RANK": me.rank, "WORLD_SIZE": me.size, "LOCAL_RANK": me.local_rank}
        os.environ.update({name: str(value) for name, value in ranks.items()})
        # A failed start leaves torch's count raised, and the next group's keys would then differ
        # from a newcomer's.
        dist.distributed_c10d._world.group_count = 0
        dist.init_process_group(
            backend or _BACKENDS.get(device_type, "gloo"),
            store=store or dist.TCPStore(address, port, timeout=patience),
            rank=me.rank,
            world_size=me.size,
            timeout=timeout,
        )
        self.active = True

    def stop(self) -> None:
        """Close the group's sockets, which frees the ranks that still wait on this one."""
        if not self.active:
            return
        import torch.distributed as dist

        self.active = False
        if dist.is_initialized():
            with contextlib.suppress(RuntimeError):  # Its peers may be dead.
                dist.destroy_process_group()
        gc.collect()  # DDP holds the group in reference cycles.
