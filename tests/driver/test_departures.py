"""A member that ends as planned takes no value with it."""

import os

import numpy
import pytest
from waiting import WAIT, until

import raymesh


class Worker:
    def offer(self, queue):
        me = raymesh.context()
        self.puts = [me.put(queue, numpy.full(size, 10 * me.rank)) for size in (1, 1_000_000)]

    def collect(self, queue, count):
        values = [raymesh.context().take(queue).result() for _ in range(count)]
        return sorted((int(value.max()), len(value)) for value in values)


def offered(ranks):
    return [(10 * rank, size) for rank in range(ranks) for size in (1, 1_000_000)]


@pytest.fixture(scope="module")
def taker(mesh):
    with mesh.spawn(Worker, scale=raymesh.Scale(1, cpus=0)).result(WAIT) as group:
        yield group[0]


def test_a_run_that_returns_leaves_its_puts_and_the_takes_that_it_never_asked_for(mesh, taker):
    def work(worker=Worker()):  # noqa: B008
        me = raymesh.context()
        worker.offer("left")
        worker.prefetched = me.take("left")
        worker.puts[0].result()

    mesh.run(work, scale=1).result(WAIT)
    assert taker.call("collect", "left", 2).result(WAIT) == offered(1)
    until(lambda: not mesh.status().result(WAIT).queues)


@pytest.mark.parametrize("refreshes", [True, False], ids=["at a safe point", "after the grace"])
def test_a_shrink_leaves_the_leavers_puts_in_the_queue(mesh, taker, refreshes):
    scale = raymesh.Scale(1, 2, cpus=2, resize_interval=0, grace=WAIT if refreshes else 4)
    with mesh.spawn(Worker, scale=scale).result(WAIT) as first:
        latest = [first]

        def has_size(size):
            latest.append(latest[-1].refresh().result(WAIT))
            return len(latest[-1]) == size

        until(lambda: has_size(2))
        latest[-1].call("offer", "rollouts").result(WAIT)
        rival = mesh.spawn(Worker, scale=raymesh.Scale(1, cpus=2))
        if refreshes:
            until(lambda: has_size(1))
        with rival.result(WAIT):
            assert taker.call("collect", "rollouts", 4).result(WAIT) == offered(2)


def test_a_run_that_goes_back_keeps_the_puts_before_its_commit_and_no_others(mesh, taker):
    def work():
        me = raymesh.context()
        if me.restore() is None:
            before = me.put("steps", numpy.full(1, 1))
            me.commit("state")
            if me.generation == 0:
                me.put("steps", numpy.full(1, -1))
                me.barrier().result()
                before.result() if me.rank == 0 else os._exit(1)
        if me.rank == 0:
            me.put("steps", numpy.full(1, 2))

    mesh.run(work, scale=2).result(WAIT)
    assert taker.call("collect", "steps", 2).result(WAIT) == [(1, 1), (2, 1)]
    until(lambda: not mesh.status().result(WAIT).queues)
