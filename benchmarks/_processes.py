"""The clusters and the processes that benchmarks run on, and readings of those processes."""

import logging
import multiprocessing
import os
import signal
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

import benchmarks
import raymesh
from benchmarks._figures import MIB, Skip
from raymesh.testing import Cluster
from raymesh.testing._environment import head_environment, node_environment

LINK = 200e6
"""The bits a second of a slow link. A trip is the time that a value's bytes take on one."""


@contextmanager
def offline():
    """Keeps this process and its children from contacting anything. Enter before importing Ray."""
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    os.environ.setdefault("RAY_USE_UVLOOP", "0")  # Ray would use uvloop wherever it is installed.
    with tempfile.TemporaryDirectory(prefix="raymesh-", dir="/tmp") as folder:
        home = Path(folder)
        os.environ.update(node_environment(home, head_environment(home), tpu=False))
        yield


def require_root():
    if os.geteuid() != 0:
        raise Skip("test hosts are network namespaces, which need root")


@contextmanager
def connected_cluster(*, hosts=False, **head_options):
    """A test cluster, with this process as its driver."""
    if hosts:
        require_root()
    import ray

    # A member then imports only what its own class needs, which often leaves out torch.
    ray.cloudpickle.register_pickle_by_value(benchmarks)
    with Cluster(hosts=hosts, **head_options) as cluster:
        ray.init(cluster.address, logging_level=logging.ERROR, log_to_driver=False)
        yield cluster


@contextmanager
def local_mesh(*, hosts=False, **node_options):
    """A mesh on one node with 16 CPUs, or on two test hosts with one each."""
    env = {"RAY_worker_maximum_startup_concurrency": "16"}  # Or Ray warns of many actors.
    cpus = 0 if hosts else 16
    with connected_cluster(hosts=hosts, num_cpus=cpus, env=env, **node_options) as cluster:
        for _ in range(2 if hosts else 0):
            cluster.add_node(env=env, **node_options)
        with raymesh.start() as mesh:
            yield mesh


@contextmanager
def mesh_of_hosts(count):
    """A cluster, its `count` test hosts with one CPU each, and a mesh on them."""
    with connected_cluster(hosts=True, num_cpus=0) as cluster:
        nodes = [cluster.add_node() for _ in range(count)]
        with raymesh.start(node_timeout=30) as mesh:
            yield cluster, nodes, mesh


@contextmanager
def new_process(env=None):
    """Gives `call(function, *args)`, which runs a function in one new Python process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pid = pool.submit(_prepare_process, env or {}).result()
        try:
            yield lambda function, *args: pool.submit(function, *args).result()
        except BaseException:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)  # The pool would wait for a call that hangs.
            raise


def _prepare_process(env):
    os.environ.update(env)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Keeps a peer's log out of the figures.
    return os.getpid()


def mesh_pids(mesh):
    """The processes of a mesh apart from its members, by name."""
    status = mesh.status().result()
    pids = {"the driver": os.getpid(), "the coordinator": status.coordinator_pid}
    agents = [node.agent_pid for node in status.nodes if node.agent_pid]
    return pids | {f"agent {number}": pid for number, pid in enumerate(agents)}


def usage(pid=None):
    """What a process holds, by unit."""
    process = psutil.Process(pid)
    return {
        "MiB": process.memory_info().rss / MIB,
        "threads": process.num_threads(),
        "descriptors": process.num_fds(),
    }


def peak_mib(pid="self"):
    """The most memory that a process has had resident, shared memory included."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1024


def reset_peak():
    Path("/proc/self/clear_refs").write_text("5")


def cpu_seconds(pid):
    times = psutil.Process(pid).cpu_times()
    return times.user + times.system
