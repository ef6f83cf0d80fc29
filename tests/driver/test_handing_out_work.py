"""`each`, calls by name, `map`, and the queues and collectives, on Ray."""

import asyncio
import itertools
import os
import pickle
import sys
import threading
import time
import traceback

import numpy
import pytest
import ray
from waiting import WAIT, until

import raymesh
from raymesh import ConfigError, MemberError, MemberLostError, RaymeshError


class Base:
    def __init__(self):
        self.seen = []

    def name(self):
        return "base"

    def note(self, item, other=None):
        self.seen.append(item)
        return item, other

    async def double(self, item):
        return 2 * item

    @staticmethod
    def negate(item):
        return -item


class Worker(Base):
    def name(self):
        return "worker"


class Picky(Exception):
    def __init__(self, code, place):
        super().__init__(f"code {code} at {place}")
        self.code, self.lock = code, threading.Lock()


@pytest.fixture(scope="module")
def latest(mesh):
    """A test that refreshes the group puts the new one here."""
    with mesh.spawn(Worker, scale=3).result(WAIT) as group:
        yield [group]


@pytest.fixture
def group(latest):
    latest[0].call(lambda worker: worker.seen.clear()).result(WAIT)
    return latest[0]


def seen(group):
    return group.call(lambda worker: worker.seen).result(WAIT)


def waiting(mesh):
    return [(each.name, each.puts, each.takes) for each in mesh.status().result(WAIT).queues]


def test_each_gives_every_rank_its_value_and_a_name_finds_the_override(group):
    got = group.call("note", raymesh.each(["a", "c", "d"]), other=raymesh.each(range(3)))
    assert got.result(WAIT) == [("a", 0), ("c", 1), ("d", 2)]
    assert group.call("name").result(WAIT) == ["worker"] * 3
    assert group.call("negate", raymesh.each([1, 2, 3])).result(WAIT) == [-1, -2, -3]
    assert pickle.loads(pickle.dumps(group[1])).call("double", 4).result(WAIT) == 8


def test_bad_input_is_refused_before_any_member_runs(group):
    for message, call in {
        "is 2, and the group's size is 3": lambda: group.call("note", raymesh.each([1, 2])),
        "endless": lambda: group.call("note", raymesh.each(itertools.count())),
        "can't be sent": lambda: group.call("note", raymesh.each([1, 2, threading.Lock()])),
        "whole argument": lambda: group.call("note", [raymesh.each([1, 2, 3])]),
        "whole argument of group.call": lambda: group[0].call("note", raymesh.each([1])),
        "a value for each rank": lambda: raymesh.each("abc"),
        "Worker has no method 'nate'. Did you mean": lambda: group.call("nate"),
        "no method 'seen'": lambda: group.map("seen", [1]),
        "iterable of items": lambda: group.map("note", 3),
        "max_failures": lambda: group.map("note", [1], max_failures=-1),
    }.items():
        with pytest.raises(ConfigError, match=message):
            call()
    assert seen(group) == [[], [], []]


def test_errors_keep_their_cause_and_print_under_public_names(group):
    def refuse(_):
        raise Picky(7, "here")

    error = group.call(refuse).exception(WAIT)
    for each in (error, ray.cloudpickle.loads(ray.cloudpickle.dumps(error))):
        assert type(each.__cause__) is Picky and each.cause is each.__cause__
        assert (each.cause.code, str(each.cause)) == (7, "code 7 at here")
        assert "".join(traceback.format_exception(each)).count("in refuse") == 1
    error = group.call(lambda _: raymesh.context().broadcast(1, source=3)).exception(WAIT)
    for each in (error, pickle.loads(pickle.dumps(error))):
        assert isinstance(each, ConfigError) and isinstance(each, MemberError)
        shown = traceback.format_exception_only(each)[0]
        assert shown.startswith("raymesh.MemberError: rank") and "from 0 to 2, not 3" in shown
    assert repr(raymesh.Published) == "<class 'raymesh.Published'>"


def test_map_gives_every_result_once_and_in_order(group):
    assert list(group.map("double", range(2000))) == list(range(0, 4000, 2))
    assert sorted(group.map("negate", range(500), ordered=False)) == list(range(-499, 1))
    assert list(group.map(lambda worker, n: worker.double(n), range(50))) == list(range(0, 100, 2))
    assert list(group.map(lambda _, ref: ray.get(ref), map(ray.put, "ab"))) == ["a", "b"]
    assert list(group.map("note", [])) == []
    assert list(group.map("negate", group.map("double", range(9)))) == list(range(0, -18, -2))


def test_map_copes_with_buffers_that_are_reused_at_either_end(group):
    def reused():
        buffer = numpy.zeros(3)
        for number in range(300):
            buffer[:] = number
            yield buffer

    def echo(worker, item):
        (buffer := vars(worker).setdefault("buffer", numpy.zeros(3)))[:] = item
        return buffer

    assert [each[0] for each in group.map(echo, reused())] == list(range(300))
    calls = [group[0].call(echo, number) for number in range(100)]
    assert [call.result(WAIT)[0] for call in calls] == list(range(100))


async def test_map_works_with_async_for_and_async_items(group):
    async def items():
        while (number := await requests.get()) < 40:
            yield number

    requests, got = asyncio.Queue(), []
    requests.put_nowait(0)
    async for each in group.map("negate", items()):
        got.append(each)
        requests.put_nowait(len(got))
    assert got == [-n for n in range(40)]
    assert [each async for each in group.map("negate", range(40))] == got


