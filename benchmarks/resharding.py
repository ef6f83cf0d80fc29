"""Weights from fp32 on two ranks by rows to bf16 on two by columns, against torch's checkpoint.

A round runs from the driver asking for a new version until the last reader has it. Every element
changes between rounds. The checkpoint goes through /dev/shm, without `fsync`.
"""

import tempfile
import zlib
from functools import partial

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import raymesh
from benchmarks._figures import medians, report, report_times, time_rounds
from raymesh._bench.payloads import parse_payload

QUICK = {"size": "4x64KiB", "seconds": 0.01}


class Rank:
    """One of two that hold the weights, cut along `axis`."""

    def __init__(self, size, axis, dtype):
        raymesh.context().init_process_group()
        mesh = init_device_mesh("cpu", (2,))
        self.state = {}
        for index, shape in enumerate(parse_payload(size).shapes):
            whole = torch.rand(shape, generator=torch.Generator().manual_seed(index)).to(dtype)
            cut = [Shard(min(axis, len(shape) - 1))]
            self.state[f"w{index}"] = distribute_tensor(whole, mesh, cut, src_data_rank=None)
        self.locals = [each.to_local() for each in self.state.values()]
        self.spares = [each.to(torch.bfloat16, copy=True) for each in self.locals]

    def change(self):
        for each in self.locals:
            each.neg_()

    def publish(self):
        return raymesh.context().publish("model", self.state, together=True, dtype=torch.bfloat16)

    def fetch(self, version):
        me = raymesh.context()
        me.fetch("model", into=self.state, min_version=version, together=True).result()

    def save(self, folder):
        """Converts first, which halves what is written and is the quicker way."""
        state = {name: each.to(torch.bfloat16) for name, each in self.state.items()}
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, sync_files=False))

    def load(self, folder):
        dcp.load(self.state, checkpoint_id=folder)

    def copy_out(self):
        for own, spare in zip(self.locals, self.spares, strict=True):
            spare.copy_(own)

    def copy_in(self):
        for own, spare in zip(self.locals, self.spares, strict=True):
            own.copy_(spare)

    def checksums(self):
        wholes = (each.full_tensor().to(torch.bfloat16) for each in self.state.values())
        return [zlib.crc32(each.view(torch.uint8).numpy()) for each in wholes]


def run(mesh, *, size="gpt2", seconds=3.0):
    def with_raymesh(_folder):
        engine.call(Rank.fetch, trainers.call(Rank.publish).result()[0]).result()

    def with_checkpoint(folder):
        trainers.call(Rank.save, folder).result()
        engine.call(Rank.load, folder).result()

    def with_bare_copies(_folder):
        trainers.call(Rank.copy_out).result()
        engine.call(Rank.copy_in).result()

    def rounds(way, count):
        times = []
        for _ in range(count):
            trainers.call(Rank.change).result()
            with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
                times += time_rounds(partial(way, folder), 1)
        return times

    starting_trainers = mesh.spawn(Rank, scale=2, args=(size, 0, torch.float32))
    starting_engine = mesh.spawn(Rank, scale=2, args=(size, 1, torch.bfloat16))
    with starting_trainers.result() as trainers, starting_engine.result() as engine:
        for way in (with_raymesh, with_checkpoint, with_raymesh):  # This also warms them up.
            rounds(way, 1)
            assert trainers.call(Rank.checksums).result() == engine.call(Rank.checksums).result()
        ways = {"raymesh": with_raymesh, "dcp": with_checkpoint, "bare copies": with_bare_copies}
        times = medians({name: partial(rounds, way) for name, way in ways.items()}, seconds)
        bare = times.pop("bare copies")
        report_times(size, times, against="raymesh")
        report(f"{size}: raymesh / bare copies", times["raymesh"] / bare, "x")
