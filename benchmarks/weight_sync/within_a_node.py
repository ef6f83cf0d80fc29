"""The rows that need one node."""

import tempfile
import time
import warnings
import zlib
from functools import partial

import numpy as np
import ray
import torch
import torch.distributed.checkpoint as dcp
from _harness import against, local_ray, medians, report
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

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


def readers():
    """GPT-2 whole to four readers, against `ray.put`, zero-copy `ray.get` and `copy_`."""
    with local_ray(object_store_memory=STORE_BYTES), raymesh.start() as mesh:
        trainer = mesh.spawn(Member, scale=1, args=(True,)).result()
        group = mesh.spawn(Member, scale=READERS, args=(False,)).result()
        putter, *getters = (Actor.remote(rank == 0) for rank in range(1 + READERS))
        ray.get(putter.touch_store.remote(getters))

        def with_raymesh():
            [version] = trainer.call(Member.publish).result()
            group.call(Member.fetch, version).result()

        def with_ray():
            refs = ray.get(putter.publish.remote())
            ray.get([getter.fetch.remote(refs) for getter in getters])

        runs = [partial(time_rounds, with_raymesh), partial(time_rounds, with_ray)]
        ours, theirs = medians(runs, seconds=5)

        sums = [each.call(Member.checksum).result() for each in (trainer, group)]
        assert set(sums[0]) == set(sums[1])
        assert len(set(ray.get([actor.checksum.remote() for actor in (putter, *getters)]))) == 1
        what = f"gpt2 to {READERS} readers: speed against the object store"
        report(what, theirs / ours, "x", detail=against(ours, theirs))


class Rank:
    """One of two that hold GPT-2, cut along `axis`."""

    def __init__(self, axis, dtype):
        raymesh.context().init_process_group()
        mesh = init_device_mesh("cpu", (2,))
        self.state = {}
        for index, shape in enumerate(PAYLOAD.shapes):
            whole = torch.rand(shape, generator=torch.Generator().manual_seed(index)).to(dtype)
            cut = [Shard(min(axis, len(shape) - 1))]
            self.state[f"w{index}"] = distribute_tensor(whole, mesh, cut, src_data_rank=None)
        self.locals = [each.to_local() for each in self.state.values()]
        self.spares = [each.to(torch.bfloat16, copy=True) for each in self.locals]

    def change(self):
        for each in self.locals:
            each.neg_()

    def publish(self):
        return raymesh.context().publish("gpt2", self.state, together=True, dtype=torch.bfloat16)

    def fetch(self, version):
        me = raymesh.context()
        me.fetch("gpt2", into=self.state, min_version=version, together=True).result()

    def save(self, folder):
        """Converted first, which halves what is written. It is the quicker way."""
        state = {name: each.to(torch.bfloat16) for name, each in self.state.items()}
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, sync_files=False))

    def load(self, folder):
        dcp.load(self.state, checkpoint_id=folder)

    def copy(self, outgoing):
        for own, spare in zip(self.locals, self.spares, strict=True):
            spare.copy_(own) if outgoing else own.copy_(spare)

    def checksums(self):
        wholes = (each.full_tensor().to(torch.bfloat16) for each in self.state.values())
        return [zlib.crc32(each.view(torch.uint8).numpy()) for each in wholes]


def reshard():
    """GPT-2 from fp32 on two ranks by rows, to bf16 on two by columns."""
    with local_ray(), raymesh.start() as mesh:
        trainers = mesh.spawn(Rank, scale=2, args=(0, torch.float32)).result()
        engine = mesh.spawn(Rank, scale=2, args=(1, torch.bfloat16)).result()

        def with_raymesh(_folder):
            engine.call(Rank.fetch, trainers.call(Rank.publish).result()[0]).result()

        def with_checkpoint(folder):
            trainers.call(Rank.save, folder).result()
            engine.call(Rank.load, folder).result()

        def bare(_folder):
            trainers.call(Rank.copy, True).result()
            engine.call(Rank.copy, False).result()

        def rounds(way, count):
            times = []
            for _ in range(count):
                trainers.call(Rank.change).result()
                with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
                    times += time_rounds(partial(way, folder), 1)
            return times

        ways = [with_raymesh, with_checkpoint, bare]
        rounds(with_raymesh, 2)
        ours, theirs, copies = medians([partial(rounds, way) for way in ways], seconds=3)
        for way in ways[:2]:
            rounds(way, 1)
            assert trainers.call(Rank.checksums).result() == engine.call(Rank.checksums).result()
        report(
            "resharding gpt2: speed against dcp", theirs / ours, "x", detail=against(ours, theirs)
        )
        what = "resharding gpt2: time against the bare copies"
        report(what, ours / copies, "x", detail=against(ours, copies))


class Holder:
    def make(self, count, elements):
        self.value = {f"w{index}": torch.rand(elements) for index in range(count)}

    def publish(self, key):
        return raymesh.context().publish(key, self.value)

    def fetch(self, key, version):
        raymesh.context().fetch(key, into=self.value, min_version=version).result()

    def map(self, key, count):
        fetch = raymesh.context().fetch
        return time_rounds(lambda: fetch(key, copy=False).result(), count)


def mapping():
    """`copy=False` for 16 tensors of two sizes, timed in the reader."""
    with local_ray(), raymesh.start() as mesh:
        publisher, reader = mesh.spawn(Holder, scale=2).result()
        for key, elements in (("small", 2**16), ("large", 2**24)):
            publisher.call(Holder.make, 16, elements).result()
            publisher.call(Holder.publish, key).result()

        def rounds(key, count):
            return reader.call(Holder.map, key, count).result()

        small, large = medians([partial(rounds, key) for key in ("small", "large")], seconds=1)
        what = "copy=False: time of 1 GiB against 4 MiB"
        report(what, large / small, "x", detail=against(large, small))


def many_tensors():
    """Tensors of 256 bytes. The first version includes the planning."""
    with local_ray(), raymesh.start() as mesh:
        pairs = {count: mesh.spawn(Holder, scale=2).result() for count in (10_000, 100_000)}
        for count, pair in pairs.items():
            pair.call(Holder.make, count, 64).result()

        def one_round(count, key):
            version = pairs[count][0].call(Holder.publish, f"{key} {count}").result()
            pairs[count][1].call(Holder.fetch, f"{key} {count}", version).result()

        def first_rounds(count, rounds):
            key = time.time()
            times = time_rounds(partial(one_round, count, key), 1)
            pairs[count][0].call(lambda _: raymesh.context().unpublish(f"{key} {count}")).result()
            return times

        def later_rounds(count, rounds):
            return time_rounds(partial(one_round, count, "weights"), rounds)

        for name, rounds in (("later versions", later_rounds), ("first version", first_rounds)):
            few, many = medians([partial(rounds, count) for count in pairs], seconds=1)
            what = f"100,000 tensors against 10,000: {name}"
            report(what, many / few, "x", detail=against(many, few))
