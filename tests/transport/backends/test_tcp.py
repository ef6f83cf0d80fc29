"""`tcp` spreads a channel over several flows, and lends large buffers to the kernel."""

import asyncio
import os
import random
import socket

import numpy
import pytest
from two_ends import MIB, block, on_its_loop, tick
from waiting import WAIT, until

from raymesh.transport._backends.tcp import lending, sender, tuner
from raymesh.transport._backends.tcp.receiver import TcpReceiver
from raymesh.transport._backends.tcp.sender import TcpSender
from raymesh.transport._messaging import pipeline
from raymesh.transport._messaging.peer import Peer
from raymesh.transport._net.stream import Stream
from raymesh.transport._net.tcp_state import bytes_acknowledged


@pytest.fixture
async def connect():
    """Gives both ends of a new connection, between two addresses."""
    streams = []

    def connect():
        with socket.create_server(("127.0.0.2", 0)) as server:
            dialled = socket.create_connection(server.getsockname())
            streams.extend([Stream(dialled), Stream(server.accept()[0])])
        return streams[-2:]

    yield connect
    for stream in streams:
        stream.close()


def channel_of(connect, width=1):
    ours, theirs = connect()
    sending, receiving = TcpSender(ours, {"127.0.0.2": width}), TcpReceiver(theirs)

    def widen():
        for end, stream in zip([sending, receiving], connect(), strict=True):
            end.adopt(stream)

    receiving.widen = widen
    return sending, receiving


@pytest.mark.parametrize("seed", range(3))
async def test_any_calls_arrive_whole_while_the_width_changes(connect, seed):
    chance, noise = random.Random(seed), numpy.random.default_rng(seed)
    sending, receiving = channel_of(connect, 4)
    calls = [
        [chance.choice([1, 9, 70_000, MIB, 3 * MIB]) for _ in range(chance.randint(1, 5))]
        for _ in range(30)
    ]
    values = [[noise.bytes(size) for size in sizes] for sizes in calls]

    async def send():
        for value in values:
            buffers = list(map(bytearray, value))
            await sending.send(list(map(memoryview, buffers)))
            for buffer in buffers:  # They are the caller's again.
                buffer[:] = bytes(len(buffer))
            sending._tuner.width = chance.choice([1, 2, 4, 8])

    task = asyncio.create_task(send())
    for sizes, value in zip(calls, values, strict=True):
        buffers = list(map(bytearray, sizes))
        await receiving.recv(list(map(memoryview, buffers)))
        assert buffers == value
    await task
    assert sum(bytes_acknowledged(flow.stream.connection) > MIB for flow in sending._flows) > 1


async def test_flows_that_small_calls_leave_idle_are_closed(connect, monkeypatch):
    async def pass_on(size):
        into = block(0, size)
        await asyncio.gather(sending.send([block(1, size).data]), receiving.recv([into.data]))
        assert into.all()

    sending, receiving = channel_of(connect, 4)
    await pass_on(16 * MIB)
    assert len(receiving._flows) == 4
    monkeypatch.setattr(sender, "_IDLE_SECONDS", 0)
    while len(receiving._flows) > 1:
        await asyncio.sleep(0.01)
        await pass_on(10)
    assert len(sending._flows) == 1


@pytest.fixture
def wide(ends, monkeypatch):
    """Two endpoints whose `tcp` channels want four flows. Gives a function that counts them."""
    backend = ends.a.tasks.launch(ends.a.local.transport("tcp")).result(WAIT)
    backend._widths["127.0.0.1"] = 4
    return lambda: [len(server.channel._flows) for server in ends.a._outbox._servers.values()]


def pass_over_tcp(ends, fill):
    sending = ends.send(block(fill, 9 * MIB), transport="tcp")
    assert (ends.recv().result(WAIT) == fill).all()
    sending.result(WAIT)


def test_a_pair_dials_more_flows_and_closes_all_when_it_is_idle(ends, wide):
    until(lambda: pass_over_tcp(ends, 1) or wide() == [4])
    for _ in range(3):
        on_its_loop(ends.b, lambda: tick(ends.b))
    until(lambda: not ends.a._outbox._servers)
    pass_over_tcp(ends, 2)


