"""The speed of `recv` without `into`, and the extra memory of a transfer with it. Linux only.

Usage: python benchmarks/receiving.py [--hosts]
"""

import sys
import time
from functools import partial
from pathlib import Path

from _harness import MIB, against, local_ray, medians, report

import raymesh
from raymesh._bench.payloads import TensorHolder, parse_payload


def resident(field):
    """Bytes in RAM, shared memory included: VmRSS now, or VmHWM at the peak."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) * 1024


class Pair(TensorHolder):
    def prepare(self, size, transposed=False):
        self.load(parse_payload(size), sender=raymesh.context().rank == 0)
        if transposed:
            self.tensors = [tensor.view(1024, -1).T for tensor in self.tensors]

    async def transfer(self, into, rounds):
        me, times = raymesh.context(), []
        await (me.send(None, to=0) if me.rank else me.recv(1))
        for _ in range(rounds):
            start = time.perf_counter()
            if me.rank == 0:
                await me.send(self.tensors, to=1)
                await me.recv(1)
            else:
                # Kept until the next has arrived, as a loop's variable would be.
                self.latest = await me.recv(0, into=self.tensors if into else None)
                await me.send(None, to=0)
            times.append(time.perf_counter() - start)
        return times

    async def extra_memory(self):
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = resident("VmRSS")
        await self.transfer(into=True, rounds=2)
        return resident("VmHWM") - before


def main(hosts):
    scale = raymesh.Scale(2, placement="strict_spread" if hosts else "pack")
    with local_ray(hosts=hosts), raymesh.start() as mesh:
        group = mesh.spawn(Pair, scale=scale).result()
        group.call(Pair.prepare, "64MiB").result()

        def run(into, rounds):
            return group.call(Pair.transfer, into, rounds).result()[0]

        without, into = medians([partial(run, False), partial(run, True)], seconds=2)
        what = "64MiB: speed of recv without into, against with"
        report(what, 100 * into / without, "%", detail=against(without, into))
        group.close()

        for size, transposed in ("gpt2", False), ("1GiB", False), ("256MiB", True):
            group = mesh.spawn(Pair, scale=scale).result()  # Fresh, so its buffers count.
            group.call(Pair.prepare, size, transposed).result()
            sender, receiver = (extra / MIB for extra in group.call(Pair.extra_memory).result())
            what = f"{size}{' transposed' * transposed}: extra memory, both ends together"
            detail = f"sender {sender:.1f}, receiver {receiver:.1f}"
            report(what, sender + receiver, " MiB", detail=detail)
            group.close()


if __name__ == "__main__":
    main(hosts="--hosts" in sys.argv)
