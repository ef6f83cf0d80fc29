import concurrent.futures
import ctypes
import gc
import os
import signal
import socket
import sys
import threading
import time

import psutil
import pytest
import ray
from waiting import WAIT, until

import raymesh
from raymesh import ConfigError, MemberError, MemberLostError, Scale


class Keeper:
    def __init__(self):
        self.token = os.urandom(8)


def tokens(group):
    return group.call(lambda keeper: keeper.token).result(WAIT)


def meet(_):
    with raymesh.context().rendezvous():
        pass


def refreshed_to(size, group):
    while len(group := group.refresh().result(WAIT)) != size:
        time.sleep(0.05)
    return group


def counting(steps, pause=0.0):
    me = raymesh.context()
    done = me.restore() or []
    while len(done) < steps:
        time.sleep(pause)
        done.append((len(done), me.size))
        me.commit(done, {"step": len(done), "size": me.size, "pid": os.getpid()})
    return done


@pytest.fixture(autouse=True)
def nothing_left(mesh):
    yield
    until(lambda: not mesh.status().result(WAIT).leases)
    until(lambda: {g["state"] for g in ray.util.placement_group_table().values()} <= {"REMOVED"})
    until(lambda: ray.available_resources().get("CPU") == 4)


def test_refresh_replaces_the_lost_and_the_stuck(mesh):
    def leave_mail(_):
        me = raymesh.context()
        me.send("old", to=2).result()

    with mesh.spawn(Keeper, scale=Scale(3, stuck_timeout=1)).result(WAIT) as group:
        assert group.refresh().result(WAIT) is group
        group.call(meet).result(WAIT)
        before, survivor = tokens(group), group[2]
        group[2].call(leave_mail).result(WAIT)
        stuck = group[1].call(lambda _: time.sleep(3600))
        waiting = survivor.call(lambda _: raymesh.context().recv(0).result())
        os.kill(group[0].pid, signal.SIGKILL)
        with pytest.raises(MemberLostError) as caught:
            waiting.result(WAIT)
        assert (caught.value.group, caught.value.rank) == (group.name, 0)

        successor = group.refresh().result(WAIT)
        after = tokens(successor)
        assert successor.generation > group.generation
        assert after[0] == before[2] and not set(after[1:]) & set(before)
        assert survivor == successor[0]
        with pytest.raises(MemberLostError, match="stuck"):
            stuck.result(WAIT)
        with pytest.raises(raymesh.RaymeshError, match="replaced"):
            tokens(group)

        def mail_to_self(_):
            me = raymesh.context()
            me.send("new", to=me.rank).result()
            return me.recv(me.rank).result()

        assert survivor.call(mail_to_self).result(WAIT) == "new"


def test_a_broken_link_mends_without_a_refresh_and_a_joiner_cant_meet_in_init(mesh):
    class Pair:
        def __init__(self):
            with raymesh.context().rendezvous():
                pass

        async def swap(self):
            me = raymesh.context()
            await me.send(me.rank, to=1 - me.rank)
            return await me.recv(1 - me.rank)

        async def cut(self):
            for peer in raymesh.context()._endpoint._peers.values():
                for link in peer._links:
                    link._socket.shutdown(socket.SHUT_RDWR)

    with mesh.spawn(Pair, scale=2).result(WAIT) as group:
        assert group.call(Pair.swap).result(WAIT) == [1, 0]
        group[0].call(Pair.cut).result(WAIT)
        assert group.call(Pair.swap).result(WAIT) == [1, 0]
        assert group.refresh().result(WAIT) is group
        os.kill(group[1].pid, signal.SIGKILL)
        with pytest.raises(ConfigError, match="can't do it in __init__"):
            group.refresh().result(WAIT)


def test_a_group_grows_into_what_another_actor_frees(mesh):
    @ray.remote(num_cpus=2)
    class Stranger:
        pass

    stranger = Stranger.remote()
    ray.get(stranger.__ray_ready__.remote())
    with mesh.spawn(Keeper, scale=Scale(1, 3, resize_interval=0.2)).result(WAIT) as group:
        group = refreshed_to(2, group)  # A start waits only seconds for Ray to place its extras.
        before = tokens(group)
        until(lambda: "PENDING" in {g["state"] for g in ray.util.placement_group_table().values()})
        ray.kill(stranger)
        assert tokens(refreshed_to(3, group))[:2] == before


