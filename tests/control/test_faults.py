"""The design's table of what dies, on a cluster of several nodes."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import time

import pytest
import ray
from waiting import WAIT, is_gone, until

import raymesh
from raymesh import MemberLostError, RaymeshError, Scale

NODE_TIMEOUT = 5


@pytest.fixture(scope="module")
def cluster():
    with raymesh.testing.Cluster(num_cpus=1) as cluster:
        ray.init(cluster.address)
        yield cluster


@pytest.fixture
def mesh(cluster):
    with raymesh.start(name="shared", node_timeout=NODE_TIMEOUT, agent_idle_timeout=2) as mesh:
        yield mesh


def status(mesh):
    return mesh.status().result(WAIT)


def node_status(mesh, node):
    return next((each for each in status(mesh).nodes if each.node_id == node.node_id), None)


def wait_for_rank(_, rank):
    return raymesh.context().recv(rank)


def test_a_run_outlives_a_killed_node_and_grows_onto_a_new_one(cluster, mesh):
    doomed = cluster.add_node()
    seen, added = [], []

    def train():
        me = raymesh.context()
        step, sizes = me.restore() or (0, [])
        while sizes != [2, 1, 2]:
            step += 1
            sizes += [me.size] * (sizes[-1:] != [me.size])
            me.commit((step, sizes), (step, me.size))
            time.sleep(0.02)
        return me.node_id

    def on_commit(metrics):
        seen.append(metrics[0])
        if metrics[0] == 3:
            cluster.kill_node(doomed)
        elif metrics[1] == 1 and not added:
            added.append(cluster.add_node())

    scale = Scale(1, 2, resize_interval=0.5, labels={"ray.io/node-id": "!none"})
    nodes = mesh.run(train, scale=scale, max_failures=1, on_commit=on_commit).result(WAIT)
    assert nodes == [cluster.head.node_id, added[0].node_id]
    assert seen == list(range(1, len(seen) + 1))
    cluster.kill_node(added[0])


def test_agents_come_and_go_and_a_frozen_node_is_lost_for_good(cluster, mesh):
    node = cluster.add_node()
    until(lambda: "leave" in [decision.action for decision in status(mesh).decisions])
    assert node_status(mesh, node).state == "idle"
    group = mesh.spawn(object, scale=Scale(2, placement="strict_spread")).result(WAIT)
    there, here = sorted(group, key=lambda member: member.node_id != node.node_id)

    for fault in (signal.SIGKILL, signal.SIGSTOP):
        agent = until(lambda: node_status(mesh, node).agent_pid)
        os.kill(agent, fault)
        until(lambda agent=agent: node_status(mesh, node).agent_pid not in (None, agent))
        until(lambda agent=agent: is_gone(agent))
    death = f"agent of node {node.node_id[:8]} died (Ray says: "
    causes = [each.reason for each in status(mesh).decisions if death in each.reason]
    assert len(causes) == 1 and "ray.kill" not in causes[0]
    assert group.refresh().result(WAIT) is group

    waiting = here.call(wait_for_rank, there.rank)
    cluster.freeze_node(node)
    for pending in (there.call(id), waiting):
        with pytest.raises(MemberLostError, match="silent"):
            pending.result(WAIT)
    cluster.thaw_node(node)
    successor = group.refresh().result(WAIT)
    assert successor[0] == here and successor[1].node_id == node.node_id
    until(lambda: is_gone(there.pid))
    group.close()
    cluster.kill_node(node)


def test_a_stopped_member_is_lost_and_one_that_holds_the_gil_isnt(mesh):
    def hold_the_gil(_):
        import ctypes

        ctypes.PyDLL(None).sleep(2 * NODE_TIMEOUT)
        return "done"

    busy, stopped = mesh.spawn(object, scale=Scale(2, cpus=0)).result(WAIT)
    holding = busy.call(hold_the_gil)
    os.kill(stopped.pid, signal.SIGSTOP)
    with pytest.raises(MemberLostError, match="stopped"):
        stopped.call(id).result(WAIT)
    assert holding.result(WAIT) == "done"
    until(lambda: is_gone(stopped.pid))


def placement_groups():
    return {
        key for key, row in ray.util.placement_group_table().items() if row["state"] != "REMOVED"
    }


def test_a_mesh_outlives_its_coordinator_and_hears_of_a_death_meanwhile(mesh):
    group = mesh.spawn(object, scale=Scale(2, 3, cpus=0)).result(WAIT)
    ticket, before = mesh.invite("guest"), placement_groups()
    group[0].call(lambda _: raymesh.context().publish("key", "first").result()).result(WAIT)
    taking = group[1].call(lambda _: raymesh.context().take("queue").result())
    until(lambda: status(mesh).queues)
    for pid in (status(mesh).coordinator_pid, group[2].pid):
        os.kill(pid, signal.SIGKILL)
    with raymesh.join(ticket) as guest:
        assert guest.fetch("key").result(WAIT).value == "first"
        assert guest.publish("key", "second").result(WAIT) == 2
        guest.put("queue", "value")
        assert taking.result(WAIT) == "value"
    until(lambda: len(group.refresh().result(WAIT)) == 3)
    assert [member.pid for member in group.refresh().result(WAIT)][:2] == [
        group[0].pid,
        group[1].pid,
    ]
    assert placement_groups() == before
    group.close()
    until(lambda: not placement_groups())


def test_a_coordinator_that_keeps_dying_fails_every_wait_with_its_name(mesh):
    group = mesh.spawn(object, scale=Scale(2, cpus=0)).result(WAIT)
    waits = [
        group.call(wait_for_rank, 0),
        group[1].call(lambda _: time.sleep(3600)),
        mesh.spawn(object, scale=50),
    ]
    ticket = mesh.invite("guest")
    with contextlib.suppress(RaymeshError):
        while True:
            os.kill(status(mesh).coordinator_pid, signal.SIGKILL)
    for wait in (*[lambda wait=wait: wait for wait in waits], group.refresh, mesh.status):
        with pytest.raises(RaymeshError, match=r"of mesh 'shared' has died.*5 times in a row"):
            wait().result(WAIT)
    until(lambda: all(is_gone(member.pid) for member in group))
    until(lambda: not placement_groups() and not ray.util.list_named_actors(all_namespaces=True))
    with pytest.raises(raymesh.ConfigError, match="expired"):
        raymesh.join(ticket)


def other_driver(cluster, body):
    opening = f"""
    import raymesh, signal, time
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    mesh = raymesh.start({cluster.address!r}, name="shared")"""
    command = [sys.executable, "-c", textwrap.dedent(opening + body)]
    driver = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    return driver, int(next(line for line in driver.stdout if line.strip().isdigit()))


HOLDING = """
    group = mesh.spawn(object, scale=1, name="theirs").result()
    print(group[0].pid, flush=True)
    group.call(lambda _: time.sleep(3600)).result()
