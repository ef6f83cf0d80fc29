"""The speed of `recv` without `into`, and the extra memory of a transfer with `into`.

The speed is for --size. The memory is the peak of both ends together, in new members for each of
--memory-sizes and for a transposed tensor of --size, which isn't contiguous.
"""

import time

import raymesh
from benchmarks._figures import in_members, medians, report, report_times
from benchmarks._processes import peak_mib, reset_peak
from raymesh._bench.payloads import TensorHolder, parse_payload

QUICK = {"size": "1MiB", "memory_sizes": ("1MiB",), "transposed": False, "seconds": 0.02}


class End(TensorHolder):
    def __init__(self, size, transposed):
        self.load(parse_payload(size), sender=raymesh.context().rank == 0)
        if transposed:
            self.tensors = [tensor.view(1024, -1).T for tensor in self.tensors]

    async def transfer(self, rounds, use_into):
        me = raymesh.context()
        await me.barrier()
        times = []
        for _ in range(rounds):
            start = time.perf_counter()
            if me.rank == 0:
                await me.send(self.tensors, to=1)
                await me.recv(1)
            else:
                # The value is kept until the next has arrived, as a loop's variable would be.
                self.latest = await me.recv(0, into=self.tensors if use_into else None)
                await me.send(None, to=0)
            times.append(time.perf_counter() - start)
        return times

    async def extra_mib(self):
        reset_peak()
        before = peak_mib()
        await self.transfer(2, use_into=True)
        return peak_mib() - before


def run(
    mesh,
    *,
    size="64MiB",
    memory_sizes=("gpt2", "1GiB"),
    transposed=True,
    seconds=2.0,
    hosts=False,
):
    scale = raymesh.Scale(2, placement="strict_spread" if hosts else "pack")
    cases = [(each, False) for each in dict.fromkeys([size, *memory_sizes])]
    if transposed:
        cases.append((size, True))
    for payload, is_transposed in cases:
        with mesh.spawn(End, scale=scale, args=(payload, is_transposed)).result() as pair:
            name = f"{payload}, transposed" if is_transposed else payload
            report(f"{name}: extra memory", sum(pair.call(End.extra_mib).result()), "MiB")
            if name == size:
                ways = {
                    "without into": in_members(pair, End.transfer, False),
                    "with into": in_members(pair, End.transfer, True),
                }
                report_times(name, medians(ways, seconds), against="without into")
            assert len(set(pair.call(End.checksum).result())) == 1