def test_a_group_starts_with_what_another_actor_has_only_just_freed(mesh):
    @ray.remote(num_cpus=2)
    class Other:
        pass

    other = Other.remote()
    ray.get(other.__ray_ready__.remote())
    until(lambda: ray.available_resources().get("CPU") == 2)
    with mesh.spawn(Keeper, scale=Scale(1, 4)).result(WAIT) as group:
        assert len(group) == 2
    ray.kill(other)
    until(lambda: ray.available_resources().get("CPU") == 4)
    with mesh.spawn(Keeper, scale=Scale(1, 4)).result(WAIT) as group:
        assert len(group) == 4


def test_priority_takes_extras_at_a_safe_point_or_by_force_but_never_a_minimum(mesh):
    elastic = Scale(2, 4, resize_interval=0.2, grace=3600)
    with mesh.spawn(Keeper, scale=elastic).result(WAIT) as low:
        before = tokens(low)
        assert len(before) == 4
        spawning = mesh.spawn(Keeper, scale=Scale(2, priority=1, grace=0.5))
        until(lambda: any(d.action == "shrink" for d in mesh.status().result(WAIT).decisions))
        assert tokens(low) == before and not spawning.done()
        low = refreshed_to(2, low)
        assert tokens(low) == before[:2]
        with spawning.result(WAIT), pytest.raises(raymesh.CapacityError, match="others hold"):
            mesh.spawn(Keeper, scale=Scale(1, priority=9, timeout=1)).result(WAIT)
    with mesh.spawn(Keeper, scale=Scale(1, 2, cpus=2, grace=0.5)).result(WAIT) as careless:
        mesh.spawn(Keeper, scale=Scale(1, cpus=2, priority=1)).result(WAIT).close()
        with pytest.raises(MemberLostError, match="took its resources"):
            tokens(careless)


def test_two_minimums_dont_deadlock_on_halves(mesh):
    spawns = {name: mesh.spawn(Keeper, scale=Scale(2, cpus=1.5), name=name) for name in "ab"}
    # Ray may deliver the two requests in either order. The status lists the older first.
    leases = until(lambda: len(found := mesh.status().result(WAIT).leases) == 2 and found)
    first, second = (spawns[lease.group] for lease in leases)
    with first.result(WAIT):
        assert not second.done()
    with second.result(WAIT) as group:
        assert len(group) == 2


def test_capacity_that_isnt_adopted_is_given_back(mesh):
    blocker = mesh.spawn(Keeper, scale=Scale(1, cpus=2)).result(WAIT)
    scale = Scale(1, 2, cpus=2, resize_interval=0.1, grace=0.5)
    with mesh.spawn(Keeper, scale=scale, name="lazy").result(WAIT) as lazy:
        blocker.close()
        until(lambda: any(d.action == "give back" for d in mesh.status().result(WAIT).decisions))
        until(lambda: ray.available_resources().get("CPU") == 2)
        assert len(tokens(lazy)) == 1
        assert len(refreshed_to(2, lazy)) == 2


def test_a_planned_resize_loses_no_step_and_no_process(mesh):
    blocker = mesh.spawn(Keeper, scale=Scale(1, cpus=2)).result(WAIT)
    commits = []

    def train():
        me = raymesh.context()
        steps = me.restore() or 0
        while True:
            steps += 1
            me.commit(steps, (steps, me.size, os.getpid()))
            assert me.restore() == steps
            if me.size == 2:
                return steps

    def on_commit(metrics):
        commits.append(metrics)
        blocker.close()

    scale = Scale(1, 2, cpus=2, resize_interval=0.2)
    results = mesh.run(train, scale=scale, max_failures=0, on_commit=on_commit).result(WAIT)
    assert results == [len(commits)] * 2
    assert [step for step, _, _ in commits] == list(range(1, len(commits) + 1))
    assert [commits[0][1], commits[-1][1]] == [1, 2]
    assert len({pid for _, _, pid in commits}) == 1


