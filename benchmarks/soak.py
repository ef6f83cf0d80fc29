"""Whether memory, threads and file descriptors stay flat under long use.

    python benchmarks/soak.py [--messages 100000] [--versions 1000] [--cycles 50]

Each phase runs in five equal parts. The first warms pools and caches up; growth is counted from
its end to the end of the last, for every process. Exits with 1 if one grows past the limits.
"""

import argparse
import gc
import sys
import time

import numpy as np
import psutil

import raymesh
from raymesh.testing import Cluster

PARTS = 5
LIMITS = {"MiB": 16, "threads": 4, "descriptors": 4}
# Mostly small messages; one in fifty takes the route for bulk.
SIZES = (*[64] * 25, *[4096] * 24, 1 << 20)


class Worker:
    def __init__(self):
        self.weights = np.zeros(1 << 20, np.float32)

    async def pass_on(self, count):
        me = raymesh.context()
        for index in range(count):
            size = SIZES[index % len(SIZES)]
            await me.send(np.full(size, index % 251, np.uint8), (me.rank + 1) % me.size)
            got = await me.recv((me.rank - 1) % me.size)
            assert (len(got), got[-1]) == (size, index % 251)

    async def share(self, count):
        me = raymesh.context()
        for index in range(count):
            if me.rank == 0:
                version = await me.publish("weights", np.full_like(self.weights, index))
                for reader in range(1, me.size):
                    await me.send(version, reader)
                for reader in range(1, me.size):
                    await me.recv(reader)
            else:
                await me.fetch("weights", into=self.weights, min_version=await me.recv(0))
                assert self.weights[0] == self.weights[-1] == index
                await me.send(None, 0)

    async def greet(self, visitor):
        await raymesh.context().send(self.weights, visitor)

    async def visit(self, host):
        await raymesh.context().recv(host, into=self.weights)


def cycle(mesh, residents, count):
    """Each new group also talks to a member that stays, which must forget it again."""
    for _ in range(count):
        group = mesh.spawn(Worker, scale=2).result()
        visit = group.call(Worker.visit, residents[0])
        for visitor in group:
            residents[0].call(Worker.greet, visitor).result()
        visit.result()
        group.call(Worker.pass_on, len(SIZES)).result()
        group.close()


def usage(mesh, residents):
    gc.collect()
    residents.call(lambda _: gc.collect()).result()
    time.sleep(1)  # for sockets that are closing
    status = mesh.status().result()
    pids = {"driver": None, "coordinator": status.coordinator_pid}
    pids |= {f"member {member.rank}": member.pid for member in residents}
    hosts = {member.node_id for member in residents}
    pids |= {f"agent {n.node_id[:4]}": n.agent_pid for n in status.nodes if n.node_id in hosts}
    processes = {name: psutil.Process(pid) for name, pid in pids.items()}
    return {
        name: np.array([process.memory_info().rss >> 20, process.num_threads(), process.num_fds()])
        for name, process in processes.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--messages", type=int, default=100_000)
    parser.add_argument("--versions", type=int, default=1000)
    parser.add_argument("--cycles", type=int, default=50)
    totals = vars(parser.parse_args())

    leaks = []
    with Cluster(num_cpus=5) as cluster, raymesh.start(cluster.address) as mesh:
        residents = mesh.spawn(Worker, scale=3).result()
        phases = {
            "messages": lambda count: residents.call(Worker.pass_on, -(-count // 3)).result(),
            "versions": lambda count: residents.call(Worker.share, count).result(),
            "cycles": lambda count: cycle(mesh, residents, count),
        }
        print("| Phase | Process |", " | ".join(LIMITS), "|\n|---|---|---|---|---|")
        for phase, run in phases.items():
            readings = []
            for _ in range(PARTS if totals[phase] else 0):
                run(-(-totals[phase] // PARTS))
                readings.append(usage(mesh, residents))
            for name in readings[0] if readings else ():
                series = np.array([reading[name] for reading in readings]).T
                cells = (", ".join(map(str, values)) for values in series)
                print(f"| {totals[phase]} {phase} | {name} |", " | ".join(cells), "|", flush=True)
                for (unit, limit), values in zip(LIMITS.items(), series, strict=True):
                    if values[-1] - values[0] > limit:
                        leaks.append(f"{name} grew by {values[-1] - values[0]} {unit} ({phase})")
    print("\n".join(leaks) or "flat")
    sys.exit(bool(leaks))


if __name__ == "__main__":
    main()
