"""Ranks that make different calls, come late or never come. Real clients, without Ray."""

import gc
import time
import weakref

import numpy
import pytest
from local_mesh import failures, results
from waiting import WAIT, until

from raymesh import ConfigError, RaymeshError
from raymesh._future import ignore_failure, shield
from raymesh._group import stalls
from raymesh._group.membership import Scope
from raymesh._publishing.requests import Announce
from raymesh.transport._messaging.protocol import Ping

CALLS = {
    "barrier()": lambda me: me.barrier(),
    "publish('k', together=True)": lambda me: me.publish("k", 1, together=True),
    "fetch('k', together=True)": lambda me: me.fetch("k", together=True),
    "fetch('other', together=True)": lambda me: me.fetch("other", together=True),
    "commit()": lambda me: me.client.membership.exchange(me._scope(""), "commits", "commit()", 1),
}


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(stalls, "STALL_SECONDS", 0.05)
    monkeypatch.setattr(stalls, "TICK_SECONDS", 0.01)


def awaited(me, future):
    return me.main.tasks.launch(shield(future))


def in_a_group_call(ranks):
    """Gives the set of the ranks that have returned from it."""
    returned = set()
    for me in ranks:
        scope = Scope("call")
        me._scope = lambda _what, scope=scope: scope
        me.client.membership.find_scope = lambda _, me=me, scope=scope: (scope, me.rank in returned)
    return returned


@pytest.mark.parametrize("first", CALLS)
def test_ranks_that_wait_in_different_calls_are_told_who_called_what(local_mesh, first):
    others = [name for name in CALLS if name != first]
    ranks = local_mesh.group(*"aaaab")
    waits = [awaited(me, CALLS[name](me)) for me, name in zip(ranks, [first, *others], strict=True)]
    for wait in waits:
        error = wait.exception(WAIT)
        assert type(error) is ConfigError
        for rank, name in enumerate([first, *others]):
            assert f"rank {rank} called {name}" in str(error)


def test_a_mismatch_is_found_while_the_main_loop_of_rank_0_is_blocked(local_mesh):
    first, second = local_mesh.group("a", "a")
    committing = CALLS["commit()"](first)
    first.main.loop.call_soon_threadsafe(committing._block, WAIT)
    assert "rank 0 called commit(); rank 1 called barrier()" in str(
        second.barrier().exception(WAIT)
    )
    assert type(committing.exception(WAIT)) is ConfigError


def test_ranks_that_wait_for_a_real_key_hear_of_a_bad_one(local_mesh):
    first, second = local_mesh.group("a", "a")
    with pytest.raises(ConfigError, match="a key is"):
        second.fetch(None, together=True)
    with pytest.raises(ConfigError, match=r"rank 1 called fetch\(a bad key"):
        first.fetch("w", together=True).result(WAIT)


def test_calls_in_another_order_are_no_mismatch_while_a_rank_works(local_mesh):
    first, second = local_mesh.group("a", "a")
    publishing = first.publish("k", 1, together=True)  # It doesn't wait for this yet.
    waiting = awaited(second, second.barrier())
    time.sleep(5 * stalls.STALL_SECONDS)
    assert results([first.barrier(), waiting]) == [None, None]
    assert results([publishing, second.publish("k", 1, together=True)]) == [1, 1]


def test_ranks_that_all_wait_for_a_version_are_no_mismatch(local_mesh):
    *ranks, (publisher,) = *local_mesh.group("a", "a"), local_mesh.group("a")
    fetching = [awaited(me, me.fetch("k", together=True)) for me in ranks]
    waiting = awaited(ranks[1], ranks[1].barrier())
    time.sleep(5 * stalls.STALL_SECONDS)
    publisher.publish("k", 3)
    assert [each.value for each in results(fetching)] == [3, 3]
    assert results([ranks[0].barrier(), waiting]) == [None, None]


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("gone", [0, 2])
def test_nobody_waits_for_a_rank_whose_call_has_returned(local_mesh, call, gone):
    ranks = local_mesh.group(*"aab")
    in_a_group_call(ranks).add(gone)
    for error in failures([lambda me=me: CALLS[call](me) for me in ranks if me.rank != gone]):
        assert type(error) is ConfigError and f"rank {gone} of group" in str(error)
        assert "has returned" in str(error) and call in str(error)