def test_a_joiner_starts_before_its_resize_is_due_and_gives_way_without_a_safe_point(mesh):
    blocker = mesh.spawn(Keeper, scale=Scale(1, cpus=2)).result(WAIT)
    scale = Scale(1, 2, cpus=2, resize_interval=3600, grace=3600)
    with mesh.spawn(Keeper, scale=scale).result(WAIT) as group:
        blocker.close()
        (joiner,) = until(
            lambda: [m for m in mesh.status().result(WAIT).members if m.state == "joining"]
        )
        assert group.refresh().result(WAIT) is group
        with mesh.spawn(Keeper, scale=Scale(1, cpus=2)).result(WAIT):
            until(lambda: not psutil.pid_exists(joiner.pid))
            assert group.refresh().result(WAIT) is group


def test_a_run_goes_on_while_a_joiner_imports_its_modules(mesh, tmp_path):
    blocker = mesh.spawn(Keeper, scale=Scale(1, cpus=2)).result(WAIT)
    gate, importing = tmp_path / "gate", tmp_path / "importing"
    steps_meanwhile = []

    def slow_import(driver):
        while gate.exists() and os.getpid() != driver:
            importing.touch()
            time.sleep(0.05)

    class Module:
        def __reduce__(self):
            return slow_import, (os.getpid(),)

    def train(_module=Module()):  # noqa: B008
        me = raymesh.context()
        while me.size == 1:
            me.commit(None)
            time.sleep(0.01)
        return gc.isenabled() and gc.get_threshold()[0] > 0

    def on_commit(_):
        if not importing.exists():
            gate.touch()
            blocker.close()
        else:
            steps_meanwhile.append(gate.exists())
            if len(steps_meanwhile) == 50:
                gate.unlink()

    scale = Scale(1, 2, cpus=2, resize_interval=0)
    assert mesh.run(train, scale=scale, on_commit=on_commit).result(WAIT) == [True, True]
    assert all(steps_meanwhile[:50])


def test_a_collectives_error_after_a_loss_counts_as_that_loss(mesh):
    def train():
        import torch
        import torch.distributed as dist

        me = raymesh.context()
        me.init_process_group()
        assert (os.environ["RANK"], os.environ["WORLD_SIZE"]) == (str(me.rank), "3")
        sums, pids = me.restore() or ([], [None] * 3)
        if not sums:
            dist.all_gather_object(pids, os.getpid())
        while len(sums) < 6:
            if (me.generation, me.rank, len(sums)) == (0, 0, 3):
                os.kill(os.getpid(), signal.SIGKILL)
            total = torch.tensor(len(sums))
            dist.all_reduce(total)
            sums.append(total.item())
            me.commit((sums, pids))
        return sums, os.getpid() in pids

    results = mesh.run(train, scale=Scale(3, stuck_timeout=30), max_failures=1).result(WAIT)
    assert results == [([0, 3, 6, 9, 12, 15], survived) for survived in (True, True, False)]


def test_failures_since_the_last_commit_are_limited(mesh):
    with pytest.raises(MemberLostError) as caught:
        mesh.run(lambda: os._exit(1), scale=1, max_failures=1).result(WAIT)
    assert "max_failures is 1" in caught.value.__notes__[0]


def test_an_exception_ends_the_run_and_frees_the_other_ranks(mesh):
    pids = []

    def train():
        me = raymesh.context()
        me.commit(None, os.getpid())
        if me.rank == 1:
            raise ZeroDivisionError("bad batch")
        time.sleep(3600)

    with pytest.raises(MemberError, match="bad batch") as caught:
        mesh.run(train, scale=2, on_commit=pids.append).result(WAIT)
    assert caught.value.rank == 1
    until(lambda: not psutil.pid_exists(pids[0]))


def test_ranks_that_commit_unevenly_get_an_error(mesh):
    def train():
        if raymesh.context().rank == 0:
            raymesh.context().commit(1)

    with pytest.raises(ConfigError, match=r"rank 1 .* has returned.* never call commit\(\)"):
        mesh.run(train, scale=2).result(WAIT)


def test_a_checkpoint_dir_resumes_and_has_one_writer(mesh, tmp_path):
    third = threading.Event()

    def stop_at_three(metrics):
        if metrics["step"] == 3:
            with pytest.raises(ConfigError, match="another run"):
                mesh.run(counting, scale=1, args=(5,), checkpoint_dir=tmp_path)
            third.set()
            raise InterruptedError

    with pytest.raises(InterruptedError):
        options = {"args": (5,), "checkpoint_dir": tmp_path}
        mesh.run(counting, scale=1, on_commit=stop_at_three, **options).result(WAIT)
    assert third.is_set()
    done = mesh.run(counting, scale=2, **options).result(WAIT)[0]
    assert done == [(0, 1), (1, 1), (2, 1), (3, 2), (4, 2)]


