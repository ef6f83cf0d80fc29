"""Guests of a mesh whose coordinator runs in this process, without Ray."""

import asyncio
import gc
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy
import psutil
import pytest
from local_mesh import LocalMesh, results
from waiting import WAIT, until

import raymesh
from raymesh import CapacityError, ConfigError, MemberLostError, RaymeshError, TransportError
from raymesh._client.guest import Stay
from raymesh._client.ticket import Ticket
from raymesh.transport._messaging.protocol import Ping

LARGE = 1_000_000


@pytest.fixture
def join_all():
    def join(ticket, ranks):
        with ThreadPoolExecutor(len(ranks)) as pool:
            joined = list(
                pool.map(lambda rank: raymesh.join(ticket, rank=rank, timeout=WAIT), ranks)
            )
        guests.extend(joined)
        return joined

    guests = []
    yield join
    for guest in guests:
        guest.leave()


@pytest.fixture
def start_guest():
    """Runs `body` in a new process, as `me`. The process's output comes through a pipe."""

    def start(ticket, rank, body):
        program = f"import os, raymesh, sys\nme = raymesh.join(input(), rank={rank})\n{body}"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        started.append(process := subprocess.Popen([sys.executable, "-uc", program], **pipes))
        print(ticket, file=process.stdin, flush=True)
        return process

    started = []
    yield start
    for process in started:
        process.kill()
        process.communicate()


def states(mesh):
    return [(each.rank, each.state) for each in mesh.status().members]


def test_guests_have_every_operation(local_mesh, join_all):
    (member,) = local_mesh.group("a")
    a, b = guests = join_all(local_mesh.invite("pair", 2), [0, 1])
    assert [(me.rank, me.size, me.group, me.generation) for me in guests] == [
        (rank, 2, "pair", 0) for rank in (0, 1)
    ]
    into = numpy.zeros(LARGE)
    results([a.send(numpy.ones(LARGE), 1, tag="t"), b.recv(0, tag="t", into=into)])
    assert into.min() == 1 and "shm" in b._client.endpoint.local.received
    assert results(me.all_gather(me.rank) for me in guests) == [[0, 1]] * 2
    assert results(me.broadcast(me.rank, 1) for me in guests) == [1, 1]
    halves = [raymesh.Slice(numpy.full(4, me.rank), [4 * me.rank], [8]) for me in guests]
    assert results(me.publish("k", halves[me.rank], together=True) for me in guests) == [1, 1]
    for got in results([member.fetch("k"), *(me.fetch("k", together=True) for me in guests)]):
        assert got.value.tolist() == [0] * 4 + [1] * 4
    assert results([a.put("q", 1), member.take("q"), member.put("r", 2), b.take("r")])[1::2] == [
        1,
        2,
    ]
    b.unpublish("k").result(WAIT)
    assert not local_mesh.status().published

    async def from_async_code():
        return await asyncio.gather(a.barrier(), b.barrier())

    assert asyncio.run(from_async_code()) == [None, None]


def test_a_guest_imports_no_ray_even_for_a_members_class(local_mesh, start_guest):
    from ray import cloudpickle

    from raymesh._values.split import splitter

    class Config:
        width = 3

    (member,) = local_mesh.group("a")
    member.endpoint.local.split = splitter(cloudpickle.CloudPickler)
    member.publish("k", [Config(), lambda: 4, numpy.ones(2)]).result(WAIT)
    body = (
        "config, function, _ = me.fetch('k').result().value\n"
        "me.put('q', lambda: 5).result()\n"
        "print(config.width, function(), 'ray' in sys.modules, 'torch' in sys.modules)"
    )
    process = start_guest(local_mesh.invite(), 0, body)
    assert member.take("q").result(WAIT)() == 5
    assert process.communicate(timeout=WAIT)[0] == "3 4 False False\n" and not process.returncode
    assert states(local_mesh) == []  # It has left at its exit.


def test_after_a_kill_the_next_generation_begins_once_all_have_joined_again(
    local_mesh, join_all, start_guest
):
    ticket = local_mesh.invite("pair", 2)
    process = start_guest(ticket, 1, "input()")
    (survivor,) = join_all(ticket, [0])
    assert [each.pid for each in local_mesh.status().members] == [os.getpid(), process.pid]
    waits = survivor.recv(1), survivor.barrier(), survivor.fetch("k", together=True)
    process.kill()
    for wait in waits:
        error = wait.exception(WAIT)
        assert type(error) is MemberLostError and (error.group, error.rank) == ("pair", 1)
    until(lambda: states(local_mesh) == [(0, "alive"), (1, "lost")])
    assert survivor.publish("alone", 1).result(WAIT) == 1
    survivor.put("q", "from before")
    guests = join_all(ticket, [0, 1])
    assert guests[1].take("q").result(WAIT) == "from before"
    assert [me.generation for me in guests] == [1, 1]
    assert results(me.all_gather(me.rank) for me in guests) == [[0, 1]] * 2
    with pytest.raises(ConfigError, match="has left"):
        survivor.fetch("never")


