"""raymesh.lightgbm.train beside Ray Train, lightgbm.dask and one process, and against its targets.

    python benchmarks/lightgbm_peers.py [cold] [rounds] [flat] [memory] [loss] [sparse] [--runs 3]

Every distributed side has two workers of one thread, and the single process has two threads. Each
run has its own process and cluster, and the sides take turns. The `peers` extra has the peers.
"""

import argparse
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import lightgbm_sides as sides
import numpy as np
from _harness import MIB, report

import raymesh

SMALL, LARGE = 100_000, 2_000_000


def take_turns(names, data, rounds, runs):
    """Each side's results, a run at a time."""
    results = {name: [] for name in names}
    for _, name in itertools.product(range(runs), names):
        results[name].append(run_apart(name, data, rounds))
    return results


def run_apart(name, data, rounds):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, "--measure", name, str(data), str(rounds), folder]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{name} failed:\n{done.stderr[-4000:]}")
        return json.loads(Path(folder, "result").read_text())


def per_round(result, first=10, last=np.inf):
    """Seconds a round, between the rounds in this range whose end was seen."""
    seen = [(done, moment) for done, moment in result["ends"] if first <= done <= last]
    return (seen[-1][1] - seen[0][1]) / (seen[-1][0] - seen[0][0])


def table(title, results):
    """Prints the medians, and returns those of the whole time and of a round."""
    print(f"\n| {title} | Whole fit | A round | Held-out AUC |\n|---|---|---|---|")
    wholes, rounds = {}, {}
    for name, runs in results.items():
        wholes[name] = statistics.median(run["seconds"] for run in runs)
        rounds[name] = statistics.median(map(per_round, runs))
        cells = f"{wholes[name]:.2f} s | {rounds[name] * 1e3:.1f} ms | {runs[0]['auc']:.4f}"
        print(f"| {name} | {cells} |", flush=True)
    return wholes, rounds


def cold(folder, runs):
    results = take_turns(sides.SIDES, sides.write_dense(folder, SMALL), 60, runs)
    wholes, _ = table("100,000 x 28, 60 rounds", results)
    for peer in ("Ray Train", "Ray Train, own reads"):
        report(f"cold, faster than {peer}", wholes[peer] / wholes["raymesh"], "x")


def rounds(folder, runs):
    names = ["raymesh", "lightgbm.dask", "one process"]
    results = take_turns(names, sides.write_dense(folder, LARGE), 60, runs)
    _, each = table("2,000,000 x 28, 60 rounds", results)
    report("a round, against dask", each["raymesh"] / each["lightgbm.dask"], "x")


def flat(folder, runs):
    """Later trees are cheaper or dearer for every side, so dask shows what flat is."""
    results = take_turns(["raymesh", "lightgbm.dask"], sides.write_dense(folder, LARGE), 1000, runs)
    ratios = []
    print("\n| Rounds | raymesh | lightgbm.dask |\n|---|---|---|")
    for first, last in ((10, 100), (100, 400), (400, 700), (700, 1000)):
        ours, theirs = (
            statistics.median(per_round(run, first, last) for run in side)
            for side in results.values()
        )
        ratios.append(ours / theirs)
        print(f"| {first} to {last} | {ours * 1e3:.1f} ms | {theirs * 1e3:.1f} ms |")
    report("rounds 700 to 1,000, against dask", ratios[-1], "x")


def memory(folder, _):
    small, large = (run_apart("memory", sides.write_dense(folder, n), 60) for n in (SMALL, LARGE))
    share = LARGE // 2 * (sides.WIDTH + 1) * 4
    detail = f"{large['member'] / MIB:.0f} MiB for {share / MIB:.0f} MiB"
    report("a member's peak, in raw shares", large["member"] / share, "x", detail=detail)
    growth = large["driver"] / small["driver"]
    report("the driver's peak, for 20 times the rows", growth, "x")


def loss(folder, runs):
    results = take_turns(["loss"], sides.write_dense(folder, LARGE), 340, runs)["loss"]
    pause = statistics.median(run["pause"] for run in results)
    report("from a kill at round 300 to the next round", pause, " s")
    report("the longest time between commits", max(r["gap"] for r in results), " s")


def sparse(folder, runs):
    names = ["raymesh", "Ray Train, own reads", "lightgbm.dask", "one process"]
    results = take_turns(names, sides.write_sparse(folder, 200_000), 60, runs)
    table("200,000 x 2,000 one-hot, 60 rounds", results)


def kilobytes(pid, field):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field))


def member_pids(mesh):
    return [member.pid for group in mesh.status().result().groups for member in group.members]


def measure_memory(data, count):
    peaks = []

    def on_round(done, _):
        if done == count - 10:
            peaks.extend(kilobytes(pid, "VmHWM") for pid in member_pids(mesh))

    with sides.connected_ray(), raymesh.start() as mesh:
        idle = mesh.run(lambda: kilobytes("self", "VmRSS"), scale=1).result()[0]
        sides.train_with_raymesh(mesh, data, count, on_round)
    return {"member": (max(peaks) - idle) * 1024, "driver": kilobytes("self", "VmHWM")}


def measure_loss(data, count):
    moments, kills = [], []

    def on_round(done, _):
        moments.append(time.monotonic())
        if done == 300:
            os.kill(member_pids(mesh)[0], signal.SIGKILL)
            kills.append(time.monotonic())

    with sides.connected_ray(), raymesh.start() as mesh:
        assert sides.train_with_raymesh(mesh, data, count, on_round).restarts == 1
    # The rounds that were committed together with round 300 are reported just after the kill.
    pause = next(moment for moment in moments if moment > kills[0] + 0.5) - kills[0]
    return {"pause": pause, "gap": float(np.diff(moments[:300]).max())}


SECTIONS = {section.__name__: section for section in (cold, rounds, flat, memory, loss, sparse)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--measure", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        name, data, count, folder = options.measure
        if special := {"memory": measure_memory, "loss": measure_loss}.get(name):
            result = special(Path(data), int(count))
        else:
            result = sides.measure(name, Path(data), int(count), Path(folder))
        return Path(folder, "result").write_text(json.dumps(result))
    if unknown := set(options.sections) - SECTIONS.keys():
        parser.error(f"unknown sections {sorted(unknown)}")
    with tempfile.TemporaryDirectory() as folder:
        for name in options.sections or SECTIONS:
            SECTIONS[name](Path(folder), options.runs)


if __name__ == "__main__":
    main()