def test_refresh_spares_a_busy_member_unless_it_may_be_waiting_on_the_others(mesh, tmp_path):
    def work(_, outsider):
        me = raymesh.context()
        (tmp_path / "working").touch()
        while not (tmp_path / "finish").exists():
            time.sleep(0.02)
        with pytest.raises(MemberLostError):  # Rank 0 is somebody else by now.
            me.send("astray", to=0).result()
        me.send("trajectory", to=outsider).result()
        return me.rank

    scale = Scale(2, stuck_timeout=0.5)
    spawning = mesh.spawn(object, scale=1)
    with mesh.spawn(Keeper, scale=scale).result(WAIT) as group, spawning.result(WAIT) as learners:
        busy = group[1]
        working = busy.call(work, learners[0])
        until((tmp_path / "working").exists)
        os.kill(group[0].pid, signal.SIGKILL)
        group = group.refresh().result(WAIT)
        assert group[0] == busy and not working.done()
        (tmp_path / "finish").touch()
        assert working.result(WAIT) == 0
        assert learners.call(lambda _: raymesh.context().recv(busy)).result(WAIT) == ["trajectory"]

        group.call(meet).result(WAIT)
        (tmp_path / "working").unlink()
        stuck = busy.call(lambda _: ((tmp_path / "working").touch(), ctypes.PyDLL(None).sleep(999)))
        until((tmp_path / "working").exists)
        os.kill(group[1].pid, signal.SIGKILL)
        assert busy not in list(group.refresh().result(WAIT))
        with pytest.raises(MemberLostError, match="stuck"):
            stuck.result(WAIT)


def test_a_survivor_with_another_rank_loads_its_new_rows(mesh, tmp_path):
    def train():
        import torch
        import torch.distributed.checkpoint as dcp
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import init_device_mesh

        me = raymesh.context()
        assert not torch.distributed.is_initialized() and "RANK" not in os.environ
        me.init_process_group()
        model = torch.nn.Linear(1, 4, bias=False)
        model.weight.data[:, 0] = torch.arange(4.0) * (me.generation == 0)
        devices = init_device_mesh("cpu", (me.size,))
        fully_shard(model, mesh=devices)

        def own_rows_on_a_thread():  # torch's caches are per thread.
            return (model.weight.detach() + 0).device_mesh.get_coordinate()[0]

        pool = vars(me).setdefault("pool", concurrent.futures.ThreadPoolExecutor(1))
        assert pool.submit(own_rows_on_a_thread).result() == me.rank
        if me.generation == 0:
            dcp.save(model.state_dict(), checkpoint_id=tmp_path)
            torch.distributed.barrier()
            if me.rank == 0:
                os._exit(1)
            me.commit(0)
        dcp.load(model.state_dict(), checkpoint_id=tmp_path)
        return model.weight.detach()

    shards = mesh.run(train, scale=2).result(WAIT)
    assert [shard.to_local().flatten().tolist() for shard in shards] == [[0, 1], [2, 3]]


def test_nothing_waits_for_a_rank_that_has_returned(mesh):
    def train():
        me = raymesh.context()
        if me.rank == 0:
            return me.send("last words", to=1).result()
        heard = me.recv(0).result()
        with pytest.raises(ConfigError, match=r"rank 0 .* has returned"):
            me.recv(0).result()
        with pytest.raises(ConfigError, match=r"rank 0 .* has returned"), me.rendezvous():
            pass
        return heard

    assert mesh.run(train, scale=2).result(WAIT) == [None, "last words"]


def test_an_exit_in_on_commit_ends_only_its_run(mesh):
    with pytest.raises(SystemExit):
        mesh.run(counting, scale=1, args=(1,), on_commit=sys.exit).result(WAIT)


def test_arguments_are_never_unpickled_in_the_driver(mesh):
    class OnlyInMembers:
        def __reduce__(self):
            return lambda driver: 1 / (os.getpid() - driver), (os.getpid(),)

    def train(_argument):
        if raymesh.context().generation == 0:
            time.sleep(1.1)  # The job is shipped anew after a second.
            os._exit(1)
        return "done"

    assert mesh.run(train, scale=1, args=(OnlyInMembers(),)).result(WAIT) == ["done"]


