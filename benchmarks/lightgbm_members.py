"""The memory of a LightGBM fit from Parquet files, and its pause when a member is killed.

Two members of one thread train on --rows. The driver's peak is compared with that for a twentieth
of the rows. In the larger fit, a member is killed after --rounds. With --csv, the larger
fit reads one CSV file.
"""

import contextlib
import os
import signal
import tempfile
import time
from pathlib import Path

import numpy as np

import raymesh
from benchmarks._figures import MIB, report
from benchmarks._lightgbm import PARAMS, WIDTH, checked_auc, dense, write_halves
from benchmarks._processes import new_process, peak_mib, reset_peak, usage

QUICK = {"rows": 40_000, "rounds": 20}


def train(mesh, data, rounds, on_round=None):
    options = {"label": "y", "scale": 2, "num_boost_round": rounds, "on_round": on_round}
    return raymesh.lightgbm.train(mesh, PARAMS, data, **options).result()


def as_one_csv(folder):
    import pyarrow.csv
    import pyarrow.parquet

    pyarrow.csv.write_csv(pyarrow.parquet.read_table(folder), folder.with_suffix(".csv"))
    return folder.with_suffix(".csv")


def member_pids(mesh):
    return [member.pid for member in mesh.status().result().members if member.state == "alive"]


class Killer:
    """An `on_round` that kills a member, and ends the fit when its replacement has done a round."""

    def __init__(self, mesh, rounds):
        self.mesh = mesh
        self.rounds = rounds
        self.moments = []
        self.victim = None

    def __call__(self, done, _metrics):
        now = time.monotonic()
        if done <= self.rounds:
            self.moments.append(now)
        if done == self.rounds:
            pids = member_pids(self.mesh)
            self.members_peak = max(map(peak_mib, pids))
            self.drivers_peak = peak_mib()
            self.victim = pids[0]
            os.kill(self.victim, signal.SIGKILL)
        elif self.victim and len(set(member_pids(self.mesh)) - {self.victim}) == 2:
            assert done > self.rounds, "the fit began again"
            self.pause = now - self.moments[-1]
            raise InterruptedError


def run(mesh, *, rows=2_000_000, rounds=300, csv=False):
    [idle] = mesh.run(lambda: usage()["MiB"], scale=1).result()
    with tempfile.TemporaryDirectory() as folder:
        with new_process() as call:  # The rows would otherwise stay in the driver's heap.
            small = call(write_halves, Path(folder, "small"), rows // 20)
            large = call(write_halves, Path(folder, "large"), rows)
            large = call(as_one_csv, large) if csv else large
        reset_peak()
        checked_auc(train(mesh, small, rounds).booster, *dense(2000, seed=2))
        small_peak = peak_mib()
        killer = Killer(mesh, rounds)
        with contextlib.suppress(InterruptedError):
            train(mesh, large, rounds + 100_000, killer)
    share = rows // 2 * (WIDTH + 1) * 4 / MIB
    report("a member's raw share of the rows", share, "MiB")
    report("a member's peak", killer.members_peak, "MiB")
    report("a member's peak above idle", (killer.members_peak - idle) / share, "shares")
    report("the driver's peak, for 20 times the rows", killer.drivers_peak / small_peak, "x")
    report("from the kill to the next round", killer.pause, "s")
    report("the longest time between commits", np.diff(killer.moments).max(initial=0), "s")
