"""Ranks of `mesh.run` that commit different things. `tests/commits` has the rules one by one."""

import os
import signal

import numpy
import pytest
import ray
from waiting import WAIT

import raymesh
from raymesh import ConfigError, PerRank, Scale


def test_every_ranks_state_outlives_the_death_of_all(mesh):
    def train():
        me = raymesh.context()
        if state := me.restore():
            return {key: numpy.mean(value) for key, value in state.items()}
        me.commit(
            {
                "same": numpy.full(100_000, 7),
                f"stage{me.rank}": numpy.full(100_000, me.rank + 1),
                "only": numpy.full(3, 5) if me.rank else None,
                "position": 10 + me.rank,
                "experts": numpy.full(100_000, 20 + me.rank),
                "random": PerRank(numpy.full(3, 30 + me.rank)),
            }
        )
        me.barrier().result()
        os.kill(os.getpid(), signal.SIGKILL)

    shared = {"same": 7, "stage0": 1, "stage1": 2, "only": 5}
    assert mesh.run(train, scale=2).result(WAIT) == [
        shared | {"position": 10 + rank, "experts": 20 + rank, "random": 30 + rank}
        for rank in range(2)
    ]


def test_a_run_that_may_resize_refuses_tensors_that_differ_at_its_first_commit(mesh):
    def train():
        me = raymesh.context()
        experts = numpy.full(4, me.rank)
        with pytest.raises(ConfigError, match=r"\['experts'\] differs.*Slice.*PerRank"):
            me.commit({"experts": experts})
        assert me.restore() is None
        me.commit({"experts": PerRank(experts)})
        return me.restore()["experts"][0]

    assert mesh.run(train, scale=Scale(2, 3, cpus=2)).result(WAIT) == [0, 1]


def test_a_part_that_changes_between_commits_of_one_layout_is_taken_anew(mesh):
    def train():
        me, restored = raymesh.context(), []
        for step, differing in enumerate(["a", "a", "b", "", "ab", "ab"]):
            state = {k: numpy.full(100_000, step + 10 * me.rank * (k in differing)) for k in "ab"}
            me.commit(state, wait=False)
            for each in state.values():
                each[:] = -1
            restored.append([each.mean() for each in me.restore().values()])
        return restored

    assert mesh.run(train, scale=2).result(WAIT) == [
        [[step, step] for step in range(6)],
        [[10, 0], [11, 1], [2, 12], [3, 3], [14, 14], [15, 15]],
    ]


@pytest.mark.parametrize("wait", [True, False])
def test_large_metrics_references_and_large_layouts_arrive_whole(mesh, wait):
    def train():
        me = raymesh.context()
        state = {f"layer {number}": numpy.full(1, number) for number in range(1000)}
        me.commit(state, {"large": numpy.arange(1 << 18)}, wait=wait)
        me.commit(state, {"reference": ray.put(5)}, wait=wait)
        me.commit(state, {"small": 1}, wait=wait)
        return sum(me.restore().values())[0]

    def on_commit(metrics):
        ((name, value),) = metrics.items()
        seen[name] = ray.get(value) if name == "reference" else numpy.sum(value)

    seen = {}
    assert mesh.run(train, scale=2, on_commit=on_commit).result(WAIT) == [sum(range(1000))] * 2
    assert seen == {"large": sum(range(1 << 18)), "reference": 5, "small": 1}
