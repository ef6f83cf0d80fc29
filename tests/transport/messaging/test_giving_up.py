"""A receive that timed out, was cancelled or belongs to a failed call consumes nothing."""

import asyncio
import gc
import threading
import weakref

import pytest
from two_ends import MIB, block, on_its_loop, scripted
from waiting import WAIT, until

import raymesh
from raymesh._client.call import Call, current, current_call
from raymesh.transport._messaging import delivery
from raymesh.transport._messaging.delivery import Delivery


class Line:
    """A member's `Context` that gets values from another, by `recv` or by `take`."""

    def __init__(self, queues, kind):
        self.source, self.me = queues.mesh.group("a", "a")
        self.endpoint, self.kind = self.me.main, kind
        self.me._running_call = current_call

    def give(self, fill, size=8):
        if self.kind == "take":
            return self.source.put("q", block(fill, size))
        return self.source.send(block(fill, size), 1)

    def ask(self, into=None):
        return self.me.take("q", into=into) if self.kind == "take" else self.me.recv(0, into=into)

    def timed_out(self, into=None):
        future = self.ask(into)
        with pytest.raises(TimeoutError):
            future.result(0)
        return future

    def next(self, count):
        return [int(self.ask().result(WAIT).max()) for _ in range(count)]


@pytest.fixture(params=["recv", "take"])
def line(request, queues):
    gc.disable()  # Nothing here may depend on a collection.
    yield Line(queues, request.param)
    gc.enable()


FILLING = pytest.mark.parametrize("filling", [False, True], ids=["new", "into"])


@FILLING
@pytest.mark.parametrize("how", ["result", "exception", "as_completed"])
def test_one_that_timed_out_and_was_dropped_gets_and_writes_nothing(line, filling, how):
    into, errors = block(0, 8), []
    for _ in range(3):
        try:
            if how == "as_completed":
                next(raymesh.as_completed([line.ask(into if filling else None)], 0))
            else:
                getattr(line.ask(into if filling else None), how)(0)
        except TimeoutError as error:
            errors.append(str(error) if how == "as_completed" else error)
    line.give(1), line.give(2)
    assert line.next(2) == [1, 2] and not into.any() and len(errors) == 3


@FILLING
def test_one_that_timed_out_and_was_kept_goes_on_in_its_place(line, filling):
    kept = line.timed_out(block(0, 8) if filling else None)
    line.give(1).result(WAIT)
    line.give(2), line.give(3)
    assert line.next(1) == [2] and kept.result(WAIT).max() == 1
    del kept
    assert line.next(1) == [3]


@FILLING
@pytest.mark.parametrize("size", [8, 5 * MIB])
def test_values_that_came_before_the_drop_come_again_in_order_and_unchanged(line, filling, size):
    into = block(0, size) if filling else None
    first, second = line.timed_out(into), line.timed_out(into)
    for fill, future in [(1, first), (2, second)]:
        line.give(fill, size).result(WAIT)
        until(future._operation.done)
    line.give(3, size)
    del future, first
    second = line.ask()  # The old one is dropped only after the new one is made.
    assert [second.result(WAIT).max(), *line.next(2)] == [1, 2, 3]


@pytest.mark.parametrize("sign", ["done", "callback", "as_completed"])
def test_an_into_that_was_seen_to_be_filled_does_not_come_again(line, sign):
    into, called = block(0, 8), threading.Event()
    future = line.timed_out(into)
    if sign == "callback":
        future.add_done_callback(lambda _: called.set())
    line.give(1), line.give(2)
    signs = {"done": future.done, "callback": called.is_set}
    until(signs.get(sign) or (lambda: next(raymesh.as_completed([future])) is future))
    future = signs = None
    assert into.max() == 1 and line.next(1) == [2]


@pytest.mark.parametrize("size", [8, 9 * MIB])
def test_a_value_is_freed_as_soon_as_its_receiver_drops_it(line, size):
    line.give(1, size)
    value = weakref.ref(line.ask().result(WAIT))
    until(lambda: value() is None)


@FILLING
def test_one_that_was_polled_with_done_and_dropped_gets_nothing(line, filling):
    into = block(0, 8)
    assert not line.ask(into if filling else None).done()
    line.give(1)
    assert line.next(1) == [1] and not into.any()


def test_one_that_was_cancelled_too_late_and_never_asked_gives_its_value_back(line):
    future = line.ask()
    line.give(1)
    until(future._operation.done)
    assert not future.cancel()
    line.give(2)
    assert line.next(2) == [1, 2] and future.cancelled()


def test_one_that_only_a_collection_frees_gives_its_value_back(line):
    cycle = [line.timed_out()]
    cycle.append(cycle)
    line.give(1).result(WAIT)
    del cycle
    gc.collect()
    assert line.next(1) == [1]


def test_polling_without_any_wait_gets_every_value_once(line):
    for fill in range(3):
        line.give(fill)
    got = []

    def poll():
        try:
            got.append(line.ask().result(0).max())
        except TimeoutError:
            return False
        return len(got) == 3

    until(poll)
    assert got == [0, 1, 2]


