"""How long a run pauses when one of its nodes is killed or drained.

    python benchmarks/node_loss.py [--runs 3] [--baseline DIRECTORY]

Two members commit a step number every 20 ms, each time on a new cluster. `--baseline` is a
checkout of another release, which takes turns with this one for the kills.
"""

import argparse
import contextlib
import itertools
import logging
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict

import ray
from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION

import raymesh
from raymesh.testing import Cluster


def count():
    me = raymesh.context()
    for step in itertools.count(me.restore() or 0):
        me.commit(step + 1, me.generation)
        time.sleep(0.02)


def longest_pause(fault, outcome):
    times = []

    def on_commit(generation):
        times.append(time.perf_counter())
        if generation:
            raise InterruptedError

    with Cluster(num_cpus=1) as cluster:
        doomed = cluster.add_node()
        ray.init(cluster.address, logging_level=logging.ERROR, log_to_driver=False)
        with raymesh.start() as mesh:
            scale = (2 if outcome == "replaced" else 1, 2)
            running = mesh.run(count, scale=scale, on_commit=on_commit)
            while not (times or running.done()):
                time.sleep(0.1)
            if outcome == "replaced":
                cluster.add_node()
            time.sleep(3)
            assert len(mesh.status().result().members) == 2
            del times[:-1]
            if fault == "killed":
                cluster.kill_node(doomed)
            else:
                head = ray._private.worker.global_worker.gcs_client
                head.drain_node(doomed.node_id, DRAIN_NODE_REASON_PREEMPTION, "", 0)
            with contextlib.suppress(InterruptedError):
                running.result(120)
    return max(later - earlier for earlier, later in itertools.pairwise(times))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--baseline")
    parser.add_argument("--case", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.case:
        return print(longest_pause(*options.case))
    sides = [("killed", None), ("drained", None)]
    sides += [("killed", options.baseline)] if options.baseline else []
    pauses = defaultdict(list)
    for outcome, (fault, path) in [*itertools.product(("left", "replaced"), sides)] * options.runs:
        env = os.environ | ({"PYTHONPATH": os.path.abspath(path)} if path else {})
        command = [sys.executable, os.path.abspath(__file__), "--case", fault, outcome]
        printed = subprocess.check_output(command, env=env, cwd="/")
        pauses[f"{fault}, {outcome}{', baseline' * bool(path)}"].append(float(printed.split()[-1]))
    for case, runs in pauses.items():
        print(f"{case:<30}{statistics.median(runs):6.2f} s  {min(runs):.2f} to {max(runs):.2f}")


if __name__ == "__main__":
    main()
