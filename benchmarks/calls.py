"""`group.call` against Monarch's actors and bare async Ray actors, for each size of group.

A call passes one number to every member, and gets it back. For the rate, --pending calls are made
before the first result is asked for. Monarch needs `pip install 'torchmonarch==0.7.*'`.

Then an array of --mib goes to four members, or comes from each of them. Its receiver reads one
element, or one in each page. Ray's best is one `ray.put` of the array, which all read in place.
"""

import importlib.util
import time
from contextlib import ExitStack
from functools import partial

import numpy as np
import ray

from benchmarks._figures import MIB, medians, report, report_times, skip, timed
from benchmarks._processes import new_process

QUICK = {"members": (1,), "pending": 5, "mib": 1, "seconds": 0.02, "peers": False}
NODE_OPTIONS = {"object_store_memory": 2**30}
OURS = "an async method"
PAGE = 4096


class Echo:
    async def echo(self, value):
        return value

    def plain_echo(self, value):
        return value

    def read(self, array, step):
        return int(array[::step].sum())

    def give(self, size):
        if len(getattr(self, "array", ())) != size:
            self.array = np.ones(size, np.uint8)
        return self.array


def monarch(name, *args):
    """Runs in Monarch's own driver."""
    return getattr(importlib.import_module("benchmarks._monarch"), name)(*args)


def compare_small(group, actors, in_monarch, pending, seconds):
    def ours(method, count):
        for future in [group.call(method, 1) for _ in range(count)]:
            assert future.result() == expected

    def rays(count):
        for calls in [[actor.echo.remote(1) for actor in actors] for _ in range(count)]:
            assert ray.get(calls) == expected

    def times_of(count):
        ways = {
            OURS: timed(ours, Echo.echo, count),
            "a plain method": timed(ours, Echo.plain_echo, count),
            "bare actors": timed(rays, count),
        }
        if in_monarch:
            ways["Monarch"] = partial(in_monarch, "rounds", len(group), count)
        return medians(ways, seconds)

    expected = [1] * len(group)
    report_times(f"a call to {len(group)}", times_of(1), against=OURS)
    for way, batch in times_of(pending).items():
        report(f"calls to {len(group)}: {way}", pending / batch, "a second")


def compare_large(group, actors, size, seconds):
    array = np.ones(size, np.uint8)

    def rays_argument(step):
        reference = ray.put(array)
        return ray.get([actor.read.remote(reference, step) for actor in actors])

    def read(arrays, step):
        return [int(each[::step].sum()) for each in arrays]

    for _ in range(12):  # Until every page of Ray's store has been touched by every process.
        rays_argument(PAGE)
        read(ray.get([actor.give.remote(size) for actor in actors]), PAGE)
    for reading, step in {"one element": size, "each page": PAGE}.items():
        cases = {
            "argument": (
                lambda step: group.call(Echo.read, array, step).result(),
                rays_argument,
            ),
            "result": (
                lambda step: read(group.call(Echo.give, size).result(), step),
                lambda step: read(ray.get([actor.give.remote(size) for actor in actors]), step),
            ),
        }
        for case, (ours, rays) in cases.items():
            assert ours(step) == rays(step) == [size // step] * len(group)
            times = medians({"raymesh": timed(ours, step), "Ray": timed(rays, step)}, seconds)
            report_times(f"a large {case}, reading {reading}", times, against="raymesh")


def run(mesh, *, members=(1, 8), pending=500, mib=64, seconds=2.0, peers=True):
    with ExitStack() as until:
        in_monarch = None
        if peers and importlib.util.find_spec("monarch"):
            in_monarch = partial(until.enter_context(new_process()), monarch)
        elif peers:
            skip("Monarch", "it isn't installed")
        for size in members:
            began = time.perf_counter()
            with mesh.spawn(Echo, scale=size).result() as group:
                report(f"starting {size}: raymesh", time.perf_counter() - began, "s")
                if in_monarch:
                    report(f"starting {size}: Monarch", in_monarch("start", size), "s")
                compare_small(group, actors_like(group), in_monarch, pending, seconds)
                if in_monarch:
                    in_monarch("stop", size)
    with mesh.spawn(Echo, scale=min(4, max(members))).result() as group:
        compare_large(group, actors_like(group), mib * MIB, seconds)


def actors_like(group):
    return [ray.remote(num_cpus=1)(Echo).remote() for _ in group]
