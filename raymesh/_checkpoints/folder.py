"""A place for files, on a disk or in a bucket, that any process can be handed."""

import contextlib
import dataclasses
import os
import posixpath
import random
import re
import time
from collections.abc import Callable
from typing import BinaryIO, TypeVar
from urllib.parse import unquote

from raymesh._checkpoints.bucket import Bucket, bucket_at
from raymesh._checkpoints.disk import Disk, FileFacts
from raymesh._log import Log
from raymesh._uris import is_uri, shown, split_uri
from raymesh.errors import ConfigError

T = TypeVar("T")

_PAUSES = (0.2, 1.0, 4.0)
"""The most seconds before each further attempt."""
_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*")
_DISK = Disk()


@dataclasses.dataclass(frozen=True, repr=False)
class Folder:
    """Its methods block. They retry passing errors, and raise `OSError` for the others."""

    path: str
    """An absolute path, or what follows the origin and its slash."""
    origin: str = ""
    """A URI up to its path. Like the query, it may hold credentials."""
    query: str = ""

    @staticmethod
    def at(location: "str | os.PathLike[str] | Folder") -> "Folder":
        if isinstance(location, Folder):
            return location
        text = os.fspath(location) if isinstance(location, str | os.PathLike) else None
        if not isinstance(text, str) or not text or "\0" in text:
            kind = repr(text) if text == "" else f"this {type(location).__name__}"
            raise ConfigError(f"{kind} is no path or URI")
        if not is_uri(text):
            return Folder(os.path.abspath(os.path.expanduser(text)))
        origin, path, query = split_uri(text)
        scheme, _, host = origin.partition("://")
        if not _SCHEME.fullmatch(scheme) or "?" in path:
            raise ConfigError(f"{shown(text)} must have the form scheme://bucket/path")
        if scheme.lower() == "file":
            if host not in ("", "localhost") or query:
                raise ConfigError(f"{shown(text)} must have the form file:///absolute/path")
            return Folder(os.path.abspath(unquote(path) or "/"))
        path = posixpath.normpath(f"/{unquote(path)}").strip("/")
        folder = Folder(path, f"{scheme.lower()}://{host}", query)
        bucket_at(folder.origin, query)  # This checks that pyarrow is there.
        return folder

    def __truediv__(self, name: str) -> "Folder":
        return dataclasses.replace(self, path=self._path_of(name))

    def __str__(self) -> str:
        if self.is_local:
            return self.path
        return re.sub(r"(?s)://.*@", "://***@", self.origin) + f"/{self.path}"

    def __repr__(self) -> str:
        return f"Folder({str(self)!r})"

    @property
    def is_local(self) -> bool:
        return not self.origin

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def parent(self) -> "Folder":
        return dataclasses.replace(self, path=os.path.dirname(self.path))

    def write(self, name: str, fill: Callable[[BinaryIO], T]) -> T:
        """Makes a new file, whose contents are durable on return.

        `fill` writes from start to end, and is called again after a passing error.
        """
        return self._retry(lambda: self._store.write(self._path_of(name), fill))

    def read(self, name: str, use: Callable[[BinaryIO], T]) -> T:
        """`use` gets a seekable file, and is called again after a passing error."""
        return self._retry(lambda: self._store.read(self._path_of(name), use))

    def note(self, name: str, data: bytes = b"") -> None:
        """Makes a small file that others see at once, but that a power cut may take."""
        self._retry(lambda: self._store.note(self._path_of(name), data))

    def facts(self) -> FileFacts:
        return self._retry(lambda: self._store.facts(self.path))

    def names(self) -> list[str]:
        """A folder that doesn't exist has none."""
        with contextlib.suppress(FileNotFoundError):
            return self._retry(lambda: self._store.names(self.path))
        return []

    def entries(self) -> dict[str, FileFacts]:
        """A folder that doesn't exist has none."""
        with contextlib.suppress(FileNotFoundError):
            return self._retry(lambda: self._store.entries(self.path))
        return {}

    def make(self) -> None:
        self._retry(lambda: self._store.make(self.path))

    def sync(self) -> None:
        """Makes the names in this folder durable."""
        self._retry(lambda: self._store.sync(self.path))

    def remove(self, name: str) -> bool:
        """Returns whether the file was there."""
        try:
            self._retry(lambda: self._store.remove(self._path_of(name)))
        except FileNotFoundError:
            return False
        return True

    def remove_all(self, *, first: str) -> None:
        """Removes this file or folder. Of a folder's files, `first` goes before any other."""
        with contextlib.suppress(FileNotFoundError):
            self._retry(lambda: self._store.remove_all(self.path, first))

    @property
    def _store(self) -> Disk | Bucket:
        return _DISK if self.is_local else bucket_at(self.origin, self.query)

    def _path_of(self, name: str) -> str:
        return os.path.join(self.path, name) if self.is_local else posixpath.join(self.path, name)

    def _retry(self, attempt: Callable[[], T]) -> T:
        for pause in _PAUSES:
            try:
                return attempt()
            except OSError as error:
                if not self._store.is_passing(error):
                    raise
                Log().warning("trying the storage again", folder=str(self), error=str(error))
            time.sleep(pause * random.SystemRandom().uniform(0.5, 1))
        return attempt()
