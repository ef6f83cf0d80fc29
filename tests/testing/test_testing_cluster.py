"""The test cluster itself."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import ray

from raymesh import ConfigError, RaymeshError
from raymesh.testing import Cluster


def on(node, function):
    task = ray.remote(num_cpus=0, label_selector={"ray.io/node-id": node.node_id})(function)
    return task.remote()


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.cluster
def test_a_node_is_added_frozen_thawed_and_killed():
    with Cluster(num_cpus=0) as cluster:
        node = cluster.add_node(resources={"TPU": 4}, labels={"a": "b"}, env={"TPU_NAME": "mine"})
        ray.init(cluster.address)
        listed = next(entry for entry in ray.nodes() if entry["NodeID"] == node.node_id)
        assert (listed["Resources"]["TPU"], listed["Labels"]["a"]) == (4, "b")

        pid, env = ray.get(on(node, lambda: (os.getpid(), dict(os.environ))))
        assert env["TPU_NAME"] == "mine"
        assert all(env[f"TPU_{key}"] for key in ("WORKER_ID", "ACCELERATOR_TYPE", "TOPOLOGY"))

        worker = psutil.Process(pid)
        cluster.freeze_node(node)
        wait_until(lambda: worker.status() == psutil.STATUS_STOPPED)
        cluster.thaw_node(node)
        assert ray.get(on(node, lambda: 7)) == 7
        cluster.kill_node(node)
        assert is_gone(worker)

        with pytest.raises(ConfigError, match="hosts=True"):
            cluster.cut_node(node)
        with pytest.raises(RaymeshError, match="no_such_option"):
            cluster.add_node(no_such_option=1)
        processes = psutil.Process().children(recursive=True)
        ours = [p for p in processes if not is_gone(p) and env["RAY_TMPDIR"] in str(p.cmdline())]

    assert ours
    assert all(map(is_gone, ours))
    assert not ray.is_initialized()
    assert not Path(env["RAY_TMPDIR"]).exists()
    with pytest.raises(ConfigError, match="closed"):
        cluster.add_node()


def test_hosts_need_root(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    with pytest.raises(ConfigError, match="root"):
        Cluster(hosts=True)


def use_hosts_until_killed():
    def facts():
        return os.stat("/dev/shm").st_dev, sorted(os.listdir("/sys/class/net"))

    cluster = Cluster(hosts=True, num_cpus=0)
    node = cluster.add_node()
    ray.init(cluster.address, log_to_driver=False)
    shared_memory, devices = ray.get(on(node, facts))
    assert shared_memory != os.stat("/dev/shm").st_dev
    assert "eth0" in devices

    port = next(n["NodeManagerPort"] for n in ray.nodes() if n["NodeID"] == node.node_id)
    cluster.cut_node(node)
    with pytest.raises(OSError):
        socket.create_connection((node.address, port), timeout=0.2)
    cluster.reconnect_node(node)
    socket.create_connection((node.address, port), timeout=10).close()

    print(ray.get(on(node, lambda: f"/proc/{os.getppid()}/ns/net")))
    cluster.freeze_node(node)
    print(cluster._network.bridge)
    print(ray.get(on(cluster.head, lambda: os.environ["RAY_TMPDIR"])), flush=True)
    time.sleep(60)


@pytest.mark.hosts
def test_hosts_are_apart_and_end_with_their_killed_creator(request):
    with subprocess.Popen([sys.executable, __file__], stdout=subprocess.PIPE, text=True) as creator:
        try:
            namespace, bridge, directory = (creator.stdout.readline().strip() for _ in range(3))
            assert directory
            # Keeps the host's namespace alive, as a socket with unsent data does.
            held = os.open(namespace, os.O_RDONLY)
            request.addfinalizer(lambda: os.close(held))
            processes = psutil.Process(creator.pid).children(recursive=True)
            # By name, because a test in another process may be adding links too.
            added_links = {link for link in socket.if_nameindex() if link[1].startswith(bridge)}
        finally:
            creator.kill()

    assert added_links
    wait_until(lambda: all(map(is_gone, processes)))
    wait_until(lambda: not added_links & set(socket.if_nameindex()))
    assert not Path(directory).exists()


if __name__ == "__main__":
    use_hosts_until_killed()
