"""What the transport benchmarks share: an offline cluster, and the printing of figures."""

import logging
import statistics
from contextlib import contextmanager

import ray

from raymesh._bench.timing import take_turns
from raymesh.testing import Cluster

MIB = 2**20


@contextmanager
def local_ray(*, hosts=False, **node_options):
    """One node with 16 CPUs, or with `hosts` two nodes in separate network namespaces."""
    env = {"RAY_worker_maximum_startup_concurrency": "16"}  # Or Ray warns of many actors.
    options = {"env": env, **node_options}
    with Cluster(hosts=hosts, num_cpus=0 if hosts else 16, **options) as cluster:
        for _ in range(2 * hosts):
            cluster.add_node(**options)
        ray.init(cluster.address, logging_level=logging.ERROR, log_to_driver=False)
        yield cluster


def medians(runs, seconds):
    """The median round of each `run(rounds) -> list of seconds`, timed in turns."""
    return [statistics.median(times) for times in take_turns(runs, seconds)]


def report(what, value, unit, *, detail=""):
    figure = f"{value:.2f}{unit}"
    print(f"{what:<54}{figure:>12}  {detail}".rstrip(), flush=True)


def against(ours, theirs):
    return f"{ours * 1e3:.3f} ms against {theirs * 1e3:.3f} ms"
