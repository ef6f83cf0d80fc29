"""Whether memory, threads and file descriptors stay flat under long use.

Each phase runs in equal --parts. The first warms pools and caches up; growth is counted from
its end to the end of the last, for every process. It fails if one grows past the limits.
"""

import gc
import time

import numpy as np

import raymesh
from benchmarks._figures import report
from benchmarks._processes import mesh_pids, usage

QUICK = {"messages": 600, "versions": 10, "cycles": 2, "parts": 2}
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
    time.sleep(1)  # Sockets may still be closing.


def read_all(mesh, residents):
    gc.collect()
    residents.call(lambda _: gc.collect()).result()
    pids = mesh_pids(mesh) | {f"member {member.rank}": member.pid for member in residents}
    return {name: usage(pid) for name, pid in pids.items()}


def run(mesh, *, messages=100_000, versions=1000, cycles=50, parts=5):
    phases = {
        "messages": (messages, lambda n: residents.call(Worker.pass_on, -(-n // 3)).result()),
        "versions": (versions, lambda n: residents.call(Worker.share, n).result()),
        "cycles of spawn and close": (cycles, lambda n: cycle(mesh, residents, n)),
    }
    leaks = []
    with mesh.spawn(Worker, scale=3).result() as residents:
        for phase, (total, work) in phases.items():
            work(-(-total // parts))
            first = read_all(mesh, residents)
            for _ in range(parts - 1):
                work(-(-total // parts))
            last = read_all(mesh, residents)
            for unit, limit in LIMITS.items():
                growth = {name: last[name][unit] - first[name][unit] for name in first}
                worst = max(growth, key=growth.get)
                report(f"{total:,} {phase}: the most that a process grows", growth[worst], unit)
                if growth[worst] > limit:
                    leaks.append(f"{worst} grew by {growth[worst]:.0f} {unit} over the {phase}")
    assert not leaks, "; ".join(leaks)
