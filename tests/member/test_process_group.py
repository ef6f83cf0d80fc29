"""The default group of a member that holds a GPU. Gloo stands in for NCCL, and needs no Ray."""

import gc
import inspect
import os
import pickle
import threading
import types
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from waiting import WAIT, until

from raymesh import TransportError
from raymesh._group.roster import Position
from raymesh._log import Log
from raymesh._member import device_meshes, process_group, torch_state
from raymesh._member.group_errors import group_error_of, is_time_out
from raymesh.transport._backends import torch_groups


def alone(store, _seconds):
    return store


@pytest.fixture
def failed_calls():
    return []


@pytest.fixture
def group(monkeypatch, failed_calls):
    monkeypatch.setattr(os, "environ", dict(os.environ, GLOO_SOCKET_IFNAME="lo"))
    me = Position(generation=0, rank=0, size=1, local_rank=3, local_size=4)
    group = process_group.ProcessGroup(
        "127.0.0.1", lambda: me, Log(), failed_calls.append, has_one_gpu=True
    )
    yield group
    group.stop()
    group._exported.close()


@pytest.fixture
def kernel(group, monkeypatch):
    """One that spins until its group is aborted or the test ends it."""
    kernel = types.SimpleNamespace(ended=threading.Event(), aborted=False)
    abort = dist.distributed_c10d._abort_process_group

    def abort_kernel():
        kernel.aborted = not kernel.ended.is_set()
        kernel.ended.set()
        abort()

    group.start("cpu", None, None, alone)
    monkeypatch.setitem(
        dist.distributed_c10d._world.pg_backend_config, dist.group.WORLD, "cuda:nccl"
    )
    monkeypatch.setattr(dist.distributed_c10d, "_abort_process_group", abort_kernel)
    monkeypatch.setattr(dist, "destroy_process_group", lambda: pytest.fail("that would hang"))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda _: kernel.ended.wait(WAIT))
    return kernel


def test_cuda_is_initialised_so_that_a_device_mesh_ignores_local_rank(group, monkeypatch):
    started = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", lambda: started.append(True))
    monkeypatch.setattr(dist, "init_process_group", lambda *_, **__: None)
    group.start("cuda", None, None, alone)
    assert started and os.environ["LOCAL_RANK"] == "3"


def test_kernels_that_can_finish_do_so_before_the_group_ends(group, kernel):
    threading.Timer(0.1, kernel.ended.set).start()
    group.stop()
    assert not kernel.aborted and not dist.is_initialized()


def test_a_kernel_whose_peer_has_died_is_aborted_with_a_warning(group, kernel, monkeypatch, caplog):
    monkeypatch.setattr(process_group, "_PATIENCE_AFTER_FAILURE", 0.01)
    group.stop(after_failure=True)
    assert kernel.aborted and not dist.is_initialized() and "were aborted" in caplog.text


def test_without_a_known_failure_that_is_an_error(group, kernel, monkeypatch):
    monkeypatch.setattr(process_group, "_PATIENCE", 0.01)
    with pytest.raises(TransportError, match="were aborted"):
        group.stop()
    assert kernel.aborted and not dist.is_initialized()


def test_an_error_on_the_device_is_named(group, kernel, monkeypatch):
    def fail(_index):
        raise RuntimeError("an illegal memory access")

    monkeypatch.setattr(torch.accelerator, "synchronize", fail)
    with pytest.raises(TransportError, match="illegal memory access"):
        group.stop()


def test_after_a_failure_calls_fail_and_then_their_kernel_is_aborted(group, kernel, failed_calls):
    group._before_abort = lambda error: failed_calls.append((type(error), kernel.aborted))
    group.free_kernels(at_once=True)
    assert kernel.ended.wait(WAIT) and kernel.aborted
    assert failed_calls == [(TransportError, False)]
    assert "aborted after a failure" in str(group.aborted_by)


@pytest.mark.parametrize(
    ("backend", "has_one_gpu", "bound"),
    [(None, True, torch.device("cuda:0")), (None, False, None), ("gloo", True, None)],
)
def test_nccl_is_bound_to_a_members_only_gpu(group, monkeypatch, backend, has_one_gpu, bound):
    given = {}
    monkeypatch.setattr(dist, "init_process_group", lambda _, **options: given.update(options))
    group._has_one_gpu = has_one_gpu
    group.start("cuda", backend, None, alone)
    assert given["device_id"] == bound


def test_the_watchdog_only_records_for_as_long_as_the_generation_lasts(group):
    group.start("cpu", None, None, alone)
    assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "0"
    assert os.environ["TORCH_NCCL_DUMP_ON_TIMEOUT"] == "0"
    group._generation = -1
    group.enter_generation()
    assert not [name for name in os.environ if name.startswith("TORCH_NCCL")]


