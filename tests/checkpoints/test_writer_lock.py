"""One run writes to a directory at a time, and a dead one keeps nobody out."""

import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from places import add, load, numbers, opened, put, save
from waiting import WAIT, until

from raymesh import ConfigError
from raymesh._checkpoints import disk, lock
from raymesh._checkpoints.directory import Checkpoints
from raymesh._checkpoints.folder import Folder
from raymesh._log import Log

ELSEWHERE = json.dumps({"host": "elsewhere", "flock": None, "processes": "other", "pid": 1})


@pytest.fixture
def renewing(monkeypatch):
    monkeypatch.setattr(lock, "RENEWAL", 0.1)


def leases(place):
    return [name for name in Folder.at(place).names() if name.endswith(".lease")]


def test_a_second_run_is_refused_until_the_first_has_ended(place, renewing):
    with opened(place) as first:
        with pytest.raises(ConfigError, match="another run is writing to it"):
            load(place)
        add(first, b"one")
    assert load(place) == b"one" and not leases(place)


def test_removing_the_lock_file_lets_no_second_run_in(tmp_path, renewing):
    with opened(tmp_path):
        (tmp_path / "writer.lock").unlink()
        with pytest.raises(ConfigError, match="another run is writing to it"):
            load(tmp_path)


def test_a_renewal_on_a_full_disk_leaves_no_lease_behind(tmp_path, monkeypatch):
    def create_without_room(path):
        create(path).close()
        return open("/dev/full", "wb")

    held, create = lock.WriterLock(Folder.at(tmp_path), Log()), disk._create
    monkeypatch.setattr(disk, "_create", create_without_room)
    with pytest.raises(OSError, match="No space left"):
        held._renew()
    held.release()
    assert not leases(tmp_path)


def test_of_runs_that_start_together_one_gets_in(mount, renewing):
    together = threading.Barrier(4)

    def start(_):
        together.wait(WAIT)
        try:
            return Checkpoints(mount, Log())
        except ConfigError:
            return None

    with ThreadPoolExecutor(4) as pool:
        admitted = list(filter(None, pool.map(start, range(4))))
    for each in admitted:
        each.close()
    assert len(admitted) == 1


def test_a_driver_that_was_killed_on_this_machine_keeps_nobody_waiting(place, caplog):
    program = (
        "import os, sys; from raymesh._checkpoints.directory import Checkpoints, Log;"
        "Checkpoints(sys.argv[1], Log()).begin(1); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", program, place], timeout=WAIT).returncode == -9
    assert leases(place)
    save(place, b"two")
    assert numbers(place) == [2] and not leases(place) and not caplog.records


def test_a_lease_from_another_machine_is_waited_out(place, renewing, monkeypatch, caplog):
    monkeypatch.setattr(lock, "EXPIRY", 0.3)
    monkeypatch.setattr(lock.WriterLock, "_is_dead", lambda *_: False)  # However slow this test is.
    put(Folder.at(place), "writer-0123-7.lease", ELSEWHERE.encode())
    assert load(place) is None and not leases(place)
    assert "whether another run still writes" in caplog.text and "'elsewhere'" in caplog.text


def test_an_old_lease_keeps_nobody_waiting(tmp_path, caplog):
    (lease := tmp_path / "writer-0123-7.lease").write_text(ELSEWHERE)
    os.utime(lease, (0, 0))
    assert load(tmp_path) is None and not caplog.records


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_frozen_run_that_was_replaced_writes_and_removes_nothing(mount, has_ended):
    with opened(mount, keep=1) as frozen:
        add(frozen, b"one")
        os.utime(mount / leases(mount)[0], (0, 0))
        with opened(mount) as successor:
            add(successor, b"two")
            if has_ended:
                successor.close()
            with pytest.raises(ConfigError, match="another run has taken over"):
                add(frozen, b"stale")
    assert numbers(mount) == [1, 2] and load(mount) == b"two"


def test_a_vanished_directory_is_guarded_again_without_a_commit(tmp_path, renewing):
    with opened(tmp_path / "run"):
        os.rename(tmp_path / "run", tmp_path / "moved")
        shutil.rmtree(tmp_path / "moved")
        until(lambda: (tmp_path / "run" / "writer.lock").exists() and leases(tmp_path / "run"))
        with pytest.raises(ConfigError, match="another run is writing to it"):
            load(tmp_path / "run")


def test_a_forked_child_doesnt_keep_the_directory_locked(tmp_path):
    def is_free():
        try:
            return load(tmp_path) is None
        except ConfigError:
            return False

    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(3600,))
    with opened(tmp_path) as checkpoints:
        child.start()
        try:
            checkpoints._lock._flocked.close()  # As the writer's death would.
            checkpoints._lock._flocked = None
            until(is_free)
            assert child.is_alive()
        finally:
            child.kill()
            child.join()
