"""Members and a matcher in this process, each on its own loop, without Ray."""

import asyncio
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from two_ends import MIB, block, on_its_loop
from waiting import WAIT, until

from raymesh import ConfigError, MemberLostError, TransportError
from raymesh._event_loop import on_loop
from raymesh.transport._facade import Matcher, QueueService, Service
from raymesh.transport._harness import start_endpoint, stop_endpoint
from raymesh.transport._messaging import protocol

SIZES = pytest.mark.parametrize("size", [16, 9 * MIB], ids=["pushed", "pulled"])


class Queues(Service):
    def __init__(self):
        self.endpoint, self.members = start_endpoint(), []
        self.endpoint.local.services.append(self)
        self.matcher = Matcher(lambda member, message: self.endpoint.peer(member).post(message))

    def on_message(self, peer, message):
        self.matcher.handle(peer.address, message)

    def member(self):
        async def find():
            return self.endpoint.local.address

        self.members.append(me := QueueService(start_endpoint(), find))
        return me

    def waiting(self, puts, takes):
        expected = [("q", puts, takes)] if puts or takes else []
        until(lambda: on_its_loop(self.endpoint, lambda: list(self.matcher.report())) == expected)

    def lose(self, lost):
        self.members.remove(lost)
        stop_endpoint(lost._endpoint)
        for endpoint in [self.endpoint, *(me._endpoint for me in self.members)]:
            on_loop(endpoint.loop, endpoint.declare_dead, lost._local.address.id, "killed")
        on_loop(self.endpoint.loop, self.matcher.on_lost, lost._local.address.id)


@pytest.fixture
def queues():
    yield (queues := Queues())
    for endpoint in [*(me._endpoint for me in queues.members), queues.endpoint]:
        stop_endpoint(endpoint)


def hold_back(me, kind):
    """Keeps such messages from a member. Returns them, and a function that lets them through."""
    held, handle = [], me.on_message
    me.on_message = lambda *told: held.append(told) if type(told[1]) is kind else handle(*told)

    def release():
        me.on_message = handle
        for told in held:
            handle(*told)

    return held, lambda: on_its_loop(me._endpoint, release)


@SIZES
def test_a_put_waits_for_its_taker_and_the_oldest_go_first(queues, size):
    a, b, taker = (queues.member() for _ in range(3))
    puts = []
    for fill, producer in enumerate([a, b, a, taker]):
        puts.append(producer.put("q", block(fill, size)))
        queues.waiting(len(puts), 0)
    for fill, put in enumerate(puts):
        assert not put.done()
        assert (taker.take("q").result(WAIT) == fill).all() and put.result(WAIT) is None
    takes = [taker.take("q") for _ in range(3)]
    queues.waiting(0, 3)
    assert [a.put("q", fill).result(WAIT) for fill in range(3)] == [None] * 3
    assert [take.result(WAIT) for take in takes] == [0, 1, 2]
    queues.waiting(0, 0)
    assert not queues.endpoint.local.received


@pytest.mark.parametrize("size", [16, 3 * MIB])
def test_a_mismatched_into_leaves_the_value_first_in_the_queue(queues, size):
    producer, taker = queues.member(), queues.member()
    value = {"w": torch.rand(size), "raw": bytearray(b"x" * MIB)}
    puts = [producer.put("q", value), producer.put("q", "second")]
    with pytest.raises(ConfigError, match=r"\['w'\]"):
        taker.take("q", {"w": torch.zeros(3)}).result(WAIT)
    assert not puts[0].done()
    got = taker.take("q", into := {"w": torch.zeros(size)}).result(WAIT)
    assert got["w"] is into["w"] and torch.equal(got["w"], value["w"])
    assert got["raw"] == value["raw"] and puts[0].result(WAIT) is None
    assert taker.take("q").result(WAIT) == "second"


def explode():
    raise ImportError("not installed here")


class Unreadable:
    def __reduce__(self):
        return explode, ()


def test_a_value_that_cannot_be_unpickled_fails_at_both_ends_and_blocks_nothing(queues):
    producer, taker = queues.member(), queues.member()
    puts = [producer.put("q", Unreadable()), producer.put("q", 2)]
    for future in (taker.take("q"), puts[0]):
        with pytest.raises(ConfigError, match="not installed here"):
            future.result(WAIT)
    assert taker.take("q").result(WAIT) == 2


