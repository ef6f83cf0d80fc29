"""Files under a path, which may be the mount of a bucket.

Such a mount may be unable to rename, overwrite, append to or sync anything.
"""

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple, TypeVar

T = TypeVar("T")

_UNSUPPORTED = {errno.ENOSYS, errno.ENOTSUP, errno.EINVAL}
_PASSING = {errno.EAGAIN, errno.ECONNRESET, errno.EIO, errno.ESTALE, errno.ETIMEDOUT}


class FileFacts(NamedTuple):
    is_folder: bool
    size: int
    time: float


class Disk:
    def is_passing(self, error: OSError) -> bool:
        return error.errno in _PASSING

    def write(self, path: str, fill: Callable[[BinaryIO], T]) -> T:
        with _new_file(path) as file:
            result = fill(file)
            file.flush()
            _sync(file.fileno())
        return result

    def note(self, path: str, data: bytes) -> None:
        with contextlib.suppress(FileExistsError), _new_file(path) as file:
            file.write(data)

    def read(self, path: str, use: Callable[[BinaryIO], T]) -> T:
        with open(path, "rb") as file:
            return use(file)

    def facts(self, path: str) -> FileFacts:
        status = os.stat(path)
        return FileFacts(stat.S_ISDIR(status.st_mode), status.st_size, status.st_mtime)

    def names(self, path: str) -> list[str]:
        return os.listdir(path)

    def entries(self, path: str) -> dict[str, FileFacts]:
        found = {}
        for name in os.listdir(path):
            with contextlib.suppress(FileNotFoundError):
                found[name] = self.facts(os.path.join(path, name))
        return found

    def make(self, path: str) -> None:
        os.makedirs(path, exist_ok=True)

    def sync(self, path: str) -> None:
        try:
            descriptor = os.open(path, os.O_RDONLY)
        except PermissionError:  # Windows opens no directory.
            return
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)

    def remove(self, path: str) -> None:
        os.unlink(path)

    def remove_all(self, path: str, first: str) -> None:
        if os.path.islink(path) or not os.path.isdir(path):
            os.unlink(path)  # What a link points to belongs to someone else.
            return
        with contextlib.suppress(FileNotFoundError):
            os.unlink(os.path.join(path, first))
        try:
            shutil.rmtree(path)
        except OSError:
            # A mount's directory goes by itself with its last file, and may refuse `rmdir`.
            if os.listdir(path):
                raise


@contextlib.contextmanager
def _new_file(path: str) -> Iterator[BinaryIO]:
    """A file that can't be filled is removed. Even an empty lease would hold the next run up."""
    file = _create(path)
    try:
        with file:
            yield file
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(path)
        raise


def _create(path: str) -> BinaryIO:
    try:
        return open(path, "xb")
    except FileNotFoundError:
        # On a bucket's mount, other machines don't see a directory until it has a file.
        with contextlib.suppress(FileExistsError):
            os.mkdir(os.path.dirname(path))
        return open(path, "xb")


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
