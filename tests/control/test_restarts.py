"""Real clients and the real core outlast the coordinator's death, without Ray."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
from local_mesh import publish_together, restarting, results, run_on
from two_ends import MIB, block
from waiting import WAIT, until

import raymesh
from raymesh import MemberLostError, RaymeshError, Slice
from raymesh._control.core import learning
from raymesh._event_loop import on_loop


@pytest.fixture(autouse=True)
def quick_redials(monkeypatch):
    monkeypatch.setattr("raymesh._link._REDIAL_SECONDS", 0.01)


def unreleased(me):
    return len(me.service.state.store.unreleased())


def test_messages_and_collectives_go_on_meanwhile_and_the_rest_waits(local_mesh):
    a, b = local_mesh.group("a", "b")
    a.publish("w", "old").result(WAIT)
    local_mesh.kill()
    until(lambda: a.client.link.is_down and b.client.link.is_down)
    waiting = [b.fetch("w"), b.take("q"), a.put("q", "value")]
    sending = a.send(block(7, 8 * MIB), 1)  # The pair has no route as yet.
    assert b.recv(0).result(WAIT).all() and sending.result(WAIT) is None
    assert results(me.all_gather(me.rank) for me in (a, b)) == [[0, 1]] * 2
    assert not any(each.done() for each in waiting)
    local_mesh.revive()
    fetched, taken, _ = results(waiting)
    assert (fetched.value, fetched.version, taken) == ("old", 1, "value")


def test_versions_keep_rising_even_if_nobody_who_knew_the_last_is_left(local_mesh):
    first, second = local_mesh.group("a", "a")
    for key in ("kept", "kept", "gone"):
        first.publish(key, 0).result(WAIT)
    first.unpublish("gone").result(WAIT)
    local_mesh.restart()
    local_mesh.lose(first)
    local_mesh.restart()
    assert results(second.publish(key, 1) for key in ("kept", "gone")) == [3, 2]


def test_a_copy_stands_in_for_a_publisher_that_has_died_meanwhile(local_mesh):
    publisher, relay, reader = local_mesh.group("a", "b", "c")
    publisher.publish("w", block(3)).result(WAIT)
    relay.fetch("w").result(WAIT)
    local_mesh.restart()
    local_mesh.lose(publisher)
    assert (reader.fetch("w").result(WAIT).value == 3).all()


def test_a_held_version_stays_and_goes_when_it_is_closed(local_mesh):
    publisher, reader = local_mesh.group("a", "b")
    publisher.publish("w", {"x": block(1, 9)}).result(WAIT)
    with reader.hold("w").result(WAIT) as version:
        local_mesh.restart()
        publisher.publish("w", {"x": block(2, 9)}).result(WAIT)
        assert (version.read({"x": block(0, 9)}).result(WAIT)["x"] == 1).all()
        assert unreleased(publisher) == 2
    until(lambda: unreleased(publisher) == 1)


def test_a_cancelled_fetch_keeps_no_version(local_mesh):
    publisher, reader = local_mesh.group("a", "a")
    local_mesh.kill()
    fetching = reader.fetch("w")
    until(lambda: reader.client.link._questions)
    fetching.cancel()
    until(lambda: not reader.service.state.holdings._reads)
    local_mesh.revive()
    for value in range(2):
        publisher.publish("w", value).result(WAIT)
    until(lambda: unreleased(publisher) == 1)


def test_values_keep_their_order_across_producers(local_mesh):
    *producers, taker = local_mesh.group("a", "b", "c", "d")
    for number in range(12):
        producers[-number % 3].put("q", number)
        producers[-number % 3].client.queues.catch_up().result(WAIT)
    local_mesh.restart()
    producers[0].put("q", 12)
    assert [taker.take("q").result(WAIT) for _ in range(13)] == list(range(13))


def test_a_client_that_is_blocked_holds_nobody_up_and_loses_nothing(local_mesh, monkeypatch):
    monkeypatch.setattr(learning, "_PATIENCE_SECONDS", 0.05)
    blocked, producer, taker = local_mesh.group("a", "a", "a")
    producer.publish("w", {"x": block(1)}).result(WAIT)
    version = blocked.hold("w").result(WAIT)
    late = blocked.put("late", "kept")
    blocked.client.queues.catch_up().result(WAIT)
    release = threading.Event()
    for loop in (blocked.main.loop, blocked.endpoint.loop):
        on_loop(loop, release.wait, WAIT)
    try:
        local_mesh.restart()
        producer.put("q", "prompt")
        assert taker.take("q").result(WAIT) == "prompt"
        assert producer.publish("w", {"x": block(2)}).result(WAIT) == 2
    finally:
        release.set()
    assert taker.take("late").result(WAIT) == "kept" and late.result(WAIT) is None
    with version:
        assert (version.read({"x": block(0)}).result(WAIT)["x"] == 1).all()
    until(lambda: unreleased(producer) == 1)


def test_a_ticket_and_its_guests_outlast_it(local_mesh):
    ticket = local_mesh.invite("pair", 2)
    with ThreadPoolExecutor() as pool:
        early = pool.submit(raymesh.join, ticket, timeout=WAIT)
        until(lambda: local_mesh.state.guests)
        local_mesh.kill()
        late = pool.submit(raymesh.join, ticket, rank=1, timeout=WAIT)
        until(late.running)
        local_mesh.revive()
        with early.result(WAIT) as first, late.result(WAIT) as second:
            first.publish("w", "theirs").result(WAIT)
            local_mesh.restart()
            assert second.fetch("w").result(WAIT).value == "theirs"
        again = [pool.submit(raymesh.join, ticket, rank=rank, timeout=WAIT) for rank in range(2)]
        for guest in results(again):
            with guest:
                assert guest.generation == 1


def test_a_guest_that_dies_meanwhile_is_noticed(local_mesh):
    ticket = local_mesh.invite("pair", 2)
    with ThreadPoolExecutor() as pool:
        joining = [pool.submit(raymesh.join, ticket, rank=rank, timeout=WAIT) for rank in range(2)]
    survivor, doomed = results(joining)
    local_mesh.kill()
    run_on(doomed._stay._loop, lambda: doomed._stay._end(RaymeshError("it has died")))
    assert doomed._client.closed.wait(WAIT)
    local_mesh.revive()
    with survivor:
        until(lambda: [each.state for each in local_mesh.status().members] == ["alive", "lost"])
        with pytest.raises(MemberLostError):
            survivor.barrier().result(WAIT)


@pytest.mark.parametrize("seed", range(3))
def test_no_value_is_lost_or_taken_twice_whenever_it_dies(local_mesh, seed):
    *producers, first, second = local_mesh.group("a", "b", "a", "b")

    def take(me, count):
        chance, taken = random.Random(seed), []
        while len(taken) < count:
            taking = me.take("q")
            time.sleep(0.002 * chance.random())
            if chance.random() < 0.7 or not taking.cancel():
                taken.append(taking.result(WAIT))
        return taken

    with restarting(local_mesh, seed), ThreadPoolExecutor() as pool:
        takers = [pool.submit(take, me, 50) for me in (first, second)]
        results([producers[number % 2].put("q", number) for number in range(100)])
        assert sorted(value for taken in results(takers) for value in taken) == list(range(100))
    until(lambda: local_mesh.state.learning.is_over and not local_mesh.status().queues)


@pytest.mark.parametrize("seed", range(3))
def test_each_publish_makes_one_whole_version_whenever_it_dies(local_mesh, seed):
    ranks, readers = local_mesh.group("a", "b"), local_mesh.group("a", "c", "c")
    with restarting(local_mesh, seed):
        for number in range(1, 13):
            halves = [Slice(block(number, 1000), (1000 * rank,), (2000,)) for rank in range(2)]
            assert publish_together(ranks, "w", halves) == number
            for fetched in results(me.fetch("w") for me in readers):
                assert fetched.version == number
                assert numpy.array_equal(fetched.value, block(number, 2000))
        ranks[0].unpublish("w").result(WAIT)
    until(lambda: not any(map(unreleased, ranks + readers)))
