"""Files behind one of Arrow's file systems. Every error of Arrow's loses its credentials here."""

import atexit
import contextlib
import errno
import functools
import io
import os
import re
import threading
from collections.abc import Callable
from typing import Any, BinaryIO, TypeVar, cast

from raymesh import _fork
from raymesh._checkpoints.disk import FileFacts
from raymesh._redaction import without_secrets_of
from raymesh.errors import ConfigError

T = TypeVar("T")

_DENIED = re.compile(
    r"ACCESS_DENIED|INVALID_ACCESS_KEY_ID|SIGNATURE_DOES_NOT_MATCH|PERMISSION_DENIED"
    r"|UNAUTHENTICATED|HTTP status 40[13]"
)
_MISSING = re.compile(r"NO_SUCH_BUCKET|NO_SUCH_KEY|RESOURCE_NOT_FOUND")
_DEFAULT_OPTIONS = {
    "s3": "allow_delayed_open=true",  # A small file then takes one request instead of three.
    "gs": "retry_limit_seconds=15",  # Google's client would try silently for 15 minutes.
    "gcs": "retry_limit_seconds=15",
}
_READ_AHEAD = 1 << 20
_MOST_UNSENT = 256 << 20
"""Arrow copies what it is given and uploads it in the background, with no limit of its own."""

_buckets: dict[tuple[int, str, str], "Bucket"] = {}
"""A forked child makes its own. Dropping its parent's would close their shared connections."""
_exit_handlers: set[Callable[[], None]] = set()


def bucket_at(origin: str, query: str) -> "Bucket":
    """`origin` is a URI up to its path."""
    key = (_fork.depth, origin, query)
    if key not in _buckets:
        _buckets.setdefault(key, Bucket(origin, query))
    return _buckets[key]


@atexit.register
def _shut_s3_down() -> None:
    """Stands in for Arrow's exit handler, which may run before that of a mesh.

    A mesh that closes at exit still writes its last commit. This handler is older than any mesh's,
    so it runs after them.
    """
    for shut_down in _exit_handlers:
        shut_down()


