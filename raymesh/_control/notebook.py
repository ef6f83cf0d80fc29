"""The file in which a coordinator keeps, for its next life, what nobody else could tell it.

It only has to outlast a process, so nothing is synced to the disk. Each write appends one pickle.
"""

import contextlib
import os
import pickle
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

_SLACK = 4 * 1024 * 1024
"""The file is written anew once it has grown to twice its size, and by this many bytes more."""


class Notebook:
    def __init__(self, path: Path, on_failure: Callable[[OSError], None]) -> None:
        """After a failure the file is gone, since a next life mustn't trust half of the notes."""
        self.tables: defaultdict[str, dict[Any, Any]] = defaultdict(dict)
        self._path = path
        self._on_failure = on_failure
        self._file: BinaryIO | None = None
        self._limit = self._size = 0
        try:
            self._file = _open_own(path)
            self._read(self._file)
        except OSError as error:
            self._fail(error)

    def write(self, changes: Mapping[tuple[str, Any], Any]) -> None:
        """Each change is by its table and its name. `None` erases a note."""
        if self._file is None:
            return
        self._apply(changes)
        try:
            self._size += _append(self._file, changes)
            if self._size > self._limit:
                self._rewrite(self._file)
        except OSError as error:
            self._fail(error)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            if self._file is not None:
                self._file.close()
        self._file = None
        for path in (self._path, self._path.with_suffix(".new")):
            with contextlib.suppress(OSError):
                path.unlink()

    def _apply(self, changes: Mapping[tuple[str, Any], Any]) -> None:
        for (table, name), value in changes.items():
            if value is None:
                self.tables[table].pop(name, None)
            else:
                self.tables[table][name] = value

    def _read(self, file: BinaryIO) -> None:
        """A last write that the death has cut short was never acted on."""
        file.seek(0)
        with contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                self._apply(pickle.load(file))
                self._size = file.tell()
        file.truncate(self._size)
        self._limit = self._size + _SLACK

    def _rewrite(self, old: BinaryIO) -> None:
        tables = self.tables.items()
        notes = {(table, name): value for table, each in tables for name, value in each.items()}
        fresh = self._path.with_suffix(".new")
        old.close()
        self._file = _open_own(fresh)
        self._file.truncate(0)
        self._size = _append(self._file, notes)
        self._limit = 2 * self._size + _SLACK
        fresh.replace(self._path)

    def _fail(self, error: OSError) -> None:
        self.discard()
        self._on_failure(error)


def _append(file: BinaryIO, changes: Mapping[tuple[str, Any], Any]) -> int:
    count = file.write(pickle.dumps(changes, pickle.HIGHEST_PROTOCOL))
    file.flush()
    return count


def _open_own(path: Path) -> BinaryIO:
    """Every user may write to Ray's folder, and the notes are pickles."""
    descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    if os.fstat(descriptor).st_uid != os.geteuid():
        os.close(descriptor)
        raise PermissionError(f"{path} belongs to another user")
    return os.fdopen(descriptor, "a+b")
