"""Ranks of `mesh.run` that commit different things. `tests/commits` has the rules one by one."""

import os
import signal

import numpy
import pytest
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
