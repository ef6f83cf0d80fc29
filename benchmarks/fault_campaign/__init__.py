"""Injects seeded faults into running workloads, and checks what comes of each. Needs root.

The seed fixes the order of the faults, their targets, lengths and delays, though not the exact
instruction that they meet. It fails after any hang, wrong byte, lost commit, unexpected error,
needless restart or leftover.
"""

import contextlib
import functools
import itertools
import random
import re
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from pathlib import Path

import psutil

from benchmarks._figures import report
from benchmarks._processes import connected_cluster
from benchmarks.fault_campaign.faults import FAULTS
from benchmarks.fault_campaign.testbed import Testbed, Violation
from benchmarks.fault_campaign.workloads import RUNS, WORKLOADS, full_size, has_a_run, parts_of

QUICK = "a fault takes seconds to recover from, and the test suite has a short campaign"
CHOICES = {"workloads": tuple(WORKLOADS), "kinds": tuple(FAULTS)}


ANY = "."
ALONE = ("reset-at-coordinator", "freeze-coordinator")
"""These need the coordinator's process to stay."""


def plan(count, seed, workloads, kinds, paired):
    """Each workload's faults, each with whether the coordinator is killed close to it.

    Every kind comes up, and then every pairing with a workload, before any repeats.
    """
    rng = random.Random(seed)
    pairs = [(w, kind) for w in workloads for kind in kinds if w in FAULTS[kind].workloads]
    chosen = []
    while pairs and len(chosen) < count:
        shuffled = rng.sample(pairs, len(pairs))
        one_of_each = {kind: (w, kind) for w, kind in shuffled}.values()
        chosen += dict.fromkeys([*one_of_each, *shuffled])
    planned = {w: [] for w in workloads}
    for w, kind in chosen:
        if count > 0:
            is_pair = count > 1 and kind not in ALONE and rng.random() < paired
            planned[w].append((kind, is_pair))
            count -= 1 + is_pair
    return planned


@contextlib.contextmanager
def killed_nearby(process, rng):
    """Up to a second before the block begins, or up to two seconds after."""

    def kill():
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()

    offset = rng.choice([-1, -0.05, 0.05, 2]) * rng.random()
    timer = threading.Timer(max(offset, 0), kill)
    timer.start()
    time.sleep(max(-offset, 0))
    try:
        yield
    finally:
        timer.join()


def strike(testbed, kind, is_pair, rng):
    """Returns the longest time without progress that followed it."""
    fault = FAULTS[kind]

    def whole_group():
        testbed.mend()
        members = testbed.members()
        return len(members) == full_size(testbed.workload) and members

    while True:
        testbed.until("the group to grow", whole_group)
        testbed.progress()
        coordinator = testbed.coordinator(kills=is_pair + (kind == "kill-coordinator"))
        time.sleep(rng.uniform(0, 0.3))
        if not (before := whole_group()):
            continue
        mark, began = testbed.mark(), time.time()
        second = killed_nearby(coordinator, rng) if is_pair else contextlib.nullcontext()
        with contextlib.suppress(psutil.NoSuchProcess), second:  # the target's fit has just ended
            lost = fault.inject(testbed, rng, rng.choice(before)) or set()
            break
    testbed.next_status()
    testbed.progress()

    check_events(
        testbed, mark, fault.errors, from_disk=not fault.single, ends_mesh=not fault.spares
    )
    in_a_run = has_a_run(testbed.workload)  # There a survivor may be replaced for being stuck.
    if fault.spares and testbed.workload != "lightgbm" and not (lost and in_a_run):
        missing = {m.pid for m in before} - lost - {m.pid for m in testbed.members()}
        if missing:
            raise Violation(f"members {sorted(missing)} were replaced for no reason")
    series = [[began, *testbed.progress_of(part, mark)] for part in parts_of(testbed.workload)]
    return max(later - earlier for each in series for earlier, later in itertools.pairwise(each))