def test_one_flow_that_breaks_loses_nothing(ends, wide):
    until(lambda: pass_over_tcp(ends, 1) or wide() == [4])
    (server,) = ends.a._outbox._servers.values()
    server.channel._flows[2].stream.connection.shutdown(socket.SHUT_RDWR)
    for fill in (2, 3):
        pass_over_tcp(ends, fill)


@pytest.mark.parametrize("cause", ["descriptors", "refusal"])
def test_a_channel_works_without_the_flows_that_it_cant_get(ends, wide, cause, monkeypatch):
    async def dial(peer, channel=None):
        if channel and channel.is_extra:
            raise ConnectionRefusedError
        return await real(peer, channel)

    real = Peer.dial
    if cause == "refusal":
        monkeypatch.setattr(Peer, "dial", dial)
    else:
        monkeypatch.setattr(pipeline, "has_spare_descriptors", lambda: False)
    for fill in range(3):
        pass_over_tcp(ends, fill)
    assert wide() == [1]


def tuned(rate_of, round_trip, seconds, proven=None):
    """The tuner after that long on a link with that rate for each width, and its mean rate."""
    tuning, chance, rates = tuner.FlowTuner(round_trip, proven), random.Random(0), []
    for _ in range(int(seconds / 0.01)):
        rates.append(rate_of(tuning.width))
        tuning.observe(0.01, rates[-1] * 0.01 * chance.uniform(0.95, 1.05))
    return tuning, sum(rates) / len(rates)


@pytest.mark.parametrize("proven", [None, 16])
@pytest.mark.parametrize(
    ("link", "cap", "round_trip", "widths"),
    [
        (2.5e6, None, 0.02, [1]),
        (1e9, None, 0.0001, [1]),
        (1e8, 2.5e7, 0.0001, [4]),
        (5e9, 6.25e8, 0.0001, [8]),
        (1e9, None, 0.02, [16]),
    ],
    ids=["slow", "short", "capped", "cloud", "long"],
)
def test_the_tuner_finds_the_flows_that_pay(link, cap, round_trip, widths, proven):
    one = min(cap or link, 2.5 * MIB / round_trip)
    tuning, rate = tuned(lambda width: min(width * one, link), round_trip, 60, proven)
    assert tuning.proven in widths and rate > 0.97 * link


async def test_bytes_that_changed_after_a_cancelled_send_are_refused(connect, monkeypatch):
    monkeypatch.setattr(lending, "_LENT_FROM", 1)
    monkeypatch.setattr(lending, "_LENT_MEAN", 1)
    monkeypatch.setattr(lending, "_LONGEST_ROUND_TRIP", 99)
    sending, receiving = channel_of(connect)
    value = bytearray(4096)
    task = asyncio.create_task(sending.send([memoryview(value)]))
    await asyncio.sleep(0)  # The socket now holds all of it.
    assert task.cancel()
    sending.close()
    value[-1] = 1
    with pytest.raises(ConnectionError):
        await receiving.recv([memoryview(bytearray(4096))])


@pytest.mark.parametrize("refused", ["vmsplice", "splice"])
async def test_what_the_kernel_refuses_midway_is_copied(connect, refused, monkeypatch):
    owner, name = (lending, "lend_to_pipe") if refused == "vmsplice" else (os, "splice")
    real, calls = getattr(owner, name), []

    def twice(*arguments):
        calls.append(None)
        if len(calls) <= 2:
            return real(*arguments)
        return -1 if refused == "vmsplice" else real(-1, -1, 1)

    monkeypatch.setattr(owner, name, twice)
    monkeypatch.setattr(lending, "_LONGEST_ROUND_TRIP", 99)
    sending, receiving = channel_of(connect)
    value = numpy.arange(2**20).view(numpy.uint8)
    into = numpy.zeros_like(value)
    await asyncio.gather(sending.send([value.data]), receiving.recv([into.data]))
    assert len(calls) == 3
    assert numpy.array_equal(into, value)


async def test_no_window_waits_for_a_confirmation_on_a_long_link(connect, monkeypatch):
    monkeypatch.setattr(lending, "_LENT_FROM", 1)
    monkeypatch.setattr(lending, "_LENT_MEAN", 1)
    monkeypatch.setattr(sender, "round_trip", lambda _: 0.02)
    sending, receiving = channel_of(connect)
    for fill in (1, 2):
        await sending.send([block(fill, 4096).data])
    for fill in (1, 2):
        await receiving.recv([(into := block(0, 4096)).data])
        assert (into == fill).all()
