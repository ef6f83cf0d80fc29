"""`train` on `mesh.run` itself, while members die and nodes come and go."""

import contextlib
import os
import pty
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
from lightgbm_helpers import labelled, split

import raymesh
from raymesh.lightgbm import train

FRAME = labelled("binary", 3000)
PARAMS = {"objective": "binary", "feature_fraction": 0.8}
OPTIONS = {"label": "y", "num_boost_round": 40, "valid_sets": {"held": labelled("binary", 300, 1)}}


def members(mesh):
    return mesh.status().result().groups[-1].members


def assert_undisturbed(result, expected):
    assert result.booster.current_iteration() == 40
    np.testing.assert_array_equal(result.predict(FRAME), expected.predict(FRAME))
    assert result.evals == expected.evals


def test_a_killed_rank_0_leaves_nobody_spinning(mesh, warm):
    expected = warm.train(PARAMS, FRAME, 2, **OPTIONS)
    rounds, pids = [], {}

    def on_round(done, metrics):
        rounds.append((done, metrics["held"]["binary_logloss"]))
        if done in (10, 20):
            pids[done] = [member.pid for member in members(mesh)]
        if done == 10:
            os.kill(pids[10][0], signal.SIGKILL)

    scale = raymesh.Scale(3, stuck_timeout=200)
    result = train(mesh, PARAMS, FRAME, scale=scale, on_round=on_round, **OPTIONS).result(60)

    assert_undisturbed(result, expected)
    assert result.restarts == 1
    assert rounds == list(enumerate(expected.evals["held"]["binary_logloss"], 1))
    assert pids[20][:2] == pids[10][1:]


async def test_bad_data_on_one_rank_is_a_config_error_and_frees_the_group(mesh):
    first, second = split(FRAME, 1500)
    before = len((await mesh.status()).groups)

    with pytest.raises(raymesh.ConfigError, match=r"'y' of data\[1\] holds a null"):
        await train(mesh, PARAMS, [first, second.assign(y=None)], scale=2, **OPTIONS)

    assert len((await mesh.status()).groups) == before


DRIVER = """
import os, sys, time, numpy, raymesh

def on_round(done, metrics):
    if done == 12:
        time.sleep(0.6)  # the bar is drawn four times a second
        os.kill(os.getpid(), 9)

x = numpy.arange(900.0).reshape(300, 3) % 17
with raymesh.start(sys.argv[1]) as mesh:
    raymesh.lightgbm.train(
        mesh, {}, (x, x[:, 0]), scale=2, num_boost_round=30, valid_sets={"[held]": (x, x[:, 0])},
        on_round=on_round, checkpoint_dir="saved",
    ).result()
"""


def test_a_checkpoint_survives_a_driver_that_showed_a_bar(mesh, warm, tmp_path):
    import ray

    address = ray.get_runtime_context().gcs_address
    screen, terminal = pty.openpty()
    command = [sys.executable, "-c", DRIVER, address]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(command, cwd=tmp_path, stderr=terminal, env=environment) as driver:
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):  # how a terminal says that the other end has gone
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    assert driver.returncode == -signal.SIGKILL, shown.decode()
    assert re.search(r"\d+/30.*\[held\] l2 \d", shown.decode())

    x, rounds = np.arange(900.0).reshape(300, 3) % 17, []
    options = {"num_boost_round": 30, "valid_sets": {"[held]": (x, x[:, 0])}}
    result = train(
        mesh,
        {},
        (x, x[:, 0]),
        scale=2,
        on_round=lambda done, _: rounds.append(done),
        checkpoint_dir=tmp_path / "saved",
        **options,
    ).result()

    assert rounds[0] > 10
    assert rounds[-1] == 30
    assert result.evals == warm.train({}, (x, x[:, 0]), 2, **options).evals
