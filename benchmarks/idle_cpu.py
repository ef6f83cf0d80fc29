"""The CPU that each process of an idle mesh uses, also after transfers over each back end."""

import os
import time
from contextlib import ExitStack

import numpy as np
import ray

import raymesh
from benchmarks._figures import MIB, report, skip
from benchmarks._processes import cpu_seconds, mesh_pids

QUICK = {"transports": ("shm",), "seconds": 0.3}
CHOICES = {"transports": ("shm", "tcp", "gloo", "nixl")}


class Idler:
    async def exchange(self, transport):
        me = raymesh.context()
        sent = me.send(np.ones(4 * MIB, np.uint8), to=1 - me.rank, transport=transport)
        assert (await me.recv(1 - me.rank)).all()
        await sent

    async def pid(self):
        return os.getpid()


def run(mesh, *, transports=CHOICES["transports"], seconds=15.0):
    bare = ray.remote(Idler).remote()
    pids = {"a bare async actor": ray.get(bare.pid.remote())}
    missing = raymesh.transport.available()
    with ExitStack() as groups:
        for transport in transports:
            if missing[transport]:
                skip(transport, missing[transport])
                continue
            group = groups.enter_context(mesh.spawn(Idler, scale=2).result())
            group.call(Idler.exchange, transport).result()
            pids |= {f"rank {member.rank} after {transport}": member.pid for member in group}
        pids |= mesh_pids(mesh)
        time.sleep(min(seconds, 2))  # The processes finish the work of their start.
        before = {name: cpu_seconds(pid) for name, pid in pids.items()}
        time.sleep(seconds)
        for name, pid in pids.items():
            report(name, 100 * (cpu_seconds(pid) - before[name]) / seconds, "% of a core")