def test_a_rank_may_return_once_it_has_begun_the_call(local_mesh):
    ranks = local_mesh.group(*"aab")
    returned = in_a_group_call(ranks)
    early = [me.barrier() for me in ranks[:2]]
    returned.add(1)
    time.sleep(5 * stalls.STALL_SECONDS)
    assert results([*early, ranks[2].barrier()]) == [None] * 3


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("late", [0, 1])
def test_a_late_rank_learns_of_each_failure_however_many_there_were(local_mesh, call, late):
    ranks = local_mesh.group("a", "a")
    membership = ranks[0].client.membership
    assert CALLS[call](ranks[1 - late]).cancel()
    for _ in range(1100 if call == "barrier()" else 3):
        ignore_failure(CALLS[call](ranks[1 - late])).cancel()
    tables = membership.main.table, membership.service.table
    until(lambda: any(table.failed for table in tables))
    with pytest.raises(RaymeshError, match=f"of rank {1 - late} failed: it was cancelled"):
        CALLS[call](ranks[late]).result(WAIT)
    local_mesh.enter_generation(ranks, 1)
    until(lambda: not any(table.failed or table.open for table in tables))


def test_the_failures_of_an_abandoned_group_call_are_forgotten(local_mesh):
    ranks = local_mesh.group("a", "a")
    in_a_group_call(ranks)
    ranks[1].barrier().cancel()
    table = ranks[0].client.membership.main.table
    until(lambda: table.failed)
    ranks[0].main.loop.call_soon_threadsafe(ranks[0].main.abandon_call, "call")
    until(lambda: not table.failed)


@pytest.mark.parametrize("mishap", ["cancels", "loses rank 0"])
def test_a_version_that_is_listed_just_then_stays_whole(local_mesh, mishap):
    ranks, (reader,) = local_mesh.group("a", "b"), local_mesh.group("c")
    link = ranks[0].client.link
    request = link.request

    async def cancel_then_announce(announce):
        answer = await request(announce)
        if mishap == "cancels":
            second.cancel()
        else:
            cut_off = ranks[1].client.membership.service.on_lost
            ranks[1].endpoint.loop.call_soon_threadsafe(cut_off, ranks[0].id, "it can't be reached")
        await ranks[0].endpoint.peer(ranks[1].endpoint.local.address).ask(Ping())
        return answer

    link.request = lambda asked: (
        cancel_then_announce(asked) if type(asked) is Announce else request(asked)
    )
    second = ranks[1].publish("k", {1: numpy.ones(9)}, together=True)
    assert ranks[0].publish("k", {0: numpy.ones(9)}, together=True).result(WAIT) == 1
    assert second.cancelled() if mishap == "cancels" else second.result(WAIT) == 1
    assert reader.fetch("k").result(WAIT).value.keys() == {0, 1}
    store = ranks[1].service.state.store
    until(lambda: [(each.version, each.released_at) for each in store.of_key("k")] == [(1, None)])


def test_a_verdict_just_after_the_loss_of_rank_0_leaves_the_version_whole(local_mesh):
    ranks, (reader,) = local_mesh.group("a", "b"), local_mesh.group("c")
    place = ranks[1].client.membership.service
    on_verdict = place.on_verdict

    def lose_rank_0_first(verdict):
        place.on_lost(ranks[0].id, "it can't be reached")
        on_verdict(verdict)

    place.on_verdict = lambda each: (lose_rank_0_first if each.is_last else on_verdict)(each)
    calls = [me.publish("k", {n: numpy.ones(9)}, together=True) for n, me in enumerate(ranks)]
    assert results(calls) == [1, 1]
    assert reader.fetch("k").result(WAIT).value.keys() == {0, 1}


def test_two_group_calls_may_publish_one_key_in_either_order(local_mesh):
    ranks, calls = local_mesh.group("a", "a"), []
    for me, order in zip(ranks, ("ab", "ba"), strict=True):
        for call in order:
            me._scope = lambda _what, scope=Scope(call): scope  # noqa: B008
            calls.append(me.publish("k", call, together=True))
    assert results(calls) == [1, 2, 2, 1]


@pytest.mark.parametrize("call", ["fetch", "hold", "all_gather", "broadcast"])
def test_a_result_is_freed_as_soon_as_it_is_dropped(local_mesh, call):
    ranks = local_mesh.group("a", "a")
    value = numpy.ones(1 << 18)
    ranks[0].publish("w", value).result(WAIT)
    start, part_of = {
        "fetch": (lambda me: me.fetch("w", together=True), lambda got: got.value),
        "hold": (lambda me: me.hold("w", together=True), lambda got: got),
        "all_gather": (lambda me: me.all_gather(value), lambda got: got[0]),
        "broadcast": (lambda me: me.broadcast(value), lambda got: got),
    }[call]
    gc.disable()
    try:
        kept = weakref.ref(part_of(results(map(start, ranks))[1]))
        until(lambda: kept() is None)
    finally:
        gc.enable()
