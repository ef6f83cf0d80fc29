"""What a workload sees, as lines in FOLDER/events, and the orders that it finds in FOLDER."""

import contextlib
import json
import os
import threading
import time

import numpy as np

import raymesh

MESH = "campaign"
PRODUCERS = "producers"
"""A group that no fault is aimed at, since a lost producer takes its untaken values with it."""
# On two nodes of two CPUs, one pair shares memory and the others cross the network.
SCALE = raymesh.Scale(2, 3, resize_interval=1)
SIZES = (100, 200_000, 12_000_000)


class Journal:
    def __init__(self, folder, seed, workload, scale=SCALE):
        self.folder, self.seed, self.workload, self.scale = folder, seed, workload, scale

    def note(self, kind, **fields):
        event = {"kind": kind, "time": time.time(), "workload": self.workload, **fields}
        with open(self.folder / "events", "ab", buffering=0) as events:
            events.write(json.dumps(event).encode() + b"\n")

    def expect(self, condition, complaint):
        if not condition:
            self.note("wrong", message=complaint)

    def error(self, error):
        self.note("error", type=type(error).__name__, message=str(error)[-2000:])

    def stopped(self):
        return (self.folder / "stop").exists()

    def is_ordered(self, behaviour):
        """Some faults are the workload's own doing, for as long as FOLDER/BEHAVIOUR exists."""
        return (self.folder / behaviour).exists()

    def fork_on_request(self):
        """FOLDER/fork-PID makes that process fork a child that only sleeps."""

        def watch():
            while True:
                time.sleep(0.2)
                with contextlib.suppress(FileNotFoundError):
                    (self.folder / f"fork-{os.getpid()}").unlink()
                    if not (child := os.fork()):
                        time.sleep(3600)
                        os._exit(0)
                    self.note("forked", child=child)

        if "forker" not in [thread.name for thread in threading.enumerate()]:
            threading.Thread(target=watch, name="forker", daemon=True).start()

    def payload(self, size, *identity):
        rng = np.random.default_rng([self.seed, size, *identity])
        return rng.bit_generator.random_raw(size // 8)
