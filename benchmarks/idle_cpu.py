"""The CPU that each process of an idle mesh uses, also after transfers over each back end.

Usage: python benchmarks/idle_cpu.py
"""

import os
import time

import psutil
import ray
import torch
from _harness import local_ray, report

import raymesh

SECONDS = 15


class Idler:
    async def exchange(self, transport):
        me = raymesh.context()
        other = 1 - me.rank
        sent = me.send(torch.ones(2**20), to=other, transport=transport)
        assert (await me.recv(other)).all()
        await sent


class Bare:
    async def pid(self):
        return os.getpid()


def percent_of_a_core(processes):
    def used():
        return [sum(process.cpu_times()[:2]) for process in processes]

    time.sleep(2)
    before = used()
    time.sleep(SECONDS)
    return [100 * (end - start) / SECONDS for start, end in zip(before, used(), strict=True)]


def main():
    with local_ray(), raymesh.start() as mesh:
        bare = ray.remote(Bare).remote()
        names = {ray.get(bare.pid.remote()): "bare", os.getpid(): "the driver"}
        missing = raymesh.transport.available()
        for transport in (name for name in ("shm", "tcp", "gloo", "nixl") if not missing[name]):
            group = mesh.spawn(Idler, scale=2).result()
            group.call(Idler.exchange, transport).result()
            names |= {member.pid: f"rank {member.rank} after {transport}" for member in group}
        for process in psutil.Process().children(recursive=True):
            title = " ".join(process.cmdline()).strip()
            if title.startswith(("ray::Coordinator", "ray::Agent")):
                names[process.pid] = title.partition(".")[0]

        baseline, *percents = percent_of_a_core([psutil.Process(pid) for pid in names])
        for name, percent in zip(list(names.values())[1:], percents, strict=True):
            detail = f"a bare async actor: {baseline:.2f}%"
            report(f"idle CPU of {name}", percent, "%", detail=detail)


if __name__ == "__main__":
    main()