@SIZES
def test_a_claim_that_overtakes_a_cancelled_one_gets_the_value(queues, size):
    producer, first, second = (queues.member() for _ in range(3))
    claims, release = hold_back(producer, protocol.PutClaim)
    put, take = producer.put("q", block(7, size)), first.take("q")
    until(lambda: claims)
    _, release_receipts = hold_back(producer, protocol.Receipt)
    take.cancel()
    other = second.take("q")
    until(lambda: len(claims) == 2)
    on_its_loop(producer._endpoint, lambda: [producer._producer.on_claim(*c) for c in claims])
    claims.clear()
    release_receipts()
    release()
    assert (other.result(WAIT) == 7).all() and put.result(WAIT) is None
    until(lambda: not any(each.messages for each in list(first._endpoint._inbox._queues.values())))


def test_a_value_whose_await_is_cancelled_as_it_arrives_goes_back(queues):
    producer, taker = queues.member(), queues.member()
    into = numpy.zeros(4, numpy.uint8)

    async def give_up():
        task = asyncio.create_task(take := taker.take("q", into))
        await asyncio.sleep(0)
        producer.put("q", block(5, 4)).result(WAIT)  # The task can't wake meanwhile.
        assert take.done() and task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        into[:] = 0

    asyncio.run(give_up())
    assert (producer.take("q").result(WAIT) == 5).all()


def test_a_take_that_nobody_can_ask_any_more_gives_its_value_back(queues):
    producer, taker = queues.member(), queues.member()
    with pytest.raises(TimeoutError):
        taker.take("q").result(0)
    producer.put("q", 42).result(WAIT)
    assert taker.take("q").result(WAIT) == 42
    queues.waiting(0, 0)


@SIZES
def test_a_taker_whose_producer_is_lost_gets_the_next_value(queues, size):
    lost, producer, taker = (queues.member() for _ in range(3))
    claims, _ = hold_back(lost, protocol.PutClaim)
    doomed, take = lost.put("q", block(1, size)), taker.take("q")
    until(lambda: claims)
    put = producer.put("q", block(2, size))
    queues.lose(lost)
    assert (take.result(WAIT) == 2).all() and put.result(WAIT) is None
    assert doomed.cancel()


def test_a_lost_taker_fails_a_put_only_if_it_had_claimed_it(queues):
    producer, unaware, claiming, last = (queues.member() for _ in range(4))
    matches, _ = hold_back(unaware, protocol.Matched)
    receipts, release = hold_back(producer, protocol.Receipt)
    put, doomed = producer.put("q", 1), unaware.take("q")
    until(lambda: matches)
    queues.lose(unaware)
    assert claiming.take("q").result(WAIT) == 1 and doomed.cancel()
    until(lambda: receipts)
    queues.lose(claiming)
    with pytest.raises(MemberLostError, match="may or may not have been taken"):
        put.result(WAIT)
    release()
    take = last.take("q")
    assert producer.put("q", 2).result(WAIT) is None and take.result(WAIT) == 2


def test_under_cancellations_each_value_is_taken_once_and_unchanged(queues):
    producers, takers = [queues.member() for _ in range(2)], [queues.member() for _ in range(3)]
    taken, stop = [], threading.Event()

    def produce(me, numbers):
        for number in numbers:
            value = numpy.full(random.choice([2, 100_000]), number)
            me.put("q", value).result(WAIT)
            value[:] = -1

    def take(me):
        delay = 0.002
        while not stop.is_set():
            taking = me.take("q")
            stop.wait(random.random() * delay)
            delay *= 1.2 if taking.cancel() else 0.7  # Stays near the length of a handover.
            if not taking.cancelled():
                taken.extend(numpy.unique(taking.result()))

    with ThreadPoolExecutor() as pool:
        taking = [pool.submit(take, me) for me in takers]
        try:
            list(pool.map(produce, producers, [range(150), range(150, 300)]))
        finally:
            stop.set()
    assert [each.result() for each in taking] and sorted(taken) == list(range(300))
    queues.waiting(0, 0)


def test_a_cancelled_put_leaves_the_queue_and_bad_input_is_refused(queues):
    me = queues.member()
    put = me.put("q", 1)
    queues.waiting(1, 0)
    assert put.cancel()
    queues.waiting(0, 0)
    for name in ("", 3, None):
        with pytest.raises(ConfigError, match="queue's name"):
            me.take(name)
    with pytest.raises(ConfigError, match="can't be pickled"):
        me.put("q", threading.Lock())


def test_a_coordinator_out_of_reach_is_named(queues):
    me = queues.member()
    on_its_loop(queues.endpoint, queues.endpoint._listener.close)
    with pytest.raises(TransportError, match=r"queues need port \d+ of the coordinator"):
        me.take("q").result(WAIT)
