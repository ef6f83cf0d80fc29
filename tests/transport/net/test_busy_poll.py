"""With a clock that the test moves, since the decisions go by how long a yield takes."""

import asyncio
import os
import types

import pytest

from raymesh._future import Future, finish
from raymesh.transport._net import busy_poll


@pytest.fixture
def machine(monkeypatch):
    machine = types.SimpleNamespace(now=0.0, yield_takes=1e-6, moves=0, reads=0)

    def sched_yield():
        machine.now += machine.yield_takes

    def move():
        machine.moves += 1

    monkeypatch.setattr(busy_poll, "time", types.SimpleNamespace(monotonic=lambda: machine.now))
    monkeypatch.setattr(busy_poll, "os", types.SimpleNamespace(sched_yield=sched_yield))
    monkeypatch.setattr(busy_poll, "_move_to_another_core", move)
    return machine


async def polled_sends(machine, count, poll):
    polled = set()
    for number in range(count):
        poll.extend(lambda number=number: polled.add(number))
        await asyncio.sleep(0)
        machine.now += 0.0006
    return len(polled)


async def test_on_a_core_of_its_own_it_polls_and_stays(machine):
    assert (await polled_sends(machine, 100, busy_poll.BusyPoll()), machine.moves) == (100, 0)


async def test_on_its_peers_core_it_moves_now_and_then(machine):
    machine.yield_takes = 0.0001
    assert await polled_sends(machine, 100, busy_poll.BusyPoll()) == 100
    assert 1 <= machine.moves <= 4


async def test_beside_a_busy_process_it_sleeps_until_that_has_gone(machine):
    poll, machine.yield_takes = busy_poll.BusyPoll(), 0.002
    assert await polled_sends(machine, 150, poll) < 50
    machine.now, machine.yield_takes = machine.now + 1, 1e-6
    assert await polled_sends(machine, 100, poll) == 100


async def test_quick_answers_dont_keep_the_loop_from_its_other_work(machine):
    poll, answers = busy_poll.BusyPoll(), 0
    poll.extend(lambda: False)
    await asyncio.sleep(0)
    for _ in range(1000):
        answer = Future()
        poll.extend(lambda answer=answer: finish(answer, None))
        machine.now += 0.0001
        poll.spin(answer)
        answers += answer.done()
    assert 1 <= answers <= 10


def test_moving_leaves_the_affinity_as_it_was():
    allowed = os.sched_getaffinity(0)
    busy_poll._move_to_another_core()
    assert os.sched_getaffinity(0) == allowed
