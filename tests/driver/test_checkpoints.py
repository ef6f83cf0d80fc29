import contextlib
import multiprocessing
import os
import shutil
import time
from pathlib import Path

import local_commits
import pytest
import torch
import torch.distributed.checkpoint as dcp
from local_mesh import LocalMesh
from waiting import until

from raymesh import ConfigError
from raymesh._driver.checkpoints import FORMAT, Checkpoints
from raymesh._log import Log
from raymesh._values.stored_state import load_state

STORED = Path(__file__).parents[1] / "stored"


def load(directory):
    checkpoints = Checkpoints(directory, Log())
    try:
        return (found := checkpoints.load()) and found.state
    finally:
        checkpoints.close()


def is_free(directory):
    with contextlib.suppress(ConfigError):
        return load(directory) is None


def save(directory, *states):
    checkpoints = Checkpoints(directory, Log())
    checkpoints.load()
    for state in states:
        checkpoints.save(checkpoints.highest_number() + 1, [state])
    checkpoints.close()
    return sorted(directory.glob("*.ckpt"))


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_stored_checkpoint_of_each_format_opens_whole(version, tmp_path):
    state = load_state(load(shutil.copytree(STORED / f"checkpoint-v{version}", tmp_path / "c")))
    assert state["step"] == 2
    assert (state["weights"].tolist(), state["position"].tolist()) == ([0, 2, 4, 6], [2, 7])


def test_the_stored_second_format_has_every_kind_of_tensor(tmp_path):
    state = load_state(load(shutil.copytree(STORED / "checkpoint-v2", tmp_path / "c")))
    assert (state["fp8"].dtype, state["fp8"].float().tolist()) == (torch.float8_e4m3fn, [1, 2])
    assert state["tied"].data_ptr() == state["weights"].data_ptr()
    assert state["sparse"].to_dense().tolist() == [[1, 0], [0, 1]]
    assert isinstance(state["parameter"], torch.nn.Parameter) and state["parameter"].shard == 3


@pytest.fixture
def sharded(tmp_path):
    return next(shutil.copytree(STORED / "checkpoint-v3", tmp_path, dirs_exist_ok=True).iterdir())


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_stored_sharded_format_opens_whole_also_in_torch(tmp_path, sharded):
    with contextlib.closing(LocalMesh()) as mesh:
        (me,) = mesh.group("a")
        state = local_commits.restore(me, local_commits.load(me, *load(tmp_path)))
    weights = torch.arange(15.0).view(5, 3)
    assert state.pop("tied").data_ptr() == state["weights"].data_ptr()
    assert state.pop("columns").tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]
    stages = {f"stage{rank}": torch.full((2,), rank + 1, dtype=torch.bfloat16) for rank in (0, 1)}
    expected = {"weights": weights, "groups": [{"lr": 0.1}], "step": 2, **stages}
    torch.testing.assert_close(state, expected, rtol=0, atol=0)
    dcp.load(loaded := {"weights": 0 * weights, "step": 0}, checkpoint_id=sharded)
    assert loaded["weights"].equal(weights) and loaded["step"] == 2


@pytest.mark.parametrize("name", ["index", ".metadata", "__1_0.distcp"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, 100)])
def test_a_sharded_one_with_a_short_or_lost_file_is_skipped(
    tmp_path, sharded, name, damage, caplog
):
    newest = shutil.copytree(sharded, tmp_path / "commit-000000000002.ckpt")
    damage(newest / name)
    assert load(tmp_path).path == sharded and newest.name in caplog.text
    damage(sharded / name)
    with pytest.raises(ConfigError, match="every checkpoint"):
        load(tmp_path)


def test_sharded_ones_are_replaced_like_files_and_a_newer_format_is_refused(tmp_path, sharded):
    shutil.copytree(sharded, tmp_path / "writing-0123.partial/of-a-dead-driver")
    index = (sharded / "index").read_bytes()
    (sharded / "index").write_bytes(index.replace(b'"format": 3', b'"format": 4'))
    with pytest.raises(ConfigError, match="newer raymesh"):
        load(tmp_path)
    (sharded / "index").write_bytes(index)
    assert sharded in save(tmp_path, b"two")
    assert [*save(tmp_path, b"three"), tmp_path / "writer.lock"] == sorted(tmp_path.iterdir())
    assert not sharded.exists() and load(tmp_path) == b"three"


def test_a_checkpoint_that_is_named_or_renamed_is_no_silent_fresh_start(tmp_path, sharded, caplog):
    with pytest.raises(ConfigError, match="is one checkpoint"):
        load(sharded)
    sharded.rename(tmp_path / "best.ckpt")
    assert load(tmp_path) is None and "ignored=['best.ckpt']" in caplog.text


def test_a_forked_child_doesnt_keep_the_directory_locked(tmp_path):
    checkpoints = Checkpoints(tmp_path, Log())
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(3600,))
    child.start()
    try:
        checkpoints._lock.close()  # As the writer's death would.
        until(lambda: is_free(tmp_path))
        assert child.is_alive()
    finally:
        child.kill()
        child.join()


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?", lambda data: b"[]\n"],
)
def test_a_damaged_newest_falls_back_and_is_never_the_only_one_kept(tmp_path, damage, caplog):
    older, newest = save(tmp_path, b"one", b"two", b"three")
    newest.write_bytes(damage(newest.read_bytes()))
    assert load(tmp_path) == b"two"
    assert newest.name in caplog.text
    assert older in save(tmp_path, b"four")
    assert load(tmp_path) == b"four"


def test_what_cant_be_resumed_is_an_error_and_not_a_fresh_start(tmp_path):
    assert load(tmp_path) is None
    (only,) = save(tmp_path, b"state")
    only.write_bytes(b'{"format": 99}\n')
    with pytest.raises(ConfigError, match="newer raymesh"):
        load(tmp_path)
    only.write_bytes(b"junk")
    with pytest.raises(ConfigError, match="every checkpoint"):
        load(tmp_path)
    for unusable in (only, "s3://bucket/run"):
        with pytest.raises(ConfigError, match="checkpoint_dir"):
            load(unusable)


def test_a_full_disk_warns_and_keeps_the_last_checkpoint(tmp_path, monkeypatch, caplog):
    def full(_):
        raise OSError(28, "No space left on device")

    before = save(tmp_path, b"one")
    monkeypatch.setattr(os, "fsync", full)
    assert save(tmp_path, b"two") == before
    assert "No space left" in caplog.text and load(tmp_path) == b"one"
