"""`group.map` against Ray's `ActorPool`, and its memory over an endless iterator.

There are --items empty items. A 25th as many sleep for 1 to 200 ms, and a 100th as many for 20 to
200 ms, by a Pareto distribution. Memory is read after a fifth of --endless-items, and at their end.
"""

import itertools
import random
import time

import ray
from ray.util import ActorPool

from benchmarks._figures import medians, report, report_times, timed
from benchmarks._processes import usage

QUICK = {"members": 1, "items": 100, "endless_items": 500, "seconds": 0.01}


class Sleeper:
    def work(self, seconds):
        if seconds:
            time.sleep(seconds)
        return seconds


def compare(group, count, seconds):
    pool = ActorPool([ray.remote(Sleeper).remote() for _ in group])
    pareto = random.Random(0).paretovariate
    loads = {
        "empty items": [0] * count,
        "items of 1 to 200 ms": [min(pareto(1), 200) / 1e3 for _ in range(count // 25)],
        "items of 20 to 200 ms": [min(pareto(2), 10) / 50 for _ in range(count // 100)],
    }

    def with_raymesh(items, ordered):
        assert sorted(group.map("work", items, ordered=ordered)) == sorted(items)

    def with_pool(items, ordered):
        mapping = pool.map if ordered else pool.map_unordered
        assert sorted(mapping(lambda actor, item: actor.work.remote(item), items)) == sorted(items)

    for (name, items), ordered in itertools.product(loads.items(), (True, False)):
        ways = {
            "map": timed(with_raymesh, items, ordered),
            "ActorPool": timed(with_pool, items, ordered),
        }
        subject = f"{len(items):,} {name}, {'ordered' if ordered else 'unordered'}"
        report_times(subject, medians(ways, seconds), against="map")


def report_growth(group, count):
    item = b"x" * 1000
    pids = {"the driver": None, "a member": group[0].pid}
    for done, result in enumerate(group.map(lambda _, item: item, itertools.repeat(item))):
        assert result == item
        if done == count // 5:
            before = {name: usage(pid)["MiB"] for name, pid in pids.items()}
        if done == count:
            for name, pid in pids.items():
                report(f"growth of {name}", usage(pid)["MiB"] - before[name], "MiB")
            return


def run(mesh, *, members=4, items=10_000, endless_items=1_000_000, seconds=4.0):
    with mesh.spawn(Sleeper, scale=members).result() as group:
        compare(group, items, seconds)
        report_growth(group, endless_items)
