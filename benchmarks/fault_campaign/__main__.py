"""Injects seeded faults into running workloads, and checks what comes of each. Needs root.

    python benchmarks/fault_campaign [--faults 100] [--seed 0] [--workloads A,B] [--kinds A,B]

The seed fixes the order of the faults, their targets, lengths and delays, though not the exact
instruction that they meet. Exits with 1 after any hang, wrong byte, lost commit, unexpected error,
needless restart or leftover.
"""

import argparse
import contextlib
import functools
import itertools
import logging
import random
import re
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil
import ray
from faults import FAULTS
from testbed import Testbed, Violation
from workloads import RUNS, SCALE, WORKLOADS

from raymesh.testing import Cluster


def plan(count, seed, workloads, kinds):
    """Each workload's faults. Every kind comes up, and then every pairing, before any repeats."""
    rng = random.Random(seed)
    pairs = [(w, kind) for w in workloads for kind in kinds if w in FAULTS[kind].workloads]
    chosen = []
    while pairs and len(chosen) < count:
        shuffled = rng.sample(pairs, len(pairs))
        one_of_each = {kind: (w, kind) for w, kind in shuffled}.values()
        chosen += dict.fromkeys([*one_of_each, *shuffled])
    return {w: [kind for each, kind in chosen[:count] if each == w] for w in workloads}


def strike(testbed, kind, rng):
    """One fault. Returns the longest time without progress that followed it."""
    fault = FAULTS[kind]

    def whole_group():
        testbed.mend()
        members = testbed.members()
        return len(members) == SCALE.max and members

    while True:
        testbed.until("the group to grow", whole_group)
        testbed.progress()
        time.sleep(rng.uniform(0, 0.3))
        if not (before := whole_group()):
            continue
        mark, began = testbed.mark(), time.time()
        with contextlib.suppress(psutil.NoSuchProcess):  # the target's fit has just ended
            lost = fault.inject(testbed, rng, rng.choice(before)) or set()
            break
    testbed.progress()

    # Inside mesh.run a loss is no error, and a survivor may be replaced for being stuck.
    in_a_run = testbed.workload in RUNS
    allowed = None if in_a_run and fault.spares else fault.errors
    check_events(testbed, mark, allowed, from_disk=not fault.single)
    if fault.spares and testbed.workload != "lightgbm" and not (lost and in_a_run):
        missing = {m.pid for m in before} - lost - {m.pid for m in testbed.members()}
        if missing:
            raise Violation(f"members {sorted(missing)} were replaced for no reason")
    moments = [began, *(event["time"] for event in testbed.since(mark, "progress"))]
    return max(later - earlier for earlier, later in itertools.pairwise(moments))


def check_events(testbed, mark, allowed, from_disk=False):
    for event in testbed.since(mark, "wrong"):
        raise Violation(f"wrong data: {event['message']}")
    for event in testbed.since(mark, "error"):
        text = f"{event['type']}: {event['message']}"
        if not (allowed and re.search(allowed, text)):
            raise Violation(f"unexpected {text}")
    commits = testbed.since(0, "committed")
    for event in testbed.since(mark, "restored"):
        earlier = [each for each in commits if each["time"] < event["asked"]]
        promised = max((each["on_disk"] for each in earlier), default=0)
        if earlier and not from_disk:
            promised = max(promised, earlier[-1]["step"])
        if event["step"] < promised:
            raise Violation(f"lost commits: step {event['step']} restored after {promised}")


def episode(testbed, workload, kinds, report):
    """Works through `kinds` on one driver, up to the first violation."""
    kind = "start"
    try:
        testbed.begin(workload)
        while kinds:
            kind = kinds.pop(0)
            rng = random.Random(f"{testbed.seed} {workload} {len(kinds)}")
            report.passed(workload, kind, strike(testbed, kind, rng))
        kind, mark = "close", testbed.mark()
        testbed.end((testbed.folder / "stop").touch)
        check_events(testbed, mark, None)
        check_events(testbed, 0, ".", from_disk=True)  # also the time between the faults
    except Violation as violation:
        report.failed(workload, kind, violation, testbed)
    finally:
        testbed.kill_driver()


class Report:
    def __init__(self):
        self.pauses, self.violations = defaultdict(list), []
        self.say = functools.partial(print, file=sys.stdout, flush=True)

    def passed(self, workload, kind, pause):
        self.pauses[kind].append(pause)
        self.say(f"ok      {workload:9} {kind:24} paused {pause:4.1f} s")

    def failed(self, workload, kind, violation, testbed):
        self.violations.append(violation)
        kept = Path(tempfile.mkdtemp(prefix="raymesh-violation-"))
        for name in ("events", "driver.log"):
            shutil.copy(testbed.folder / name, kept)
        (kept / "status").write_text(str(testbed.status()))
        self.say(f"FAILED  {workload:9} {kind:24} {violation}\n        see {kept}")

    def summary(self):
        print("\n| Fault | Survived | Pause, median | Longest |\n|---|---|---|---|")
        for kind, pauses in sorted(self.pauses.items()):
            median = statistics.median(pauses)
            print(f"| {kind} | {len(pauses)} | {median:.1f} s | {max(pauses):.1f} s |")
        survived = sum(map(len, self.pauses.values()))
        print(f"\n{survived} faults survived, {len(self.violations)} violations")


@contextlib.contextmanager
def fresh_testbed(seed):
    with tempfile.TemporaryDirectory() as folder, Cluster(hosts=True, num_cpus=0) as cluster:
        ray.init(cluster.address, logging_level=logging.ERROR, log_to_driver=False)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # to unmount the disk
        disk = Path(folder, "disk")
        disk.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", disk], check=True)
        try:
            # Ray prints pages about each node that dies.
            with open(Path(folder, "driver.log"), "a") as log, contextlib.redirect_stdout(log):
                yield Testbed(cluster, Path(folder), seed)
        finally:
            subprocess.run(["umount", "--lazy", disk], check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workloads", default=",".join(WORKLOADS), help="default: %(default)s")
    parser.add_argument("--kinds", default=",".join(FAULTS), help="default: %(default)s")
    options = parser.parse_args()
    workloads, kinds = options.workloads.split(","), options.kinds.split(",")
    if unknown := (set(workloads) - WORKLOADS.keys()) | (set(kinds) - FAULTS.keys()):
        parser.error(f"no such workload or fault: {sorted(unknown)}")

    remaining, report = plan(options.faults, options.seed, workloads, kinds), Report()
    while any(remaining.values()):
        known = len(report.violations)
        with fresh_testbed(options.seed) as testbed:
            for workload, faults in remaining.items():
                if faults and len(report.violations) == known:  # else the cluster is in doubt
                    episode(testbed, workload, faults, report)
    report.summary()
    sys.exit(bool(report.violations))


if __name__ == "__main__":
    main()
