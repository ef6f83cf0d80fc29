"""A TPU group holds whole, intact slices, on a real Ray with simulated v6e 4x4 hosts."""

import time
from collections import Counter

import pytest
import ray
from ray.util.tpu import get_num_tpu_slices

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
