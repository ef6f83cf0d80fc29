"""`put` and `take` against `ray.util.queue`, with values or with `ObjectRef`s in it.

One producer and one taker on a node pass a batch of values, with four puts and four takes pending
or with one of each. The taker reads one element, so that Ray needn't copy an array at that end.
A figure is the time for one value. A batch has up to --values values and up to 768 MiB.
"""

import itertools
from collections import deque

import numpy as np
import ray
from ray.util.queue import Queue

import raymesh
from benchmarks._figures import MIB, medians, report_times, timed

QUICK = {"kib": (4, 1024), "kinds": ("array",), "values": 5, "seconds": 0.01}
CHOICES = {"kinds": ("array", "tensor")}
NODE_OPTIONS = {"object_store_memory": 4 * 2**30}  # Ray's store then doesn't spill.
BUFFER = 4


class End:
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
        takes = deque(raymesh.context().take("values") for _ in range(min(count, pending)))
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


def run(mesh, *, kib=(4, 1024, 65536), kinds=CHOICES["kinds"], values=500, seconds=3.0):
    producer, taker = (ray.remote(End).remote() for _ in range(2))
    queue = Queue(BUFFER)

    def with_raymesh(count, pending):
        calls = [pair[0].call(End.put, count, pending), pair[1].call(End.take, count, pending)]
        for call in raymesh.as_completed(calls):
            call.result()

    def with_ray(count, by_reference):
        ends = producer.put_in_ray, taker.take_from_ray
        ray.get([end.remote(queue, count, by_reference) for end in ends])

    with mesh.spawn(End, scale=2).result() as pair:
        for kind, size in itertools.product(kinds, kib):
            pair.call(End.prepare, 1024 * size, kind).result()
            ray.get([actor.prepare.remote(1024 * size, kind) for actor in (producer, taker)])
            count = max(1, min(values, 768 * MIB // (1024 * size)))
            ways = {
                "raymesh": timed(with_raymesh, count, BUFFER),
                "raymesh, one at a time": timed(with_raymesh, count, 1),
                "ray.util.queue": timed(with_ray, count, False),
                "ray.util.queue of ObjectRefs": timed(with_ray, count, True),
            }
            times = {name: batch / count for name, batch in medians(ways, seconds).items()}
            report_times(f"{size:,} KiB {kind}", times, against="raymesh")
