"""What the coordinator's death costs: a fetch that waits for it, and a run that doesn't.

The bare actor has no CPU and imports nothing. It starts in a new process, as the coordinator does.
"""

import itertools
import os
import signal
import statistics
import time

import ray

import raymesh
from benchmarks._figures import report, report_times
from benchmarks._processes import connected_cluster
from raymesh._control.lives import SHORT_SECONDS

QUICK = {"runs": 1, "seconds": 1.5}


@ray.remote(num_cpus=0)
class Bare:
    def ping(self):
        pass


def start_bare_actor():
    began = time.perf_counter()
    actor = Bare.remote()
    ray.get(actor.ping.remote())
    seconds = time.perf_counter() - began
    ray.kill(actor)
    return seconds


def kill_coordinator(pid):
    os.kill(pid, signal.SIGKILL)
    return time.perf_counter()


def fetch_across_a_death(mesh, group):
    group[0].call(lambda _: raymesh.context().publish("key", 1).result()).result()
    began = kill_coordinator(mesh.status().result().coordinator_pid)
    assert group[1].call(lambda _: raymesh.context().fetch("key").result().value).result() == 1
    return time.perf_counter() - began


def train(seconds, step_seconds):
    me, moments = raymesh.context(), [time.perf_counter()]
    assert me.restore() is None, "a step is repeated"
    while not any(me.all_gather(moments[-1] - moments[0] > seconds).result()):
        time.sleep(step_seconds)
        me.commit(len(moments), len(moments))
        moments.append(time.perf_counter())
    return max(later - earlier for earlier, later in itertools.pairwise(moments[3:]))


def longest_pause(mesh, seconds, step_seconds, *, is_disturbed):
    pid = mesh.status().result().coordinator_pid

    def on_commit(step):
        if is_disturbed and step == 5:
            kill_coordinator(pid)

    return max(mesh.run(train, scale=2, args=(seconds, step_seconds), on_commit=on_commit).result())


def run(*, runs=5, seconds=3.0, step_seconds=0.02):
    with connected_cluster(num_cpus=2), raymesh.start() as mesh:

        def rest():
            """A coordinator that dies again and again would give up."""
            time.sleep(SHORT_SECONDS * (runs > 1))

        bare, fetches, calm, disturbed = [], [], [], []
        with mesh.spawn(object, scale=2).result() as group:
            for _ in range(runs):
                bare.append(start_bare_actor())
                rest()
                fetches.append(fetch_across_a_death(mesh, group))
                time.sleep(2 * (runs > 1))  # Its agent starts.
        for _ in range(runs):
            calm.append(longest_pause(mesh, seconds, step_seconds, is_disturbed=False))
            rest()
            disturbed.append(longest_pause(mesh, seconds, step_seconds, is_disturbed=True))
    median = statistics.median
    times = {"from the kill": median(fetches), "a bare actor's start": median(bare)}
    report_times("a fetch that waits", times, against="a bare actor's start")
    report("the longest of those fetches", max(fetches), "s")
    times = {"across a death": median(disturbed), "undisturbed": median(calm)}
    report_times("a run's longest time between commits", times, against="undisturbed")
