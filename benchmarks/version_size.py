"""How a version's time grows with its number of tensors, and with its bytes under `copy=False`.

The --tensors have 256 bytes each, and a layout's first version includes the planning. The
versions of --mib have 16 tensors, and their fetch is timed in the reader.
"""

import itertools
from functools import partial

import torch

import raymesh
from benchmarks._figures import MIB, medians, report_times, time_rounds

QUICK = {"tensors": (10, 100), "mib": (1, 2), "seconds": 0.01}


class Holder:
    def __init__(self):
        self.values = {}

    def make(self, name, count, nbytes):
        fill = 1.0 if raymesh.context().rank == 0 else 0.0
        self.values[name] = {f"w{n}": torch.full((nbytes // 4,), fill) for n in range(count)}

    def publish(self, name, key):
        return raymesh.context().publish(key, self.values[name])

    def fetch(self, name, key, version):
        raymesh.context().fetch(key, into=self.values[name], min_version=version).result()

    def unpublish(self, key):
        return raymesh.context().unpublish(key)

    def has_only_ones(self, name):
        return all(tensor.eq(1).all() for tensor in self.values[name].values())

    def time_mappings(self, key, rounds):
        fetch = raymesh.context().fetch
        assert fetch(key, copy=False).result().value["w15"][-1] == 1
        return time_rounds(lambda: fetch(key, copy=False).result(), rounds)


def by_tensors(pair, counts, seconds):
    publisher, reader = pair
    numbers = itertools.count()

    def one_version(name, key):
        version = publisher.call(Holder.publish, name, key).result()
        reader.call(Holder.fetch, name, key, version).result()

    def later_versions(name, rounds):
        return time_rounds(partial(one_version, name, name), rounds)

    def first_version(name, _rounds):
        key = f"{name} {next(numbers)}"
        times = time_rounds(partial(one_version, name, key), 1)
        publisher.call(Holder.unpublish, key).result()
        return times

    names = [f"{count:,} tensors" for count in counts]
    for name, count in zip(names, counts, strict=True):
        pair.call(Holder.make, name, count, 256).result()
    for subject, way in {"a later version": later_versions, "the first": first_version}.items():
        times = medians({name: partial(way, name) for name in names}, seconds)
        report_times(subject, times, against=names[0])
    assert all(reader.call(Holder.has_only_ones, name).result() for name in names)


def by_bytes(pair, sizes, seconds):
    publisher, reader = pair

    def mappings(name, rounds):
        return reader.call(Holder.time_mappings, name, rounds).result()

    names = [f"{mib:,} MiB" for mib in sizes]
    for name, mib in zip(names, sizes, strict=True):
        publisher.call(Holder.make, name, 16, mib * MIB // 16).result()
        publisher.call(Holder.publish, name, name).result()
    times = medians({name: partial(mappings, name) for name in names}, seconds)
    report_times("copy=False", times, against=names[0])


def run(mesh, *, tensors=(10_000, 100_000), mib=(4, 1024), seconds=1.0):
    with mesh.spawn(Holder, scale=2).result() as pair:
        by_bytes(pair, mib, seconds)
        by_tensors(pair, tensors, seconds)
