import asyncio
import importlib
import os
import pickle
import threading
from dataclasses import dataclass

import numpy
import psutil
import pytest
import ray
import structlog
from waiting import WAIT, until

import raymesh
from raymesh import CapacityError, ConfigError, MemberError, MemberLostError, Scale
from raymesh._driver.loop import driver_tasks


@dataclass
class Point:
    x: int
    data: bytes = b""


class Worker:
    def __init__(self, label="none"):
        me = raymesh.context()
        self.born = (label, me.rank, me.size)
        self.log = []

    def note(self, entry, _ballast=None):
        self.log.append(entry)

    async def note_async(self, entry, _ballast=None):
        self.log.append(entry)

    def take_log(self):
        log, self.log = self.log, []
        return log

    async def sleep(self):
        try:
            self.log.append("asleep")
            await asyncio.sleep(3600)
        finally:
            self.log.append("woken")


@pytest.fixture(scope="module")
def group(mesh):
    with mesh.spawn(Worker, scale=2, args=("first",), name="pair").result(WAIT) as group:
        yield group


def test_members_know_their_place_in_init(group):
    assert group.call(lambda worker: worker.born).result(WAIT) == [("first", 0, 2), ("first", 1, 2)]

    def facts(_):
        me = raymesh.context()
        return me.rank, me.local_rank, me.generation, me.node_id, me.devices, os.getpid()

    assert group.call(facts).result(WAIT) == [
        (member.rank, member.rank, 0, member.node_id, [], member.pid) for member in group
    ]


def test_a_member_loads_torch_only_when_it_is_used(group):
    def exchange(_):
        import sys

        me = raymesh.context()
        me.send(numpy.ones(100_000), to=1 - me.rank).result()
        return me.recv(1 - me.rank).result().sum(), "torch" in sys.modules

    assert group.call(exchange).result(WAIT) == [(100_000, False)] * 2


def test_context_outside_a_member_says_so():
    with pytest.raises(ConfigError, match="only in a member"):
        raymesh.context()


def test_calls_start_in_order_whatever_their_kind_and_size(group):
    ballast = numpy.zeros(2_000_000)
    calls = [
        group.call((Worker.note, Worker.note_async)[n % 3 == 0], n, None if n % 4 else ballast)
        for n in range(60)
    ]
    for call in calls:
        call.result(WAIT)
    assert group.call(Worker.take_log).result(WAIT) == [list(range(60))] * 2


def test_plain_methods_share_one_thread_that_isnt_the_loops(group):
    async def on_loop(_):
        return threading.get_ident()

    plain = {group[0].call(lambda _: threading.get_ident()).result(WAIT) for _ in range(5)}
    assert len(plain) == 1
    assert group[0].call(on_loop).result(WAIT) not in plain


async def test_cancelling_an_await_cancels_the_call(group):
    call = asyncio.ensure_future(group.call(Worker.sleep))
    while await group.call(lambda worker: worker.log) != [["asleep"]] * 2:
        await asyncio.sleep(0.01)
    call.cancel()
    while await group.call(lambda worker: len(worker.log)) != [2, 2]:
        await asyncio.sleep(0.01)
    assert await group.call(Worker.take_log) == [["asleep", "woken"]] * 2


def test_result_on_the_members_loop_raises(group):
    async def block(_):
        raymesh.context().recv(1, tag="never").result()

    with pytest.raises(MemberError, match="await instead"):
        group[0].call(block).result(WAIT)


def test_the_first_cause_is_raised_and_frees_the_waiting_rank(group):
    def fail_or_wait(_):
        me = raymesh.context()
        if me.rank == 1:
            raise KeyError("boom")
        me.recv(1).result()

    with pytest.raises(MemberError) as caught:
        group.call(fail_or_wait).result(WAIT)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.group, error.rank, type(error.cause)) == ("pair", 1, KeyError)
    assert "fail_or_wait" in str(error)
    assert group.call(lambda _: "free").result(WAIT) == ["free", "free"]