@pytest.mark.parametrize(
    "options",
    [
        {"labels": {"gpu": "A100,H100"}},
        {"labels": {"no spaces": "a"}},
        {"resources": {"bundle": 1}},
        {"resources": {1: 1}},
        {"resources": {"": 1}},
        {"cpus": 1e300},
        {"min": 10**9},
    ],
)
def test_a_scale_that_ray_refuses_ends_only_its_own_group(mesh, options):
    with pytest.raises(ConfigError):
        mesh.spawn(object, scale=Scale(**{"min": 1, **options})).result(WAIT)
    assert mesh.status().result(WAIT).leases == ()


def test_the_coordinator_loads_nothing_of_a_scale_and_takes_any_maximum(mesh):
    class Labels(dict):
        def __reduce__(self):
            return os._exit, (1,)

    scale = Scale(1, sys.maxsize, cpus=4, labels=Labels({"zone": "!a"}), priority=10**30)
    with mesh.spawn(object, scale=scale).result(WAIT) as group:
        assert len(group) == 1


def test_spawns_cancelled_at_any_moment_leave_no_lease(mesh):
    for number in range(40):
        spawning = mesh.spawn(Keeper, scale=Scale(1, 2), name=f"cancelled-{number}")
        time.sleep(number**2 / 20_000)
        if not spawning.cancel():
            spawning.result().close()
    until(lambda: not any("cancelled" in each.group for each in mesh.status().result(WAIT).leases))


def test_a_run_goes_on_after_a_connection_of_its_process_group_broke(mesh):
    def train():
        import torch

        def connections():
            return {each.fd for each in psutil.Process().net_connections("tcp") if each.raddr}

        me = raymesh.context()
        me.init_process_group(timeout=WAIT)
        before = connections()
        pair = torch.distributed.new_group([0, 1])
        if (me.generation, me.rank) == (0, 0):
            for descriptor in connections() - before:
                with socket.socket(fileno=os.dup(descriptor)) as own:
                    own.shutdown(socket.SHUT_RDWR)
        torch.distributed.all_reduce(total := torch.ones(1), group=pair)
        return me.generation, total.item()

    assert mesh.run(train, scale=2).result(WAIT) == [(1, 2)] * 2


def test_a_refresh_after_a_cancelled_one_gives_the_generation_that_it_began(mesh, tmp_path):
    def enter_slowly(_):
        group = raymesh.context()._state.process_group
        enter = group.enter_generation

        def once_allowed():
            (tmp_path / "entering").touch()
            while not (tmp_path / "allowed").exists():
                time.sleep(0.01)
            enter()

        group.enter_generation = once_allowed

    with mesh.spawn(Keeper, scale=Scale(2)).result(WAIT) as group:
        group[0].call(enter_slowly).result(WAIT)
        os.kill(group[1].pid, signal.SIGKILL)
        until(lambda: "lost" in repr(group))
        first = group.refresh()
        until((tmp_path / "entering").exists)
        assert first.cancel()
        second = group.refresh()
        with pytest.raises(TimeoutError):
            second.result(0.3)
        (tmp_path / "allowed").touch()
        successor = second.result(WAIT)
        assert successor.generation == group.generation + 1 and len(tokens(successor)) == 2


def test_a_member_that_fails_to_enter_a_generation_is_replaced(mesh, caplog):
    def break_entering(_):
        raymesh.context()._state.process_group.enter_generation = lambda: 1 / 0

    with mesh.spawn(Keeper, scale=Scale(2)).result(WAIT) as group:
        before = tokens(group)
        group[0].call(break_entering).result(WAIT)
        os.kill(group[1].pid, signal.SIGKILL)
        until(lambda: "lost" in repr(group))
        after = tokens(group.refresh().result(WAIT))
        assert len(after) == 2 and not set(after) & set(before)
        assert "division by zero" in caplog.text


def test_a_fault_in_following_the_coordinator_fails_what_waits(mesh, monkeypatch):
    with raymesh.start() as own:
        monkeypatch.setattr(own._session, "_act_on", lambda _event: 1 / 0)
        with pytest.raises(raymesh.RaymeshError, match="division by zero"):
            own.spawn(Keeper, scale=Scale(1)).result(WAIT)