@pytest.mark.parametrize(("count", "seconds"), [(800, 0), (60, 0.01)])
def test_a_slow_item_holds_up_no_other(group, tmp_path, count, seconds):
    def work(_, number):
        time.sleep(seconds)
        until(lambda: number != count // 2 or (tmp_path / "go").exists())
        return number

    results = iter(group.map(work, range(count), ordered=False))
    assert {*itertools.islice(results, count - 1)} == {*range(count)} - {count // 2}
    (tmp_path / "go").touch()
    assert list(results) == [count // 2]


def test_async_calls_pass_the_items_that_wait_at_a_member(group, mesh):
    def work(_, number):
        time.sleep(0.01)
        return number if number < 20 else raymesh.context().take("never").result()

    results = iter(group.map(work, itertools.count()))
    assert list(itertools.islice(results, 20)) == list(range(20))
    until(lambda: waiting(mesh))
    assert group.call("double", 1).result(WAIT) == [2, 2, 2]


def test_a_member_runs_one_async_item_at_a_time(group):
    async def work(worker, number):
        worker.seen.append(number)
        await asyncio.sleep(0.005)
        return len(worker.seen), worker.seen.pop()

    assert list(group.map(work, range(60))) == [(1, number) for number in range(60)]


def test_an_endless_iterator_is_drawn_a_window_ahead_and_leaving_cancels(group, mesh):
    def work(_, number):
        return number if number < 1000 else raymesh.context().take("never").result()

    results = group.map(work, numbers := itertools.count())
    for number in results:
        if number == 999:
            until(lambda: waiting(mesh))
            break
    assert next(numbers) <= 1000 + 3 * 64
    until(lambda: not waiting(mesh))
    assert group.call("name").result(WAIT) == ["worker"] * 3
    with pytest.raises(RaymeshError, match="loop over it was left"):
        next(results)


def test_an_error_comes_after_the_results_before_it(group):
    def broken():
        yield from range(5)
        raise OSError("unreadable")

    for fn, items, kind, message in [
        (lambda _, n: n + 0 // (5 - n), range(99), MemberError, "item 5 of map"),
        (lambda _, n: sys.exit(1) if n == 5 else n, range(99), MemberError, "item 5 of map"),
        (lambda _, n: n, broken(), OSError, "unreadable"),
        (lambda _, n: n, [*range(5), threading.Lock()], ConfigError, "item 5 of map can't be sent"),
    ]:
        got = []
        with pytest.raises(kind, match=message):
            got.extend(group.map(fn, items))
        assert got == list(range(5))


def test_values_go_from_producers_to_a_taker_and_status_shows_who_waits(group, mesh):
    def produce(_, size):
        me = raymesh.context()
        me.put("numbers", numpy.full(size, me.rank)).result()

    async def take(_):
        return int((await raymesh.context().take("numbers")).sum())

    puts = [group[1].call(produce, 2_000_000), group[2].call(produce, 5)]
    until(lambda: waiting(mesh) == [("numbers", 2, 0)])
    assert "waiting puts" in str(mesh.status().result(WAIT))
    assert sorted(group[0].call(take).result(WAIT) for _ in puts) == [10, 2_000_000]
    assert [put.result(WAIT) for put in puts] == [None, None]


def test_a_call_that_has_raised_takes_nothing(group, mesh):
    def give_up(worker):
        worker.seen.append(raymesh.context().take("numbers").done())
        raise ValueError

    assert type(group[0].call(give_up).exception(WAIT).cause) is ValueError
    until(lambda: not waiting(mesh))


def test_collectives_work_in_plain_and_async_code(group):
    def plain(_):
        me = raymesh.context()
        me.barrier().result()
        return me.all_gather(me.broadcast(Picky if me.rank == 2 else None, 2).result()).result()

    async def on_the_loop(_):
        me = raymesh.context()
        await me.barrier()
        return (await me.broadcast(numpy.full(2_000_000, me.rank), 1)).sum()

    calls = [group.call(plain), group.call(on_the_loop)]
    assert [call.result(WAIT) for call in calls] == [[[Picky] * 3] * 3, [2_000_000] * 3]


def test_cancelling_a_call_frees_the_ranks_that_wait_in_a_collective(group, mesh):
    def serve(_):
        me = raymesh.context()
        me.broadcast(me.take("requests").result() if me.rank == 0 else None).result()

    serving = group.call(serve)
    until(lambda: waiting(mesh))
    serving.cancel()
    assert group.call("name").result(WAIT) == ["worker"] * 3


def test_map_outlives_members_follows_a_refresh_and_gives_up_on_a_fatal_item(latest, tmp_path):
    def work(_, number):
        if number == 100 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        time.sleep(0.002)
        return number, os.getpid()

    group, numbers, refresh = latest[0], [], None
    first = {member.pid for member in group}
    for number, pid in group.map(work, itertools.count()):
        numbers.append(number)
        if number == 100:
            error = group[0].call(lambda _: raymesh.context().barrier()).exception(WAIT)
            assert type(error) is MemberLostError
            refresh = group.refresh()
        if pid not in first:
            break
    assert numbers == list(range(len(numbers)))
    group = refresh.result(WAIT)
    with pytest.raises(MemberLostError, match="failure 2, and max_failures is 1"):
        list(group.map(lambda *_: os._exit(1), [0], max_failures=1))
    with pytest.raises(MemberLostError, match="no member of group"):
        list(group.map(lambda *_: os._exit(1), [0]))
