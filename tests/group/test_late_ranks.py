"""Which rank a meeting waits for, and where that rank is. Real clients, without Ray."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from local_mesh import results
from waiting import WAIT, until

import raymesh
from raymesh import _future, _reports
from raymesh._client import waits
from raymesh._group import latecomers, stacks, table
from raymesh._group.protocol import Arrive, GetStacks


@pytest.fixture
def warning(monkeypatch, caplog):
    """Reports the waits that begin in the test as if they were old."""
    monkeypatch.setattr(_future, "waits", pending := {})

    def report():
        caplog.clear()
        with monkeypatch.context() as patch:
            patch.setattr(_reports, "waits", {key: wait[:2] for key, wait in pending.items()})
            patch.setattr(_reports, "LONG_WAIT", 0)
            _reports.Reporter().report_waits(time.monotonic())
        return "\n".join(caplog.messages)

    return report


@pytest.fixture
def slow_loader():
    def load_batch():
        done.wait()

    done = threading.Event()
    threading.Thread(target=load_batch, name=stacks.MEMBER_THREAD).start()
    yield
    done.set()


@pytest.mark.parametrize("late", [0, 2])
def test_a_warning_says_where_the_late_rank_is(local_mesh, warning, slow_loader, late):
    ranks = local_mesh.group(*"aab")
    barriers = [me.barrier() for me in ranks if me.rank != late]
    until(
        lambda: ranks[0].client.membership.main.table.missing((0, "", "collectives", 0)) == [late]
    )
    text = until(lambda: [each for each in warning().splitlines() if "in load_batch" in each])
    assert all(f"late='rank {late} is at test_late_ranks.py:" in line for line in text)
    assert results([*barriers, ranks[late].barrier()]) == [None] * 3


@pytest.mark.parametrize("late", [0, 1])
def test_a_warning_comes_although_the_late_rank_cannot_answer(
    local_mesh, warning, monkeypatch, late
):
    monkeypatch.setattr(latecomers, "ANSWER_SECONDS", 0.1)
    ranks = local_mesh.group("a", "a")
    thawed = threading.Event()
    ranks[late].endpoint.loop.call_soon_threadsafe(thawed.wait, WAIT)
    barrier = ranks[1 - late].barrier()
    try:
        until(lambda: f"rank {late} doesn't answer" in warning())
    finally:
        thawed.set()
    assert results([barrier, ranks[late].barrier()]) == [None] * 2


def test_a_stack_ends_at_the_users_call_of_raymesh(local_mesh):
    def wait_for_the_others():
        first.barrier().result(WAIT)

    def innermost():
        found = first.endpoint.tasks.launch(ask()).result(WAIT)
        return [frame.function for frame in found[0].frames]

    async def ask():
        return await first.endpoint.peer(second.endpoint.local.address).ask(GetStacks())

    first, second = local_mesh.group("a", "a")
    thread = threading.Thread(target=wait_for_the_others, name=stacks.MEMBER_THREAD)
    thread.start()
    until(lambda: innermost() == ["wait_for_the_others", "result"])
    second.barrier().result(WAIT)
    thread.join()


def test_ranks_in_one_place_are_named_together():
    places = dict.fromkeys([0, 1, 2, 5], "is here") | {3: "is there"}
    assert stacks.ranks_by_place(places) == "each of ranks 0-2, 5 is here; rank 3 is there"


def test_the_table_adds_up_how_long_each_last_rank_took():
    meetings = table.MeetingTable()

    def arrive(number, rank, after):
        name = 0, "", "commits", number
        if name in meetings.open:
            meetings.open[name].opened_at -= after
        meetings.arrive(Arrive(name, 0, rank, 2, "commit()", None, False, False, None), id)

    for number, (first, seconds) in enumerate([(0, 3000), (1, 1000), (0, 2000)]):
        arrive(number, first, after=0)
        arrive(number, 1 - first, after=seconds)
    assert meetings.waits(0) == pytest.approx({0: 1000, 1: 5000}, abs=WAIT)
    assert meetings.waits(1) == {}


def test_status_names_the_guest_that_is_waited_for_until_that_is_long_ago(local_mesh, monkeypatch):
    monkeypatch.setattr(waits, "REPORT_SECONDS", 0.002)
    ticket = local_mesh.invite(size=2)
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda rank: raymesh.join(ticket, rank=rank), [0, 1])
    with first, second:
        barrier = first.barrier()
        assert until(lambda: local_mesh.status().groups[0].waited_for).rank == 1
        results([barrier, second.barrier()])
        until(lambda: local_mesh.status().groups[0].waited_for is None)
