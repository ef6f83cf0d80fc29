"""Ranks in this process, each on its own loop, without Ray."""

import threading

import pytest
import torch
from local_mesh import LocalMember, failures, results
from two_ends import MIB
from waiting import WAIT, until

from raymesh import ConfigError, MemberLostError, RaymeshError, TransportError

ROUTES = {"carried": ("aaa", 16), "direct": ("aaa", 3 * MIB), "relayed": ("abc", 2 * MIB)}


@pytest.fixture
def group(local_mesh):
    return lambda hosts="aaa": local_mesh.group(*hosts)


def table_of(me):
    return me.client.membership.main.table


def is_clean(me):
    return not (me.client.membership.main.pending or table_of(me).open or table_of(me).failed)


def test_a_barrier_waits_for_the_last_rank(group):
    ranks = group()
    for last in ranks:
        early = [rank.barrier() for rank in ranks if rank is not last]
        until(lambda: sum(len(c.arrivals) for c in [*table_of(ranks[0]).open.values()]) == 2)
        assert not any(each.done() for each in early)
        assert results([*early, last.barrier()]) == [None] * 3
    until(lambda: all(map(is_clean, ranks)))


@pytest.mark.parametrize("route", ROUTES)
def test_broadcasts_at_once_each_give_their_own_value(group, local_mesh, route):
    hosts, size = ROUTES[route]
    ranks = group(hosts)
    values = [{"w": torch.rand(size), "raw": bytes([n]) * size, "step": n} for n in range(4)]
    intos = [{"w": torch.zeros(size)} for _ in ranks]
    calls = [
        [me.broadcast(value if me.rank == 1 else None, 1) for value in values[:3]]
        + [me.broadcast(values[3] if me.rank == 2 else None, 2, into=intos[me.rank])]
        for me in ranks
    ]
    for into, got in zip(intos, map(results, calls), strict=True):
        for ours, theirs in zip(got, values, strict=True):
            assert torch.equal(ours["w"], theirs["w"]) and ours["raw"] == theirs["raw"]
        assert got[3]["w"] is into["w"] and [each["step"] for each in got] == [0, 1, 2, 3]
    assert (ranks[0].received() > 0) == (route == "relayed")
    until(lambda: not local_mesh.run(lambda: list(local_mesh.directory.report())))
    until(lambda: all(map(is_clean, ranks)))


def test_all_gather_gives_copies_of_values_of_any_size(group):
    ranks, values = group(), [torch.rand(3 * MIB), None, torch.rand(4)]
    for got in results(map(LocalMember.all_gather, ranks, values)):
        assert got[1] is None and got[0] is not values[0] and got[2] is not values[2]
        assert torch.equal(got[0], values[0]) and torch.equal(got[2], values[2])


def test_a_group_of_one_needs_nobody(group):
    (me,) = group("a")
    assert results([me.barrier(), me.broadcast(None), me.all_gather(2)]) == [None, None, [2]]


def test_different_calls_are_named_and_the_next_one_works(group):
    a, b, c = ranks = group()
    for error in failures([a.barrier, lambda: b.broadcast(1, 1), lambda: c.broadcast(1, 2)]):
        assert type(error) is ConfigError
        assert "rank 0 called barrier(); rank 1 called broadcast(source=1); rank 2 called" in str(
            error
        )
    assert results(me.all_gather(me.rank) for me in ranks) == [[0, 1, 2]] * 3


@pytest.mark.parametrize("bad", [0, 1])
def test_a_call_that_cannot_begin_fails_on_every_rank(group, bad):
    ranks = group()
    for source in (3, -1, True, "0"):
        calls = [
            lambda me=me, s=source: me.broadcast(1, s if me.rank == bad else 0) for me in ranks
        ]
        assert all("from 0 to 2" in str(error) for error in failures(calls))
    values = [threading.Lock() if me.rank == bad else 1 for me in ranks]
    errors = failures([lambda me=me: me.all_gather(values[me.rank]) for me in ranks])
    assert f"all_gather of rank {bad} failed: the value can't be pickled" in str(errors[2])
    until(lambda: all(map(is_clean, ranks)))


@pytest.mark.parametrize("route", ["direct", "relayed"])
def test_a_mismatched_into_does_not_leave_the_source_waiting(group, route):
    hosts, size = ROUTES[route]
    a, b, c = ranks = group(hosts)
    into = torch.zeros(3)
    calls = [lambda: a.broadcast(torch.rand(size)), lambda: b.broadcast(None, 0, into=into)]
    errors = failures([*calls, lambda: c.broadcast(None)])
    assert all(type(error) is ConfigError for error in errors) and not into.any()
    assert "broadcast of rank 1 failed" in str(errors[0])
    assert results(me.barrier() for me in ranks) == [None] * 3


def test_a_cancellation_reaches_ranks_that_come_later(group):
    a, b, c = group()
    b.barrier().cancel()
    until(lambda: table_of(a).failed)
    for error in failures([a.barrier, c.barrier]):
        assert type(error) is RaymeshError and "rank 1 failed: it was cancelled" in str(error)


@pytest.mark.parametrize("lost", [0, 2])
def test_a_lost_rank_is_an_error_in_the_others(group, local_mesh, lost):
    ranks = group()
    waiting = [me.barrier() for me in ranks if me.rank != lost]
    local_mesh.lose(ranks[lost])
    later = [me.all_gather(1) for me in ranks if me.rank != lost]
    for future in waiting + later:
        error = future.exception(WAIT)
        assert type(error) is MemberLostError and error.rank == lost


def test_a_collective_ends_with_its_generation(group, local_mesh):
    ranks = group()
    waiting = ranks[1].barrier()
    local_mesh.enter_generation(ranks, 1)
    assert type(waiting.exception(WAIT)) is TransportError
    assert results(me.barrier() for me in ranks) == [None] * 3


@pytest.mark.parametrize("route", ROUTES)
def test_a_value_may_change_as_soon_as_its_collective_has_been_called(group, route):
    hosts, size = ROUTES[route]
    first, *others = group(hosts)
    value, into = torch.ones(size), torch.zeros(size)
    calls = [first.broadcast(value, into=into), first.all_gather(value)]
    value.zero_()
    for rank in others:
        calls += [rank.broadcast(None), rank.all_gather(None)]
    got = results(calls)
    assert all(each.min() == 1 for each in [into, *got[::2], *(each[0] for each in got[1::2])])
