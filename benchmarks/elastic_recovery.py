"""Seconds until the next training step after a start, a killed node and an added node.

Three one-CPU nodes, 2 to 3 workers, a small FSDP2 model whose shards are saved with Adam's at each
step, and a resize interval of 1 s on every side. Each run has its own process and cluster; the
sides take turns.
"""

import itertools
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
from benchmarks._figures import is_installed, median_of_each, report
from benchmarks._processes import connected_cluster, new_process

QUICK = "even one run takes half a minute, to start five nodes and import torch on four"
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
    optimizer = torch.optim.Adam(model.parameters())
    step = 0

    def current():
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "step": step}

    state = restore(current())
    if state:
        step = state["step"]
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
    while True:
        stop = torch.tensor(int((folder / "stop").exists()))
        dist.all_reduce(stop)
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
    "raymesh": prepare_raymesh,
    "ray-train": prepare_ray_train,
    "ray-train-tuned": prepare_ray_train,
}
CHOICES = {"sides": tuple(SIDES)}


def measure(side, folder):
    def until_step(since, sizes):
        """The seconds from `since` until a step on one of these numbers of workers."""
        while time.time() < since + PATIENCE and job.is_alive():
            for line in (folder / "steps").read_text().split("\n")[:-1]:
                moment, size, step = line.split()
                if float(moment) > since and int(size) in sizes:
                    assert since == start or int(step) > 1, f"{side} began again from nothing"
                    return float(moment) - since
            time.sleep(0.1)
        raise RuntimeError(f"{side} made no step on {sizes} workers")

    def after(change, size):
        time.sleep(3)
        began = time.time()
        change()
        return until_step(began, (size,))

    (folder / "steps").touch()
    with connected_cluster(num_cpus=0) as cluster:
        nodes = [cluster.add_node(num_cpus=1) for _ in range(3)]
        job = threading.Thread(target=SIDES[side](folder), daemon=True)
        start = time.time()
        job.start()
        times = {"the start": until_step(start, (2, 3))}
        until_step(start, (3,))
        times["a node killed"] = after(lambda: cluster.kill_node(nodes[-1]), 2)
        times["a node added"] = after(cluster.add_node, 3)
        (folder / "stop").touch()
        job.join(PATIENCE)
    return times


def run(*, sides=CHOICES["sides"], runs=3):
    results = {side: [] for side in sides if side == "raymesh" or is_installed(side, "ray.train")}
    for _, side in itertools.product(range(runs), results):
        env = TUNING if side == "ray-train-tuned" else {}
        with tempfile.TemporaryDirectory() as folder, new_process(env) as call:
            results[side].append(call(measure, side, Path(folder)))
    for side, times in results.items():
        for event, seconds in median_of_each(times).items():
            report(f"{side}: from {event}", seconds, "s")
