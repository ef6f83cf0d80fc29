"""Checks the coordinator's core on many simulated histories. It needs no Ray cluster.

The first history that fails is printed with its events. `--histories 1 --seed N` repeats it.
"""

import multiprocessing
import sys
import time
from pathlib import Path

from benchmarks._figures import report

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from simulator.history import run_history

QUICK = {"histories": 20}


def run(*, histories=100_000, seed=0):
    began = time.perf_counter()
    events = 0
    with multiprocessing.get_context("spawn").Pool() as pool:
        counts = pool.imap_unordered(run_history, range(seed, seed + histories), 50)
        for done, count in enumerate(counts, 1):
            events += count
            if done % 10_000 == 0 or done == histories:
                report(f"{done:,} histories without a violation", events, "events")
    report("all of them", time.perf_counter() - began, "s")
