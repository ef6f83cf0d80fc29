"""The default group of a member that holds a GPU. Gloo stands in for NCCL, and needs no Ray."""

import os
import threading
import types

import pytest
import torch
import torch.distributed as dist
from waiting import WAIT

from raymesh import TransportError
from raymesh._group.roster import Position
from raymesh._log import Log
from raymesh._member import process_group


@pytest.fixture
def group(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ, GLOO_SOCKET_IFNAME="lo"))
    me = Position(generation=0, rank=0, size=1, local_rank=3, local_size=4)
    group = process_group.ProcessGroup("127.0.0.1", lambda: me, Log())
    yield group
    group.stop()


@pytest.fixture
def kernel(group, monkeypatch):
    """One that spins until its group is aborted or the test ends it."""
    kernel = types.SimpleNamespace(ended=threading.Event(), aborted=False)
    abort = dist.distributed_c10d._abort_process_group

    def abort_kernel():
        kernel.aborted = not kernel.ended.is_set()
        kernel.ended.set()
        abort()

    group.start("cpu", None, None, lambda value: value)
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
    group.start("cuda", None, None, lambda value: value)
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


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_real_nccl_group_starts_and_ends_twice_on_the_members_own_gpu(group):
    for _ in range(2):
        group.start("cuda", None, None, lambda value: value)
        mesh = dist.device_mesh.init_device_mesh("cuda", (1,))
        dist.all_reduce(ones := torch.ones(4, device="cuda"), group=mesh.get_group())
        group.stop()
        assert ones.device.index == 0 and ones.eq(1).all() and not dist.is_initialized()
