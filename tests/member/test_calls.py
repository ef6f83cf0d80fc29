"""Calls between two clients' endpoints, without a Ray cluster."""

import asyncio
import gc
import socket
import threading
import weakref

import numpy
import pytest
import torch
from two_ends import MIB, block, on_its_loop, scripted
from waiting import WAIT, until

from raymesh import ConfigError, MemberError, MemberLostError, TransportError
from raymesh._member.call_runner import CallRunner
from raymesh._member.call_server import CallServer
from raymesh._member.callee import Birth, callee_of
from raymesh._member.caller import Caller
from raymesh._member.courier import Courier
from raymesh._member.handle import Member
from raymesh._memory.buffers import Pool
from raymesh._messages import MemberFacts
from raymesh.transport import _registry
from raymesh.transport._harness import start_endpoint, stop_endpoint
from raymesh.transport._messaging import frozen


class Recorder:
    def __init__(self):
        self.seen, self.blocked, self.resume = [], threading.Event(), threading.Event()

    def echo(self, value):
        return value

    def note(self, number, _ballast=None):
        self.seen.append(number)

    async def note_async(self, number, _ballast=None):
        self.seen.append(number)

    async def block_the_loop(self):
        self.blocked.set()
        self.resume.wait(WAIT)

    def fail(self, size):
        raise KeyError("x" * size)


class Line:
    """A caller, and a member's two loops."""

    def __init__(self):
        self.ours, self.service, self.main = (start_endpoint() for _ in range(3))
        runner = on_its_loop(self.main, lambda: CallRunner(self.main))
        self.server = CallServer(Courier(self.service, None), runner, self.main)
        self.instance = self.server.instance = Recorder()
        address = self.service.local.address
        self.caller = Caller("local", Courier(self.ours, None))
        facts = MemberFacts("local", address, "node", 0, None, address.port)
        self.callee = callee_of(facts, Birth(Recorder, None, self.caller))
        self.call = Member(facts, self.callee).call


@pytest.fixture(params=["mapped", "pulled"])
def line(request, monkeypatch):
    if request.param == "pulled":
        monkeypatch.setattr(frozen, "_domain", lambda: None)
    monkeypatch.setattr(_registry, "_backends", dict(_registry._backends))
    line = Line()
    yield line
    line.instance.resume.set()
    line.caller.close(TransportError("the test is over"))
    for endpoint in (line.ours, line.service, line.main):
        if endpoint.loop.is_running():
            stop_endpoint(endpoint)


