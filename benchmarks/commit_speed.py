"""What committing and restoring GPT-2's 498 MB costs two FSDP2 ranks, beside torch's checkpoints.

    python benchmarks/commit_speed.py [--rounds 7] [--hosts] [--commits 1000]

All sides take turns in the same two processes, and a round counts as its slower rank. `--hosts`
puts the ranks in two network namespaces, which needs root. `--commits` measures memory instead.
"""

import argparse
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from _harness import MIB, against, local_ray, report
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

import raymesh
from raymesh._bench.payloads import parse_payload

WARM_UP = 2
"""The first two commits get their memory from the kernel. They are shown apart."""
COMPARISONS = [
    ("pause", "dcp.async_save"),
    ("pause", "one copy"),
    ("until safe", "dcp.save"),
    ("restore(into=)", "dcp.load"),
]


def new_model():
    torch.manual_seed(0)
    model = torch.nn.Module()
    model.weights = torch.nn.ParameterList(map(torch.rand, parse_payload("gpt2").shapes))
    return fully_shard(model, mesh=init_device_mesh("cpu", (raymesh.context().size,)))


def checksum(tensors):
    return sum(each.view(torch.int32).sum().item() for each in tensors)


def timed(times, name, work):
    dist.barrier()
    began = time.perf_counter()
    result = work()
    times.setdefault(name, []).append(time.perf_counter() - began)
    return result


def sharded_rounds(rounds, folder):
    me, times = raymesh.context(), {}
    me.init_process_group()
    weights = new_model().state_dict()
    own = [each.to_local() for each in weights.values()]
    copies, expected = [each.clone() for each in own], checksum(own)

    def load(name, work):
        torch._foreach_zero_(own)
        timed(times, name, work)
        assert checksum(own) == expected

    for step in range(WARM_UP + rounds):
        state, path = {"model": weights, "step": step}, Path(folder, str(step))
        timed(times, "one copy", lambda: torch._foreach_copy_(copies, own))
        timed(times, "pause", lambda state=state: me.commit(state, wait=False))
        me.restore(into=state)  # Which waits until it is safe.
        timed(times, "until safe", lambda state=state: me.commit(state))
        load("restore(into=)", lambda state=state: me.restore(into=state))
        arguments = {"state_dict": state, "checkpoint_id": path / "async"}
        timed(times, "dcp.async_save", lambda given=arguments: dcp.async_save(**given)).result()
        arguments["checkpoint_id"] = path / "plain"
        timed(times, "dcp.save", lambda given=arguments: dcp.save(**given))
        load("dcp.load", lambda given=arguments: dcp.load(**given))
        dist.barrier()
        if me.rank == 0:
            shutil.rmtree(path)
    return times


def many_commits(count):
    me = raymesh.context()
    me.init_process_group()
    weights = new_model().state_dict()
    share = sum(each.to_local().nbytes for each in weights.values())
    before, grown = psutil.Process().memory_info().rss, []
    for step in range(count):
        me.commit({"model": weights, "step": step}, wait=False)
        grown.append((psutil.Process().memory_info().rss - before) / share)
    return grown


def slowest(ranks):
    return {name: list(map(max, *(each[name] for each in ranks))) for name in ranks[0]}


def show_speed(mesh, scale, rounds, folder):
    times = slowest(mesh.run(sharded_rounds, scale=scale, args=(rounds, folder)).result())
    medians = {name: statistics.median(each[WARM_UP:]) for name, each in times.items()}
    for ours, theirs in COMPARISONS:
        detail = against(medians[ours], medians[theirs])
        report(
            f"{ours}, as a share of {theirs}", medians[ours] / medians[theirs], "", detail=detail
        )
    report("the first pause", times["pause"][0], " s")


def show_memory(mesh, scale, count, folder):
    driver = []
    grown = mesh.run(
        many_commits,
        scale=scale,
        args=(count,),
        checkpoint_dir=folder,
        on_commit=lambda _: driver.append(psutil.Process().memory_info().rss),
    ).result()
    tenth = count // 10
    for name, part in (("second", slice(tenth, 2 * tenth)), ("last", slice(-tenth, None))):
        report(f"a rank's growth in shares, {name} tenth", max(max(g[part]) for g in grown), "x")
    report("the driver's growth", (max(driver) - driver[0]) / MIB, " MiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--hosts", action="store_true")
    parser.add_argument("--commits", type=int)
    options = parser.parse_args()
    scale = raymesh.Scale(2, placement="spread")
    with (
        tempfile.TemporaryDirectory() as folder,
        local_ray(hosts=options.hosts),
        raymesh.start() as mesh,
    ):
        if options.commits:
            show_memory(mesh, scale, options.commits, folder)
        else:
            show_speed(mesh, scale, options.rounds, folder)


if __name__ == "__main__":
    main()