def test_values_that_cant_travel_block_no_later_call(group):
    class Unloadable:
        def __reduce__(self):
            return int, ("not a number",)

    with pytest.raises(ConfigError, match="can't be sent"):
        group.call(Worker.note, threading.Lock())
    with pytest.raises(MemberError, match="not a number"):
        group.call(Worker.note, Unloadable()).result(WAIT)
    with pytest.raises(MemberError, match="lock"):
        group.call(lambda _: threading.Lock()).result(WAIT)
    with pytest.raises(ConfigError, match=r"can't be sent: a Group stays in its driver"):
        group.call(Worker.note, group)
    with pytest.raises(MemberError, match="await it"):
        group.call(lambda _: [raymesh.context().send(None, 0, tag="unread")]).result(WAIT)
    assert group.call(Worker.take_log).result(WAIT) == [[], []]


def test_a_route_for_an_unknown_device_is_refused(group):
    with pytest.raises(ConfigError, match="'gpu' isn't a torch device"):
        group[0].call(lambda _: raymesh.context().route(1, "gpu")).result(WAIT)


def test_a_module_that_the_node_lacks_is_named_with_the_fix(mesh, group, tmp_path, monkeypatch):
    (tmp_path / "only_here.py").write_text("class Mine: pass")
    monkeypatch.syspath_prepend(tmp_path)
    mine = importlib.import_module("only_here").Mine
    for future in (mesh.spawn(mine, scale=1), mesh.run(mine, scale=1), group.call(mine)):
        with pytest.raises(MemberError, match=r"'only_here' on its node.*working_dir"):
            future.result(WAIT)


def test_a_drivers_own_class_arrives_as_itself(group):
    async def swap(_):
        me = raymesh.context()
        await me.send(Point(me.rank, bytes(3_000_000)), to=1 - me.rank)
        return await me.recv(1 - me.rank) == Point(1 - me.rank, bytes(3_000_000))

    assert group.call(swap).result(WAIT) == [True, True]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"to": 2}, "ranks 0 to 1"),
        ({"to": "1"}, "rank or a Member"),
        ({"to": numpy.ones(2)}, "rank or a Member"),
        ({"to": 1, "tag": []}, "tag"),
        ({"to": 1, "transport": "pigeon"}, "no transport 'pigeon'"),
        ({"to": 1, "transport": "nccl"}, "not cpu"),
    ],
)
def test_a_bad_send_names_its_cause(group, options, complaint):
    with pytest.raises(ConfigError, match=complaint):
        group[0].call(lambda _: raymesh.context().send(numpy.ones(3), **options)).result(WAIT)


def test_members_of_other_groups_can_be_called_and_sent_to(mesh, group):
    async def visit(_, host):
        me = raymesh.context()
        await me.send(numpy.arange(100_000), to=host, tag="gift")
        return await host.call(lambda worker: worker.born)

    with mesh.spawn(object, scale=1, name="guest").result(WAIT) as guests:
        assert guests.call(visit, group[1]).result(WAIT) == [("first", 1, 2)]
        guest = guests[0]

        def used_routes():  # A report may fall between a route's opening and its first bytes.
            routes = mesh.status().result(WAIT).routes
            return [each for each in routes if each.source == "guest[0]" and each.bytes_moved]

        (route,) = until(used_routes)
        assert (route.target, route.transport, route.bytes_moved) == ("pair[1]", "shm", 800_000)

    def collect(_):
        return raymesh.context().recv(guest, tag="gift")

    assert group[1].call(collect).result(WAIT)[-1] == 99_999  # It outlives its sender.
    with pytest.raises(MemberLostError, match="guest"):
        group[1].call(collect).result(WAIT)
    with pytest.raises(raymesh.RaymeshError, match="closed"):
        guests.call(id).result(WAIT)


def test_rendezvous_gives_every_rank_the_same_free_ports(group):
    def bind(_):
        import socket

        me = raymesh.context()
        with me.rendezvous() as addresses, socket.create_server(addresses[me.rank]):
            return addresses

    first, second = (group.call(bind).result(WAIT) for _ in range(2))
    assert first[0] == first[1]
    assert len({port for _, port in first[0] + second[0]}) == 4


def test_thousands_of_pending_calls_block_no_control_message(mesh, group):
    async def wait_for(_, tag):
        return await raymesh.context().recv(0, tag=tag)

    async def answer(_):
        for tag in range(5000):
            await raymesh.context().send(tag, to=1, tag=tag)

    pending = [group[1].call(wait_for, tag) for tag in range(5000)]
    assert group.call(lambda _: "responsive").result(WAIT) == ["responsive"] * 2
    assert mesh.status().result(WAIT).groups[0].name == "pair"
    group[0].call(answer).result(WAIT)
    assert [call.result(WAIT) for call in pending] == list(range(5000))


