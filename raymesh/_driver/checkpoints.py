"""A run's commits on disk.

An unsharded commit is a file `commit-<number>.ckpt`. Its first line is a JSON object with `format`,
`size` and `crc32`, and the rest is the pickled state that those two describe. Format 1 has torch's
own pickling in it, and format 2 the tensors' bare bytes: see `_values/stored_state.py`.

A sharded commit, format 3, is a directory of such a name. Its file `index` has the same first line,
and then JSON that lists the other files: see `_commits/part_files.py`.
"""

import contextlib
import functools
import json
import os
import re
import secrets
import shutil
import threading
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from raymesh._commits import orders
from raymesh._fork import keep_from_children
from raymesh._log import Log
from raymesh._values.documents import digest_of
from raymesh.errors import ConfigError

FORMAT, SHARDED_FORMAT = 2, 3
METADATA = ".metadata"
_INDEX = "index"
_KEPT = 2
_URI = re.compile(r"^(\w+::)*[a-zA-Z][\w+.-]*://?|\w*://")
"""`Path` turns `s3://bucket` into `s3:/bucket`."""


class ShardedCheckpoint(NamedTuple):
    path: Path
    files: list[orders.PartFile]
    """Their sizes are right. Whoever reads one checks the rest."""


class Checkpoint(NamedTuple):
    number: int
    time: float
    state: bytes | ShardedCheckpoint


class Checkpoints:
    """The one writer of a directory. The lock ends with its process."""

    def __init__(self, directory: str | os.PathLike[str], log: Log) -> None:
        import fcntl  # Windows lacks it, and can still import raymesh.

        if uri := _URI.search(os.fspath(directory)):  # The rest of a URI may hold a secret.
            raise ConfigError(
                f"checkpoint_dir must be a path on the driver, not a URI ({uri[0]}...). "
                "Mount the storage, and give its path."
            )
        self._directory = Path(directory).expanduser().absolute()
        if all(os.path.exists(self._directory / name) for name in (_INDEX, METADATA)):
            raise ConfigError(
                f"checkpoint_dir {self._directory} is one checkpoint. Give the directory that "
                "holds it, in which it is the newest commit-<number>.ckpt"
            )
        self._log = log
        self._writing = threading.Lock()
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            self._lock = (self._directory / "writer.lock").open("a")
        except OSError as error:
            raise ConfigError(f"checkpoint_dir {self._directory} can't be used: {error}") from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            self._lock.close()
            held = isinstance(error, BlockingIOError)
            problem = "another run is writing to it" if held else f"it can't be locked ({error})"
            raise ConfigError(
                f"checkpoint_dir {self._directory} can't be used: {problem}"
            ) from None
        keep_from_children(self._lock)
        self._damaged: set[Path] = set()
        self._own = self._directory / f"writing-{secrets.token_hex(8)}.partial"
        """Where members write. Since its name is new, one that sees it shares the directory."""
        for stale in self._directory.glob("writing-*.partial"):
            shutil.rmtree(stale, ignore_errors=True)
        with contextlib.suppress(OSError):  # Each write will say why.
            self._own.mkdir()

    @property
    def own_directory(self) -> str | None:
        return str(self._own) if self._own.exists() else None

    def highest_number(self) -> int:
        return max(self._files(), default=0)

    def load(self) -> Checkpoint | None:
        """The newest that isn't known to be damaged, or `None` if there has been no commit."""
        for number, path in sorted(self._files().items(), reverse=True):
            if path not in self._damaged:
                try:
                    state = _read_sharded(path) if path.is_dir() else _read(path, FORMAT)
                    return Checkpoint(number, path.stat().st_mtime, state)
                except _DamageError as damage:
                    self.reject(path, str(damage))
        if self._damaged:
            raise ConfigError(
                f"every checkpoint in {self._directory} is damaged. "
                "Restore one, or remove them to start from the beginning."
            )
        if others := sorted(path.name for path in self._directory.glob("*.ckpt")):
            self._log.warning(
                "starting from the beginning, since only commit-<number>.ckpt counts",
                directory=str(self._directory),
                ignored=others[:5],
            )
        return None

    def reject(self, path: Path, why: str) -> None:
        self._damaged.add(path)
        self._log.warning("skipping a damaged checkpoint", path=str(path), why=why)

    def save(self, number: int, chunks: Sequence[bytes | memoryview]) -> None:
        partial = self._directory / "commit.partial"
        with self._writing:
            try:
                if not self._lock.closed:
                    _write(partial, FORMAT, chunks)
                    self._add(partial, number)
            except OSError as error:
                with contextlib.suppress(OSError):
                    partial.unlink()
                self.warn_unwritten(error)

    def begin_sharded(self) -> Path:
        """A directory for the members to fill, and then for `save_sharded` or `abandon`."""
        partial = self._own / secrets.token_hex(8)
        with self._writing:
            if not self._lock.closed:
                self._own.mkdir(exist_ok=True)
                partial.mkdir()
        return partial

    def save_sharded(
        self, number: int, partial: Path, files: list[orders.PartFile], metadata: str
    ) -> None:
        """`metadata` is that file's digest."""
        index = {"files": [file._asdict() for file in files], "metadata": metadata}
        with self._writing:
            if not self._lock.closed:
                _write(partial / _INDEX, SHARDED_FORMAT, [json.dumps(index).encode()])
                _sync(partial)
                self._add(partial, number)

    def abandon(self, partial: Path) -> None:
        shutil.rmtree(partial, ignore_errors=True)

    def warn_unwritten(self, error: Exception) -> None:
        """The run still has the commit, and the last checkpoint is whole: no reason to stop."""
        self._log.warning(
            "a checkpoint wasn't written", directory=str(self._directory), error=str(error)
        )

    def close(self) -> None:
        """Let the next writer in, once a write under way has ended."""
        import fcntl

        with self._writing:
            if not self._lock.closed:
                self.abandon(self._own)
                with contextlib.suppress(OSError):  # A child of a native fork may have it too.
                    fcntl.flock(self._lock, fcntl.LOCK_UN)
            self._lock.close()

    def _add(self, partial: Path, number: int) -> None:
        partial.rename(self._directory / f"commit-{number:012d}.ckpt")
        _sync(self._directory)
        intact = [path for _, path in sorted(self._files().items()) if path not in self._damaged]
        for path in intact[:-_KEPT]:
            if path.is_dir():  # Moved first, so that no half of one is ever left under its name.
                self._own.mkdir(exist_ok=True)
                self.abandon(path.rename(self._own / path.name))
            else:
                path.unlink()

    def _files(self) -> dict[int, Path]:
        names = (re.fullmatch(r"commit-(\d+)\.ckpt", name) for name in os.listdir(self._directory))
        return {int(name[1]): self._directory / name[0] for name in names if name}


