"""A run's queues commit with its state. `queues/test_replay.py` has the cases that need no Ray."""

import os
import signal

import pytest
from waiting import WAIT, until

import raymesh


class Sampler:
    def fill(self, queue, count):
        me = raymesh.context()
        for put in [me.put(queue, number) for number in range(count)]:
            put.result()


@pytest.fixture
def sampler(mesh):
    with mesh.spawn(Sampler, scale=raymesh.Scale(1, cpus=0)).result(WAIT) as group:
        yield group[0]


def test_each_value_is_in_the_state_once_through_a_loss_and_a_failed_run(mesh, sampler, tmp_path):
    def learn(fails):
        me = raymesh.context()
        learned = me.restore() or []
        ahead = me.take("rollouts")
        while len(learned) < 24:
            value, ahead = ahead.result(), me.take("rollouts")
            learned += me.all_gather(value).result()
            if len(learned) % 6 == 0:
                me.commit(learned, wait=False)
            if len(learned) == 10 and me.generation == 0 and me.rank == 0 and fails:
                os.kill(os.getpid(), signal.SIGKILL)
            if len(learned) == 16 and fails:
                raise ValueError("a bug")
        return learned

    filling = sampler.call("fill", "rollouts", 40)
    with pytest.raises(raymesh.MemberError, match="a bug"):
        mesh.run(learn, scale=2, args=(True,), checkpoint_dir=tmp_path).result(WAIT)
    learned, _ = mesh.run(learn, scale=2, args=(False,), checkpoint_dir=tmp_path).result(WAIT)
    rest = mesh.run(
        lambda: [raymesh.context().take("rollouts").result() for _ in range(16)], scale=1
    )
    assert sorted(learned + rest.result(WAIT)[0]) == list(range(40))
    filling.result(WAIT)
    until(lambda: not mesh.status().result(WAIT).queues)


def test_a_warning_counts_the_values_that_both_ends_took_with_them(mesh, sampler, caplog):
    def learn(producer):
        me = raymesh.context()
        if me.generation == 0:
            for replay in (False, True, True):
                me.take("doomed", replay=replay).result()
            me._client.queues.catch_up().result()
            os.kill(producer, signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)

    filling = sampler.call("fill", "doomed", 4)
    mesh.run(learn, scale=1, args=(sampler.pid,)).result(WAIT)
    assert isinstance(filling.exception(WAIT), raymesh.MemberLostError)
    until(lambda: "can't come again" in caplog.text)
    assert "queue='doomed' values=2" in caplog.text