@pytest.mark.parametrize("size", [0, 10, 70_000, 300_000, 9 * MIB])
def test_values_of_any_size_are_snapshots_and_their_receivers_own(line, size):
    array, tensor, buffer = block(1, size), torch.ones(size // 4), bytearray(b"b" * size)
    value = [array, array[::2], tensor, tensor[:], buffer, b"c" * size, "d" * size]
    call = line.call(Recorder.echo, value)
    array[:], tensor[:], buffer[:] = 0, 0, bytes(size)
    got = call.result(WAIT)
    assert list(map(type, got)) == list(map(type, value))
    assert got[0].sum() == size and got[1].all() and got[2].sum() == size // 4
    assert got[4:] == [b"b" * size, b"c" * size, "d" * size]
    got[0][:] = 2
    assert got[2].data_ptr() == got[3].data_ptr() and len(got[2].resize_(size)) == size
    assert line.call(Recorder.echo, "e" * size).result(WAIT) == "e" * size


def test_a_result_that_is_kept_stays_as_it_was(line):
    results = [line.call(Recorder.echo, block(fill, 5 * MIB)).result(WAIT) for fill in range(3)]
    for fill in range(3, 9):
        line.call(Recorder.echo, block(fill, 5 * MIB)).result(WAIT)[:] = 0
    assert [set(numpy.unique(each)) for each in results] == [{0}, {1}, {2}]


def test_calls_start_in_order_whatever_their_sizes_and_kinds(line):
    chance = numpy.random.default_rng(0)
    calls = [
        line.call(chance.choice(["note", "note_async"]), number, block(0, size))
        for number, size in enumerate(chance.choice([1, 1, 1, 100_000, 5 * MIB], 100))
    ]
    cancelled = {number for number in range(0, 100, 7) if calls[number].cancel()}
    line.call(Recorder.note, 100).result(WAIT)
    seen = line.instance.seen
    assert seen == sorted(set(seen)) and set(range(101)) - set(seen) <= cancelled
    until(lambda: not line.callee.pending and not line.server._receiving)


def test_calls_from_many_threads_all_get_their_own_answers(line):
    def work(first):
        calls = [line.call(Recorder.echo, number) for number in range(first, first + 300)]
        results[first] = [call.result(WAIT) for call in calls]

    results = {}
    threads = [threading.Thread(target=work, args=[first]) for first in range(0, 1200, 300)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert [each for first in sorted(results) for each in results[first]] == list(range(1200))


def test_an_answer_leaves_although_the_next_call_blocks_the_loop(line):
    async def give(_):
        return block(1, 5 * MIB)

    first, blocking = line.call(give), line.call(Recorder.block_the_loop)
    assert first.result(WAIT).all() and line.instance.blocked.wait(WAIT) and not blocking.done()


def test_calls_outlive_broken_connections_and_run_once(line):
    def reset():
        for link in line.ours.peers()[0]._links:
            link._socket.shutdown(socket.SHUT_RDWR)

    calls = []
    for number in range(60):
        calls.append(line.call(Recorder.note, number, block(0, MIB if number % 5 else 1)))
        if number % 20 == 0:
            calls[-1].result(WAIT)
        elif number % 20 == 10:
            on_its_loop(line.ours, reset)
    assert [call.result(WAIT) for call in calls] == [None] * 60
    assert line.instance.seen == list(range(60))


@pytest.mark.parametrize("part", ["argument", "result"])
def test_a_transfer_that_fails_is_an_error_and_holds_up_no_later_call(line, part, monkeypatch):
    async def fail(*_):
        raise OSError("cable unplugged")

    monkeypatch.setattr(_registry, "_backends", {})
    scripted(fail)
    given = block(1, MIB if part == "argument" else 1)
    doomed = line.call(lambda _, value: numpy.resize(value, MIB), given)
    assert line.call(Recorder.echo, 1).result(WAIT) == 1
    with pytest.raises(TransportError, match="cable unplugged"):
        doomed.result(WAIT)


def test_a_result_without_room_at_its_caller_is_a_transport_error(line, monkeypatch):
    def take_unless_at_the_caller(pool, size):
        if pool is line.ours.local.pool:
            raise MemoryError("no room here")
        return take(pool, size)

    take = Pool.take
    monkeypatch.setattr(Pool, "take", take_unless_at_the_caller)
    with pytest.raises(TransportError, match="no room here"):
        line.call(lambda _: block(1, 2 * MIB)).result(WAIT)
    assert line.call(Recorder.echo, 1).result(WAIT) == 1


@pytest.mark.parametrize("size", [1, MIB])
def test_an_error_of_any_size_keeps_its_cause(line, size):
    with pytest.raises(MemberError) as caught:
        line.call(Recorder.fail, size).result(WAIT)
    assert caught.value.cause.args == ("x" * size,)


def test_an_interrupted_or_refused_call_holds_up_no_later_one(line, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(ConfigError, match="can't be sent"):
        line.call(Recorder.echo, threading.Lock())
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(line.callee, "_start", interrupt)
        line.call(Recorder.echo, 1)
    assert line.call(Recorder.echo, 2).result(WAIT) == 2


def test_a_call_whose_task_is_cancelled_before_it_starts_is_answered(line):
    async def cancel_the_others(_):
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()

    line.call(Recorder.block_the_loop)
    assert line.instance.blocked.wait(WAIT)
    line.call(cancel_the_others)
    doomed = line.call(Recorder.note_async, 1)
    until(lambda: len(line.server._arrivals._items) == 2)
    line.instance.resume.set()
    with pytest.raises(MemberError, match="CancelledError"):
        doomed.result(WAIT)
    assert line.call(Recorder.echo, 2).result(WAIT) == 2


def test_a_member_that_ends_without_any_news_fails_its_calls(line):
    waiting = line.call(Recorder.block_the_loop)
    assert line.instance.blocked.wait(WAIT)
    stop_endpoint(line.service)
    with pytest.raises(MemberLostError):
        waiting.result(WAIT)
    with pytest.raises(MemberLostError):
        line.call(Recorder.echo, 1).result(WAIT)


def test_large_arguments_and_results_are_freed_as_soon_as_they_are_dropped(line, monkeypatch):
    def note(pool, size):
        arrays.append(weakref.ref(array := take(pool, size)))
        return array

    arrays, take = [], Pool.take
    monkeypatch.setattr(Pool, "take", note)
    gc.disable()
    try:
        assert line.call(Recorder.echo, block(1, 2 * MIB)).result(WAIT).all()
        assert len(arrays) == 4
        until(lambda: all(array() is None for array in arrays))
    finally:
        gc.enable()
