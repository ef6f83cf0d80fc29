"""Ranks that never come to a collective, on Gloo and on the stand-in for NCCL."""

import ctypes
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest
from waiting import WAIT

import raymesh
from raymesh import MemberError, MemberLostError, Scale, TransportError
from raymesh._driver import hangs
from raymesh._group.stacks import MEMBER_THREAD, Stack, StackFrame
from raymesh._member import process_group

TESTS = str(Path(__file__).parents[1])
STUCK = 3.0


def read_forever():
    time.sleep(3600)


def shorten_the_timeout():
    """Only once the ranks have connected, which takes long on a busy machine."""
    import torch.distributed as dist

    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.2))


def test_a_hung_rank_0_is_replaced_and_not_the_rank_that_still_waits_for_it(mesh, caplog):
    def train():
        import torch

        me = raymesh.context()
        me.init_process_group()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        if pids := me.restore():
            return os.getpid() in pids[1:]
        me.commit(me.all_gather(os.getpid()).result())
        shorten_the_timeout() if me.rank == 1 else torch.distributed.barrier()
        if me.rank == 0:
            read_forever()
        model(torch.ones(2)).sum().backward()

    scale = Scale(2, 3, stuck_timeout=STUCK)
    assert mesh.run(train, scale=scale, max_failures=1).result(WAIT)[:2] == [True, True]
    (line,) = [each for each in caplog.messages if "replacing" in each]
    assert "rank=0" in line and "in read_forever" in line


def test_the_last_error_names_a_rank_that_holds_the_gil(mesh):
    def train():
        import torch.distributed as dist

        me = raymesh.context()
        me.init_process_group()
        pair = dist.new_group([0, 1])
        dist.barrier(pair)
        if me.rank == 1:
            ctypes.PyDLL(None).sleep(3600)
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1), pair)
        dist.barrier(pair)

    with pytest.raises(MemberLostError, match=r"^rank 1 .* it hung") as caught:
        mesh.run(train, scale=Scale(2, stuck_timeout=0.5), max_failures=0).result(WAIT)
    assert caught.value.rank == 1 and "rank 0" not in str(caught.value)


def test_a_rank_that_never_joins_the_process_group_is_named(mesh):
    def train():
        me = raymesh.context()
        me.barrier().result()
        if me.rank == 1:
            read_forever()
        process_group._SHORTEST_MEETING = 0
        me.init_process_group(timeout=1)

    with pytest.raises(MemberLostError, match=r"^rank 1 .* it hung .* in read_forever"):
        mesh.run(train, scale=Scale(2, stuck_timeout=1), max_failures=0).result(WAIT)


def start_nccl():
    sys.path.append(TESTS)
    import stand_in_device as device

    device.install_with_users_nccl()
    raymesh.context().init_process_group(device.USERS_BACKEND)
    return device.WatchedGroup.current


def total_on(nccl):
    import torch

    ones = torch.ones(1).to("standin")
    nccl.all_reduce(ones)
    return ones.cpu().item()


def test_on_nccl_survivors_outlive_a_death_and_a_hang_and_keep_no_garbage(mesh):
    def train():
        me = raymesh.context()
        nccl = start_nccl()
        nccl.notices_deaths = False
        if me.generation == 0:
            me.commit((total_on(nccl), me.all_gather(os.getpid()).result()))
            if me.rank == 2:
                os.kill(os.getpid(), signal.SIGKILL)
        elif me.generation == 1:
            nccl.timeout = 0.2
            if me.rank == 1:
                read_forever()
        else:
            total, pids = me.restore()
            return total, os.getpid() == pids[0]
        me.commit((total_on(nccl), []))

    assert mesh.run(train, scale=Scale(1, 3, stuck_timeout=STUCK)).result(WAIT)[0] == (3, True)


def test_a_spawned_groups_call_fails_at_nccls_time_out_and_refresh_replaces_the_hung(mesh):
    def step(_):
        nccl = start_nccl()
        nccl.timeout = 0.2
        return read_forever() if raymesh.context().rank else total_on(nccl)

    with mesh.spawn(object, scale=Scale(1, 2, stuck_timeout=STUCK)).result(WAIT) as group:
        healthy, hung = group
        with pytest.raises(TransportError, match="timed out") as caught:
            group.call(step).result(WAIT)
        assert isinstance(caught.value, MemberError)
        members = list(group.refresh().result(WAIT))
        assert healthy in members and hung not in members


def report(file=None, *, is_stuck=False, has_timed_out=False, has_returned=False):
    found = (Stack(MEMBER_THREAD, (StackFrame(file, 7, "f", ""),)),) if file else ()
    return hangs.RankReport(found, is_stuck, has_timed_out, has_returned)


def test_a_rank_inside_torch_is_blamed_only_if_no_other_is_stuck():
    timed_out = report(has_timed_out=True, is_stuck=True)
    in_backward = report("/lib/torch/autograd/graph.py", is_stuck=True)
    assert list(hangs.hung_ranks([timed_out, in_backward, report("a.py", is_stuck=True)])) == [2]
    assert list(hangs.hung_ranks([timed_out, in_backward])) == [1]


def test_ranks_that_were_only_slow_or_had_returned_are_named_and_kept():
    ranks = [report("a.py", has_timed_out=True), report("b.py"), report(has_returned=True)]
    assert not hangs.hung_ranks(ranks)
    assert "out: rank 1 was at b.py:7 in f; rank 2 had returned." in str(hangs.late_error(ranks))


def test_a_commit_that_another_rank_has_skipped_is_named_as_such():
    ranks = [report(process_group.__file__), report("a.py", has_timed_out=True)]
    assert "Meanwhile rank 1 timed out" in (text := str(hangs.late_error(ranks)))
    assert "commit()" in text and "Raise the timeout" not in text
