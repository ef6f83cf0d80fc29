"""What user code may do in a member or a driver without wedging it: exit, fork, block, signal."""

import asyncio
import contextlib
import ctypes
import inspect
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time

import numpy
import psutil
import pytest
import ray
from waiting import WAIT, is_gone, until

import raymesh
from raymesh import ConfigError, MemberError, MemberLostError, TransportError


class Engine:
    def __init__(self):
        self.loop, self.signals = asyncio.get_event_loop(), []
        self.answer = self.loop.run_until_complete(asyncio.sleep(0, 42))
        self.handler = lambda number, _frame: self.signals.append(number)
        signal.signal(signal.SIGUSR1, self.handler)
        signal.signal(signal.SIGALRM, self.give_up)

    def give_up(self, *_):
        raise TimeoutError("too slow")

    def tokens(self):
        yield 1


@pytest.fixture(scope="module")
def group(mesh):
    with mesh.spawn(Engine, scale=2).result(WAIT) as group:
        yield group


def reset_connections(_, pids):
    """Resets every TCP connection between this process and those."""
    theirs = {
        (c.raddr, c.laddr) for pid in pids for c in psutil.Process(pid).net_connections("tcp")
    }
    found = [c for c in psutil.Process().net_connections("tcp") if (c.laddr, c.raddr) in theirs]
    for connection in found:
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(connection.fd)) as own:
            own.shutdown(socket.SHUT_RDWR)
    return len(found)


def assert_usable(group):
    async def swap(_):
        me = raymesh.context()
        await me.send(numpy.ones(1_000_000), to=1 - me.rank)
        return (await me.recv(1 - me.rank)).sum()

    assert group.call(swap).result(WAIT) == [1_000_000] * 2
    assert group.call(lambda engine: engine.answer).result(WAIT) == [42, 42]


def test_a_constructor_gets_an_event_loop_and_installs_signal_handlers(group):
    def spin(_):
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        try:
            while True:
                pass
        except TimeoutError as error:
            return str(error)

    member = group[0]
    assert member.call(lambda own: signal.getsignal(signal.SIGUSR1) is own.handler).result(WAIT)
    os.kill(member.pid, signal.SIGUSR1)
    assert until(lambda: member.call(lambda own: own.signals).result(WAIT)) == [signal.SIGUSR1]
    assert member.call(spin).result(WAIT) == "too slow"
    with pytest.raises(MemberError, match="install signal handlers in __init__"):
        member.call(lambda _: signal.signal(signal.SIGUSR2, print)).result(WAIT)


def test_the_constructor_of_an_async_class_gets_the_members_loop(mesh):
    class Server:
        def __init__(self):
            self.task = asyncio.get_event_loop().create_task(asyncio.sleep(0, "served"))

        async def outcome(self):
            return await self.task

    with mesh.spawn(Server, scale=1).result(WAIT) as servers:
        assert servers.call(Server.outcome).result(WAIT) == ["served"]


def test_generators_are_refused(mesh, group):
    async def stream(_):
        yield 1

    for attempt in (
        lambda: group.call(Engine.tokens),
        lambda: group[0].call(stream),
        lambda: group.call(lambda engine: engine.tokens()),
        lambda: group.call(lambda engine: stream(engine)),
        lambda: mesh.run(Engine.tokens, scale=1),
        lambda: mesh.run(print, scale=1, on_commit=Engine.tokens),
    ):
        with pytest.raises(ConfigError, match=r"is a generator.*Return a list"):
            attempt().result(WAIT)


def test_arguments_and_results_keep_their_tensors_and_references(group):
    import torch

    def reply(_, tensors, reference):
        flat = torch.rand(400_000)
        return tensors, [flat, flat[:]], ray.get(reference), {"mine": ray.put(numpy.arange(50_000))}

    sent = [torch.arange(3.0).to(torch.float8_e4m3fn)]
    (fp8,), tied, passed, references = group[0].call(reply, sent, ray.put("theirs")).result(WAIT)
    assert (fp8.dtype, fp8.float().tolist(), passed) == (torch.float8_e4m3fn, [0, 1, 2], "theirs")
    assert tied[0].data_ptr() == tied[1].data_ptr() and len(tied[0].resize_(500_000)) == 500_000
    group[0].call(lambda _: __import__("gc").collect()).result(WAIT)
    assert ray.get(references["mine"], timeout=WAIT)[-1] == 49_999


