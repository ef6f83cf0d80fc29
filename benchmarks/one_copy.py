"""Large transfers within a node, against a bare `process_vm_readv` and against Ray on busy cores.

Usage: python benchmarks/one_copy.py [SECONDS]
"""

import ctypes
import os
import statistics
import sys
import time
from contextlib import closing

from _harness import MIB, against, local_ray, medians, report

import raymesh
from raymesh import _libc
from raymesh._bench.limits import rounds_on_threads
from raymesh._bench.members import BenchMember
from raymesh._bench.payloads import parse_payload
from raymesh._bench.peers import PeerPair
from raymesh.transport._facade import usable_cores

STEP = 4 * MIB
PAYLOADS = [parse_payload(size) for size in ("64MiB", "gpt2")]


class Reader(BenchMember):
    def where(self):
        return os.getpid(), [array.ctypes.data for array in self.arrays]

    def plan(self, pid, starts):
        self.steps = []
        for array, start in zip(self.arrays, starts, strict=True):
            for offset in range(0, array.nbytes, STEP):
                size = min(STEP, array.nbytes - offset)
                spans = [
                    (ctypes.c_size_t * 2)(at + offset, size) for at in (array.ctypes.data, start)
                ]
                self.steps.append((pid, *spans))

    def read(self, rounds):
        return rounds_on_threads(read_step, self.steps, usable_cores(), rounds)

    def cpu_seconds(self):
        return time.process_time()

    async def pass_bytes(self, rounds):
        me, times = raymesh.context(), []
        value = b"".join(array.data for array in self.arrays)
        for _ in range(rounds):
            if me.rank == 0:
                await me.recv(1)
                start = time.perf_counter()
                await me.send(value, 1)
                await me.recv(1)
                times.append(time.perf_counter() - start)
            else:
                receiving = me.recv(0)
                await me.send(None, 0)
                await receiving
                await me.send(None, 0)
        return times


def read_step(pid, ours, theirs):
    one = ctypes.c_ulong(1)
    if _libc.libc.process_vm_readv(pid, ours, one, theirs, one, ctypes.c_ulong(0)) != ours[1]:
        raise _libc.last_error()


class Spinner:
    """A member, so that it has the other members' niceness."""

    def spin(self):
        while True:
            sum(range(10_000))


def against_bare(pair, payload, seconds):
    pair[1].call(Reader.plan, *pair[0].call(Reader.where).result()).result()
    cpu = [], []

    def counting(run, samples):
        def counted(rounds):
            before = sum(pair.call(Reader.cpu_seconds).result())
            times = run(rounds)
            samples.append((sum(pair.call(Reader.cpu_seconds).result()) - before) / rounds)
            return times

        return counted

    runs = [
        lambda rounds: pair.call(Reader.transfer, None, rounds).result()[0],
        lambda rounds: pair[1].call(Reader.read, rounds).result(),
    ]
    ours, bare = medians(list(map(counting, runs, cpu)), seconds)
    report(
        f"{payload.name}: speed against a bare read",
        100 * bare / ours,
        "%",
        detail=against(ours, bare),
    )
    ours, bare = map(statistics.median, cpu)
    report(f"{payload.name}: CPU time against it", ours / bare, "x", detail=against(ours, bare))


def against_ray(pair, peers, payload, seconds):
    runs = [lambda rounds: pair.call(Reader.transfer, None, rounds).result()[0]]
    runs += [path.run for peer in peers for path in peer.load(payload)]
    ours, *theirs = medians(runs, seconds)
    what = f"{payload.name}: speed against Ray's best, cores busy"
    report(what, min(theirs) / ours, "x", detail=against(ours, min(theirs)))


def main(seconds="3"):
    with local_ray(object_store_memory=2**31), raymesh.start() as mesh:
        pair = mesh.spawn(Reader, scale=2).result()
        print(pair[0].call(Reader.route).result().reason)
        for payload in PAYLOADS:
            pair.call(Reader.prepare, payload, False).result()
            against_bare(pair, payload, float(seconds))
        times = pair.call(Reader.pass_bytes, 7).result()[0]
        report("gpt2 as one `bytes`", 1e3 * statistics.median(times), " ms")

        nodes = pair[0].node_id, pair[1].node_id
        with (
            closing(PeerPair("ray-numpy", nodes)) as views,
            closing(PeerPair("ray-zero-copy", nodes)) as tensors,
        ):
            spinners = mesh.spawn(Spinner, scale=raymesh.Scale(usable_cores(), cpus=0)).result()
            spinning = spinners.call(Spinner.spin)
            for payload in PAYLOADS:
                pair.call(Reader.prepare, payload, False).result()
                against_ray(pair, [views, tensors], payload, float(seconds))
            spinning.cancel()


if __name__ == "__main__":
    main(*sys.argv[1:])
