"""Puts a training function through shrinking, growth, killed members and a new run."""

import json
import os
import signal
import time
from pathlib import Path

import pytest
import torch
from waiting import WAIT

import raymesh

LONG = 4 * WAIT


class Upsets:
    """Maps steps to what happens before them, once. The function calls it on every rank."""

    def __init__(self, folder, **steps):
        self.folder = Path(folder)
        self.events = {step: event for event, step in steps.items()}

    def __call__(self, step):
        me = raymesh.context()
        event = self.events.get(step)
        if event is None or me.broadcast((self.folder / event).exists()).result():
            return
        (self.folder / event).touch()
        me.barrier().result()
        if event in ("shrink", "grow"):
            while not me.resize_pending():
                time.sleep(0.1)
        elif event == "crash":
            raise ValueError("the first run ends here")
        elif me.rank == {"kill_first": 0, "kill_last": me.size - 1}[event]:
            os.kill(os.getpid(), signal.SIGKILL)

    def note(self, kind, *details):
        with open(self.folder / f"{kind}.jsonl", "a") as file:
            file.write(json.dumps(details) + "\n")

    def noted(self, kind):
        path = self.folder / f"{kind}.jsonl"
        return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []

    def run(self, mesh, train, *args):
        """On three of the mesh's four CPUs. After a crash, one member goes on from the disk."""
        options = {"args": (self, *args), "checkpoint_dir": str(self.folder / "commits")}
        scale = raymesh.Scale(2, 3, resize_interval=0)
        running = mesh.run(train, scale=scale, **options)
        if self._wait_for("shrink", running):
            with mesh.spawn(object, scale=2).result(LONG):
                self._wait_for("grow", running)
        if "crash" in self.events.values():
            with pytest.raises(raymesh.MemberError, match="the first run ends here"):
                running.result(LONG)
            running = mesh.run(train, scale=1, **options)
        result = running.result(LONG)[0]
        assert all((self.folder / event).exists() for event in self.events.values())
        return result

    def _wait_for(self, event, running):
        while event in self.events.values() and not running.done():
            if (self.folder / event).exists():
                return True
            time.sleep(0.05)
        return False


def whole_weights(model):
    weights = model.state_dict().items()
    return {name: getattr(each, "full_tensor", each.clone)() for name, each in weights}


def assert_same_weights(got, expected, tolerance=1e-5):
    torch.testing.assert_close(got, expected, rtol=0, atol=tolerance)


def refusals(mesh, cases):
    """The message of each case's `ConfigError`, from one member."""

    def try_all():
        me, messages = raymesh.context(), {}
        for name, case in cases.items():
            me._state.attempt.has_trained = False
            with pytest.raises(raymesh.ConfigError) as caught:
                case()
            messages[name] = str(caught.value)
        return messages

    return mesh.run(try_all, scale=1).result(LONG)[0]
