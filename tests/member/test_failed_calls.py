"""A group call that fails or is cancelled leaves nothing for its retry, and no rank waiting."""

import asyncio
import contextlib
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
from waiting import WAIT, until

import raymesh
from raymesh import MemberError


class Worker:
    def step(self, number, failing=None):
        """A ring of messages and queues, with each `recv` and `take` posted early."""
        me = raymesh.context()
        self.kept = [me.recv((me.rank - 1) % me.size, tag=tag) for tag in ("small", "large")]
        self.kept.append(me.take(f"for {me.rank}"))
        following = (me.rank + 1) % me.size
        put = me.put(f"for {following}", number)
        if me.rank == failing:
            if number % 4:
                put.result()
            raise ValueError("a bad batch")
        me.send(number, following, tag="small").result()
        me.send(numpy.full(1_000_000, number), following, tag="large").result()
        return {int(numpy.max(each.result())) for each in self.kept}


@pytest.fixture(scope="module")
def group(mesh):
    with mesh.spawn(Worker, scale=3).result(WAIT) as group:
        yield group


@pytest.mark.parametrize("waits", [True, False], ids=["retried", "pipelined"])
def test_the_call_after_a_failed_one_gets_its_own_messages(group, waits):
    for number in range(0, 18, 2):
        failed = group.call("step", number, number % 3)
        if waits:
            failed.exception(WAIT)
        assert group.call("step", number + 1).result(WAIT) == [{number + 1}] * 3
        assert type(failed.exception(WAIT).cause) is ValueError


def test_a_rank_that_has_returned_from_a_failed_call_loses_its_pending_operations(group, mesh):
    def post(worker):
        me = raymesh.context()
        if me.rank == 2:
            me.recv(0, tag="ready").result()
            raise ValueError
        if me.rank == 0:
            worker.pending = [me.recv(1, tag="late"), me.put("left", 1), me.take("nothing")]
            me.send(None, 2, tag="ready").result()

    async def go_on(worker):
        me = raymesh.context()
        if me.rank == 1:
            await me.send("the retry's", 0, tag="late")
        if me.rank == 0:
            return await me.recv(1, tag="late"), [each.done() for each in worker.pending]

    with pytest.raises(MemberError):
        group.call(post).result(WAIT)
    assert group.call(go_on).result(WAIT)[0] == ("the retry's", [True] * 3)
    until(lambda: not mesh.status().result(WAIT).queues)


def test_a_member_call_that_raises_leaves_the_message_that_it_had_prefetched(group):
    def prefetch(worker):
        me = raymesh.context()
        worker.early = me.recv(1, tag="kept")
        me.recv(1, tag="behind it").result()
        raise ValueError

    def send(_):
        for tag in ("kept", "behind it"):
            raymesh.context().send(tag, 0, tag=tag).result()

    group[1].call(send).result(WAIT)
    assert group[0].call(prefetch).exception(WAIT)
    assert group[0].call(lambda _: raymesh.context().recv(1, tag="kept")).result(WAIT) == "kept"


WAITS = {
    "recv": lambda me: me.recv(1),
    "publish": lambda me: me.publish("never", 1, together=True),
    "fetch": lambda me: me.fetch("never"),
    "fetch together": lambda me: me.fetch("never", together=True),
}


@pytest.mark.parametrize("name", WAITS)
@pytest.mark.parametrize("caller", ["group", "member"])
def test_cancelling_a_plain_call_frees_the_rank_that_waits(group, tmp_path, name, caller):
    def wait(_):
        if raymesh.context().rank == 0:
            waiting = WAITS[name](raymesh.context())
            (tmp_path / "waiting").touch()
            waiting.result()

    call = (group if caller == "group" else group[0]).call(wait)
    until((tmp_path / "waiting").exists)
    call.cancel()
    assert group.call("step", 1).result(WAIT) == [{1}] * 3


