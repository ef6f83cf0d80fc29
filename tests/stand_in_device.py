"""An accelerator made of host memory, whose streams run late, and NCCL's groups for it.

`install` changes torch for the whole process, so call it in a child. Tensors are torch's own, on
the device `standin`. Each stream is a thread, and a test can hold it up.
"""

import contextlib
import ctypes
import itertools
import os
import queue
import threading
import time
import types

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map
from waiting import WAIT

NAME = "standin"
LATENESS = 0.002
VIEWS = ["as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"]
ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

pinned = []
"""The start and end of each pinned allocation."""
copies = []
"""For each copy: its stream's id, and whether the caller had to wait for it."""
module = types.SimpleNamespace(
    uuid="GPU-0",
    is_available=lambda: True,
    is_initialized=lambda: True,
    current_device=lambda: 0,
    device_count=lambda: 1,
    manual_seed_all=lambda seed: None,
    _is_in_bad_fork=lambda: False,
    get_device_properties=lambda index: module,
    MemPool=list,
)
expandable = []
"""The start of each allocation that lies in an expandable segment."""

_kept = []
_queues = {}
_launched = {}
_ids = itertools.count()
_thread = threading.local()


class Event(threading.Event):
    query = threading.Event.is_set

    def synchronize(self):
        assert self.wait(WAIT)


class Stream:
    """Like torch's, the object itself remembers which stream was current before it."""

    def __init__(self, device=None, *, priority=0, stream_id=None, device_index=0, device_type=0):
        self.device_index, self.device_type = device_index, device_type
        self.stream_id = next(_ids) if stream_id is None else stream_id
        if self.stream_id not in _queues:
            jobs = _queues[self.stream_id] = queue.SimpleQueue()
            threading.Thread(target=self._work, args=[jobs], daemon=True).start()

    def __enter__(self):
        self._before, _thread.stream = current_stream(), self
        return self

    def __exit__(self, *_):
        _thread.stream = self._before

    def enqueue(self, job):
        _queues[self.stream_id].put(job)

    def record_event(self):
        event = Event()
        self.enqueue(event.set)
        return event

    def synchronize(self):
        self.record_event().synchronize()

    def hold(self):
        """What is queued from now on waits until the result is set."""
        release = Event()
        self.enqueue(release.synchronize)
        return release

    @staticmethod
    def _work(jobs):
        with torch.inference_mode():
            while True:
                jobs.get()()


def current_stream(device=None):
    return getattr(_thread, "stream", None) or module.default_stream


def on_host(tensor):
    """The same memory as a CPU tensor, whatever the streams have yet to do."""
    if not isinstance(tensor, torch.Tensor) or tensor.is_cpu:
        return tensor
    storage = tensor.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    host = _empty(0, dtype=tensor.dtype).set_(memory, *place)
    torch._C._set_conj(host, tensor.is_conj())
    torch._C._set_neg(host, tensor.is_neg())
    return host


def _empty_strided(size, stride, *, dtype=None, **_):
    dtype = dtype or torch.get_default_dtype()
    nbytes = (
        torch.empty_strided(size, stride, dtype=dtype, device="meta").untyped_storage().nbytes()
    )
    _kept.append(memory := ctypes.create_string_buffer(b"\xab" * nbytes))
    # Outside a new pool, the cache may reuse a segment from before the setting changed.
    is_on = "expandable_segments:True" in torch._C._accelerator_getAllocatorSettings()
    if is_on or (expandable and getattr(_thread, "pool", None) is None):
        expandable.append(ctypes.addressof(memory))
    tensor = torch._C._acc.create_empty_tensor([0], dtype)
    storage = torch._C._construct_storage_from_data_pointer(
        ctypes.addressof(memory), tensor.device, nbytes
    )
    torch.ops.aten.set_.source_Storage_storage_offset.redispatch(
        ON_CPU, tensor, storage, 0, size, stride
    )
    return tensor


def _empty_on_device(size, *, dtype=None, **_):
    return _empty_strided(size, _empty(size, device="meta").stride(), dtype=dtype)


def _copy(source, target, non_blocking=False):
    """As in CUDA, only a copy on the device or with pinned memory returns before it has ended."""
    hosts = [each.data_ptr() for each in (source, target) if each.is_cpu]
    is_pinned = any(start <= address < end for address in hosts for start, end in pinned)
    blocks = bool(hosts) and not (non_blocking and is_pinned)
    stream, ours, theirs = current_stream(), on_host(target), on_host(source)
    copies.append((stream.stream_id, blocks))
    if not blocks and ours.nbytes > 4096:
        stream.enqueue(lambda: time.sleep(LATENESS))
    stream.enqueue(lambda: ours.copy_(theirs))
    if blocks:
        stream.synchronize()
    return target


def _fill(tensor, value):
    host = on_host(tensor)
    current_stream().enqueue(lambda: host.fill_(value))
    return tensor


