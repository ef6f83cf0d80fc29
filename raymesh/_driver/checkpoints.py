"""A run's commits on disk.

Each commit is a file `commit-<number>.ckpt`. Its first line is a JSON object with `format`, `size`
and `crc32`, and the rest is the pickled state that those two describe. Format 1 has torch's own
pickling in it, and format 2 the tensors' bare bytes: see `transport/_values/stored_state.py`.
"""

import contextlib
import fcntl
import json
import os
import re
import threading
import zlib
from pathlib import Path

from raymesh._fork import keep_from_children
from raymesh._log import Log
from raymesh.errors import ConfigError

FORMAT = 2
_KEPT = 2


class Checkpoints:
    """The one writer of a directory. The lock ends with its process."""

    def __init__(self, directory: str | os.PathLike[str], log: Log) -> None:
        if "://" in os.fspath(directory):
            raise ConfigError(f"checkpoint_dir must be a path on the driver, not {directory!r}")
        self._directory = Path(directory).expanduser().absolute()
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
        self._number = max(self._files(), default=0)
        self._damaged: set[Path] = set()

    def load(self) -> bytes | None:
        """The newest intact state, or `None` if there has been no commit."""
        for _, path in sorted(self._files().items(), reverse=True):
            try:
                return _read(path)
            except _DamageError as damage:
                self._damaged.add(path)
                self._log.warning("skipping a damaged checkpoint", path=str(path), why=str(damage))
        if self._damaged:
            raise ConfigError(
                f"every checkpoint in {self._directory} is damaged. "
                "Restore one, or remove them to start from the beginning."
            )
        return None

    def save(self, state: bytes) -> None:
        with self._writing:
            if not self._lock.closed:
                self._write(state)

    def close(self) -> None:
        """Let the next writer in, once a write under way has ended."""
        with self._writing:
            if not self._lock.closed:
                with contextlib.suppress(OSError):  # A child of a native fork may have it too.
                    fcntl.flock(self._lock, fcntl.LOCK_UN)
            self._lock.close()

    def _write(self, state: bytes) -> None:
        self._number += 1
        header = {"format": FORMAT, "size": len(state), "crc32": zlib.crc32(state)}
        partial = self._directory / "commit.partial"
        try:
            with partial.open("wb") as file:
                file.write(json.dumps(header).encode() + b"\n")
                file.write(state)
                file.flush()
                os.fsync(file.fileno())
            partial.rename(self._directory / f"commit-{self._number:012d}.ckpt")
            directory = os.open(self._directory, os.O_RDONLY)
            try:
                os.fsync(directory)
            finally:
                os.close(directory)
            intact = [
                path for _, path in sorted(self._files().items()) if path not in self._damaged
            ]
            for path in intact[:-_KEPT]:
                path.unlink()
        except OSError as error:
            # The driver still has the commit, and the last file is whole: no reason to stop.
            with contextlib.suppress(OSError):
                partial.unlink()
            self._log.warning(
                "a checkpoint wasn't written", directory=str(self._directory), error=str(error)
            )

    def _files(self) -> dict[int, Path]:
        names = (re.fullmatch(r"commit-(\d+)\.ckpt", name) for name in os.listdir(self._directory))
        return {int(name[1]): self._directory / name[0] for name in names if name}


class _DamageError(Exception):
    pass


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            header = json.loads(file.readline(4096))
            state = file.read()
        newer = header["format"] > FORMAT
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
