"""`map`, queues and collectives against `ActorPool`, `ray.util.queue` and Gloo.

Each ratio is of medians, of rounds that take turns.

Usage: python benchmarks/work_and_data.py [map] [memory] [queue] [barrier] [broadcast]

`broadcast` needs root.
"""

import itertools
import random
import statistics
import sys
import time
from collections import deque
from functools import partial

import numpy as np
import psutil
import ray
from _harness import MIB, against, local_ray, medians, report
from ray.util import ActorPool
from ray.util.queue import Queue

import raymesh
from raymesh._bench.timing import time_rounds
from raymesh.testing import Cluster

MEMBERS = 4
BUFFER = 4
"""How many values a queue holds, and how many puts and takes are pending."""
LINK = 200e6


class Sleeper:
    def work(self, seconds):
        if seconds:
            time.sleep(seconds)
        return seconds


def compare(what, ours, theirs, seconds, per=1):
    times = medians([partial(time_rounds, way) for way in (ours, theirs)], seconds)
    report(what, times[1] / times[0], "x", detail=against(*(each / per for each in times)))


def mapping():
    lengths = random.Random(0)
    loads = {
        "10,000 tiny items": [0] * 10_000,
        "400 items of 1 to 200 ms": [min(lengths.paretovariate(1), 200) / 1e3 for _ in range(400)],
        "100 items of 20 to 200 ms": [min(lengths.paretovariate(2), 10) / 50 for _ in range(100)],
    }
    with local_ray(), raymesh.start() as mesh:
        group = mesh.spawn(Sleeper, scale=MEMBERS).result()
        pool = ActorPool([ray.remote(Sleeper).remote() for _ in range(MEMBERS)])

        def ours(items, ordered):
            assert sorted(group.map("work", items, ordered=ordered)) == sorted(items)

        def theirs(items, ordered):
            run = pool.map if ordered else pool.map_unordered
            assert sorted(run(lambda actor, item: actor.work.remote(item), items)) == sorted(items)

        for (name, items), ordered in itertools.product(loads.items(), (True, False)):
            ways = (partial(way, items, ordered) for way in (ours, theirs))
            compare(f"map, {name}, {'ordered' if ordered else 'unordered'}", *ways, seconds=4)


def memory():
    with local_ray(), raymesh.start() as mesh:
        group = mesh.spawn(Sleeper, scale=MEMBERS).result()
        processes = [psutil.Process(), *(psutil.Process(member.pid) for member in group)]
        results = iter(group.map(lambda _, item: item, itertools.repeat(b"x" * 1000)))
        sizes = []
        for _ in range(5):
            deque(itertools.islice(results, 200_000), maxlen=0)
            sizes.append([each.memory_info().rss / MIB for each in processes])
        for name, index in (("driver", 0), ("a member", 1)):
            shown = ", ".join(f"{each[index]:.0f}" for each in sizes)
            growth = sizes[-1][index] - sizes[0][index]
            what = f"endless map: growth of {name}, 800,000 items"
            report(what, growth, " MiB", detail=f"{shown} MiB")


class QueueEnd:
    """The taker reads one element, so that Ray needn't copy an array at that end."""

    def prepare(self, size, kind):
        self.value = np.ones(size, np.uint8)
        if kind == "tensor":
            import torch

            self.value = torch.from_numpy(self.value)

    def put(self, count, pending):
        puts = deque()
        for _ in range(count):
            puts.append(raymesh.context().put("values", self.value))
            if len(puts) == pending:
                puts.popleft().result()
        for put in puts:
            put.result()

    def take(self, count, pending):
        takes = deque(raymesh.context().take("values") for _ in range(pending))
        for left in reversed(range(count)):
            assert takes.popleft().result()[-1] == 1
            if left >= pending:
                takes.append(raymesh.context().take("values"))

    def put_in_ray(self, queue, count, by_reference):
        for _ in range(count):
            queue.put([ray.put(self.value)] if by_reference else self.value)

    def take_from_ray(self, queue, count, by_reference):
        for _ in range(count):
            value = queue.get()
            assert (ray.get(value[0]) if by_reference else value)[-1] == 1


