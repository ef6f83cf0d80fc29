"""Needs a GPU and no Ray. The CUDA back ends' conformance is in test_conformance.py."""

import contextlib

import pytest
import torch
from local_commits import commit, restore
from local_mesh import LocalMesh
from waiting import WAIT

from raymesh import Slice
from raymesh.transport import Ability, _registry
from raymesh.transport._harness import Remote, echo, start_endpoint, stop_endpoint

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]

SIZE = 20_000_000


@pytest.fixture(params=["negotiated", "staged"])
def ends(request, monkeypatch):
    if request.param == "staged":
        for name in ("nixl", "nccl"):
            missing = classmethod(lambda cls, host: Ability(problem="taken away"))
            monkeypatch.setattr(_registry.lookup(name), "probe", missing)
    here = start_endpoint("cuda")
    there = Remote(device="cuda", gpu=int(torch.cuda.device_count() > 1))
    if request.param == "staged":
        assert here.route(there.address, "cuda").result(WAIT).staged
    there.start(echo, here.local.address, None, 2)
    yield here, there.address
    there.kill()
    stop_endpoint(here)


def keep_busy():
    matrix = torch.rand(4096, 4096, device="cuda")
    for _ in range(200):
        matrix = matrix @ matrix


def test_transfers_wait_for_the_callers_stream(ends):
    here, there = ends
    value, into = (torch.zeros(SIZE, device="cuda") for _ in range(2))
    here.send(value, there).result(WAIT)  # Or setting the channels up would outlast the stream.
    here.recv(there, into=into).result(WAIT)
    keep_busy()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        keep_busy()
        value.fill_(1)
        sending = here.send(value, there)
        keep_busy()
        into.fill_(2)
        receiving = here.recv(there, into=into)
        assert not stream.query()
    sending.result(WAIT)
    receiving.result(WAIT)
    torch.cuda.synchronize()
    assert into.eq(1).all()


def test_tensors_arrive_on_the_receivers_device(ends):
    here, there = ends
    value = {"gpu": torch.rand(SIZE, device="cuda"), "host": torch.rand(SIZE)}
    here.send(value, there).result(WAIT)
    torch.testing.assert_close(here.recv(there).result(WAIT), value, rtol=0, atol=0)


def test_tensors_arrive_where_into_is(ends):
    here, there = ends
    value = [torch.rand(SIZE, device="cuda"), torch.rand(SIZE)]
    into = [torch.zeros(SIZE), torch.zeros(SIZE, device="cuda")]
    receiving = here.recv(there, into=into)
    here.send(value, there).result(WAIT)
    receiving.result(WAIT)
    torch.testing.assert_close(into, value, rtol=0, atol=0, check_device=False)


def test_strided_tensors_arrive_and_are_filled(ends):
    here, there = ends
    grid, backing = torch.rand(5000, 3000, device="cuda"), torch.zeros(3000, 5000, device="cuda")
    value = [grid[3:4, 7], grid[::2, 1::3], grid[1:]]
    into = [backing[:1, 0], torch.zeros(2500, 1000, device="cuda"), backing.t()[1:]]
    receiving = here.recv(there, into=into)
    here.send(value, there).result(WAIT)
    receiving.result(WAIT)
    torch.testing.assert_close(into, value, rtol=0, atol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs 2 CUDA devices")
def test_a_members_second_gpu_sends_and_receives(ends):
    here, there = ends
    value = [torch.rand(SIZE, device=f"cuda:{index}") for index in (1, 0)]
    into = [torch.zeros(SIZE, device=f"cuda:{index}") for index in (0, 1)]
    receiving = here.recv(there, into=into)
    here.send(value, there).result(WAIT)
    receiving.result(WAIT)
    torch.testing.assert_close(into, value, rtol=0, atol=0, check_device=False)


def test_a_snapshot_leaves_the_gpu_and_returns_to_it_in_any_layout():
    with contextlib.closing(LocalMesh("cuda")) as mesh:
        (me,) = mesh.group("a")
        value = torch.rand(1000, 3000, device="cuda")
        me.publish("key", value, dtype=torch.bfloat16).result(WAIT)
        got = me.fetch("key").result(WAIT).value
        assert got.is_cuda and torch.equal(got, value.bfloat16())
        fused = torch.zeros(1000, 2000, device="cuda")
        me.fetch("key", into=Slice(fused[:, 500:], (0, 7), value.shape), cast=True).result(WAIT)
        assert torch.equal(fused[:, 500:], got[:, 7:1507].float()) and not fused[:, :500].any()


def test_a_commit_waits_for_the_callers_stream_and_returns_to_the_gpu():
    with contextlib.closing(LocalMesh("cuda")) as mesh:
        ranks = mesh.group("a", "b")
        whole, into = torch.rand(2000, 3000, device="cuda"), torch.zeros(2000, 1000, device="cuda")
        value = torch.zeros_like(whole)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            keep_busy()
            value.copy_(whole)
            halves = [Slice(value[top:][:1000], (top, 0), whole.shape) for top in (0, 1000)]
            state = commit(ranks, halves)
        restore(ranks[0], state, Slice(into, (0, 7), whole.shape))
        assert torch.equal(into, whole[:, 7:1007]) and torch.equal(restore(ranks[1], state), whole)
