"""Files on a disk or in a bucket: retries, credentials, and which URIs are refused."""

import errno
import io
import os
import pickle
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch
from buckets import KEY_ID
from places import add, load, opened, put, save
from waiting import WAIT

from raymesh import ConfigError
from raymesh._checkpoints import bucket as bucket_module
from raymesh._checkpoints.folder import Folder
from raymesh._checkpoints.marker import Marker


def has_no_secret(error, caplog):
    text = "".join(traceback.format_exception(error)) + caplog.text
    while error := error.__cause__ or error.__context__:
        text += str(error)
    return "rXUt" not in text and KEY_ID not in text


def test_a_file_of_several_uploads_reads_back_from_any_offset(place, monkeypatch):
    monkeypatch.setattr(bucket_module, "_MOST_UNSENT", 4 << 20)
    tensor = torch.arange(3 << 20, dtype=torch.int32)
    folder = pickle.loads(pickle.dumps(Folder.at(place)))
    folder.write("a.gz", lambda file: (file.write(b"head"), torch.save(tensor, file)))

    def read(file):
        file.seek(4)
        return torch.load(io.BytesIO(file.read()))

    assert folder.read("a.gz", read).equal(tensor)
    assert folder.read("a.gz", lambda file: file.read(4)) == b"head"


def test_a_write_that_fails_leaves_no_file(place):
    def fill(file):
        file.write(b"half")
        raise KeyError("the snapshot is gone")

    with pytest.raises(KeyError):
        Folder.at(place).write("part", fill)
    assert Folder.at(place).names() == []


def test_a_checkpoint_outlives_a_failure_of_each_of_its_requests(bucket, caplog):
    """Arrow retries a status of 500 by itself, and leaves 400 to raymesh."""
    failed = set()

    def once(*request):
        is_new = request not in failed
        failed.add(request)
        return is_new and (400, "Busy")

    with opened(bucket.uri(), keep=1) as checkpoints:
        add(checkpoints, b"one")
        bucket.server.refusal = once
        add(checkpoints, b"two")
        bucket.server.refusal = None
    assert load(bucket.uri()) == b"two" and "trying the storage again" in caplog.text
    assert {name.split("/")[1] for name in bucket.names()} <= {"", "commit-000000000002.ckpt"}


@pytest.mark.parametrize(("code", "attempts"), [(errno.ESTALE, 4), (errno.ENOSPC, 1)])
def test_only_a_disks_passing_errors_are_retried_and_not_for_ever(tmp_path, code, attempts):
    tried = []

    def fill(file):
        tried.append(file)
        raise OSError(code, os.strerror(code))

    with pytest.raises(OSError, match=os.strerror(code)):
        Folder.at(tmp_path).write("part", fill)
    assert len(tried) == attempts


@pytest.mark.parametrize("refusal", [(403, "AccessDenied"), (400, "Busy")])
def test_a_servers_complaint_loses_the_credentials(bucket, refusal, caplog):
    bucket.server.refusal = lambda *_: refusal
    with pytest.raises(ConfigError, match=rf"s3://\*\*\*@{bucket.name}/run .*\*\*\*") as caught:
        save(bucket.uri())
    assert has_no_secret(caught.value, caplog)
    assert KEY_ID not in repr(Marker.new(Folder.at(bucket.uri())))


@pytest.mark.parametrize(
    ("spoil", "why"),
    [
        (Path, "lacks a slash"),
        (lambda uri: uri.replace("%2F", "/"), "percent-encode"),
        (lambda uri: uri.replace("%2F", "?"), "percent-encode"),
        (lambda uri: uri.replace("%2F", " "), "Cannot parse URI"),
        (lambda uri: uri.replace("%2F", "#"), "Cannot parse URI"),
        (lambda uri: uri + "&tokn=rXUt-token", "Unexpected query parameter"),
        (lambda uri: uri.replace("?", "?rXUt&"), "must have the form"),
        (lambda uri: f"simplecache::{uri}", "must have the form"),
        (lambda uri: Path(f"simplecache::{uri}"), "lacks a slash"),
        (lambda uri: uri.replace("s3:", "file:"), "must have the form file:///"),
        (lambda uri: uri.replace("s3:", "git+ssh:"), "Unrecognized filesystem"),
    ],
)
def test_a_bad_uri_is_refused_without_its_secrets_and_makes_no_folder(
    bucket, spoil, why, tmp_path, monkeypatch, caplog
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match=f"checkpoint_dir .*{why}") as caught:
        save(spoil(bucket.uri()))
    assert has_no_secret(caught.value, caplog) and not list(tmp_path.iterdir())


def test_a_uri_without_pyarrow_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.fs", None)
    with pytest.raises(ConfigError, match=r"needs pyarrow.*raymesh\[buckets\]"):
        Folder.at("nope://without-pyarrow/run")


def test_a_marker_tells_whether_a_directory_is_shared(tmp_path):
    marker = Marker.new(Folder.at(tmp_path))
    assert "isn't shared with the driver" in marker.problem()
    put(marker.directory, marker.name, b"")
    assert marker.problem() is None and os.listdir(tmp_path) == [marker.name]


def test_an_exit_handler_that_is_older_than_arrows_can_still_write(bucket):
    program = (
        "import atexit, sys; from raymesh._checkpoints.folder import Folder;"
        "atexit.register(lambda: folder.note('last'));"
        "folder = Folder.at(sys.argv[1]); folder.note('first')"
    )
    subprocess.run([sys.executable, "-c", program, bucket.uri()], timeout=WAIT, check=True)
    assert bucket.names() == ["run/first", "run/last"]
