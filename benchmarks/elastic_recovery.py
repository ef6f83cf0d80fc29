"""Seconds until the next training step after a start, a killed node and an added node.

    python benchmarks/elastic_recovery.py [--runs 3] [--sides raymesh,ray-train,ray-train-tuned]

Three one-CPU nodes, 2 to 3 workers, a small FSDP2 model whose shards are saved with Adam's at each
step, and a resize interval of 1 s on every side. Each run has its own process and cluster; the
sides take turns. Ray Train comes with the `peers` extra.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

import raymesh
from raymesh.testing import Cluster

EVENTS = ("the start", "a node killed", "a node added")
PATIENCE = 240
# With the defaults Ray Train polls every 2 s, and waits a minute for a worker on the dead node,
# which Ray itself gives up only after five checks that are 3 s apart.
TUNING = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "1",
    "RAY_health_check_period_ms": "100",
    "RAY_health_check_failure_threshold": "2",
}


def steps(folder, restore, save):
    """The loop of every side. Rank 0 notes each step, and ends the run when told to."""
    size = dist.get_world_size()
    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4)))
    fully_shard(model, mesh=init_device_mesh("cpu", (size,)))
    optimizer, step = torch.optim.Adam(model.parameters()), 0

    def current():
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "step": step}

    if state := restore(current()):
        step = state["step"]
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
    while True:
        dist.all_reduce(stop := torch.tensor(int((folder / "stop").exists())))
        if stop:
            return
        model(torch.randn(8, 512)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        if dist.get_rank() == 0:
            with open(folder / "steps", "a") as log:
                log.write(f"{time.time()} {size} {step}\n")
        save(current())
        time.sleep(0.1)


def prepare_raymesh(folder):
    def train():
        me = raymesh.context()
        me.init_process_group()
        steps(folder, lambda state: me.restore(into=state), me.commit)

    def fit():
        with raymesh.start() as mesh:
            scale = raymesh.Scale(2, 3, resize_interval=1)
            mesh.run(train, scale=scale, checkpoint_dir=folder / "saved").result()

    return fit


def prepare_ray_train(folder):
    from ray import train
    from ray.train.torch import TorchTrainer

    def save(state):
        with tempfile.TemporaryDirectory() as shards:
            dcp.save(state, checkpoint_id=shards)
            train.report({}, checkpoint=train.Checkpoint.from_directory(shards))

    def restore(state):
        if checkpoint := train.get_checkpoint():
            with checkpoint.as_directory() as shards:
                dcp.load(state, checkpoint_id=shards)
            return state

    def loop():
        steps(folder, restore, save)

    return TorchTrainer(
        loop,
        scaling_config=train.ScalingConfig(num_workers=(2, 3), elastic_resize_monitor_interval_s=1),
        run_config=train.RunConfig(
            storage_path=str(folder / "saved"),
            failure_config=train.FailureConfig(max_failures=-1),
            checkpoint_config=train.CheckpointConfig(num_to_keep=2),
        ),
    ).fit


SIDES = {
    "raymesh": (prepare_raymesh, {}),
    "ray-train": (prepare_ray_train, {}),
    "ray-train-tuned": (prepare_ray_train, TUNING),
}


def measure(side, folder):
    import ray

    (folder / "steps").touch()

    def until_step(since, sizes):
        while time.time() < since + PATIENCE and job.is_alive():
            for line in (folder / "steps").read_text().splitlines():
                moment, size, step = line.split()
                if float(moment) > since and int(size) in sizes:
                    assert since == start or int(step) > 1, f"{side} began again from nothing"
                    return float(moment) - since
            time.sleep(0.1)
        raise RuntimeError(f"{side} made no step on {sizes} workers")

    with Cluster(num_cpus=0) as cluster:
        nodes = [cluster.add_node(num_cpus=1) for _ in range(3)]
        ray.init(cluster.address)
        job = threading.Thread(target=SIDES[side][0](folder), daemon=True)
        start = time.time()
        job.start()
        times = [until_step(start, (2, 3))]
        until_step(start, (3,))
        for change, size in ((lambda: cluster.kill_node(nodes[-1]), 2), (cluster.add_node, 3)):
            time.sleep(3)
            began = time.time()
            change()
            times.append(until_step(began, (size,)))
        (folder / "stop").touch()
        job.join(PATIENCE)
        ray.shutdown()
    (folder / "times").write_text(json.dumps(times))


def run_apart(side):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, "--measure", side, folder]
        done = subprocess.run(command, env=os.environ | SIDES[side][1], capture_output=True)
        if done.returncode:
            sys.exit(f"{side} failed:\n{done.stderr.decode()[-4000:]}")
        return json.loads(Path(folder, "times").read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--sides", default=",".join(SIDES))
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(options.measure[0], Path(options.measure[1]))

    results = {side: [] for side in options.sides.split(",")}
    if unknown := results.keys() - SIDES.keys():
        parser.error(f"unknown sides {sorted(unknown)}; there are {', '.join(SIDES)}")
    for _ in range(options.runs):
        for side, runs in results.items():
            runs.append(run_apart(side))
            print(side, *(f"{seconds:.1f} s" for seconds in runs[-1]), file=sys.stderr)
    print("| Until the next step, from |", " | ".join(results), "|")
    print("|---" * (len(results) + 1) + "|")
    for index, event in enumerate(EVENTS):
        medians = {side: statistics.median(r[index] for r in rs) for side, rs in results.items()}
        ours = medians.get("raymesh")
        cells = [
            f"{seconds:.1f} s" + (f" ({seconds / ours:.1f}x)" if ours and side != "raymesh" else "")
            for side, seconds in medians.items()
        ]
        print(f"| {event} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
