"""The three kinds of storage, and made-up checkpoints to put in them."""

import contextlib
import errno
import fcntl
import os

import pytest

from raymesh._checkpoints import folder, lock
from raymesh._checkpoints.directory import Checkpoints
from raymesh._checkpoints.index import METADATA, Contents, PartFile
from raymesh._log import Log
from raymesh._values.documents import digest_of

PART = "__0_0.distcp"


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    """No lease is renewed or expires during a test, unless that test asks for it."""
    monkeypatch.setattr(folder, "_PAUSES", (0, 0, 0))
    monkeypatch.setattr(lock, "RENEWAL", 3600)
    monkeypatch.setattr(lock, "EXPIRY", 3600)


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """A directory that can't rename, link, lock or sync, like the mount of a bucket."""

    def refuse(*_arguments, **_options):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    for name in ("rename", "replace", "link", "fsync"):
        monkeypatch.setattr(os, name, refuse)
    monkeypatch.setattr(fcntl, "flock", refuse)
    return tmp_path / "run"


@pytest.fixture(params=["disk", "mount", "bucket"])
def place(request, tmp_path):
    if request.param == "bucket":
        return request.getfixturevalue("bucket").uri()
    return request.getfixturevalue("mount") if request.param == "mount" else tmp_path / "run"


def opened(place, **options):
    return contextlib.closing(Checkpoints(place, Log(), **options))


def put(folder, name, data):
    folder.remove(name)
    folder.write(name, lambda file: file.write(data))


def fill(folder, data):
    put(folder, PART, data)
    put(folder, METADATA, b"metadata")
    return Contents([PartFile(PART, len(data), 0, digest_of(data))], digest_of(b"metadata"), {})


def add(checkpoints, data, score=None):
    number = checkpoints.highest_number() + 1
    folder = checkpoints.begin(number)
    checkpoints.complete(number, folder, fill(folder, data), score)
    return folder


def save(place, *states, **options):
    with opened(place, **options) as checkpoints:
        return [add(checkpoints, state) for state in states]


def data_of(checkpoint):
    return checkpoint and checkpoint.folder.read(PART, lambda file: file.read())


def load(place, **options):
    with opened(place, **options) as checkpoints:
        return data_of(checkpoints.load())


def numbers(place):
    names = folder.Folder.at(place).names()
    return sorted(int(name[7:-5]) for name in names if name.endswith(".ckpt"))