def queues():
    sizes = {"4 KiB": (4096, 500), "1 MiB": (MIB, 200), "64 MiB": (64 * MIB, 12)}
    with local_ray(object_store_memory=4 * 2**30), raymesh.start() as mesh:
        group = mesh.spawn(QueueEnd, scale=2).result()
        actors, queue = [ray.remote(QueueEnd).remote() for _ in range(2)], Queue(BUFFER)

        def ours(count, pending):
            ends = zip(group, ("put", "take"), strict=True)
            for call in [member.call(method, count, pending) for member, method in ends]:
                call.result()

        def theirs(*options):
            ends = actors[0].put_in_ray, actors[1].take_from_ray
            ray.get([end.remote(queue, *options) for end in ends])

        for kind, (name, (size, count)) in itertools.product(("array", "tensor"), sizes.items()):
            group.call("prepare", size, kind).result()
            ray.get([actor.prepare.remote(size, kind) for actor in actors])
            ways = [partial(ours, count, pending) for pending in (BUFFER, 1)]
            ways += [partial(theirs, count, by_reference) for by_reference in (False, True)]
            times = medians([partial(time_rounds, way) for way in ways], 3)
            buffered, single, plain, references = (each / count for each in times)
            for what, time_of_ours, peer in [
                ("", buffered, plain),
                (", against ObjectRefs", buffered, references),
                (", one at a time, against the best", single, min(plain, references)),
            ]:
                detail = against(time_of_ours, peer)
                report(f"queue, {name} {kind}{what}", peer / time_of_ours, "x", detail=detail)


class Rank:
    def barriers(self, count):
        for _ in range(count):
            raymesh.context().barrier().result()

    async def async_barriers(self, count):
        for _ in range(count):
            await raymesh.context().barrier()

    def gloo_barriers(self, count):
        import torch.distributed as dist

        if not dist.is_initialized():
            raymesh.context().init_process_group()
        for _ in range(count):
            dist.barrier()

    def broadcast(self, seed, size):
        me, value = raymesh.context(), np.random.default_rng(seed).bytes(size)
        me.barrier().result()
        began = time.perf_counter()
        got = me.broadcast(np.frombuffer(value, np.uint8) if me.rank == 0 else None).result()
        seconds = time.perf_counter() - began
        assert got.tobytes() == value
        return seconds


def barrier():
    with local_ray(), raymesh.start() as mesh:
        group = mesh.spawn(Rank, scale=8).result()

        def run(method):
            return lambda: group.call(method, 200).result()

        for what, method in (("plain", "barriers"), ("async", "async_barriers")):
            ways = run(method), run("gloo_barriers")
            compare(f"barrier of 8, {what}, against Gloo", *ways, seconds=3, per=200)


def broadcast():
    size = 48 * MIB
    with Cluster(hosts=True, num_cpus=0) as cluster:
        nodes = [cluster.add_node() for _ in range(9)]
        with raymesh.start(cluster.address, log_to_driver=False, node_timeout=30) as mesh:
            group = mesh.spawn(Rank, scale=9).result()
            for node in nodes:
                cluster.limit_bandwidth(node, LINK)
            rounds = [group.call("broadcast", seed, size).result() for seed in range(6)]
            first, *trips = (max(seconds) / (8 * size / LINK) for seconds in rounds)
            detail = f"worst {max(trips):.2f}, first {first:.2f}"
            report(
                "broadcast, 48 MiB to 8 hosts", statistics.median(trips), " trips", detail=detail
            )


PARTS = {"map": mapping, "memory": memory, "queue": queues}
PARTS |= {"barrier": barrier, "broadcast": broadcast}

if __name__ == "__main__":
    if not PARTS.keys() >= set(sys.argv[1:]):
        sys.exit(__doc__)
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
        ray.shutdown()
