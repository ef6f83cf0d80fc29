"""Elastic Trainer and Lightning against torchrun and Ray Train, and `Batches` at two sizes.

It runs in the environment of `make test-stacks`. Every part fine-tunes on rows of 32 tokens.

steps: two ranks of each side take turns for 50 steps, so that each of raymesh's turns has one
commit. The other side sleeps meanwhile. The first turn is left out. `small` is a model of two
layers of width 128, whose short steps show fixed costs.

recovery: three one-CPU nodes run Trainer with distilgpt2, and both sides save every five steps.
It is the time from killing a node until two ranks have finished a step. Each run has its own
process and cluster, and the sides take turns.
"""

import contextlib
import functools
import importlib.util
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import tracemalloc
from pathlib import Path

import raymesh
from benchmarks._figures import Skip, medians, report, report_times, skip, timed
from benchmarks._processes import connected_cluster, local_mesh, new_process
from benchmarks._trainer_jobs import JOBS, MODEL, TURN, fit_with_ray_train, fit_with_raymesh
from benchmarks.elastic_recovery import PATIENCE, TUNING

QUICK = {
    "parts": ("batches", "steps"),
    "models": ("small",),
    "libraries": ("lightning",),
    "rounds": 1,
}
CHOICES = {
    "parts": ("batches", "steps", "recovery"),
    "models": ("small", "distilgpt2"),
    "libraries": tuple(JOBS),
}


def batches():
    def of(rows):
        made, steps = raymesh.Batches(rows, 64), itertools.count(10**9, 12_345)
        return lambda: made[next(steps)]

    ways = {"10^3 rows": of(10**3), "10^9 rows": of(10**9)}
    times = medians({name: timed(way) for name, way in ways.items()}, 0.5)
    report_times("Batches, a step of 64", times, against="10^3 rows")
    for name, rows in (("10^3 rows", 10**3), ("10^9 rows", 10**9)):
        tracemalloc.start()
        of(rows)()
        report(f"Batches, peak memory: {name}", tracemalloc.get_traced_memory()[1] / 1024, "KiB")
        tracemalloc.stop()


def lines_of(path, is_running, enough):
    """The file's complete lines, as numbers, once `enough` holds for them."""
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        was_running = is_running()
        text = path.read_text() if path.exists() else ""
        lines = [list(map(float, line.split())) for line in text.split("\n")[:-1]]
        if enough(lines):
            return lines
        if not was_running:
            break
        time.sleep(0.2)
    raise TimeoutError(f"{path.name} has too few lines")


@contextlib.contextmanager
def under_torchrun(*arguments):
    launch = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [sys.executable, "-m", "torch.distributed.run", *launch]
    command += ["-m", "benchmarks._trainer_jobs", *map(str, arguments)]
    env = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=env, cwd=Path(__file__).parents[1], **quiet) as process:
        try:
            yield process
        finally:
            process.terminate()


def steps(library, model, rounds):
    with tempfile.TemporaryDirectory() as name, local_mesh() as mesh:
        folder, total = Path(name), (rounds + 1) * TURN
        terms = model, total, folder
        ours = mesh.run(JOBS[library], scale=2, args=("raymesh", *terms))
        with under_torchrun(library, *terms) as theirs:
            sides = {"raymesh": lambda: not ours.done(), "torchrun": lambda: theirs.poll() is None}
            times = {}
            for turn, (side, is_running) in itertools.product(range(rounds + 1), sides.items()):
                (folder / f"{side}-{turn}").touch()
                lines = lines_of(folder / side, is_running, lambda lines, n=turn: len(lines) > n)
                times[side] = [seconds / TURN for (seconds,) in lines[1:]]
            for side in sides:
                (folder / f"{side}-{rounds + 1}").touch()
        ours.result()
    return {side: statistics.median(each) for side, each in times.items()}


def recover(fit, model, folder):
    with connected_cluster(num_cpus=0) as cluster:
        nodes = [cluster.add_node(num_cpus=1) for _ in range(3)]
        job = threading.Thread(target=fit, args=(model, folder), daemon=True)
        job.start()
        wait = functools.partial(lines_of, folder / "steps", job.is_alive)
        # In the middle between two saves, once there have been two on all three nodes.
        wait(lambda lines: sum(n == 3 for _, n, _ in lines) > 10 and lines[-1][2] % 5 == 2)
        killed_at = time.time()
        cluster.kill_node(nodes[-1])

        def after(lines):
            return [(at, step) for at, size, step in lines if at > killed_at and size == 2]

        at, step = after(wait(after))[0]
        assert step > 5, "training began again from nothing"
        (folder / "stop").touch()
        job.join(PATIENCE)
    return at - killed_at


def recovery(model, rounds):
    sides = {"raymesh": (fit_with_raymesh, {}), "Ray Train, tuned": (fit_with_ray_train, TUNING)}
    times = {side: [] for side in sides}
    for _, (side, (fit, env)) in itertools.product(range(rounds), sides.items()):
        try:
            with tempfile.TemporaryDirectory() as folder, new_process(env) as call:
                times[side].append(call(recover, fit, model, Path(folder)))
                print(f"  {side}: {times[side][-1]:.1f} s", flush=True)
        except TimeoutError:
            if side == "raymesh":
                raise
            skip(f"a run of {side}", f"it made no step for {PATIENCE} s")
    times = {side: statistics.median(each) for side, each in times.items()}
    report_times("from a killed node to the next step", times, against="raymesh")


def downloaded():
    """In a process of its own, since this one may not look up host names."""
    program = (
        "from huggingface_hub import snapshot_download as download;"
        f"print(download({MODEL!r}, allow_patterns=['config.json', 'model.safetensors']))"
    )
    env = {name: value for name, value in os.environ.items() if name != "RES_OPTIONS"}
    return subprocess.check_output([sys.executable, "-c", program], env=env, text=True).strip()


def run(
    *, parts=CHOICES["parts"], models=CHOICES["models"], libraries=CHOICES["libraries"], rounds=3
):
    if "batches" in parts:
        batches()
    if {*parts} - {"batches"} and not importlib.util.find_spec("accelerate"):
        raise Skip("it needs the environment of `make test-stacks`")
    for model, library in itertools.product(models, libraries) if "steps" in parts else ():
        with new_process() as call:
            times = call(steps, library, model if model == "small" else downloaded(), rounds)
        report_times(f"a step of {library} with {model}", times, against="torchrun")
    if "recovery" in parts:
        recovery(downloaded(), rounds)
