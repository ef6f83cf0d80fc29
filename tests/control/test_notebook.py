"""The notes that a coordinator leaves for its next life, and when there is none."""

import errno
import os
import random
import socket

import pytest

from raymesh import RaymeshError
from raymesh._control import lives, notebook
from raymesh._control.notebook import Notebook


def reopened(path):
    book = Notebook(path, pytest.fail)
    book._file.close()
    return {name: table for name, table in book.tables.items() if table}


def test_a_write_that_is_cut_short_anywhere_counts_as_not_made(tmp_path):
    book = Notebook(path := tmp_path / "notes", pytest.fail)
    book.write({("a", 1): "kept", ("a", 2): "erased"})
    book.write({("a", 2): None})
    before = path.stat().st_size
    book.write({("a", 1): "changed", ("b", ("x", 1)): [1.5] * 20})
    whole = path.read_bytes()
    book.discard()
    for size in range(before, len(whole)):
        path.write_bytes(whole[:size])
        book = Notebook(path, pytest.fail)
        book.write({("c", 0): True})
        assert reopened(path) == {"a": {1: "kept"}, "c": {0: True}}
        book.discard()
    assert not list(tmp_path.iterdir())


def test_the_file_grows_only_with_what_it_holds(tmp_path, monkeypatch):
    monkeypatch.setattr(notebook, "_SLACK", 1000)
    book, chance, expected = Notebook(path := tmp_path / "n", pytest.fail), random.Random(0), {}
    for number in range(2000):
        expected[name := chance.randrange(10)] = number
        book.write({("table", name): number})
        assert path.stat().st_size < 2000
    assert reopened(path) == {"table": expected}
    book.discard()


def test_after_a_failed_write_no_notes_are_left_to_mislead(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left")

    failures = []
    book = Notebook(path := tmp_path / "notes", failures.append)
    book.write({("a", 1): 1})
    monkeypatch.setattr(notebook, "_append", full)
    for _ in range(2):
        book.write({("a", 2): 2})
    assert len(failures) == 1 and not path.exists()


def test_another_users_file_is_not_unpickled(tmp_path, monkeypatch):
    book = Notebook(path := tmp_path / "notes", pytest.fail)
    book.write({("a", 1): 1})
    monkeypatch.setattr(os, "geteuid", lambda: path.stat().st_uid + 1)
    failures = []
    assert not Notebook(path, failures.append).tables and "another user" in str(*failures)
    book.discard()


def listen(life):
    return socket.create_server((life.host, life.port))


def test_each_life_has_the_same_port_until_too_many_were_short():
    first, listener = lives.begin_life(None, "127.0.0.1", listen)
    life = first
    for number in range(1, 5):
        listener.close()
        life, listener = lives.begin_life(life, "127.0.0.1", listen)
        assert (life.number, life.id, life.port) == (number, first.id, first.port)
    listener.close()
    with pytest.raises(RaymeshError, match="died 5 times in a row"):
        lives.begin_life(life, "127.0.0.1", listen)


def test_it_gives_up_without_its_address(monkeypatch):
    monkeypatch.setattr(lives, "_BINDING_PAUSE", 0)
    life, listener = lives.begin_life(None, "127.0.0.1", listen)
    with listener, pytest.raises(RaymeshError, match=f"another process has its port, {life.port}"):
        lives.begin_life(life, "127.0.0.1", listen)
    with pytest.raises(RaymeshError, match="the head has moved"):
        lives.begin_life(life, "127.0.0.2", listen)
