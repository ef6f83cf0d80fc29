import asyncio
import contextvars

import anyio
import pytest

from raymesh import RaymeshError, TransportError
from raymesh._tasks import TaskOwner, defer_cancellation


@pytest.fixture
def errors():
    return []


@pytest.fixture
async def owner(errors):
    owner = TaskOwner(asyncio.get_running_loop(), errors.append)
    yield owner
    owner.close()
    await owner.wait_until_idle()


async def returning(value):
    await asyncio.sleep(0)
    return value


async def raising(error):
    raise error


async def until_cancelled(started, notes):
    started.set()
    try:
        await asyncio.Event().wait()
    finally:
        await defer_cancellation(lambda: asyncio.sleep(0.001))
        notes.append("cleaned up")


async def test_an_error_goes_to_the_caller_or_else_the_owner_and_spares_the_rest(owner, errors):
    release = asyncio.Event()
    other = owner.launch(release.wait())
    owner.start(raising(KeyError("nobody waits")))
    with pytest.raises(ValueError, match="somebody waits"):
        await owner.launch(raising(ValueError("somebody waits")))
    release.set()
    assert await other is True
    assert [error.args for error in errors] == [("nobody waits",)]


async def test_closing_cancels_running_and_later_work(owner, errors):
    started, notes = asyncio.Event(), []
    running = owner.launch(until_cancelled(started, notes))
    await started.wait()
    owner.close(TransportError("closed"))
    for future in (running, owner.launch(until_cancelled(started, notes))):
        with pytest.raises(TransportError, match="closed"):
            await future
    await owner.wait_until_idle()
    assert (notes, errors) == (["cleaned up"], [])
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_cancelling_a_future_ends_its_task_alone(owner):
    started, notes = asyncio.Event(), []
    cancelled = owner.launch(until_cancelled(started, notes))
    await started.wait()
    other = owner.launch(asyncio.sleep(0.01, "went on"))
    assert cancelled.cancel()
    assert await other == "went on"
    await owner.wait_until_idle()
    assert notes == ["cleaned up"]


@pytest.mark.parametrize("turns", range(8))
async def test_work_runs_at_whichever_turn_after_the_last_has_ended(owner, turns):
    owner.start(returning(None))
    for _ in range(turns):
        await asyncio.sleep(0)
    assert await owner.launch(returning(turns)) == turns


async def test_another_thread_can_launch_and_passes_on_no_context(owner):
    variable = contextvars.ContextVar("variable", default="unset")
    variable.set("set")

    async def read():
        return variable.get()

    assert await asyncio.to_thread(lambda: owner.launch(read()).result(10)) == "unset"
    assert await owner.launch(read()) == "unset"


async def test_an_error_in_the_clean_up_of_cancelled_work_goes_to_the_owner(owner, errors):
    started = asyncio.Event()

    async def faulty():
        try:
            await until_cancelled(started, [])
        finally:
            raise KeyError("in the clean-up")

    future = owner.launch(faulty())
    await started.wait()
    future.cancel()
    await owner.wait_until_idle()
    assert [error.args for error in errors] == [("in the clean-up",)]


async def test_a_deferred_cancellation_waits_and_is_not_lost():
    release = asyncio.Event()
    task = asyncio.create_task(defer_cancellation(release.wait))
    for _ in range(3):
        await asyncio.sleep(0)
        task.cancel()
    await asyncio.sleep(0)
    assert not task.done()
    release.set()
    with pytest.raises(asyncio.CancelledError):
        await task


async def test_a_result_that_its_caller_will_never_see_is_undone(owner):
    undone = []

    async def finishes_anyway():
        future.cancel()
        return "resource"

    future = owner.launch(finishes_anyway(), undo=undone.append)
    await owner.wait_until_idle()
    assert undone == ["resource"]


async def test_a_callback_can_launch_and_close_while_other_work_runs(owner):
    """With sniffio installed, anyio refuses to be used outside a task."""
    started, notes, launched = asyncio.Event(), [], []
    running = owner.launch(until_cancelled(started, notes))
    await started.wait()
    owner.loop.call_soon(lambda: launched.append(owner.launch(returning("ran"))))
    await asyncio.sleep(0)
    assert await launched[0] == "ran"
    owner.loop.call_soon(owner.close)
    await owner.wait_until_idle()
    assert running.cancelled() and notes == ["cleaned up"]


@pytest.mark.parametrize("broken", ["create_task_group", "start_soon"])
async def test_work_that_cannot_start_fails_its_future(owner, monkeypatch, broken):
    holder = anyio if broken == "create_task_group" else type(anyio.create_task_group())
    with monkeypatch.context() as patch:
        patch.setattr(holder, broken, lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            await owner.launch(returning(1))
    assert await owner.launch(returning(2)) == 2


def test_work_for_a_closed_loop_fails_its_future():
    loop = asyncio.new_event_loop()
    loop.close()
    with pytest.raises(RaymeshError, match="can't start"):
        TaskOwner(loop, print).launch(returning(1)).result(0)