def test_calls_keep_their_order_whether_ray_carries_them_or_not(group):
    def note(engine, number, _ballast):
        engine.notes = [*getattr(engine, "notes", []), number]
        return engine.notes

    ballasts = [ray.put(0), None, numpy.ones(2_000_000), [ray.put(0), numpy.ones(2_000_000)]] * 5
    calls = [group[1].call(note, number, each) for number, each in enumerate(ballasts)]
    assert calls[-1].result(WAIT) == list(range(20))
    mapped = group.map(lambda _, item: [ray.put(item)], range(40))
    assert ray.get([reference for (reference,) in mapped]) == list(range(40))


def test_a_bare_reference_stays_one(group):
    returned = group[0].call(lambda _, reference: reference, ray.put(7)).result(WAIT)
    mapped = group.map(lambda _, item: ray.put(item), range(9))
    assert ray.get([returned, *mapped], timeout=WAIT) == [7, *range(9)]


def test_a_plain_ray_task_calls_a_member_by_its_handle(group):
    @ray.remote(num_cpus=0)
    def visit(member):
        assert member.call(lambda _: asyncio.sleep(999)).cancel()
        return member.call(lambda engine, ones: engine.answer * ones, numpy.ones(99_999)).result()

    assert ray.get(visit.remote(group[0]), timeout=WAIT).min() == 42


def test_a_member_calls_another_although_its_own_loop_is_blocked(group):
    async def call_and_block(_, other):
        answered = threading.Event()
        other.call(id).add_done_callback(lambda _: answered.set())
        return answered.wait(WAIT)

    assert group[0].call(call_and_block, group[1]).result(WAIT)


@pytest.mark.parametrize("kind", [SystemExit, KeyboardInterrupt])
def test_an_exit_in_a_task_or_a_callback_spares_the_loop(group, kind):
    async def leave(_):
        def now():
            raise kind(3)

        async def step():
            now()

        asyncio.get_running_loop().call_soon(now)
        await asyncio.gather(step())

    with pytest.raises(MemberError, match=kind.__name__):
        group.call(leave).result(WAIT)
    assert_usable(group)


def test_a_rendezvous_that_blocks_the_loop_ends_with_its_call(group, tmp_path):
    async def meet(_, ending):
        me = raymesh.context()
        if me.rank == 0:
            (tmp_path / ending).touch()
            with me.rendezvous():
                pass
        while not (tmp_path / ending).exists():
            await asyncio.sleep(0.01)
        if ending == "failure":
            raise KeyError("first")

    with pytest.raises(MemberError, match="first"):
        group.call(meet, "failure").result(WAIT)
    assert_usable(group)
    call = group.call(meet, "cancellation")
    until((tmp_path / "cancellation").exists)
    call.cancel()
    assert_usable(group)


def test_an_interruption_that_overtakes_its_call_is_kept_for_it(group):
    def listen(engine):
        engine.listened = True
        raymesh.context().recv(1, tag="never").result()

    generation = group._generation
    shared = f"{generation.number}.{next(generation._numbers) + 1}"
    early = TransportError("early")
    group[0]._callee.abandon(-1, shared, early)
    with pytest.raises(TransportError, match="early"):
        group.call(listen).result(WAIT)
    assert group[0].call(lambda engine: engine.listened).result(WAIT)


def test_a_result_whose_unpickling_blocks_holds_up_nothing_else(mesh, tmp_path):
    def block(driver):
        (tmp_path / "blocked").touch()
        while os.getpid() == driver and not (tmp_path / "go on").exists():
            time.sleep(0.02)

    class Slow:
        def __reduce__(self):
            return block, (driver,)

    driver = os.getpid()
    with mesh.spawn(object, scale=1).result(WAIT) as group:
        call = group.call(lambda _: Slow())
        until((tmp_path / "blocked").exists)
        assert group.call(lambda _: numpy.ones(2)).result(WAIT)[0].sum() == 2
    with pytest.raises(raymesh.RaymeshError, match="closed"):
        call.result(WAIT)
    (tmp_path / "go on").touch()