def test_the_users_own_mode_stays_with_a_warning(group, monkeypatch, caplog):
    monkeypatch.setattr(dist, "init_process_group", lambda *_, **__: None)
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1"
    group.start("cuda", None, None, alone)
    assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "1" and "Unset it" in caplog.text


def test_a_group_is_freed_without_a_search_although_torch_took_it_as_a_default(group, monkeypatch):
    from torch.distributed.nn import functional

    group.start("cpu", None, None, alone)
    function = inspect.unwrap(functional.all_gather)
    function.__defaults__ = (dist.group.WORLD,)  # As its import would do now.
    world = weakref.ref(dist.group.WORLD)
    monkeypatch.setattr(torch_state, "collect_groups", lambda: pytest.fail("that is slow"))
    group.stop(after_failure=True, in_run=True)
    assert world() is None and function.__defaults__ == (None,)


@pytest.mark.parametrize("held", ["the group", "a collective's handle"])
def test_what_a_cycle_holds_is_freed_after_a_failure(group, monkeypatch, held):
    monkeypatch.setattr(process_group, "_COLLECT_AFTER", 0)
    group.start("cpu", None, None, alone)
    gc.disable()
    try:
        cycle = [dist.group.WORLD if held == "the group" else dist.barrier(async_op=True)]
        cycle.append(cycle)
        holder = weakref.ref(cycle[0])
        del cycle
        group.stop(after_failure=True, in_run=True)
        until(lambda: holder() is None)
    finally:
        gc.enable()


@pytest.mark.parametrize("is_unpickled", [False, True])
def test_the_heap_is_searched_for_device_meshes_only_once_there_is_one(
    group, monkeypatch, is_unpickled
):
    from torch.distributed.tensor import DeviceMesh

    group.start("cpu", None, None, alone)
    pickled = pickle.dumps(DeviceMesh("cpu", [0]))
    methods = dict(vars(DeviceMesh))
    monkeypatch.setattr(device_meshes, "_was_watched", False)
    with monkeypatch.context() as patch:
        patch.setattr(gc, "get_referrers", lambda _: [])  # Other tests leave meshes behind.
        device_meshes.watch_for_the_first()
        patch.setattr(gc, "get_referrers", lambda _: pytest.fail("that is slow"))
        assert device_meshes.device_meshes() == []
    mesh = pickle.loads(pickled) if is_unpickled else DeviceMesh("cpu", [0])
    assert any(each is mesh for each in device_meshes.device_meshes())
    assert dict(vars(DeviceMesh)) == methods


def test_a_wait_for_a_rank_that_never_joins_counts_as_a_time_out():
    store = torch_groups.open_store("127.0.0.1", timedelta(seconds=WAIT))
    store.set_timeout(moment := timedelta(seconds=0.05))
    options = dist.ProcessGroupGloo._Options()
    options._timeout = moment
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    with pytest.raises(RuntimeError) as caught:
        dist.ProcessGroupGloo(store, 0, 2, options)
    assert is_time_out(group_error_of(caught.value))
    assert group_error_of(RuntimeError("the data loader timed out")) is None


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_real_nccl_group_starts_and_ends_twice_on_the_members_own_gpu(group):
    for _ in range(2):
        group.start("cuda", None, None, alone)
        mesh = dist.device_mesh.init_device_mesh("cuda", (1,))
        dist.all_reduce(ones := torch.ones(4, device="cuda"), group=mesh.get_group())
        group.stop()
        assert ones.device.index == 0 and ones.eq(1).all() and not dist.is_initialized()


def test_torchruns_variables_last_for_a_generation_and_the_users_own_come_back(group):
    os.environ["MASTER_PORT"] = "1234"
    before = dict(os.environ)
    group.start("cpu", None, None, alone)
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    assert store.add("reached", 1) == 1
    assert (os.environ["LOCAL_WORLD_SIZE"], os.environ["GROUP_WORLD_SIZE"]) == ("4", "1")
    assert dist.is_torchelastic_launched() and os.environ["ACCELERATE_USE_CPU"] == "true"
    group._generation = -1
    group.enter_generation()
    assert before.items() <= os.environ.items()
    assert set(os.environ) - set(before) <= {"NCCL_SOCKET_IFNAME"}


def test_accelerate_is_pointed_at_the_members_own_gpu(group, monkeypatch):
    asked = []
    monkeypatch.setattr(dist, "init_process_group", lambda *_, **__: None)
    monkeypatch.setattr(dist, "barrier", lambda device_ids: asked.append(device_ids))
    group.start("cuda", None, None, alone)
    assert os.environ["ACCELERATE_TORCH_DEVICE"] == "cuda:0"
    assert os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] == "true"
    dist.barrier(device_ids=[3])
    group._generation = -1
    group.enter_generation()
    dist.barrier(device_ids=[3])
    assert asked == [[0], [3]]
