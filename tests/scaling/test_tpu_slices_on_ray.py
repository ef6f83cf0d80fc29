"""TPU groups on a real Ray with simulated hosts, and the demand that its autoscaler sees."""

import math
import time
from collections import Counter

import pytest
import ray
from autoscaler import launches, pending_groups
from ray.autoscaler._private.kuberay.autoscaling_config import (
    GKE_TPU_ACCELERATOR_LABEL,
    GKE_TPU_TOPOLOGY_LABEL,
    _get_ray_resources_from_group_spec,
)
from ray.util.tpu import get_num_tpu_slices
from waiting import WAIT, until

import raymesh


@pytest.fixture(scope="module")
def cluster():
    with raymesh.testing.Cluster(num_cpus=0) as cluster:
        yield cluster


class Host:
    def slice_name(self):
        assert len(raymesh.context().devices) == 4
        return ray.get_runtime_context().get_node_labels()["ray.io/tpu-slice-name"]


def add_hosts(cluster, slice_name, *worker_ids):
    # With all four variables set, Ray has no reason to ask a metadata address.
    env = {"TPU_NAME": slice_name, "TPU_ACCELERATOR_TYPE": "v6e-16", "TPU_TOPOLOGY": "4x4"}
    return [
        cluster.add_node(num_cpus=0, resources={"TPU": 4}, env=env | {"TPU_WORKER_ID": str(worker)})
        for worker in worker_ids
    ]


def scale(timeout):
    slices = raymesh.TpuSlice("v6e", "4x4")
    return raymesh.Scale(4, 12, cpus=0, tpu=slices, resize_interval=0, timeout=timeout)


def refreshed_to(group, size):
    deadline = time.monotonic() + 120
    while len(group := group.refresh().result()) != size:
        assert len(group) % 4 == 0
        assert time.monotonic() < deadline, f"the group stays at {len(group)} members"
        time.sleep(0.2)
    return group


def members_per_slice(group):
    assert len({member.node_id for member in group}) == len(group)
    return Counter(group.call(Host.slice_name).result())


def node_types(*kinds):
    """As KubeRay declares them to the autoscaler, with nothing that only a running node has."""
    types = {}
    for accelerator, topology in kinds:
        selector = {GKE_TPU_ACCELERATOR_LABEL: accelerator, GKE_TPU_TOPOLOGY_LABEL: topology}
        limits = {"cpu": "8", "memory": "1Gi", "google.com/tpu": "4"}
        pod = {"nodeSelector": selector, "containers": [{"resources": {"limits": limits}}]}
        group = {"groupName": "tpus", "rayStartParams": {}, "template": {"spec": pod}}
        types[accelerator, topology] = _get_ray_resources_from_group_spec(group, is_head=False)
    return {" ".join(kind): resources for kind, resources in types.items()}


def test_the_autoscaler_can_start_slices_of_the_right_kind_from_zero(mesh):
    kinds = {
        ("v6e", "4x4"): "tpu-v6e-slice",
        ("v6e", "4x8"): "tpu-v6e-slice",
        ("v5e", "4x4"): "tpu-v5-lite-podslice",
        ("TPU-V4", "2x2x2"): "tpu-v4-podslice",
        ("v7x", "2x2x1"): "tpu7x",
    }
    types = node_types(*((accelerator, kind[1]) for kind, accelerator in kinds.items()))
    for kind, accelerator in kinds.items():
        hosts = math.prod(map(int, kind[1].split("x"))) // 4
        spawning = mesh.spawn(
            Host, scale=raymesh.Scale(hosts, 3 * hosts, tpu=raymesh.TpuSlice(*kind))
        )
        groups = until(lambda: len(pending := pending_groups()) == 3 and pending)
        assert launches(groups, types) == {f"{accelerator} {kind[1]}": 3}
        spawning.cancel()
        until(lambda: not pending_groups())


def test_the_autoscaler_starts_a_node_for_each_extra_of_strict_spread(mesh):
    scale = raymesh.Scale(1, 6, cpus=0, resources={"memory": 8}, placement="strict_spread")
    with mesh.spawn(Host, scale=scale).result(WAIT):
        groups = until(pending_groups)
    for memory in (8, 1000):
        assert launches(groups, {"worker": {"memory": memory}}) == {"worker": 5}


@pytest.mark.timeout(480)
def test_a_group_follows_the_intact_slices(cluster, mesh):
    for worker_ids in ((), (0, 1, 2)):
        add_hosts(cluster, "a", *worker_ids)
        assert get_num_tpu_slices("4x4", "TPU-V6E") == 0
        with pytest.raises(raymesh.CapacityError, match="slice"):
            mesh.spawn(Host, scale=scale(timeout=1)).result()

    add_hosts(cluster, "a", 3)
    group = mesh.spawn(Host, scale=scale(timeout=120)).result()
    assert members_per_slice(group) == {"a": 4}

    # Eight hosts have chips for eight members, but only one slice is whole.
    (stray,) = add_hosts(cluster, "stray", 0)
    add_hosts(cluster, "b", 0, 1, 2)
    while len(mesh.status().result().nodes) < 9:
        time.sleep(0.1)
    time.sleep(1)
    assert group.refresh().result() is group
    assert [lease.reserved for lease in mesh.status().result().leases] == [4]

    cluster.kill_node(stray)
    add_hosts(cluster, "b", 3)
    group = refreshed_to(group, 8)
    assert members_per_slice(group) == {"a": 4, "b": 4}

    last = add_hosts(cluster, "c", 0, 1, 2, 3)
    group = refreshed_to(group, 12)
    assert get_num_tpu_slices("4x4", "TPU-V6E") == 3
    assert members_per_slice(group) == {"a": 4, "b": 4, "c": 4}

    cluster.kill_node(last[1])
    assert members_per_slice(refreshed_to(group, 8)) == {"a": 4, "b": 4}
    group.close()


def test_a_member_holds_a_whole_host_that_counts_two_resources_to_a_chip(cluster, mesh):
    env = {"TPU_NAME": "d", "TPU_ACCELERATOR_TYPE": "v7x-8", "TPU_TOPOLOGY": "2x2x1"}
    env |= {"TPU_WORKER_ID": "0", "RAY_TPU_RESOURCE_PER_CHIP": "2"}
    cluster.add_node(num_cpus=0, resources={"TPU": 8}, env=env)
    scale = raymesh.Scale(1, cpus=0, tpu=raymesh.TpuSlice("v7x", "2x2x1"))
    with mesh.spawn(object, scale=scale).result(WAIT) as group:
        assert group.call(lambda _: len(raymesh.context().devices)).result(WAIT) == [8]
