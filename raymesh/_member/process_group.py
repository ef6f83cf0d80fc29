"""The default `torch.distributed` group of one generation."""

import contextlib
import gc
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

from raymesh._collector import collector_paused
from raymesh._future import failure_in, ignore_failure
from raymesh._group.roster import Position
from raymesh._log import Log
from raymesh._member import device_meshes, launcher, torch_state
from raymesh._member.nccl import NcclWatch, watchdog_settings
from raymesh._memory.devices import own_device
from raymesh._tasks import in_thread
from raymesh.errors import ConfigError, TransportError
from raymesh.transport._backends.nccl import has_nccl_group
from raymesh.transport._backends.torch_groups import open_store
from raymesh.transport._net.address import interface_of

_BACKENDS = {"cuda": "cpu:gloo,cuda:nccl", "xpu": "cpu:gloo,xpu:xccl"}
_PATIENCE, _PATIENCE_AFTER_FAILURE = 60.0, 1.0
_SHORTEST_MEETING = 60.0
"""A rank gets this long to begin, whatever the timeout, since it may be importing torch."""
_COLLECT_AFTER = 1.0

ShareStore = Callable[[tuple[str, int] | None, float], tuple[str, int]]
"""Takes rank 0's store and the seconds to wait, and gives that store on every rank."""


class ProcessGroup:
    def __init__(
        self,
        address: str,
        position: Callable[[], Position],
        log: Log,
        before_abort: Callable[[TransportError], None],
        *,
        has_one_gpu: bool,
    ) -> None:
        """`before_abort` must fail the running calls, whose collectives are about to be aborted."""
        self.aborted_by: TransportError | None = None
        """It is set before an abort, and so before any work that has waited for a kernel ends."""
        self._before_abort = before_abort
        self._has_one_gpu = has_one_gpu
        self._watch: NcclWatch | None = None
        self._watch_lock = threading.Lock()
        self._log = log
        self._address = address
        self._position = position
        me = position()
        self._has_device = False
        self._active = False
        self._starting = False
        self._generation, self._place = me.generation, (me.rank, me.size)
        self._exported = contextlib.ExitStack()
        """Closing it puts back what this generation has changed in the process."""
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
            self.aborted_by = None
            self._exported.close()
            launcher.forget_accelerate_state()
            if self._place != (me.rank, me.size):
                self._place = (me.rank, me.size)
                torch_state.forget_place(me.rank, disconnect=not self.exists)

    def start(
        self,
        device_type: str,
        backend: str | None,
        timeout: float | timedelta | None,
        share_store: ShareStore,
    ) -> None:
        with self._lock:
            self.enter_generation()
            self._starting = True
            try:
                self._has_device = device_type != "cpu"
                _initialise(device_type)
                self._export(launcher.accelerate_variables(device_type))
                self._start(backend or _BACKENDS.get(device_type, "gloo"), timeout, share_store)
            finally:
                self._starting = False

    def _start(
        self, backend: str, timeout: float | timedelta | None, share_store: ShareStore
    ) -> None:
        me = self._position()
        with collector_paused():  # Every rank waits for a joiner's import.
            import torch.distributed as dist

        device_meshes.watch_for_the_first()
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
        patience = max(store_timeout.total_seconds(), _SHORTEST_MEETING)
        address, port = share_store(store and (self._address, store.port), patience)
        # Left alone, Gloo binds whatever the host name resolves to.
        if interface := interface_of(self._address):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        self._export(launcher.torchrun_variables(me, address, port))
        self._export(watchdog_settings(backend, self._log))
        if self._has_one_gpu and me.local_rank:
            self._exported.callback(setattr, dist, "barrier", dist.barrier)
            dist.barrier = launcher.barrier_on_own_device(dist.barrier)
        launcher.forget_accelerate_state()  # It may have been asked before there was a group.
        # A failed start leaves torch's count raised, and the next group's keys would then differ
        # from a newcomer's.
        dist.distributed_c10d._world.group_count = 0
        dist.init_process_group(
            backend,
            store=store or dist.TCPStore(address, port, timeout=store_timeout),
            rank=me.rank,
            world_size=me.size,
            timeout=timeout,
            # NCCL connects at once with this. It would refuse ranks that share a GPU, and tensors
            # on a member's other GPUs.
            device_id=own_device("cuda") if "nccl" in backend and self._has_one_gpu else None,
        )
        with self._watch_lock:
            self._active = True
            if self._has_device or has_nccl_group():
                self._watch = NcclWatch(self._note_abort, self._log)

    def _export(self, variables: Mapping[str, object]) -> None:
        for name, value in variables.items():
            if name in os.environ:
                self._exported.callback(os.environ.update, {name: os.environ[name]})
            else:
                self._exported.callback(os.environ.pop, name, None)
            os.environ[name] = str(value)

    def free_kernels(self, *, at_once: bool = False) -> None:
        """After a failure, abort NCCL beside the call that it blocks, unless `stop` comes first."""
        with self._watch_lock:
            if self._active and has_nccl_group():
                self._watch = self._watch or NcclWatch(self._note_abort, self._log)
                self._watch.abort_within(0 if at_once else _PATIENCE_AFTER_FAILURE)

    def stop(self, *, after_failure: bool = False, in_run: bool = False) -> None:
        """Close the group's sockets, which frees the ranks that still wait on this one."""
        with self._lock:
            if not self._active:
                return
            import torch.distributed as dist

            with self._watch_lock:
                self._active = False
                watch = self._watch
                self._watch = None
            if watch is not None:
                watch.close()
            groups = torch_state.current_groups()
            # Gloo takes a tick of 10 ms to close each socket, and first ends its queued work. A run
            # needn't wait for that, since it builds its tensors anew.
            is_hurried = after_failure and in_run and not self._has_device
            backends = torch_state.current_backends() if is_hurried else []
            unfinished = None
            patience = _PATIENCE_AFTER_FAILURE if after_failure else _PATIENCE
            with contextlib.suppress(RuntimeError):  # Its peers may be dead.
                if has_nccl_group():
                    # Destroying it would wait for ever for a kernel whose peer has died.
                    unfinished = _wait_for_device(patience)
                    dist.distributed_c10d._abort_process_group()
                elif dist.is_initialized():
                    dist.destroy_process_group()
            torch_state.forget_groups()
            # A group's sockets close only when it is freed, and the old model's memory on a device
            # must be free before the next is built.
            if is_hurried and groups and all(group() is None for group in groups):
                threading.Thread(target=_free, args=[backends], daemon=True).start()
            else:
                backends.clear()
                torch_state.collect_groups()
            if unfinished:
                problem = (
                    f"when the process group ended, the GPU {unfinished}. Its collectives were "
                    "aborted, so what they were writing to is undefined"
                )
                if not after_failure:
                    raise TransportError(problem)
                self._log.warning(problem)

    def _note_abort(self, error: TransportError) -> None:
        self.aborted_by = error
        self._before_abort(error)


def _free(backends: list[Any]) -> None:
    """A cycle may hold the old model, or a collective's handle and with it the sockets.

    Collecting stops every thread, so it waits until the run has gone on.
    """
    backends.clear()
    time.sleep(_COLLECT_AFTER)
    gc.collect()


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
