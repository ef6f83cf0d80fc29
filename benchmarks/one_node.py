"""Within a node: `send` against a bare `process_vm_readv` and Mooncake, and a gather's memory.

A round of `send` is that of `raymesh bench`. The bare read runs in the receiver, on all cores, in
steps of 4 MiB, and tells the sender nothing. Mooncake's transfer engine has only TCP here.

Then --members gather 70 KB from each other. The figure is the shared memory that they have mapped.
"""

import ctypes
import time
from pathlib import Path

import numpy as np

import raymesh
from benchmarks._figures import MIB, in_members, medians, report, report_times
from benchmarks._mooncake import Mooncake, has_mooncake
from raymesh._bench.limits import rounds_on_threads
from raymesh._memory.threads import usable_cores

QUICK = {"mib": 8, "members": 2, "seconds": 0.02, "peers": False}
STEP = 4 * MIB


class End:
    def __init__(self, mib):
        self.me = raymesh.context()
        self.value = np.full(mib * MIB, 1 - self.me.rank, np.uint8)

    def address(self):
        return self.value.ctypes.data

    def is_filled(self):
        is_filled = self.value.all()
        self.value[:] = 1 - self.me.rank
        return is_filled

    async def send(self, rounds, transport):
        times = []
        await self.me.barrier()
        for _ in range(rounds):
            began = time.perf_counter()
            if self.me.rank == 0:
                await self.me.send(self.value, 1, transport=transport)
                await self.me.recv(1)
            else:
                await self.me.recv(0, into=self.value)
                await self.me.send(None, 0)
            times.append(time.perf_counter() - began)
        return times

    def read(self, rounds, pid, source):
        def read_step(offset):
            ours, theirs = (
                (ctypes.c_size_t * 2)(start + offset, STEP) for start in (target, source)
            )
            one = ctypes.c_ulong(1)
            assert libc.process_vm_readv(pid, ours, one, theirs, one, ctypes.c_ulong(0)) == STEP

        libc, target = ctypes.CDLL(None), self.address()
        steps = [[offset] for offset in range(0, len(self.value), STEP)]
        return rounds_on_threads(read_step, steps, usable_cores(), rounds)

    def start_mooncake(self):
        self.mooncake = Mooncake(self.value)

    def with_mooncake(self, rounds):
        return self.mooncake.rounds(rounds) if self.me.rank == 0 else None


async def gather(_):
    for _ in range(20):
        await raymesh.context().all_gather(np.ones(70_000, np.uint8))


def shared_mib(group):
    sizes = {}
    for member in group:
        for line in Path(f"/proc/{member.pid}/maps").read_text().splitlines():
            if "memfd:raymesh" in line:
                span, _, _, _, inode, *_ = line.split()
                start, end = (int(each, 16) for each in span.split("-"))
                sizes[inode] = end - start
    return sum(sizes.values()) / MIB


def compare(pair, mib, seconds, peers):
    source = pair[0].pid, pair[0].call(End.address).result()
    ways = {
        "send": in_members(pair, End.send, None),
        "process_vm_readv": lambda rounds: pair[1].call(End.read, rounds, *source).result(),
    }
    if peers and has_mooncake():
        pair.call(End.start_mooncake).result()
        ways["send over tcp"] = in_members(pair, End.send, "tcp")
        ways["Mooncake"] = in_members(pair, End.with_mooncake)
    for name, way in ways.items():
        way(1)
        assert all(pair.call(End.is_filled).result()), name
    report_times(f"{mib} MiB", medians(ways, seconds), against="send")


def run(mesh, *, mib=64, members=20, seconds=3.0, peers=True):
    with mesh.spawn(End, scale=2, args=(mib,)).result() as pair:
        compare(pair, mib, seconds, peers)
    with mesh.spawn(object, scale=raymesh.Scale(members, cpus=0.1)).result() as group:
        group.call(gather).result()
        report(f"shared memory for a gather among {members}", shared_mib(group), "MiB")
