"""How `start`, `spawn` and the coordinator's load grow with the number of nodes.

    python benchmarks/cluster_size.py [--nodes 2,20] [--runs 3]

All nodes share this machine's cores, so processes that real nodes start side by side queue here.
"""

import argparse
import logging
import statistics
import time

import psutil
import ray

import raymesh
from raymesh.testing import Cluster

IDLE_SECONDS = 20
FIGURES = (
    "`start` returns (s)",
    "every agent is up (s)",
    "`spawn`, one member a node (s)",
    "bare Ray actors, one a node (s)",
    "coordinator's CPU time for the spawn (s)",
    "coordinator with the group idle (% of a core)",
    "coordinator's memory (MiB)",
)


@ray.remote(num_cpus=1)
class Bare:
    async def ping(self):
        pass


def bare_spawn(nodes):
    began = time.perf_counter()
    actors = [Bare.remote() for _ in range(nodes)]
    ray.get([actor.ping.remote() for actor in actors])
    return time.perf_counter() - began


def cpu_seconds(process):
    return sum(process.cpu_times()[:2])


def measure(nodes):
    began = time.perf_counter()
    with raymesh.start() as mesh:
        started = time.perf_counter() - began
        while sum(bool(node.agent_pid) for node in mesh.status().result().nodes) < nodes:
            if time.perf_counter() > began + 300:
                raise TimeoutError(str(mesh.status().result()))
            time.sleep(0.1)
        agents = time.perf_counter() - began
        coordinator = psutil.Process(mesh.status().result().coordinator_pid)

        began, used = time.perf_counter(), cpu_seconds(coordinator)
        group = mesh.spawn(object, scale=nodes).result()
        spawned, effort = time.perf_counter() - began, cpu_seconds(coordinator) - used
        load = coordinator.cpu_percent(IDLE_SECONDS)
        memory = coordinator.memory_info().rss / 2**20
        group.close()
        time.sleep(1)
        return started, agents, spawned, bare_spawn(nodes), effort, load, memory


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nodes", default="2,20")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    sizes = sorted(map(int, options.nodes.split(",")))

    columns = []
    with Cluster(num_cpus=1) as cluster:
        ray.init(cluster.address, logging_level=logging.ERROR)
        for size in sizes:
            while len(ray.nodes()) < size:
                cluster.add_node(num_cpus=1)
            runs = [measure(size) for _ in range(options.runs)]
            columns.append([statistics.median(values) for values in zip(*runs, strict=True)])
    print("| |", " | ".join(f"{size} nodes" for size in sizes), "| Growth |")
    print("|---" * (len(sizes) + 2) + "|")
    for figure, *values in zip(FIGURES, *columns, strict=True):
        growth = f"{values[-1] / values[0]:.1f}x" if values[0] else "-"
        print(f"| {figure} |", " | ".join(f"{value:.3g}" for value in values), f"| {growth} |")


if __name__ == "__main__":
    main()