class _DamageError(Exception):
    pass


def _write(path: Path, version: int, chunks: Sequence[bytes | memoryview]) -> None:
    crc32 = functools.reduce(lambda crc, chunk: zlib.crc32(chunk, crc), chunks, 0)
    header = {"format": version, "size": sum(map(len, chunks)), "crc32": crc32}
    with path.open("wb") as file:
        file.write(json.dumps(header).encode() + b"\n")
        file.writelines(chunks)
        file.flush()
        os.fsync(file.fileno())


def _sync(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _read_sharded(path: Path) -> ShardedCheckpoint:
    index = json.loads(_read(path / _INDEX, SHARDED_FORMAT))
    files = [orders.PartFile(**file) for file in index["files"]]
    try:
        for file in files:
            if (path / file.name).stat().st_size != file.size:
                raise _DamageError(f"the size of {file.name} is wrong")
        if digest_of((path / METADATA).read_bytes()) != index["metadata"]:
            raise _DamageError(f"the checksum of {METADATA} is wrong")
    except PermissionError as error:
        raise ConfigError(f"the checkpoint {path} can't be read: {error}") from None
    except OSError as error:
        raise _DamageError(str(error)) from None
    return ShardedCheckpoint(path, files)


def _read(path: Path, newest_format: int) -> bytes:
    try:
        with path.open("rb") as file:
            header = json.loads(file.readline(4096))
            state = file.read()
        newer = header["format"] > newest_format
        intact = newer or (header["size"], header["crc32"]) == (len(state), zlib.crc32(state))
    except PermissionError as error:
        raise ConfigError(f"the checkpoint {path} can't be read: {error}") from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise _DamageError(f"its header can't be read ({error!r})") from None
    if newer:
        raise ConfigError(f"{path} has format {header['format']}, which needs a newer raymesh")
    if not intact:
        raise _DamageError("its size or checksum is wrong")
    return state
