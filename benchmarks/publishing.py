"""GPT-2 published to four readers on one node, against `ray.put`, zero-copy `ray.get` and `copy_`.

A round runs from the driver asking for a new version until every reader has it in its own tensors.

Usage: python benchmarks/publishing.py
"""

import warnings
from functools import partial

import numpy as np
import ray
from _harness import against, local_ray, medians, report

import raymesh
from raymesh._bench.payloads import TensorHolder, parse_payload
from raymesh._bench.timing import time_rounds

PAYLOAD = parse_payload("gpt2")
READERS = 4
STORE_BYTES = 4 * PAYLOAD.nbytes


class Member(TensorHolder):
    def __init__(self, publisher):
        self.load(PAYLOAD, publisher)

    async def publish(self):
        return await raymesh.context().publish("weights", self.tensors)

    async def fetch(self, version):
        await raymesh.context().fetch("weights", into=self.tensors, min_version=version)


@ray.remote(runtime_env={"env_vars": {"RAY_ENABLE_ZERO_COPY_TORCH_TENSORS": "1"}})
class Actor(TensorHolder):
    def __init__(self, publisher):
        warnings.simplefilter("ignore")  # Zero-copy tensors are read-only.
        self.load(PAYLOAD, publisher)

    def touch_store(self, readers):
        """Ray frees objects late, so the first rounds would all land on untouched pages."""
        filler = ray.put(np.zeros(int(0.9 * STORE_BYTES), dtype=np.uint8))
        ray.get([reader.read.remote(filler) for reader in readers])

    def read(self, array):
        array[::4096].sum()

    def publish(self):
        return [ray.put(self.tensors)]

    def fetch(self, refs):
        for own, arrived in zip(self.tensors, ray.get(refs[0]), strict=True):
            own.copy_(arrived)


def main():
    with local_ray(object_store_memory=STORE_BYTES), raymesh.start() as mesh:
        trainer = mesh.spawn(Member, scale=1, args=(True,)).result()
        readers = mesh.spawn(Member, scale=READERS, args=(False,)).result()
        putter, *getters = (Actor.remote(rank == 0) for rank in range(1 + READERS))
        ray.get(putter.touch_store.remote(getters))

        def with_raymesh():
            [version] = trainer.call(Member.publish).result()
            readers.call(Member.fetch, version).result()

        def with_ray():
            refs = ray.get(putter.publish.remote())
            ray.get([getter.fetch.remote(refs) for getter in getters])

        runs = [partial(time_rounds, with_raymesh), partial(time_rounds, with_ray)]
        ours, theirs = medians(runs, seconds=5)

        sums = [group.call(Member.checksum).result() for group in (trainer, readers)]
        assert set(sums[0]) == set(sums[1])
        assert len(set(ray.get([actor.checksum.remote() for actor in (putter, *getters)]))) == 1
        what = f"gpt2 to {READERS} readers: speed against the object store"
        report(what, theirs / ours, "x", detail=against(ours, theirs))


if __name__ == "__main__":
    main()
