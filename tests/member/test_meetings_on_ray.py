"""What only real members show of meetings. tests/group has the rest."""

import asyncio

import pytest
from waiting import WAIT

import raymesh
from raymesh import ConfigError
from raymesh._group import stalls


@pytest.fixture(scope="module")
def group(mesh):
    class Worker:
        def __init__(self):
            be_impatient()

    with mesh.spawn(Worker, scale=2).result(WAIT) as group:
        yield group


def be_impatient():
    from raymesh._group import stalls

    stalls.STALL_SECONDS, stalls.TICK_SECONDS = 0.1, 0.05


def test_a_rendezvous_that_blocks_the_loop_meets_a_barrier_with_an_error(group):
    async def mix(_):
        me = raymesh.context()
        with pytest.raises(ConfigError) as caught:
            await me.barrier() if me.rank else me.rendezvous().__enter__()
        return str(caught.value)

    for message in group.call(mix).result(WAIT):
        assert "rank 0 called rendezvous(); rank 1 called barrier()" in message


@pytest.mark.parametrize("is_async", [False, True])
def test_a_rank_whose_method_has_returned_is_not_waited_for(group, is_async):
    def plain(_):
        return raymesh.context().rank and raymesh.context().all_gather(1).result()

    async def in_async(_):
        return raymesh.context().rank and await raymesh.context().all_gather(1)

    with pytest.raises(ConfigError, match=r"rank 0 .* has returned.* all_gather"):
        group.call(in_async if is_async else plain).result(WAIT)


def test_a_task_that_outlives_its_method_is_waited_for(group):
    async def start(worker):
        async def gather_late():
            me = raymesh.context()
            await asyncio.sleep(0 if me.rank else 10 * stalls.TICK_SECONDS)
            return await me.all_gather(me.rank)

        worker.task = asyncio.create_task(gather_late())

    async def collect(worker):
        return await worker.task

    group.call(start).result(WAIT)
    assert group.call(collect).result(WAIT) == [[0, 1]] * 2


def test_a_commit_beside_a_collective_is_an_error(mesh):
    def train():
        be_impatient()
        me = raymesh.context()
        me.barrier().result() if me.rank else me.commit(0)

    with pytest.raises(ConfigError, match=r"0 called commit\(\); rank 1 called barrier"):
        mesh.run(train, scale=2).result(WAIT)