def test_a_large_put_outlasts_the_end_of_its_script(local_mesh, start_guest):
    (member,) = local_mesh.group("a")
    body = "import concurrent.futures.thread, numpy\nme.put('q', numpy.ones(1 << 18))"
    assert start_guest(local_mesh.invite(), 0, body).wait(WAIT) == 0
    assert member.take("q").result(WAIT).sum() == 1 << 18


def test_a_frozen_guest_is_lost_and_goes_on_to_learn_so(start_guest):
    mesh = LocalMesh(node_timeout=3600)
    try:
        body = (
            "waiting = me.take('q')\n"
            "print(me.publish('k', 1).result())\n"
            "for future in (waiting, None):\n"
            "    print(repr((future or me.publish('k', 2)).exception()))\n"
            "print(raymesh.join(input()).generation)"
        )
        ticket = mesh.invite()
        process = start_guest(ticket, 0, body)
        assert process.stdout.readline() == "1\n"
        process.send_signal(signal.SIGSTOP)
        until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
        until(lambda: mesh.tick(4000) or states(mesh) == [(0, "lost")])
        assert not mesh.status().queues
        process.send_signal(signal.SIGCONT)
        *errors, generation = process.communicate(ticket, WAIT)[0].splitlines()
        assert len(errors) == 2 and generation == "1" and not process.returncode
        assert all("MemberLostError" in each and "silent for" in each for each in errors)
    finally:
        mesh.close()


def test_an_idle_guest_keeps_showing_that_it_lives():
    mesh = LocalMesh(node_timeout=60)
    try:
        ticket = Ticket.read(mesh.invite())
        with raymesh.join(
            ticket._replace(terms=ticket.terms._replace(heartbeat_seconds=0.01)).write()
        ):
            (record,) = mesh.state.guests.values()
            for _ in range(3):
                mesh.tick(40)
                until(lambda: record.heard_at >= mesh._now() - 20)
            assert states(mesh) == [(0, "alive")]
    finally:
        mesh.close()


def test_a_forked_child_neither_uses_nor_ends_nor_prolongs_its_parents_stay(
    local_mesh, start_guest
):
    body = (
        "ticket = input()\n"
        "if not os.fork():\n"
        "    try: me.fetch('k')\n"
        "    except raymesh.ConfigError as error: print('forked' in str(error))\n"
        "    me.leave()\n"
        "    with raymesh.join(ticket) as own: print(own.publish('k', 1).result())\n"
        "    sys.exit()\n"
        "os.wait()\n"
        "print(me.publish('k', 1).result())\n"
        "os._exit(0) if os.fork() else input()"
    )
    process = start_guest(local_mesh.invite("parent"), 0, body)
    print(local_mesh.invite("child"), file=process.stdin, flush=True)
    assert [process.stdout.readline() for _ in range(3)] == ["True\n", "1\n", "2\n"]
    until(lambda: states(local_mesh) == [(0, "lost")])
    process.stdin.write("\n")


def test_leaving_delivers_sends_and_puts_and_ends_what_waits(local_mesh, join_all):
    leaver, other = join_all(local_mesh.invite("pair", 2), [0, 1])
    for number in range(3):
        leaver.put("q", numpy.full(LARGE, number))
    leaver.send("last words", 1).result(WAIT)
    pending = leaver.recv(1), leaver.fetch("never"), leaver.take("empty")
    leaver.leave()
    assert all("has left" in str(each.exception(WAIT)) for each in pending)
    with pytest.raises(ConfigError, match="has left"):
        leaver.barrier()
    assert other.recv(0).result(WAIT) == "last words"
    assert [other.take("q").result(WAIT).max() for _ in range(3)] == [0, 1, 2]
    with pytest.raises(MemberLostError, match="it has left"):
        other.barrier().result(WAIT)
    assert states(local_mesh) == [(1, "alive")]


def test_joining_and_leaving_leaves_nothing_behind(local_mesh):
    (member,) = local_mesh.group("a")
    member.service.state.host = raymesh._memory.shared.memory_domain()
    member.publish("k", numpy.ones(LARGE)).result(WAIT)
    ticket = local_mesh.invite()

    def visit():
        with raymesh.join(ticket) as me:
            assert me.fetch("k").result(WAIT).value.min() == 1
            me.publish("own", numpy.ones(LARGE)).result(WAIT)

    def usage():
        until(lambda: len(local_mesh.links._peers) == 2)
        return threading.active_count(), psutil.Process().num_fds()

    visit()
    gc.disable()  # Descriptors must not wait for it.
    try:
        threads, descriptors = usage()
        for _ in range(10):
            visit()
        until(lambda: usage()[0] <= threads and usage()[1] <= descriptors)
    finally:
        gc.enable()
    assert not local_mesh.state.guests


