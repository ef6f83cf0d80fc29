"""The default `torch.distributed` group of one generation."""

import contextlib
import gc
import os
import sys
import threading
from collections.abc import Callable
from datetime import timedelta

from raymesh._collector import collector_paused
from raymesh._future import failure_in, ignore_failure
from raymesh._group.roster import Position
from raymesh._log import Log
from raymesh._member import torch_state
from raymesh._tasks import in_thread
from raymesh.errors import ConfigError, TransportError
from raymesh.transport._backends.nccl import has_nccl_group
from raymesh.transport._backends.torch_groups import open_store
from raymesh.transport._net.address import interface_of

_BACKENDS = {"cuda": "cpu:gloo,cuda:nccl", "xpu": "cpu:gloo,xpu:xccl"}
_PATIENCE, _PATIENCE_AFTER_FAILURE = 60.0, 1.0
_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK")


class ProcessGroup:
    def __init__(self, address: str, position: Callable[[], Position], log: Log) -> None:
        self._log = log
        self._address = address
        self._position = position
        me = position()
        self._active = False
        self._starting = False
        self._generation, self._place = me.generation, (me.rank, me.size)
        self._exported = False
        self._lock = threading.RLock()  # An async method may start one beside the plain thread.

    @property
    def exists(self) -> bool:
        """Also one that the user made."""
        is_initialized = getattr(sys.modules.get("torch.distributed"), "is_initialized", bool)
        return self._starting or bool(is_initialized())

    def enter_generation(self) -> None:
        """Leave torch as a new process would find it. Does nothing if that has been done."""
        with self._lock:
            me = self._position()
            if me.generation == self._generation:
                return
            self._generation = me.generation
            self.stop()
            if self._exported:
                self._exported = False
                for name in _VARIABLES:
                    os.environ.pop(name, None)
            if self._place != (me.rank, me.size):
                self._place = (me.rank, me.size)
                torch_state.forget_place(me.rank, disconnect=not self.exists)

    def start(
        self,
        device_type: str,
        backend: str | None,
        timeout: float | timedelta | None,
        share_store: Callable[[tuple[str, int] | None], tuple[str, int]],
    ) -> None:
        with self._lock:
            self.enter_generation()
            self._starting = True
            try:
                _initialise(device_type)
                self._start(backend or _BACKENDS.get(device_type, "gloo"), timeout, share_store)
            finally:
                self._starting = False

    def _start(
        self,
        backend: str,
        timeout: float | timedelta | None,
        share_store: Callable[[tuple[str, int] | None], tuple[str, int]],
    ) -> None:
        me = self._position()
        with collector_paused():  # Every rank waits for a joiner's import.
            import torch.distributed as dist

        self.stop()
        if dist.is_initialized():
            raise ConfigError(
                "torch.distributed already has a default group that raymesh didn't make. "
                "Call torch.distributed.destroy_process_group() first."
            )
        if timeout is not None and not isinstance(timeout, timedelta):
            timeout = timedelta(seconds=timeout)
        store_timeout = timeout or dist.default_pg_timeout
        store = open_store(self._address, store_timeout) if me.rank == 0 else None
        address, port = share_store(store and (self._address, store.port))
        # Left alone, Gloo binds whatever the host name resolves to.
        if interface := interface_of(self._address):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        values = map(str, (me.rank, me.size, me.local_rank))
        os.environ.update(zip(_VARIABLES, values, strict=True))
        self._exported = True
        # A failed start leaves torch's count raised, and the next group's keys would then differ
        # from a newcomer's.
        dist.distributed_c10d._world.group_count = 0
        dist.init_process_group(
            backend,
            store=store or dist.TCPStore(address, port, timeout=store_timeout),
            rank=me.rank,
            world_size=me.size,
            timeout=timeout,
        )
        self._active = True

    def stop(self, *, after_failure: bool = False) -> None:
        """Close the group's sockets, which frees the ranks that still wait on this one."""
        with self._lock:
            if not self._active:
                return
            import torch.distributed as dist

            self._active, unfinished = False, None
            patience = _PATIENCE_AFTER_FAILURE if after_failure else _PATIENCE
            with contextlib.suppress(RuntimeError):  # Its peers may be dead.
                if has_nccl_group():
                    # Destroying it would wait for ever for a kernel whose peer has died.
                    unfinished = _wait_for_device(patience)
                    dist.distributed_c10d._abort_process_group()
                elif dist.is_initialized():
                    dist.destroy_process_group()
            torch_state.forget_groups()
            gc.collect()  # DDP holds the group in reference cycles.
            if unfinished:
                problem = (
                    f"when the process group ended, the GPU {unfinished}. Its collectives were "
                    "aborted, so what they were writing to is undefined"
                )
                if not after_failure:
                    raise TransportError(problem)
                self._log.warning(problem)


def _initialise(device_type: str) -> None:
    """Or `init_device_mesh` would choose device `LOCAL_RANK`, and a member only sees its own."""
    if device_type in _BACKENDS:
        with collector_paused():
            import torch

        if (runtime := torch.get_device_module(device_type)).is_available():
            runtime.init()


def _wait_for_device(seconds: float) -> str | None:
    """What kept its work from finishing, if anything did."""
    import torch

    index, ended = torch.accelerator.current_device_index(), threading.Event()
    waiting = ignore_failure(in_thread(lambda: torch.accelerator.synchronize(index)))
    waiting.add_done_callback(lambda _: ended.set())  # `result` won't block in an async method.
    if not ended.wait(seconds):
        return f"was still busy after {seconds:g} s"
    return f"had failed ({error})" if (error := failure_in(waiting)) else None
