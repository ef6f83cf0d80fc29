"""`commit` and `restore` on two FSDP2 ranks, against torch's checkpoints, and of whole tensors.

All sides take turns in the same two processes, and a round counts as its slower rank. The last
part makes --commits commits with a `checkpoint_dir`, and reads the memory after each.
"""

import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

import raymesh
from benchmarks._figures import MIB, report
from benchmarks._processes import usage
from raymesh._bench.payloads import parse_payload

QUICK = {"size": "4x256KiB", "rounds": 1, "commits": 10}
NODE_OPTIONS = {"object_store_memory": 3 * 2**30}
WARM_UP = 2
"""The first two commits get their memory from the kernel, so the medians leave them out."""
COMPARISONS = [
    ("the pause", "dcp.async_save"),
    ("the pause", "one copy"),
    ("until safe", "dcp.save"),
    ("restore(into=)", "dcp.load"),
]


class Stopwatch:
    def __init__(self):
        self.times = defaultdict(list)

    def time(self, name, function, *args, **kwargs):
        dist.barrier()
        began = time.perf_counter()
        result = function(*args, **kwargs)
        self.times[name].append(time.perf_counter() - began)
        return result


def new_model(size):
    torch.manual_seed(0)
    model = torch.nn.Module()
    model.weights = torch.nn.ParameterList(map(torch.rand, parse_payload(size).shapes))
    return model


def sharded_weights(size):
    return fully_shard(new_model(size), mesh=init_device_mesh("cpu", (2,))).state_dict()


def checksum(tensors):
    return sum(each.view(torch.int32).sum().item() for each in tensors)


def sharded_rounds(me, watch, weights, rounds, folder):
    own = [each.to_local() for each in weights.values()]
    copies = [each.clone() for each in own]
    expected = checksum(own)

    def load(name, function, *args, **kwargs):
        torch._foreach_zero_(own)
        watch.time(name, function, *args, **kwargs)
        assert checksum(own) == expected

    for step in range(WARM_UP + rounds):
        state = {"model": weights, "step": step}
        path = Path(folder, str(step))
        watch.time("one copy", torch._foreach_copy_, copies, own)
        watch.time("the pause", me.commit, state, wait=False)
        me.restore(into=state)  # This waits until the commit is safe.
        watch.time("until safe", me.commit, state)
        load("restore(into=)", me.restore, into=state)
        watch.time("dcp.async_save", dcp.async_save, state, checkpoint_id=path / "async").result()
        watch.time("dcp.save", dcp.save, state, checkpoint_id=path / "plain")
        load("dcp.load", dcp.load, state, checkpoint_id=path / "plain")
        dist.barrier()
        if me.rank == 0:
            shutil.rmtree(path)


def all_rounds(size, rounds, folder):
    me = raymesh.context()
    me.init_process_group()
    watch = Stopwatch()
    sharded_rounds(me, watch, sharded_weights(size), rounds, folder)
    whole = new_model(size).state_dict()
    for _ in range(WARM_UP + rounds):
        watch.time("commit of whole tensors", me.commit, whole)
        restored = watch.time("restore() of whole tensors", me.restore)
        dist.barrier()
        assert checksum(restored.values()) == checksum(whole.values())
    return watch.times


def growth_in_shares(size, commits):
    me = raymesh.context()
    me.init_process_group()
    weights = sharded_weights(size)
    share = sum(each.to_local().nbytes for each in weights.values()) / MIB
    before = usage()["MiB"]
    growth = []
    for step in range(commits):
        me.commit({"model": weights, "step": step}, wait=False)
        growth.append((usage()["MiB"] - before) / share)
    assert me.restore(into={"model": weights})["step"] == commits - 1
    return growth


def report_speed(mesh, scale, size, rounds, folder):
    first, second = mesh.run(all_rounds, scale=scale, args=(size, rounds, folder)).result()
    slowest = {name: list(map(max, first[name], second[name])) for name in first}
    medians = {name: statistics.median(times[WARM_UP:]) for name, times in slowest.items()}
    for name, seconds in medians.items():
        report(name, 1e3 * seconds, "ms")
    report("the first pause", 1e3 * slowest["the pause"][0], "ms")
    for ours, theirs in COMPARISONS:
        report(f"{ours} / {theirs}", medians[ours] / medians[theirs], "x")


def report_memory(mesh, scale, size, commits, folder):
    driver = []
    ranks = mesh.run(
        growth_in_shares,
        scale=scale,
        args=(size, commits),
        checkpoint_dir=folder,
        on_commit=lambda _: driver.append(usage()["MiB"]),
    ).result()
    for count in dict.fromkeys([max(1, commits // 5), commits]):
        most = max(max(growth[:count]) for growth in ranks)
        report(f"a rank's growth over {count:,} commits", most, "shares")
    report("the driver's growth", max(driver) - driver[0], "MiB")


def run(mesh, *, size="gpt2", rounds=7, commits=0, hosts=False):
    scale = raymesh.Scale(2, placement="spread")
    with tempfile.TemporaryDirectory() as folder:
        report_speed(mesh, scale, size, rounds, folder)
        if commits > 0:
            report_memory(mesh, scale, size, commits, folder)