def test_a_take_that_was_dropped_unasked_gets_nothing_and_an_awaited_one_is_kept(queues):
    line = Line(queues, "take")
    line.ask()
    line.give(1), line.give(2)

    async def take():
        return [(await line.ask()).max(), (await asyncio.ensure_future(line.ask())).max()]

    assert asyncio.run(take()) == [1, 2]


@FILLING
def test_a_call_that_raises_leaves_what_it_has_not_asked_for(line, filling):
    token = current.set(call := Call())
    asked, arrived, pending = (line.ask(block(0, 8) if filling else None) for _ in range(3))
    current.reset(token)
    line.give(1).result(WAIT), line.give(2).result(WAIT)
    until(arrived._operation.done)
    assert asked.result(WAIT).max() == 1
    call.end_receiving()
    line.give(3)
    assert line.next(2) == [2, 3] and arrived.cancelled()
    assert "has ended" in str(pending.exception())
    del asked, arrived, pending
    assert not call.receiving and not call.waits


@pytest.mark.parametrize("size", [8, 5 * MIB], ids=["pushed", "offered"])
def test_the_messages_of_an_abandoned_call_are_dropped_whenever_they_come(ends, size):
    ends.send("of an earlier call", call="0.0").result(WAIT)
    ends.send(block(1, size), call="0.1").result(WAIT)
    ends.route()
    on_its_loop(ends.b, lambda: ends.b.abandon_call("0.1"))
    ends.send(block(2, size), call="0.1").result(WAIT)
    ends.send("of the retry", call="0.2")
    got = [ends.recv(call="0.2").result(WAIT) for _ in range(2)]
    assert got == ["of an earlier call", "of the retry"] and not ends.b._inbox._used


@pytest.mark.parametrize("have_met", [False, True])
def test_a_rank_that_lags_in_a_failed_call_gets_none_of_the_retrys_messages(ends, have_met):
    if have_met:
        ends.route()
    on_its_loop(ends.a, lambda: ends.a.abandon_call("0.1"))
    lagging = ends.recv(call="0.1")
    ends.send("of the retry", call="0.2").result(WAIT)
    assert ends.recv(call="0.2").result(WAIT) == "of the retry" and lagging.cancel()


def test_a_services_message_that_comes_after_its_tag_was_closed_is_dropped(ends):
    def send():
        ends.a.send_packed(ends.b.local.address, ends.a.local.split(block(1)), ("tag",), sending)

    sending = raymesh.Future()
    on_its_loop(ends.b, lambda: [ends.b.open_tag(("tag",)), ends.b.close_tag(("tag",))])
    on_its_loop(ends.a, send)
    sending.result(WAIT)
    assert not ends.b._inbox._used and not ends.b.local.received


def test_cancel_waits_for_a_pushed_message_that_is_being_written(ends, monkeypatch):
    writing, resume, scatter = threading.Event(), threading.Event(), delivery.scatter

    def slow_scatter(*arguments):
        writing.set()
        resume.wait(WAIT)
        scatter(*arguments)

    monkeypatch.setattr(delivery, "scatter", slow_scatter)
    receiving = ends.recv(into=(into := block(0, 100)))
    ends.route()
    ends.send(block(1, 100))
    assert writing.wait(WAIT)
    threading.Timer(0.05, resume.set).start()
    assert not receiving.cancel() and into.min() == 1


def test_a_back_end_that_writes_after_a_cancellation_misses_into(ends):
    targets, backend = [], scripted(lambda *_: asyncio.sleep(0))
    connect = backend.connect

    async def connect_and_stall(self, wire, **options):
        channel = await connect(self, wire, **options)
        if not targets and not options["sending"]:
            channel.recv = lambda buffers: targets.extend(buffers) or asyncio.Event().wait()
        return channel

    backend.connect = connect_and_stall
    receiving = ends.recv(into=(into := block(0)))
    ends.send(block(1))
    until(lambda: targets)
    assert receiving.cancel()
    targets[0][:] = b"x" * MIB
    assert not into.any() and ends.recv().result(WAIT).min() == 1


def test_a_recv_that_follows_one_cancelled_at_its_last_byte_pulls_only_once(ends, monkeypatch):
    """A second pull would ask for an offer that has ended, and block its channel."""
    deliver, hold, later, holds = Delivery._deliver, Delivery.hold, [], []

    def cancel_and_ask_again(delivery, message, recv, packed):
        monkeypatch.setattr(Delivery, "_deliver", deliver)
        first.cancel()
        deliver(delivery, message, recv, packed)
        later.append(ends.recv())

    monkeypatch.setattr(Delivery, "_deliver", cancel_and_ask_again)
    monkeypatch.setattr(Delivery, "hold", lambda *args: holds.append(1) or hold(*args))
    first = ends.recv(into=block(0, 5 * MIB))
    ends.send(block(1, 5 * MIB), transport="tcp").result(WAIT)
    assert later[0].result(WAIT).all() and len(holds) == 1