def check_events(testbed, mark, allowed, from_disk=False, ends_mesh=False):
    """Inside mesh.run a loss is no error. Guests hear of it when a fault `ends_mesh`."""
    for event in testbed.since(mark, "wrong"):
        raise Violation(f"wrong data: {event['message']}")
    for event in testbed.since(mark, "error"):
        text = f"{event['type']}: {event['message']}"
        source = event.get("workload")
        is_allowed = allowed and re.search(allowed, text) and source not in (*RUNS, "mixed")
        if not (is_allowed or allowed == ANY or (ends_mesh and source == "guests")):
            raise Violation(f"unexpected {text}")
    commits = testbed.since(0, "committed")
    for event in testbed.since(mark, "restored"):
        earlier = [each for each in commits if each["time"] < event["asked"]]
        promised = max((each["on_disk"] for each in earlier), default=0)
        if earlier and not from_disk:
            promised = max(promised, earlier[-1]["step"])
        if event["step"] < promised:
            raise Violation(f"lost commits: step {event['step']} restored after {promised}")


def episode(testbed, workload, kinds, outcomes):
    """Works through `kinds` on one driver, up to the first violation."""
    kind = "start"
    try:
        testbed.begin(workload)
        while kinds:
            kind, is_pair = kinds.pop(0)
            rng = random.Random(f"{testbed.seed} {workload} {len(kinds)}")
            outcomes.passed(workload, kind, is_pair, strike(testbed, kind, is_pair, rng))
        kind, mark = "close", testbed.mark()
        testbed.end((testbed.folder / "stop").touch)
        check_events(testbed, mark, None)
        check_events(testbed, 0, ANY, from_disk=True)  # also the time between the faults
    except Violation as violation:
        outcomes.failed(workload, kind, violation, testbed)
    finally:
        testbed.kill_driver()


class Outcomes:
    def __init__(self):
        self.pauses = defaultdict(list)
        self.survived = 0
        self.violations = []
        self.say = functools.partial(print, file=sys.stdout, flush=True)

    def passed(self, workload, kind, is_pair, pause):
        name = kind + " and kill-coordinator" * is_pair
        self.pauses[name].append(pause)
        self.survived += 1 + is_pair
        self.say(f"  ok      {workload:9} {name:45} paused {pause:4.1f} s")

    def failed(self, workload, kind, violation, testbed):
        self.violations.append(violation)
        kept = Path(tempfile.mkdtemp(prefix="raymesh-violation-"))
        for name in ("events", "driver.log"):
            shutil.copy(testbed.folder / name, kept)
        (kept / "status").write_text(str(testbed.status()))
        self.say(f"  FAILED  {workload:9} {kind:24} {violation}\n          see {kept}")

    def summarize(self):
        for kind, pauses in sorted(self.pauses.items()):
            report(f"{kind}: the median pause", statistics.median(pauses), "s")
            report(f"{kind}: the longest pause", max(pauses), "s")
        report("survived", self.survived, "faults")
        report("found", len(self.violations), "violations")


@contextlib.contextmanager
def fresh_testbed(seed):
    with (
        tempfile.TemporaryDirectory() as folder,
        connected_cluster(hosts=True, num_cpus=0) as cluster,
    ):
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


def run(*, faults=100, seed=0, workloads=CHOICES["workloads"], kinds=CHOICES["kinds"], paired=0.5):
    remaining = plan(faults, seed, workloads, kinds, paired)
    if not any(remaining.values()):
        raise ValueError("none of these kinds of fault applies to any of these workloads")
    outcomes = Outcomes()
    while any(remaining.values()):
        known = len(outcomes.violations)
        with fresh_testbed(seed) as testbed:
            for workload, planned in remaining.items():
                # After a violation the cluster is in doubt, so the rest gets a new one.
                if planned and len(outcomes.violations) == known:
                    episode(testbed, workload, planned, outcomes)
    outcomes.summarize()
    if outcomes.violations:
        raise outcomes.violations[0]