def test_status_lists_the_mesh(mesh, group):
    status = mesh.status().result(WAIT)
    assert [node.state for node in status.nodes] == ["alive"]
    assert [(member.rank, member.pid) for member in status.members] == [
        (member.rank, member.pid) for member in group
    ]
    assert [(lease.group, lease.reserved) for lease in status.leases] == [("pair", 2)]
    assert any(
        (each.subject, each.action) == ("pair", "start") and each.reason
        for each in status.decisions
    )
    for pid in (status.coordinator_pid, status.nodes[0].agent_pid):
        libraries = [region.path for region in psutil.Process(pid).memory_maps()]
        assert not [path for path in libraries if "torch" in path or "lightgbm" in path]


def test_a_size_that_cant_be_had_is_logged_at_once_and_times_out(mesh, request):
    request.addfinalizer(structlog.reset_defaults)
    with structlog.testing.capture_logs() as events:
        spawning = mesh.spawn(Worker, scale=Scale(6, timeout=2), name="big")
        event = until(lambda: next((e for e in events if e["log_level"] == "warning"), None))
    assert event["reason"] == "6 members need 6 CPUs; 4 exist"
    assert (event["mesh"], event["group"]) == (mesh.name, "big")
    with pytest.raises(CapacityError, match="6 members need 6 CPUs; 4 exist"):
        spawning.result(WAIT)
    assert "big" not in [lease.group for lease in mesh.status().result(WAIT).leases]


def test_a_failed_or_cancelled_spawn_leaves_nothing(mesh, group):
    class Broken:
        def __init__(self):
            raise OSError("no data")

    with pytest.raises(MemberError, match="no data"):
        mesh.spawn(Broken, scale=1).result(WAIT)
    with pytest.raises(ConfigError, match="already has a group named 'pair'"):
        mesh.spawn(Worker, scale=1, name="pair").result(WAIT)
    with pytest.raises(ConfigError, match=r"runtime_env|env_vars"):
        mesh.spawn(Worker, scale=1, runtime_env={"env_vars": {"A": 1}}).result(WAIT)
    spawning = mesh.spawn(Worker, scale=2)
    until(lambda: len(mesh.status().result(WAIT).leases) == 2)
    assert spawning.cancel()
    until(lambda: ray.available_resources().get("CPU") == 2)
    until(lambda: len(mesh.status().result(WAIT).leases) == 1)


async def test_a_second_mesh_in_async_code_leaves_the_first_alone(mesh, group):
    async with raymesh.start() as second:
        scale = Scale(1, cpus=0)
        workers = await second.spawn(Worker, scale=scale, runtime_env={"env_vars": {"A": "b"}})
        assert await workers.call(lambda _: os.environ["A"]) == ["b"]
        status = await second.status()
        sleeping = workers.call(Worker.sleep)
    second.close()
    with pytest.raises(raymesh.RaymeshError, match="closed"):
        await sleeping
    for pid in (workers[0].pid, status.coordinator_pid, status.nodes[0].agent_pid):
        until(lambda pid=pid: not psutil.pid_exists(pid))
    assert await group.call(lambda _: 1) == [1, 1]


def test_closing_a_group_or_a_mesh_ends_its_tasks(mesh):
    def count_tasks():
        return len(asyncio.all_tasks(driver_tasks().loop))

    before = count_tasks()
    with raymesh.start() as second:
        second.status().result(WAIT)
        idle = count_tasks()
        with second.spawn(Worker, scale=Scale(1, cpus=0)).result(WAIT):
            assert count_tasks() > before
        until(lambda: count_tasks() <= idle)
        unplaceable = second.spawn(Worker, scale=Scale(1, cpus=1000))
    with pytest.raises(raymesh.RaymeshError, match="closed"):
        unplaceable.result(0)
    until(lambda: count_tasks() <= before)


@pytest.mark.parametrize("scale", [0, (3, 2), "2", (1, 2, 3), 1.5])
def test_a_bad_scale_is_refused(mesh, scale):
    with pytest.raises(ConfigError):
        mesh.spawn(Worker, scale=scale)
