"""How long a run pauses when one of its nodes is killed or drained.

Two members commit a step number every 20 ms, each time on a new cluster. The group then goes on
without the node, or waits for a replacement, whose node is up beforehand. A figure is the longest
time between two commits.
"""

import contextlib
import itertools
import time

import ray
from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION

import raymesh
from benchmarks._figures import median_of_each, report
from benchmarks._processes import connected_cluster

QUICK = {"faults": ("killed",), "outcomes": ("left",), "runs": 1, "settle_seconds": 0.2}
CHOICES = {"faults": ("killed", "drained"), "outcomes": ("left", "replaced")}


def count():
    me = raymesh.context()
    for step in itertools.count(me.restore() or 0):
        me.commit(step + 1, {"step": step + 1, "generation": me.generation, "size": me.size})
        time.sleep(0.02)


def longest_pause(fault, outcome, settle_seconds):
    commits = []
    struck = []

    def on_commit(metrics):
        commits.append({"time": time.perf_counter(), **metrics})
        if struck and metrics["generation"] > struck[0]["generation"]:
            raise InterruptedError

    with connected_cluster(num_cpus=1) as cluster:
        doomed = cluster.add_node()
        with raymesh.start() as mesh:
            scale = (2 if outcome == "replaced" else 1, 2)
            running = mesh.run(count, scale=scale, on_commit=on_commit)
            while not (running.done() or (commits and commits[-1]["size"] == 2)):
                time.sleep(0.1)
            if running.done():
                running.result()
            if outcome == "replaced":
                cluster.add_node()
            time.sleep(settle_seconds)
            struck.append(commits[-1])
            if fault == "killed":
                cluster.kill_node(doomed)
            else:
                head = ray._private.worker.global_worker.gcs_client
                head.drain_node(doomed.node_id, DRAIN_NODE_REASON_PREEMPTION, "", 0)
            with contextlib.suppress(InterruptedError):
                running.result(120)
    assert commits[-1]["step"] > struck[0]["step"], "the run lost a safe commit"
    times = [commit["time"] for commit in commits if commit["time"] >= struck[0]["time"]]
    return max(later - earlier for earlier, later in itertools.pairwise(times))


def run(*, faults=CHOICES["faults"], outcomes=CHOICES["outcomes"], runs=3, settle_seconds=3.0):
    cases = list(itertools.product(faults, outcomes))
    pauses = [{case: longest_pause(*case, settle_seconds) for case in cases} for _ in range(runs)]
    for (fault, outcome), seconds in median_of_each(pauses).items():
        report(f"{fault} and {outcome}", seconds, "s")
