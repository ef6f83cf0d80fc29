"""`group.call` against the same calls on bare async Ray actors.

Usage: python benchmarks/call_cost.py
"""

from functools import partial

import ray
from _harness import against, local_ray, medians, report

import raymesh
from raymesh._bench.timing import time_rounds


class Echo:
    async def echo(self, value):
        return value

    def plain_echo(self, value):
        return value


def compare(mesh, size):
    group = mesh.spawn(Echo, scale=size).result()
    actors = [ray.remote(num_cpus=1)(Echo).remote() for _ in range(size)]
    calls = [
        lambda: ray.get([actor.echo.remote(1) for actor in actors]),
        lambda: group.call(Echo.echo, 1).result(),
        lambda: group.call(Echo.plain_echo, 1).result(),
    ]
    assert all(call() == [1] * size for call in calls)
    bare, *ours = medians([partial(time_rounds, call) for call in calls], seconds=3)
    for kind, seconds in zip(("an async", "a plain"), ours, strict=True):
        what = f"group.call of {kind} method, group of {size}"
        report(what, seconds / bare, "x", detail=against(seconds, bare))
    group.close()


if __name__ == "__main__":
    with local_ray(), raymesh.start() as mesh:
        for size in (1, 8):
            compare(mesh, size)
