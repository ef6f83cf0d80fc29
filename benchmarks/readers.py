"""Whole weights to several readers on a node, against `ray.put`, zero-copy `ray.get` and `copy_`.

A round runs from the driver asking for a new version until the last reader has it.
"""

import warnings

import numpy as np
import ray

import raymesh
from benchmarks._figures import medians, report_times, timed
from raymesh._bench.payloads import TensorHolder, parse_payload

QUICK = {"size": "4x64KiB", "readers": 1, "seconds": 0.01}
NODE_OPTIONS = {"object_store_memory": 4 * parse_payload("gpt2").nbytes}


class Member(TensorHolder):
    def __init__(self, payload):
        self.load(payload, sender=raymesh.context().rank == 0)

    async def publish(self):
        return await raymesh.context().publish("weights", self.tensors)

    async def fetch(self, version):
        await raymesh.context().fetch("weights", into=self.tensors, min_version=version)


@ray.remote(runtime_env={"env_vars": {"RAY_ENABLE_ZERO_COPY_TORCH_TENSORS": "1"}})
class Actor(TensorHolder):
    def __init__(self, payload, is_publisher):
        warnings.simplefilter("ignore")  # Zero-copy tensors are read-only.
        self.load(payload, sender=is_publisher)

    def touch_store(self, nbytes, readers):
        """Ray frees objects late, so the first rounds would all land on untouched pages."""
        filler = ray.put(np.zeros(nbytes, dtype=np.uint8))
        ray.get([reader.read.remote(filler) for reader in readers])

    def read(self, array):
        array[::4096].sum()

    def publish(self):
        return [ray.put(self.tensors)]

    def fetch(self, refs):
        for own, arrived in zip(self.tensors, ray.get(refs[0]), strict=True):
            own.copy_(arrived)


def run(mesh, *, size="gpt2", readers=4, seconds=5.0):
    def with_raymesh():
        version = group[0].call(Member.publish).result()
        for call in [reader.call(Member.fetch, version) for reader in list(group)[1:]]:
            call.result()

    def with_ray():
        refs = ray.get(putter.publish.remote())
        ray.get([getter.fetch.remote(refs) for getter in getters])

    payload = parse_payload(size)
    putter, *getters = (Actor.remote(payload, rank == 0) for rank in range(1 + readers))
    with mesh.spawn(Member, scale=1 + readers, args=(payload,)).result() as group:
        ray.get(putter.touch_store.remote(int(3.6 * payload.nbytes), getters))
        times = medians({"raymesh": timed(with_raymesh), "Ray's store": timed(with_ray)}, seconds)
        assert len(set(group.call(Member.checksum).result())) == 1
    assert len(set(ray.get([actor.checksum.remote() for actor in (putter, *getters)]))) == 1
    report_times(size, times, against="raymesh")
