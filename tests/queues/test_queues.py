import asyncio
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from local_queues import hold_back
from two_ends import MIB, block, on_its_loop, scripted
from waiting import WAIT, until

from raymesh import ConfigError, MemberLostError, RaymeshError, Route, TransportError
from raymesh._queues import protocol, reachability
from raymesh.transport import _registry
from raymesh.transport._messaging import frozen
from raymesh.transport._messaging.peer import Peer

SIZES = pytest.mark.parametrize("size", [16, 9 * MIB], ids=["pushed", "pulled"])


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


@SIZES
def test_a_taker_whose_producer_is_lost_gets_the_next_value(queues, size):
    lost, producer, taker = (queues.member() for _ in range(3))
    claims, _ = hold_back(lost, protocol.PutClaim)
    doomed, take = lost.put("q", block(1, size)), taker.take("q")
    until(lambda: claims)
    put = producer.put("q", block(2, size))
    queues.lose(lost)
    assert (take.result(WAIT) == 2).all() and put.result(WAIT) is None
    assert doomed.cancelled()


def test_a_lost_taker_fails_a_put_only_if_it_had_claimed_it(queues):
    producer, unaware, claiming, last = (queues.member() for _ in range(4))
    matches, _ = hold_back(unaware, protocol.Matched)
    receipts, release = hold_back(producer, protocol.Receipt)
    put, doomed = producer.put("q", 1), unaware.take("q")
    until(lambda: matches)
    queues.lose(unaware)
    assert claiming.take("q").result(WAIT) == 1 and doomed.exception(WAIT)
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


def test_puts_and_takes_end_with_a_coordinator_that_doesnt_come_back(queues, monkeypatch):
    monkeypatch.setattr("raymesh._link.RETURN_SECONDS", 0)
    me = queues.member()
    pending = me.take("q"), me.put("other", 1)
    until(lambda: len(queues.mesh.status().queues) == 2)
    queues.mesh.run(queues.mesh.links.close)
    for future in (*pending, None):
        with pytest.raises(RaymeshError, match="coordinator of mesh 'local' has died"):
            (future or me.take("q")).result(WAIT)


@pytest.mark.parametrize("size", [16, 2 * MIB, 40 * MIB], ids=["small", "pooled", "shared"])
@pytest.mark.parametrize("filling", [False, True])
def test_a_put_keeps_the_value_as_it_was_at_the_call(queues, size, filling):
    producer, taker = queues.member(), queues.member()
    strided, raw = torch.zeros(6, 4)[::2], bytearray(MIB)
    value = {"array": block(0, size), "strided": strided, "raw": raw, "list": [0]}
    value["tied"] = value["array"][:]
    for fill in range(3):
        value["array"][:] = raw[-1] = value["list"][0] = fill
        strided.fill_(fill)
        producer.put("q", value)
    raw.clear()  # No view of it is left.
    for fill in range(3):
        array = block(9, size)
        into = {"array": array, "strided": torch.ones(3, 4), "tied": array[:]} if filling else None
        got = taker.take("q", into).result(WAIT)
        assert (got["array"] == fill).all() and (got["strided"] == fill).all()
        assert (got["raw"][-1], got["list"]) == (fill, [fill])
        assert numpy.shares_memory(got["array"], got["tied"])


def test_a_put_without_a_copy_reads_the_value_when_it_is_taken(queues):
    me, value = queues.member(), block(1)
    put = me.put("q", value, False)
    value[:] = 2
    assert me.take("q").result(WAIT).min() == 2 and put.result(WAIT) is None
    with pytest.raises(ConfigError, match="copy is True or False"):
        me.put("q", 1, "no")


@pytest.mark.parametrize("can_map", [True, False])
def test_a_taken_value_is_the_takers_own_while_the_producer_goes_on(queues, monkeypatch, can_map):
    if not can_map:
        monkeypatch.setattr(frozen.PrivateMaps, "open", lambda *_: os.stat("/no such file"))
    producer, taker = queues.member(), queues.member()

    def pass_on(fill):
        producer.put("q", torch.full((2 * MIB,), float(fill)))
        return taker.take("q").result(WAIT)

    kept = [pass_on(fill)[5:] for fill in range(3)]
    kept[0] += 10
    for fill in range(3, 12):
        assert (pass_on(fill) == fill).all()
    assert [each.unique().tolist() for each in kept] == [[10], [1], [2]]
    assert bool(taker._endpoint._pullers) != can_map
    assert len(producer._local.freezer._spares) <= 6


def test_a_taker_without_a_route_leaves_the_values_to_others_and_says_so(queues, monkeypatch):
    monkeypatch.setattr(reachability, "PATIENCE_SECONDS", 0.0)
    monkeypatch.setattr(reachability, "_RETRY_SECONDS", 0.01)
    producer, cut_off, healthy, near = (queues.member() for _ in range(4))
    dial, ends = Peer.dial, {producer._local.address.id, cut_off._local.address.id}

    async def dial_unless_cut(peer, *arguments):
        if {peer.address.id, peer._local.address.id} == ends:
            raise OSError(113, "No route to host")
        return await dial(peer, *arguments)

    with monkeypatch.context() as cut:
        cut.setattr(Peer, "dial", dial_unless_cut)
        puts = [producer.put("q", number) for number in range(3)]
        with pytest.raises(TransportError, match=r"can't reach rank .*No route to host"):
            cut_off.take("q").result(WAIT)
        cut.setattr(reachability, "PATIENCE_SECONDS", WAIT)
        waiting = cut_off.take("q")
        near.put("q", "within reach")
        assert waiting.result(WAIT) == "within reach"
        waiting = cut_off.take("q")
        first_two = {healthy.take("q").result(WAIT) for _ in range(2)}
    assert first_two | {waiting.result(WAIT)} == {0, 1, 2}
    assert [put.result(WAIT) for put in puts] == [None] * 3