def test_a_cancelled_async_call_is_cancelled_once_and_its_messages_go(group, tmp_path):
    async def wait(_):
        me = raymesh.context()
        await me.send(-1, (me.rank + 1) % me.size, tag="small")
        try:
            (tmp_path / f"waiting {me.rank}").touch()
            await me.recv(0, tag="never")
        finally:
            await asyncio.sleep(0.1)
            (tmp_path / f"clean {me.rank}").touch()

    call = group.call(wait)
    until(lambda: len(list(tmp_path.iterdir())) == 3)
    call.cancel()
    assert group.call("step", 2).result(WAIT) == [{2}] * 3
    until(lambda: len(list(tmp_path.iterdir())) == 6)


def test_a_fetch_that_timed_out_and_was_dropped_writes_nothing_later(group):
    def poll(_):
        me, into = raymesh.context(), numpy.zeros(4)
        with contextlib.suppress(TimeoutError):
            me.fetch("later", into=into).result(0)
        me.publish("later", numpy.ones(4)).result()
        fetched = me.fetch("later").result().value
        me.unpublish("later").result()  # It waits for any fetch that is under way.
        return into.sum(), fetched.sum()

    assert group[0].call(poll).result(WAIT) == (0, 4)


@pytest.mark.parametrize("way", ["pool", "thread"])
def test_what_a_failed_call_has_sent_from_another_thread_goes_too(group, way):
    def step(worker, number):
        me = raymesh.context()

        def send():
            for tag in ("value", "sent"):
                me.send(number, 1, tag=tag).result()

        if me.rank == 0 and way == "pool":
            worker.pool = getattr(worker, "pool", None) or ThreadPoolExecutor(1)
            worker.pool.submit(send).result()
        elif me.rank == 0:
            (thread := threading.Thread(target=send)).start()
            thread.join()
        elif me.rank == 1:
            me.recv(0, tag="sent").result()
            return me.recv(0, tag="value").result() if number != 1 else 1 / 0

    results = [group.call(step, number) for number in range(3)]
    assert results[1].exception(WAIT) and results[2].result(WAIT)[1] == 2


@pytest.mark.parametrize("failing", [0, 1], ids=["the sender", "the receiver"])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_recv_that_an_earlier_call_posted_gets_the_retrys_message(group, failing, is_async):
    def begin(worker, number, fails):
        me = raymesh.context()
        if me.rank == 0 and not (fails and failing == 0):
            me.send(number, 1, tag="ahead")
        if me.rank == 0 and fails:
            me.send(None, 1, tag="sent")
        if fails and me.rank == failing:
            return me.recv(0, tag="sent") if me.rank else me.recv(1, tag="waiting")
        if me.rank == 1 and fails:
            me.send(None, 0, tag="waiting")
        return worker.ahead if me.rank == 1 else None

    def plain(worker, number, fails):
        got = (future := begin(worker, number, fails)) and future.result()
        return 1 / 0 if fails and raymesh.context().rank == failing else got

    async def on_the_loop(worker, number, fails):
        got = (future := begin(worker, number, fails)) and await future
        return 1 / 0 if fails and raymesh.context().rank == failing else got

    def post(worker):
        worker.ahead = raymesh.context().recv(0, tag="ahead")

    group[1].call(post).result(WAIT)
    step = on_the_loop if is_async else plain
    assert type(group.call(step, 1, True).exception(WAIT).cause) is ZeroDivisionError
    assert group.call(step, 2, False).result(WAIT)[1] == 2


def test_a_retrys_rendezvous_meets_no_rank_of_the_failed_call(group):
    def meet(_, failing):
        if raymesh.context().rank == failing:
            raise ValueError
        with raymesh.context().rendezvous() as addresses:
            return addresses

    for failing in list(range(3)) * 8:
        failed = group.call(meet, failing)
        first, *others = group.call(meet, None).result(WAIT)
        assert others == [first, first] and failed.exception(WAIT)


def test_a_failed_calls_frames_are_not_kept(group):
    def wait(worker):
        me, value = raymesh.context(), numpy.ones(4)
        worker.seen = weakref.ref(value)
        return me.recv(0, tag="never").result() if me.rank else 1 / 0

    def is_freed(worker):
        gc.collect()
        return worker.seen() is None

    assert group.call(wait).exception(WAIT)
    until(lambda: all(group.call(is_freed).result(WAIT)))
