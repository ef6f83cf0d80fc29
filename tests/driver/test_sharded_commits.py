"""Sharded commits in `mesh.run`. The pieces are arrays, so that few members import torch."""

import asyncio
import os
import signal
import threading
import time

import numpy
import pytest
import ray
from waiting import WAIT, until

import raymesh
from raymesh import ConfigError, MemberError, MemberLostError, Scale, Slice

ROWS = 600


def whole_at(step):
    return numpy.arange(ROWS * 500.0).reshape(ROWS, 500) + step


def state_at(step):
    me = raymesh.context()
    top, bottom = (ROWS * each // me.size for each in (me.rank, me.rank + 1))
    return {"w": Slice(whole_at(step)[top:bottom], (top, 0), (ROWS, 500)), "step": step}


def restored_step():
    """`None` if nothing was committed."""
    into = state_at(-1)
    state = raymesh.context().restore(into=into)
    assert (into["w"].tensor == state_at(state["step"] if state else -1)["w"].tensor).all()
    return state and state["step"]


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def hold_orders(kind, until_it_holds):
    """Delays what the driver has this member do."""
    service = raymesh.context()._state.attempt.commits._service
    carry_out = service.carry_out

    async def later(order):
        while type(order).__name__ == kind and not until_it_holds():
            await asyncio.sleep(0.01)
        return await carry_out(order)

    service.carry_out = later


def test_a_commit_without_wait_is_a_snapshot_that_becomes_safe_later(mesh, tmp_path):
    safe, statuses = [], []

    def train():
        me = raymesh.context()
        assert restored_step() is None
        hold_orders("CopyPart", (tmp_path / "returned").exists)
        me.commit(state := state_at(1), 1, wait=False)
        state["w"].tensor[:] = 0
        assert not me.resize_pending()
        (tmp_path / "returned").touch()
        assert restored_step() == 1 and (me.restore()["w"] == whole_at(1)).all()

        for wrong, problem in [
            (None, r"rank 0 has a tensor|no rank holds the region \[300:600"),
            (state_at(2) | {"lock": threading.Lock()}, "on rank 1, .* can't be pickled"),
            ({"w": Slice(whole_at(0), (1, 0), (ROWS, 500))}, r"on rank 1, the Slice at value\['w"),
        ]:
            with pytest.raises(ConfigError, match=problem):
                me.commit(wrong if me.rank else state_at(2), wait=False)
        with pytest.raises(ConfigError, match=r"on rank 0, .* can't be pickled"):
            me.commit(state_at(2) if me.rank else threading.Lock())
        assert restored_step() == 1

        large = {"w": whole_at(2), "step": 2}
        me.commit(None if me.rank else large, 2, wait=False)
        large["w"][:] = 0
        assert restored_step() == 2
        me.commit({"stage": Slice(numpy.ones(2), (0,), (2,))} if me.rank else {"step": 3}, 3)
        assert me.restore()["stage"].tolist() == [1, 1]
        me.commit(state_at(4), 4, wait=False)

    def on_commit(step):
        assert (tmp_path / "returned").exists()
        safe.append(step)
        statuses.append(mesh.status().result(WAIT))

    mesh.run(train, scale=2, on_commit=on_commit).result(WAIT)
    assert safe == [status.groups[0].commit.number for status in statuses] == [1, 2, 3, 4]
    assert all(0 <= status.groups[0].commit.age < WAIT for status in statuses)


def test_each_death_goes_back_to_the_last_safe_commit_until_both_copies_go(mesh, caplog):
    safe = []

    def train():
        me = raymesh.context()
        commits = me._state.attempt.commits
        step = restored_step()
        assert step == [None, 1, 1][me.generation]
        if me.generation == 0:
            me.commit(state_at(1), 1)
            if me.rank == 0:  # The other rank has its snapshot of the next one.
                commits._service.take = die
        elif me.generation == 1:  # Once the copies are made up: both have their snapshots.
            store = me._client.publishing.state.store
            kept = commits._service._memory.kept
            until(lambda: sum(each.version == kept for each in store.of_key("")) == 2)
            if me.rank == 0:
                hold_orders("CopyPart", die)
        elif me.generation == 2:
            me.resize_pending()
            die()
        me.commit(state_at(2), 2, wait=False)

    with pytest.raises(
        MemberLostError, match=r"commit 1 can't be restored: every copy.*checkpoint_d"
    ):
        mesh.run(train, scale=2, on_commit=safe.append).result(WAIT)
    assert safe == [1] and "never retrieved" not in caplog.text


def test_many_leave_at_once_and_a_yes_is_binding(mesh):
    rivals = []

    def train():
        me = raymesh.context()
        if me.generation:
            with me.rendezvous():  # The leavers' loss isn't this generation's.
                return me.size, restored_step()
        me.commit(state_at(1), "started")
        while not me.resize_pending():
            time.sleep(0.02)
        assert me.resize_pending()
        me.commit(state_at(2), "leaving", wait=False)
        raise AssertionError("the commit didn't resize")

    def on_commit(stage):
        if stage == "started":
            rivals.append(mesh.spawn(object, scale=Scale(1, cpus=3, priority=1)))

    scale = Scale(1, 4, resize_interval=0.1)
    assert mesh.run(train, scale=scale, max_failures=0, on_commit=on_commit).result(WAIT) == [
        (1, 2)
    ]
    rivals[0].result(WAIT).close()


def test_members_that_are_taken_by_force_have_handed_their_parts_over(mesh):
    rivals = []

    def train():
        me = raymesh.context()
        if me.generation == 0:
            assert me.size == 4
            me.commit(state_at(1))
            me.recv((me.rank + 1) % me.size).result()
        return me.size, restored_step()

    def on_commit(_):
        rivals.append(mesh.spawn(object, scale=Scale(1, cpus=3, priority=1)))

    until(lambda: ray.available_resources().get("CPU") == 4)
    scale = Scale(1, 4, resize_interval=0.1, grace=3)
    assert mesh.run(train, scale=scale, max_failures=0, on_commit=on_commit).result(WAIT) == [
        (1, 1)
    ]
    rivals[0].result(WAIT).close()


def test_survivors_that_are_all_stuck_are_replaced_without_losing_the_commit(mesh):
    def train():
        me = raymesh.context()
        if me.generation == 0:
            me.commit(state_at(1))
            me.resize_pending()
            die() if me.rank == 0 else time.sleep(3600)
        return restored_step()

    assert mesh.run(train, scale=Scale(3, stuck_timeout=0.3)).result(WAIT) == [1, 1, 1]


def test_ranks_that_ask_at_other_steps_get_an_error(mesh):
    def train():
        me = raymesh.context()
        me.resize_pending() if me.rank else me.commit(0)

    with pytest.raises(ConfigError, match=r"0 called commit\(\); rank 1 called resize_pending"):
        mesh.run(train, scale=2).result(WAIT)


def test_a_directory_that_isnt_shared_refuses_the_first_sharded_commit(mesh, tmp_path, monkeypatch):
    def train():
        raymesh.context().commit("unsharded")
        raymesh.context().commit(state_at(1), wait=False)

    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match=r"all nodes share, and on this node"):
        mesh.run(train, scale=2, checkpoint_dir="/proc/self/cwd").result(WAIT)
    assert [path.name for path in tmp_path.glob("commit-*")] == ["commit-000000000001.ckpt"]