def test_a_forked_child_reads_its_place_and_is_refused_everything_else(group):
    def fork(_, other):
        me = raymesh.context()
        pending = me.recv(0, tag="never")
        attempts = [
            pending.result,
            lambda: me.send(0, 0),
            lambda: me.recv(0),
            lambda: me.publish("key", 0),
            lambda: me.fetch("key"),
            lambda: me.route(0),
            lambda: me.rendezvous().__enter__(),
            me.init_process_group,
            lambda: other.call(id),
            raymesh.start,
        ]
        if not (child := os.fork()):
            refused = 0
            for attempt in attempts:
                try:
                    attempt()
                except ConfigError as error:
                    refused += "forked" in str(error)
            sys.exit(10 * me.rank + len(attempts) - refused)
        pending.cancel()
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert group[1].call(fork, group[0]).result(WAIT) == 10
    assert_usable(group)


@pytest.mark.parametrize("how", ["python", "native"])
def test_a_killed_member_is_noticed_although_it_has_children(mesh, how):
    def fork(_):
        if how == "python":
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(999,))
            child.start()
            return child.pid
        time.sleep(3)  # Until its node's agent has been told of it.
        libc = ctypes.PyDLL(None)
        if not (child := libc.fork()):
            libc.sleep(999)
            libc._exit(0)
        return child

    with mesh.spawn(object, scale=2).result(WAIT) as group:
        waiting = group[0].call(lambda _: raymesh.context().recv(1))
        group[1].call(lambda _: raymesh.context().route(0)).result(WAIT)
        child = group[1].call(fork).result(WAIT)
        os.kill(group[1].pid, signal.SIGKILL)
        with pytest.raises(MemberLostError):
            waiting.result(WAIT)
        until(lambda: is_gone(child))
        assert len(group.refresh().result(WAIT)) == 2


def test_a_drivers_children_and_resets_neither_end_its_mesh_nor_keep_it_alive(cluster, mesh):
    program = f"""
    import contextlib, os, socket, sys, time, psutil, raymesh
    exec({inspect.getsource(reset_connections)!r})
    with raymesh.start({cluster.address!r}, name="forking") as mesh:
        coordinator = mesh.status().result().coordinator_pid
        assert reset_connections(None, [coordinator])
        time.sleep(3)  # Longer than the coordinator waits for a sign of life.
        with mesh.spawn(object, scale=1).result() as group:
            if not (child := os.fork()):
                try:
                    group.call(id)
                except raymesh.ConfigError:
                    sys.exit(7)
            code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            (member,) = group.call(lambda _: os.getpid()).result()
            if child := os.fork():
                print("pids", code, child, member, coordinator, flush=True)
            time.sleep(999)
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as driver:
        try:
            line = next(line for line in driver.stdout if line.startswith("pids"))
        finally:
            driver.kill()
    code, child, member, coordinator = map(int, line.split()[1:])
    try:
        assert code == 7
        until(lambda: is_gone(member) and is_gone(coordinator))
        assert not is_gone(child)
    finally:
        os.kill(child, signal.SIGKILL)


def test_rays_own_connections_may_break_too(mesh, group):
    coordinator = mesh.status().result(WAIT).coordinator_pid
    assert all(group.call(reset_connections, [coordinator]).result(WAIT))
    in_flight = group[0].call(lambda _, _reference: asyncio.sleep(999), ray.put(0))
    direct = group[0].call(lambda _: raymesh.context().recv(1, tag="later"))
    group.call(id).result(WAIT)
    assert reset_connections(None, [coordinator, *(member.pid for member in group)])
    with pytest.raises(TransportError, match="broke during a call"):
        in_flight.result(WAIT)
    group[1].call(lambda _: raymesh.context().send("unbroken", 0, tag="later"))
    assert direct.result(WAIT) == "unbroken"
    with mesh.spawn(object, scale=1).result(
        WAIT
    ):  # Which takes longer than declaring a loss would.
        assert group.refresh().result(WAIT) is group
    assert_usable(group)
    assert group.call(lambda _: raymesh.context().publish("key", 1)).result(WAIT)