class Bucket:
    def __init__(self, origin: str, query: str) -> None:
        self._scheme = origin.partition(":")[0]
        try:
            import pyarrow.fs
        except ImportError:
            raise ConfigError(
                f"a {self._scheme}:// URI needs pyarrow. Install raymesh[buckets] on every node."
            ) from None
        if shut_down := vars(pyarrow.fs).get("ensure_s3_finalized"):
            atexit.unregister(shut_down)
            _exit_handlers.add(shut_down)
        self._arrow = pyarrow
        self._uri = f"{origin}/root{query}"
        self._opening = threading.Lock()
        self._opened: tuple[Any, str] | None = None

    def is_passing(self, error: OSError) -> bool:
        return isinstance(error, _BucketError)

    def write(self, path: str, fill: Callable[[BinaryIO], T]) -> T:
        stream = self._ask("open_output_stream", path, compression=None)
        upload = _UploadFile(stream, self._call)
        try:
            result = upload.lend(fill, upload)
            self._call(stream.close)
        except BaseException:
            # Python can't abort Arrow's upload, and dropping the stream would complete it later.
            with contextlib.suppress(OSError):
                self._call(stream.close)
                self.remove(path)
            raise
        return result

    def note(self, path: str, data: bytes) -> None:
        self.write(path, lambda file: file.write(data))

    def read(self, path: str, use: Callable[[BinaryIO], T]) -> T:
        with self._ask("open_input_file", path) as stream:
            download = _DownloadFile(stream, self._call)
            return download.lend(use, io.BufferedReader(download, _READ_AHEAD))

    def facts(self, path: str) -> FileFacts:
        info = self._ask("get_file_info", path)
        if info.type == self._arrow.fs.FileType.NotFound:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), info.path)
        return _facts_of(info)

    def names(self, path: str) -> list[str]:
        return list(self.entries(path))

    def entries(self, path: str) -> dict[str, FileFacts]:
        filesystem, root = self._open()
        selector = self._arrow.fs.FileSelector((root + path).rstrip("/"))
        infos = self._call(filesystem.get_file_info, selector)
        return {info.base_name: _facts_of(info) for info in infos}

    def make(self, path: str) -> None:
        if self._scheme not in _DEFAULT_OPTIONS:  # An object store needs no directories.
            self._ask("create_dir", path)

    def sync(self, path: str) -> None:
        """An object is durable once it is visible."""

    def remove(self, path: str) -> None:
        self._ask("delete_file", path)

    def remove_all(self, path: str, first: str) -> None:
        try:
            self.remove(f"{path}/{first}")
        except FileNotFoundError:
            if not self.facts(path).is_folder:
                self.remove(path)
                return
        self._ask("delete_dir", path)

    def _ask(self, method: str, path: str, **options: Any) -> Any:
        filesystem, root = self._open()
        return self._call(getattr(filesystem, method), (root + path).rstrip("/"), **options)

    def _open(self) -> tuple[Any, str]:
        """The file system, and what it wants in front of a path."""
        with self._opening:
            if self._opened is None:
                filesystem, path = self._call(self._from_uri)
                self._opened = (filesystem, path.removesuffix("root"))
            return self._opened

    def _from_uri(self) -> Any:
        from_uri = self._arrow.fs.FileSystem.from_uri
        option = _DEFAULT_OPTIONS.get(self._scheme)
        if option and option.partition("=")[0] not in self._uri:
            with contextlib.suppress(self._arrow.ArrowInvalid):  # An older Arrow lacks it.
                return from_uri(self._uri + ("&" if "?" in self._uri else "?") + option)
        return from_uri(self._uri)

    def _call(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        try:
            return function(*arguments, **options)
        except (OSError, ValueError, ImportError, self._arrow.ArrowException) as error:
            cleaned = _as_os_error(error, without_secrets_of(self._uri, str(error)))
        raise cleaned  # Outside the handler, so that Arrow's error isn't its context.


class _BucketError(OSError):
    """An error that may pass."""


def _as_os_error(error: Exception, text: str) -> OSError:
    if isinstance(error, PermissionError) or _DENIED.search(text):
        return PermissionError(text)
    if isinstance(error, FileNotFoundError) or _MISSING.search(text):
        return FileNotFoundError(text)
    return _BucketError(text) if isinstance(error, OSError) else OSError(text)


def _facts_of(info: Any) -> FileFacts:
    return FileFacts(not info.is_file, info.size or 0, (info.mtime_ns or 0) / 1e9)


class _ArrowFile(io.RawIOBase):
    """Arrow's stream as a file that remembers its error, which torch would hide under its own."""

    def __init__(self, stream: Any, call: Callable[..., Any]) -> None:
        self._stream = stream
        self._call = call
        self._position = 0
        self._error: OSError | None = None

    def lend(self, function: Callable[[BinaryIO], T], file: io.IOBase) -> T:
        try:
            result = function(cast(BinaryIO, file))
        except Exception:
            if self._error is None:
                raise
        if self._error is not None:
            raise self._error
        return result

    def tell(self) -> int:
        return self._position

    def _do(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return self._call(function, *arguments)
        except OSError as error:
            self._error = error
            raise


class _UploadFile(_ArrowFile):
    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        view = memoryview(data)
        rest = view.cast("B") if view.nbytes else memoryview(b"")
        while rest:
            step = rest[: _MOST_UNSENT - self._position % _MOST_UNSENT]
            self._do(self._stream.write, step)
            self._position += len(step)
            rest = rest[len(step) :]
            if self._position % _MOST_UNSENT == 0:
                self._do(self._stream.flush)
        return view.nbytes


class _DownloadFile(_ArrowFile):
    @functools.cached_property
    def _size(self) -> int:
        return int(self._do(self._stream.size))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        self._do(self._stream.seek, self._position)
        count: int = self._do(self._stream.readinto, buffer)
        self._position += count
        return count

    def readall(self) -> bytes:
        if self._position >= self._size:
            return b""
        data: bytes = self._do(self._stream.read_at, self._size - self._position, self._position)
        self._position += len(data)
        return data