def _anything_else(operator, *args, **kwargs):
    current_stream().synchronize()
    own = {}

    def to_host(value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        own[id(host := on_host(value))] = value
        return host

    def to_device(value):
        is_new = isinstance(value, torch.Tensor) and id(value) not in own
        return value.to(NAME) if is_new else own.get(id(value), value)

    args, kwargs = tree_map(to_host, (args, kwargs))
    return tree_map(to_device, operator(*args, **kwargs))


_empty = torch.empty


def _empty_or_pinned(*args, pin_memory=False, **kwargs):
    tensor = _empty(*args, **kwargs)
    if pin_memory:
        _kept.append(tensor)
        pinned.append((tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes))
    return tensor


@contextlib.contextmanager
def _use_mem_pool(pool, device=None):
    _thread.pool = pool
    try:
        yield
    finally:
        _thread.pool = None


def install(_endpoint=None):
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(NAME, module)
    _kept.extend(libraries := [torch.library.Library(name, "IMPL") for name in ("aten", "_")])
    kernels = {"empty_strided": _empty_strided, "empty.memory_format": _empty_on_device}
    kernels |= {"_copy_from": _copy, "fill_.Scalar": _fill}
    for name in VIEWS:
        operator = getattr(torch.ops.aten, name).default
        kernels[name] = lambda *args, operator=operator: operator.redispatch(ON_CPU, *args)
    set_ = torch.ops.aten.set_.source_Storage_storage_offset
    kernels["set_.source_Storage_storage_offset"] = lambda *args: set_.redispatch(ON_CPU, *args)
    for name, kernel in kernels.items():
        libraries[0].impl(name, kernel, "PrivateUse1")
    for key in ("Conjugate", "Negative"):  # Resolving those takes a copy.
        libraries[0].impl("_copy_from", torch.library.fallthrough_kernel, key)
    libraries[1].fallback(_anything_else, "PrivateUse1")
    module.default_stream = Stream()
    module.use_mem_pool = _use_mem_pool
    torch.Stream, torch.empty = Stream, _empty_or_pinned
    torch.accelerator.current_stream = current_stream
    torch.accelerator.current_accelerator = lambda check_available=False: torch.device(NAME)


class Work:
    def __init__(self, group, tensor):
        self.group, self.tensor = group, on_host(tensor)
        self.started, self.ended = Event(), Event()

    def is_completed(self):
        return self.ended.is_set()

    def wait(self):
        self.ended.synchronize()
        if self.group.failed:
            raise torch.distributed.DistBackendError("NCCL communicator was aborted")


class NcclGroup:
    """Two of one store, in one process. A kernel spins until the other end's has started.

    Kernels run one at a time on each `gpu`, in the order of their launches. That is the worst that
    a real GPU does with them, and makes crossed launches a deadlock.
    """

    Options = types.SimpleNamespace
    before_launch = staticmethod(lambda group: None)

    def __init__(self, store, rank, size, options):
        self.rank, self.gpu, self.failed = rank, None, False
        self.launched = _launched.setdefault(store.port, queue.SimpleQueue())

    def send(self, tensors, peer, tag):
        self.before_launch(self)
        work = Work(self, *tensors)
        self.gpu.enqueue(current_stream().record_event().synchronize)
        self.gpu.enqueue(lambda: self._run(work))
        return work

    recv = send

    def abort(self):
        self.failed = True

    def _run(self, work):
        if self.rank and not self.failed:
            self.launched.put(work)
        while not (self.failed or work.ended.wait(0.0005)):
            with contextlib.suppress(queue.Empty):
                if not self.rank:
                    theirs = self.launched.get_nowait()
                    work.tensor.copy_(theirs.tensor)
                    theirs.ended.set()
                    break
        work.ended.set()


class WatchedGroup:
    """The NCCL back end of the user's default group, with torch's watchdog. Gloo moves its bytes.

    A kernel whose peer is dead or late spins until an abort, and then ends like any other, with
    garbage. The watchdog records what has gone wrong, and then acts as its mode says.
    """

    current = None

    def __init__(self):
        self.timeout = WAIT
        self.notices_deaths = True
        """NCCL doesn't within a host."""
        self._mode = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "3")
        self._error = torch._C._distributed_c10d.ErrorType.SUCCESS
        self._aborted = threading.Event()

    def get_error(self):
        return self._error

    def abort(self):
        self._aborted.set()

    def all_reduce(self, tensor):
        if self._aborted.is_set():
            raise dist.DistBackendError("NCCL communicator was aborted")
        total = tensor.cpu()
        work = dist.all_reduce(total, async_op=True)
        current_stream().enqueue(lambda: on_host(tensor).copy_(self._spin(work, total)))

    def _spin(self, work, total):
        errors = type(self._error)
        deadline = time.monotonic() + self.timeout
        while not self._aborted.wait(0.001):
            if work.is_completed():
                with contextlib.suppress(RuntimeError):
                    work.wait()
                    return total
                if self.notices_deaths:
                    self._notice(errors.COMM_ERROR)
            elif time.monotonic() > deadline:
                self._notice(errors.TIMEOUT)
        return torch.full_like(total, torch.nan)

    def _notice(self, error):
        self._error = error
        if self._mode in ("1", "3"):
            os._exit(1)
        if self._mode == "2":
            self.abort()


USERS_BACKEND = f"cpu:gloo,{NAME}:nccl"


def install_with_users_nccl():
    """Also lets `init_process_group` take `USERS_BACKEND`. It may be called again."""
    if hasattr(module, "default_stream"):
        return
    install()
    init, get_backend = dist.init_process_group, dist.ProcessGroup._get_backend

    def init_with_nccl(backend, **options):
        init("cpu:gloo", **options)
        dist.distributed_c10d._world.pg_backend_config[dist.group.WORLD] = backend
        WatchedGroup.current = WatchedGroup()

    def backend_for(group, device):
        return WatchedGroup.current if device.type == NAME else get_backend(group, device)

    dist.init_process_group = init_with_nccl
    dist.ProcessGroup._get_backend = backend_for
    dist.ProcessGroup.abort = lambda _group: WatchedGroup.current.abort()
    torch.accelerator.current_device_index = lambda: 0
    torch.accelerator.synchronize = lambda _index: module.default_stream.synchronize()
