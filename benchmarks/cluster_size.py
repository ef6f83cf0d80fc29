"""How `start`, `spawn` and the coordinator's load grow with the number of real nodes.

All nodes share this machine's cores, so processes that real nodes start side by side queue here.
"""

import time

import ray

import raymesh
from benchmarks._figures import median_of_each, report
from benchmarks._processes import connected_cluster, cpu_seconds, usage

QUICK = {"nodes": (1,), "runs": 1, "idle_seconds": 0.2}


@ray.remote(num_cpus=1)
class Bare:
    async def node_id(self):
        return ray.get_runtime_context().get_node_id()


def measure(nodes, idle_seconds):
    """Maps each figure's name and unit to its value."""
    figures = {}
    began = time.perf_counter()
    with raymesh.start() as mesh:
        figures["start returns", "s"] = time.perf_counter() - began
        while sum(bool(node.agent_pid) for node in mesh.status().result().nodes) < nodes:
            if time.perf_counter() > began + 300:
                raise TimeoutError(str(mesh.status().result()))
            time.sleep(0.1)
        figures["every agent is up", "s"] = time.perf_counter() - began

        coordinator = mesh.status().result().coordinator_pid
        used = cpu_seconds(coordinator)
        began = time.perf_counter()
        with mesh.spawn(object, scale=nodes).result() as group:
            figures["spawn, one member a node", "s"] = time.perf_counter() - began
            figures["the coordinator's CPU time for it", "s"] = cpu_seconds(coordinator) - used
            assert len({member.node_id for member in group}) == nodes
            used = cpu_seconds(coordinator)
            time.sleep(idle_seconds)
            load = (cpu_seconds(coordinator) - used) / idle_seconds
            figures["the coordinator with the group idle", "% of a core"] = 100 * load
            figures["the coordinator's memory", "MiB"] = usage(coordinator)["MiB"]

        time.sleep(min(idle_seconds, 1))  # The members' processes are ending.
        began = time.perf_counter()
        actors = [Bare.remote() for _ in range(nodes)]
        assert len(set(ray.get([actor.node_id.remote() for actor in actors]))) == nodes
        figures["bare Ray actors, one a node", "s"] = time.perf_counter() - began
    return figures


def run(*, nodes=(2, 20), runs=3, idle_seconds=20.0):
    with connected_cluster(num_cpus=1) as cluster:
        for size in sorted(nodes):
            while len(ray.nodes()) < size:
                cluster.add_node(num_cpus=1)
            figures = median_of_each([measure(size, idle_seconds) for _ in range(runs)])
            for (name, unit), value in figures.items():
                report(f"a cluster of {size}: {name}", value, unit)