def test_the_disk_lags_behind_and_serves_when_both_copies_go(mesh, tmp_path, caplog):
    saved = tmp_path / "saved"

    def train():
        me = raymesh.context()
        if me.generation:
            assert restored_step() == 1
            me.commit(state_at(5), wait=False)
            me.commit(state_at(6), wait=False)
            raise ZeroDivisionError
        me.commit(state_at(1))
        until((saved / "commit-000000000001.ckpt" / "index").exists)
        hold_orders("WritePart", lambda: False)
        for step in (2, 3, 4):
            me.commit(state_at(step))
        me.resize_pending()
        die()

    with pytest.raises(MemberError, match="ZeroDivisionError"):
        mesh.run(train, scale=2, checkpoint_dir=saved).result(WAIT)
    assert "lost_commit=4 to_commit=1 commits_back=3" in caplog.text
    assert "its group shrank" not in caplog.text
    older, newest = sorted(saved.glob("commit-*"))
    assert newest.name == "commit-000000000006.ckpt"

    part = newest / "__1_0.distcp"
    part.write_bytes(part.read_bytes().replace(numpy.float64(200_000).tobytes(), bytes(8)))
    expected = int(older.stem.removeprefix("commit-"))
    assert mesh.run(restored_step, scale=1, checkpoint_dir=saved).result(WAIT) == [expected]
    assert "a checksum in __1_0.distcp is wrong" in caplog.text