def test_a_taker_whose_transports_all_fail_leaves_the_value_to_others(queues):
    producer, broken, healthy = (queues.member() for _ in range(3))

    async def no_route(_case):
        return Route("", "", {"tcp": "it is blocked"})

    broken._local.negotiator = no_route
    put = producer.put("q", block(3))
    for _ in range(3):
        with pytest.raises(TransportError, match="it is blocked"):
            broken.take("q").result(WAIT)
    assert healthy.take("q").result(WAIT).min() == 3 and put.result(WAIT) is None


def slow_transport(monkeypatch):
    """Each window waits for a permit. Returns the permits, and the list of the windows begun."""
    monkeypatch.setattr(_registry, "_backends", dict(_registry._backends))
    permits, begun = threading.Semaphore(0), []

    async def act(sending, _call):
        if sending:
            begun.append(None)
            while not permits.acquire(blocking=False):
                await asyncio.sleep(0.001)

    scripted(act)
    return permits, begun


@pytest.mark.parametrize("filling", [False, True])
def test_takes_that_are_cancelled_faster_than_a_value_travels_get_it(queues, monkeypatch, filling):
    permits, begun = slow_transport(monkeypatch)
    producer, taker = queues.member(), queues.member()
    put = producer.put("q", block(7, 70 * MIB), False)
    into = block(0, 70 * MIB) if filling else None
    for _ in range(12):  # The value has five windows, and each take lets one of them through.
        take, before = taker.take("q", into), len(begun)
        permits.release()
        until(lambda take=take, before=before: len(begun) > before or take.done())
        if not take.cancel():
            break
    assert take.result(0).min() == 7 and put.result(WAIT) is None


def test_a_take_that_began_before_the_last_was_cancelled_gets_that_ones_value(queues, monkeypatch):
    permits, begun = slow_transport(monkeypatch)
    producer, taker = queues.member(), queues.member()
    for fill in (1, 2):
        producer.put("q", block(fill), False)
    first = taker.take("q")
    until(lambda: begun)
    second = taker.take("q")
    until(lambda: len(taker._taker._claims) == 2)
    assert first.cancel()
    on_its_loop(taker._endpoint, lambda: None)
    permits.release(10)
    assert [second.result(WAIT).max(), taker.take("q").result(WAIT).max()] == [1, 2]


def test_a_value_that_waits_for_a_polling_member_goes_to_one_that_waits_for_it(queues, monkeypatch):
    permits, begun = slow_transport(monkeypatch)
    producer, polling, waiting = (queues.member() for _ in range(3))
    put = producer.put("q", block(7), False)
    for count in (1, 2):
        take = polling.take("q")
        until(lambda count=count: len(begun) == count)
        assert take.cancel()
    on_its_loop(polling._endpoint, lambda: polling._taker._paused["q"][0].expiry.cancel())
    permits.release(10)
    assert not put.done() and waiting.take("q").result(WAIT).min() == 7
    queues.waiting(0, 0)


def test_a_leavers_puts_go_to_its_heir_and_keep_their_places(queues):
    leaver, other, heir, early, late = (queues.member() for _ in range(5))
    values = [block(0, 9 * MIB), "other's", torch.ones(3), bytearray(b"x" * MIB), Unreadable()]
    for count, value in enumerate(values, 1):
        (other if count == 2 else leaver).put("q", value, count != 3)
        queues.waiting(count, 0)
    claims, release = hold_back(leaver, protocol.PutClaim)
    first = early.take("q")
    until(lambda: claims)
    assert on_its_loop(leaver._endpoint, leaver.seal)
    leaver._endpoint.tasks.launch(leaver.bequeath(heir._local.address)).result(WAIT)
    release()
    queues.lose(leaver)
    assert numpy.array_equal(first.result(WAIT), values[0])
    got = [late.take("q").result(WAIT) for _ in range(3)]
    assert got[0] == values[1] and torch.equal(got[1], values[2]) and got[2] == values[3]
    with pytest.raises(ConfigError, match="not installed here"):  # The heir never opened it.
        late.take("q").result(WAIT)
    queues.waiting(0, 0)


def test_a_value_that_is_on_its_way_as_its_producer_leaves_is_taken_once(queues):
    leaver, heir, taker = (queues.member() for _ in range(3))
    receipts, release = hold_back(leaver, protocol.Receipt)
    leaver.put("q", 1)
    assert taker.take("q").result(WAIT) == 1
    until(lambda: receipts)
    on_its_loop(leaver._endpoint, leaver.seal)
    bequeathing = leaver._endpoint.tasks.launch(leaver.bequeath(heir._local.address))
    until(lambda: all(put.is_moving for put in leaver._producer.puts.values()))
    release()
    bequeathing.result(WAIT)
    assert not heir.has_puts()
    queues.waiting(0, 0)