"""


def test_a_paused_driver_keeps_its_members_and_a_dead_ones_lease_is_freed(cluster, mesh):
    driver, member = other_driver(cluster, HOLDING)
    try:
        driver.send_signal(signal.SIGSTOP)
        ours = mesh.spawn(object, scale=Scale(1, labels={"ray.io/node-id": cluster.head.node_id}))
        until(lambda: status(mesh).leases[0].expires_in == 0)
        assert not is_gone(member) and not ours.done()
    finally:
        driver.kill()
        driver.communicate()
    assert ours.result(WAIT).call(lambda _: "mine").result(WAIT) == ["mine"]
    assert is_gone(member)
    until(lambda: "theirs" not in [lease.group for lease in status(mesh).leases])


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_shared_coordinator_lives_until_its_last_driver_ends_and_leaves_nothing(cluster, ending):
    with raymesh.start(name="shared") as mesh:
        driver, member = other_driver(cluster, HOLDING)
        before = status(mesh)
    try:
        assert not is_gone(before.coordinator_pid) and not is_gone(member)
    finally:
        driver.send_signal(ending)
        driver.communicate()
    agents = [node.agent_pid for node in before.nodes if node.agent_pid]
    until(lambda: all(map(is_gone, [member, before.coordinator_pid, *agents])))
    until(lambda: not ray.util.list_named_actors(all_namespaces=True))
    until(lambda: {g["state"] for g in ray.util.placement_group_table().values()} <= {"REMOVED"})
