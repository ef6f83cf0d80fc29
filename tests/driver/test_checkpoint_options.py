"""A run's checkpoints: buckets, which ones stay, and the last one however the run ends."""

import math
import os
import shutil
import signal
import subprocess
import sys
import threading

import numpy
import pytest
from waiting import WAIT, until

import raymesh
from raymesh import ConfigError, RaymeshError, Slice
from raymesh._checkpoints.directory import Checkpoints
from raymesh._driver import checkpoint_writer


def numbers_in(directory):
    return sorted(int(each.stem.removeprefix("commit-")) for each in directory.glob("*.ckpt"))


def rows_of(me, step):
    return Slice(numpy.full((6 // me.size, 3), float(step)), (6 // me.size * me.rank, 0), (6, 3))


def test_ranks_write_their_parts_to_a_bucket_and_one_rank_resumes(mesh, bucket, caplog):
    def train(steps):
        me = raymesh.context()
        state = raymesh.State(rows=rows_of(me, 0), step=0)
        me.restore(into=state)
        found = state.step, state.rows.tensor.mean()
        for state.step in range(state.step + 1, steps + 1):  # noqa: B020
            state.rows = rows_of(me, state.step)
            me.commit(state, wait=False)
        return found

    uri = bucket.uri()
    assert mesh.run(train, scale=2, args=(2,), checkpoint_dir=uri).result(WAIT) == [(0, 0)] * 2
    assert "run/commit-000000000002.ckpt/__1_0.distcp" in bucket.names()
    assert mesh.run(train, scale=1, args=(3,), checkpoint_dir=uri, keep=1).result(WAIT) == [(2, 2)]
    assert {name.split("/")[1] for name in bucket.names()} - {""} == {"commit-000000000003.ckpt"}
    assert raymesh.load(uri)["rows"].tolist() == [[3] * 3] * 6
    assert not caplog.text


def test_the_best_and_the_last_without_nans_stay_and_a_run_starts_from_one(mesh, tmp_path, caplog):
    def train(losses):
        me = raymesh.context()
        found = me.restore()
        for loss in losses:
            me.commit({"weights": numpy.full(3, loss)}, {"loss": loss})
        return found and found["weights"][0]

    def run(*losses, **options):
        return mesh.run(train, scale=1, args=(losses,), **options).result(WAIT)[0]

    first, second = tmp_path / "first", tmp_path / "second"
    run(3.0, 1.0, 2.0, 4.0, *[math.nan] * 3, checkpoint_dir=first, keep_best=lambda m: m["loss"])
    assert numbers_in(first) == [2, 4, 6, 7]
    assert caplog.text.count("the state has NaNs") == 1

    options = {"checkpoint_dir": second, "resume_from": first / "commit-000000000002.ckpt"}
    assert run(0.5, **options) == 1.0
    assert run(**options) == 0.5
    assert numbers_in(first) == [2, 4, 6, 7] and numbers_in(second) == [3]


def test_a_run_never_ends_well_without_its_last_checkpoint(mesh, tmp_path):
    directory = tmp_path / "run"

    def train(is_blocked):
        me = raymesh.context()
        me.restore()
        me.commit({"step": 1})
        shutil.rmtree(directory)
        if is_blocked:
            directory.touch()

    mesh.run(train, scale=1, args=(False,), checkpoint_dir=directory).result(WAIT)
    assert raymesh.load(directory) == {"step": 1}
    with pytest.raises(RaymeshError, match="commit 2 is the run's last, and it couldn't be writ"):
        mesh.run(train, scale=1, args=(True,), checkpoint_dir=directory).result(WAIT)
    with pytest.raises(ConfigError, match=r"checkpoint_dir .* can't be used"):
        mesh.run(train, scale=1, args=(False,), checkpoint_dir=directory).result(WAIT)


def test_a_function_that_never_restores_cant_replace_an_earlier_runs_checkpoints(mesh, tmp_path):
    def train(step):
        raymesh.context().commit({"step": step})

    mesh.run(train, scale=1, args=(20,), checkpoint_dir=tmp_path).result(WAIT)
    with pytest.raises(RaymeshError, match=r"1\.ckpt to go on from, and no rank has called resto"):
        mesh.run(train, scale=1, args=(1,), checkpoint_dir=tmp_path, keep=1).result(WAIT)
    assert raymesh.load(tmp_path) == {"step": 20}


@pytest.mark.parametrize("fails_first", [False, True])
def test_commits_go_on_while_the_storage_is_out_of_reach(mesh, tmp_path, monkeypatch, fails_first):
    def begin(self, number):
        if number == 2 and fails_first:
            raise OSError("no route to the bucket")
        if number > 1:
            assert is_back.wait(WAIT)
        return real_begin(self, number)

    def train():
        for step in range(1, 6):
            raymesh.context().commit({"step": step}, step)

    def on_commit(step):
        on_disk.append(numbers_in(tmp_path))
        if step == 5:
            is_back.set()

    is_back, on_disk, real_begin = threading.Event(), [], Checkpoints.begin
    monkeypatch.setattr(Checkpoints, "begin", begin)
    monkeypatch.setattr(checkpoint_writer, "_PATIENCE_FACTOR", 0)
    monkeypatch.setattr(checkpoint_writer, "_LEAST_PATIENCE", 3600 if fails_first else 0.01)
    mesh.run(train, scale=1, checkpoint_dir=tmp_path, on_commit=on_commit).result(WAIT)
    assert on_disk == [[1]] * 5 and raymesh.load(tmp_path) == {"step": 5}


INTERRUPTED = """
import sys, time, numpy, raymesh
from raymesh._driver.checkpoint_writer import CheckpointWriter

def train():
    me = raymesh.context()
    me.commit({"rows": raymesh.Slice(numpy.ones(2), (2 * me.rank,), (4,))})
    time.sleep(1000)

def after_a_slow_disk(self, *commit):
    self.note_stall(1000)
    offer(self, *commit)

offer, CheckpointWriter.offer = CheckpointWriter.offer, after_a_slow_disk
with raymesh.start() as mesh:
    say = lambda _: print("safe", flush=True)
    mesh.run(train, scale=2, checkpoint_dir=sys.argv[1], on_commit=say).result()
"""


def test_ctrl_c_writes_the_last_safe_commit(mesh, cluster, tmp_path):
    log, directory = tmp_path / "log", tmp_path / "run"
    with log.open("w") as output:
        driver = subprocess.Popen(
            [sys.executable, "-c", INTERRUPTED, directory],
            env=os.environ | {"RAY_ADDRESS": cluster.address},
            stdout=output,
            stderr=output,
        )
    try:
        until(lambda: "safe\n" in log.read_text() or driver.poll() is not None)
        assert not numbers_in(directory)
        driver.send_signal(signal.SIGINT)
        driver.wait(WAIT)
    finally:
        driver.kill()
    assert "KeyboardInterrupt" in log.read_text()
    assert raymesh.load(directory)["rows"].tolist() == [1] * 4
