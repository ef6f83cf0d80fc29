import asyncio
import concurrent.futures
import gc
import pickle
import re
import threading
import time

import pytest

import raymesh
from raymesh import _future, _reports
from raymesh._driver.loop import driver_tasks
from raymesh._future import Future, all_of, fail, finish
from raymesh._log import Log
from raymesh._reports import Reporter


def forever():
    stopped = threading.Event()

    async def work():
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    future = driver_tasks().launch(work())
    driver_tasks().launch(asyncio.sleep(0)).result()
    return future, stopped


def test_exception_gives_what_result_would_raise():
    failed, finished, pending = Future(), Future(), Future()
    fail(failed, error := ValueError())
    finish(finished, 1)
    assert failed.exception() is error and finished.exception() is None
    with pytest.raises(TimeoutError):
        pending.exception(0)
    pending.cancel()
    with pytest.raises(concurrent.futures.CancelledError):
        pending.exception()


def test_as_completed_yields_each_future_once_as_it_ends():
    first, second, third, never = (Future() for _ in range(4))
    third.cancel()
    ending = raymesh.as_completed([first, second, first, third])
    threading.Timer(0.01, lambda: [finish(second, 2), finish(first, 1)]).start()
    assert list(ending) == [third, second, first]
    ending = raymesh.as_completed([never, first], timeout=0)
    assert next(ending) is first
    with pytest.raises(TimeoutError, match="1 of 2 futures"):
        next(ending)
    del ending
    assert not never.done() and not never._callbacks
    for wrong in (never, [3], None):
        with pytest.raises(raymesh.ConfigError, match="as_completed takes"):
            raymesh.as_completed(wrong)


async def test_as_completed_works_with_async_for_and_cancels_nothing():
    soon, never = Future(), Future()
    asyncio.get_running_loop().call_soon(finish, soon, 1)
    assert [await each async for each in raymesh.as_completed([soon])] == [1]
    with pytest.raises(TimeoutError, match="1 of 1 futures"):
        await anext(raymesh.as_completed([never], timeout=0.01))
    assert not never.done()


def test_a_timeout_of_result_leaves_the_operation_running():
    future, stopped = forever()
    with pytest.raises(TimeoutError):
        future.result(timeout=0.01)
    assert not future.done() and not stopped.is_set()
    assert future.cancel() and stopped.wait(60)
    with pytest.raises(concurrent.futures.CancelledError):
        future.result()


@pytest.mark.parametrize("timeout", [0, 0.01])
async def test_cancelling_the_await_cancels_the_operation(timeout):
    future, stopped = forever()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(future, timeout)
    assert future.cancelled() and stopped.wait(60)


async def test_result_and_await_both_work_under_a_running_loop():
    futures = [driver_tasks().launch(asyncio.sleep(0.01, n)) for n in range(3)]
    seen = []
    futures[0].add_done_callback(seen.append)
    assert futures[0].result() == 0
    assert await asyncio.gather(*futures) == [0, 1, 2]
    assert seen == [futures[0]]


def test_all_of_finishes_with_the_last_and_fails_with_the_first():
    first, second = Future(), Future()
    both = all_of([first, second])
    finish(second, 2)
    assert not both.done()
    finish(first, 1)
    assert both.result(0) is None and all_of([]).done()

    first, second = Future(), Future()
    both = all_of([first, second])
    fail(second, KeyError("second"))
    with pytest.raises(KeyError, match="second"):
        both.result(0)
    assert first.cancelled()


def test_only_a_failure_that_nobody_retrieves_is_logged(caplog):
    seen, unseen = Future(), Future()
    fail(seen, KeyError("seen"))
    fail(unseen, KeyError("overlooked"))
    with pytest.raises(KeyError):
        seen.result()
    del seen, unseen
    gc.collect()
    assert "overlooked" in caplog.text and "'seen'" not in caplog.text


def test_a_long_wait_says_who_waits_for_whom(caplog):
    future = Future("a message from rank 3", Log(group="readers", rank=1))
    reporter = Reporter()
    for later in (0, 28, 31, 45):
        reporter.report_waits(time.monotonic() + later)
    future.cancel()
    (line,) = [message for message in caplog.messages if "from rank 3" in message]
    assert "group='readers' rank=1" in line


@pytest.mark.parametrize("phrase", [lambda n: f"key {n}", lambda n: ("tag {}", n)])
def test_thousands_of_waits_are_all_counted_in_few_lines(caplog, monkeypatch, phrase):
    monkeypatch.setattr(_future, "waits", waits := {})
    reporter, log, futures = Reporter(), Log(), []
    for second in range(300):
        futures += [Future(phrase(100 * second + n), log) for n in range(100 * (second < 20))]
        with monkeypatch.context() as patch:
            patch.setattr(_reports, "waits", waits)
            reporter.report_waits(second)
        if second == 55:
            counts = [int(re.search(r"waits=(\d+)", line)[1]) for line in caplog.messages]
            assert sum(counts) == len(futures)
    assert len(caplog.messages) <= 9 * 300 / 10


def test_thousands_of_unretrieved_failures_are_counted_in_few_lines(caplog):
    reporter = Reporter()
    for number in range(5000):
        reporter.report_failure(None, KeyError(number), now=0)
    reporter.end_period(now=60)
    assert len(caplog.messages) == 9 and "count=4992" in caplog.messages[-1]


def test_errors_survive_pickling():
    errors = [
        raymesh.MemberError("it raised", "g", 2, "trace"),
        raymesh.MemberLostError("x", "g", 2),
    ]
    for error in errors:
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy), copy.group, copy.rank) == (type(error), str(error), "g", 2)
    assert issubclass(raymesh.ConfigError, ValueError)