def test_the_end_of_the_coordinator_ends_every_wait(local_mesh, join_all):
    me, _ = join_all(local_mesh.invite("pair", 2), [0, 1])
    waits = me.fetch("k"), me.take("q")
    local_mesh.close()
    for wait in (*waits, me.recv(1), me.publish("k", 1), me.barrier(), me.put("q", 1)):
        assert isinstance(wait.exception(WAIT), RaymeshError)
    assert "coordinator of mesh 'local'" in str(waits[0].exception())


def test_a_bad_ticket_is_refused_with_its_cause_and_never_shown(local_mesh, caplog):
    caplog.set_level(logging.DEBUG)
    ticket = local_mesh.invite()
    read = Ticket.read(ticket)
    other = "a" if ticket[40] != "a" else "b"
    with socket.create_server(("127.0.0.1", 0)) as unused:
        closed = read.access.coordinator._replace(port=unused.getsockname()[1])
    cases = [
        (None, "not a NoneType"),
        (ticket.encode(), "not a bytes"),
        ("", "not a ticket"),
        (ticket[5:], "not a ticket"),
        *((ticket[:length], "cut off") for length in range(16, len(ticket), 7)),
        (ticket[:40] + other + ticket[41:], "damaged"),
        (ticket + "é", "damaged"),
        (ticket.replace("-1-", "-2-"), "another version"),
        (read._replace(access=read.access._replace(secret=bytes(32))).write(), "secret"),
        (
            read._replace(access=read.access._replace(coordinator=closed, inviter=closed)).write(),
            "expired",
        ),
        (read._replace(terms=read.terms._replace(id="other")).write(), "expired"),
    ]
    for bad, cause in cases:
        with pytest.raises(ConfigError, match=cause) as caught:
            raymesh.join(bad)
        assert ticket[20:40] not in f"{caught.getrepr(style='short')}{caplog.text}"
    with raymesh.join(f" {ticket}\r\n") as me:  # As a file or a pipe gives it.
        assert ticket[20:40] not in f"{me!r}{local_mesh.status()}"
        with pytest.raises(TypeError, match="pass the ticket"):
            pickle.dumps(me)


def test_a_port_that_never_answers_is_named(local_mesh):
    read = Ticket.read(local_mesh.invite())
    with socket.create_server(("127.0.0.1", 0)) as mute:
        elsewhere = read.access.coordinator._replace(port=mute.getsockname()[1])
        ticket = read._replace(access=read.access._replace(coordinator=elsewhere)).write()
        with pytest.raises(TransportError, match=f"{elsewhere.port} didn't answer"):
            raymesh.join(ticket, timeout=0.05)


def test_a_ticket_has_expired_if_its_mesh_ends_during_the_join(local_mesh):
    ticket = local_mesh.invite("pair", 2)
    with ThreadPoolExecutor() as pool:
        joining = pool.submit(raymesh.join, ticket, timeout=WAIT)
        until(lambda: states(local_mesh) == [(0, "joining")])
        local_mesh.close()
        with pytest.raises(ConfigError, match=r"expired.*has ended"):
            joining.result(WAIT)


def test_a_rank_out_of_range_or_given_twice_is_refused(local_mesh, join_all):
    ticket = local_mesh.invite("pair", 2)
    for rank in (2, -1, "0", True, 0.0):
        with pytest.raises(ConfigError, match="has ranks 0 to 1"):
            raymesh.join(ticket, rank=rank)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(join_all, ticket, [0])
        until(lambda: states(local_mesh) == [(0, "joining")])
        with pytest.raises(ConfigError, match=f"rank 0 .* already joined, as pid {os.getpid()}"):
            raymesh.join(ticket)
        guests = join_all(ticket, [1]) + first.result(WAIT)
    with pytest.raises(ConfigError, match="already joined"):
        raymesh.join(ticket, rank=1)
    assert results(me.barrier() for me in guests) == [None, None]


def test_a_join_that_times_out_names_the_missing_ranks_and_frees_its_own(local_mesh, monkeypatch):
    async def reach(stay, client, admitting, timeout):
        await client.link.request(Ping())  # However slow this machine is, the link is up first.
        await original(stay, client, admitting, timeout)

    original = Stay._reach
    monkeypatch.setattr(Stay, "_reach", reach)
    ticket = local_mesh.invite("three", 3)
    for _ in range(2):
        with pytest.raises(CapacityError, match=r"ranks \[0, 2\] didn't join") as caught:
            raymesh.join(ticket, rank=1, timeout=0.01)
        assert isinstance(caught.value, TimeoutError) and states(local_mesh) == []
