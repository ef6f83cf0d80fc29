"""Groups, commits and published versions leave a node for which Ray has given notice."""

import time

import numpy
import pytest
import ray
from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION
from waiting import WAIT, until

import raymesh
from raymesh import Scale, Slice

ROWS = 2**18


@pytest.fixture(scope="module")
def cluster():
    with raymesh.testing.Cluster(num_cpus=1) as cluster:
        ray.init(cluster.address)
        yield cluster


def drain(node, seconds=600):
    """As `ray drain-node` does. Returns the deadline."""
    deadline = int(time.time()) + seconds
    head = ray._private.worker.global_worker.gcs_client
    assert head.drain_node(node.node_id, DRAIN_NODE_REASON_PREEMPTION, "a test", 1000 * deadline)[0]
    return deadline


def status(mesh):
    return mesh.status().result(WAIT)


def rows_of(me):
    return numpy.array_split(numpy.arange(ROWS), me.size)[me.rank]


def train(done_on):
    me = raymesh.context()
    rows = rows_of(me)
    weights = rows.copy()
    state = {"weights": Slice(weights, (int(rows[0]),), (ROWS,)), "step": 0}
    step = (me.restore(into=state) or state)["step"]
    while True:
        assert (weights == rows + step).all()
        weights += 1
        step += 1
        me.commit(state | {"step": step}, (step, me.size, me.generation), wait=False)
        if me.generation == done_on:
            return me.node_id
        time.sleep(0.02)


def test_a_run_moves_at_a_commit_and_without_room_waits_there_for_a_node(cluster, mesh):
    first, commits = cluster.add_node(), []
    running = mesh.run(train, args=(2,), scale=2, max_failures=0, on_commit=commits.append)
    until(lambda: commits or running.done())
    second = cluster.add_node()
    drain(first)
    until(lambda: commits[-1][2] == 1 or running.done())
    nodes = {member.node_id for member in status(mesh).members}
    assert nodes == {cluster.head.node_id, second.node_id}
    cluster.kill_node(first)

    deadline = drain(second)
    until(lambda: "draining" in (status(mesh).leases[0].waiting_for or ""))
    (shown,) = [node for node in status(mesh).nodes if node.node_id == second.node_id]
    assert (shown.state, shown.deadline) == ("draining", deadline)
    assert f"draining until {time.strftime('%H:%M:%S', time.localtime(deadline))}" in str(
        status(mesh)
    )
    until(lambda: status(mesh).groups[0].commit.age > 1)
    cluster.kill_node(second)
    third = cluster.add_node()

    assert running.result(WAIT) == [cluster.head.node_id, third.node_id]
    assert [commit[:2] for commit in commits] == [(step, 2) for step in range(1, len(commits) + 1)]
    drain(third)  # Ray ends a draining node once nothing runs on it, not even an agent.
    until(lambda: third.node_id not in [node.node_id for node in status(mesh).nodes])


def test_published_versions_outlive_the_members_that_leave_a_draining_node(cluster, mesh):
    def publish(_):
        me = raymesh.context()
        rows = rows_of(me)
        me.publish("sharded", Slice(rows, (int(rows[0]),), (ROWS,)), together=True).result()
        me.publish(me.node_id, {"rows": rows}).result()
        return rows

    def fetch(_, key):
        got = raymesh.context().fetch(key).result(WAIT)
        return got.value, got.version

    node = cluster.add_node()
    with mesh.spawn(object, scale=Scale(1, 2)).result(WAIT) as group:
        while len(group := group.refresh().result(WAIT)) < 2:
            time.sleep(0.1)
        (leaver,) = [member for member in group if member.node_id == node.node_id]
        drain(node)
        until(
            lambda: (
                "move"
                in [each.action for each in status(mesh).decisions if each.subject == group.name]
            )
        )
        rows = group.call(publish).result(WAIT)[leaver.rank]
        (stayer,) = group.refresh().result(WAIT)
        cluster.kill_node(node)
        assert stayer.node_id == cluster.head.node_id
        whole, version = stayer.call(fetch, "sharded").result(WAIT)
        assert version == 1 and (whole == numpy.arange(ROWS)).all()
        assert (stayer.call(fetch, node.node_id).result(WAIT)[0]["rows"] == rows).all()
