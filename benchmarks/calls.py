"""`group.call` against the same calls on bare async Ray actors, for each size of group."""

import ray

from benchmarks._figures import medians, report_times, timed

QUICK = {"members": (1,), "seconds": 0.02}


class Echo:
    async def echo(self, value):
        return value

    def plain_echo(self, value):
        return value


def compare(group, seconds):
    actors = [ray.remote(num_cpus=1)(Echo).remote() for _ in group]
    calls = {
        "bare actors": lambda: ray.get([actor.echo.remote(1) for actor in actors]),
        "an async method": lambda: group.call(Echo.echo, 1).result(),
        "a plain method": lambda: group.call(Echo.plain_echo, 1).result(),
    }
    assert all(call() == [1] * len(group) for call in calls.values())
    times = medians({name: timed(call) for name, call in calls.items()}, seconds)
    report_times(f"a group of {len(group)}", times, against="bare actors")


def run(mesh, *, members=(1, 8), seconds=3.0):
    for size in members:
        with mesh.spawn(Echo, scale=size).result() as group:
            compare(group, seconds)
