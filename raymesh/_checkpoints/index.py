"""One checkpoint: its formats, and how it is checked.

Formats 1 and 2 are a file. Its first line is a JSON object with `format`, `size` and `crc32`, and
the rest is the pickled state that those two describe: see `_commits/pickled_state.py`.

Formats 3 and 4 are a directory. Its file `index` has the same first line, and then JSON that lists
the other files: see `_commits/part_files.py`.
"""

import errno
import json
import os
import zlib
from collections.abc import Collection
from typing import Any, BinaryIO, NamedTuple

from raymesh._checkpoints.folder import Folder
from raymesh._values.documents import digest_of
from raymesh.errors import ConfigError

FORMAT = 4
METADATA = ".metadata"
INDEX = "index"
_FILE_FORMATS = (1, 2)
_FOLDER_FORMATS = (3, 4)


class PartFile(NamedTuple):
    """Enough to find a file's index, and to trust it."""

    name: str
    size: int
    index_offset: int
    index_digest: str
    has_nans: bool = False


class Contents(NamedTuple):
    files: list[PartFile]
    """In a checkpoint that was found, their sizes are right. Whoever reads one checks the rest."""
    metadata: str
    """The digest of the file `METADATA`."""
    about: dict[str, Any]
    """JSON for whoever reads the files."""

    @property
    def has_nans(self) -> bool:
        return any(file.has_nans for file in self.files)


class Checkpoint(NamedTuple):
    number: int
    time: float
    folder: Folder
    """Its own path, which is a file's in formats 1 and 2."""
    format: int
    contents: bytes | Contents
    score: float | None = None
    replaces: tuple[int, ...] = ()
    """The checkpoints that its writer went on to remove."""


class DamagedCheckpoint(Exception):
    pass


class NoIndex(DamagedCheckpoint):
    """The checkpoint is also like this before it is complete, and while it is being removed."""


def looks_like_one_checkpoint(names: Collection[str]) -> bool:
    has_parts = any(name.endswith(".distcp") for name in names)
    return (INDEX in names) + (METADATA in names) + has_parts >= 2


def write_index(
    folder: Folder, number: int, contents: Contents, score: float | None, replaces: list[int]
) -> None:
    index = {
        "files": [file._asdict() for file in contents.files],
        "metadata": contents.metadata,
        "about": contents.about,
        "score": score,
        "number": number,
        "replaces": replaces,
    }
    body = json.dumps(index).encode()
    header = {"format": FORMAT, "size": len(body), "crc32": zlib.crc32(body)}
    folder.write(INDEX, lambda file: file.write(json.dumps(header).encode() + b"\n" + body))


def wrong_file(files: list[PartFile], sizes: dict[str, int]) -> str | None:
    for file in files:
        if file.name not in sizes:
            return f"{file.name} is missing"
        if sizes[file.name] != file.size:
            return f"the size of {file.name} is wrong"
    return None if METADATA in sizes else f"{METADATA} is missing"


def read_checkpoint(place: Folder, number: int | None, *, skim: bool = False) -> Checkpoint:
    """With `skim`, a checkpoint that is a file has only its size checked, and no contents."""
    try:
        facts = place.facts()
        if facts.is_folder:
            return _read_folder(place, number)
        version, state = place.parent.read(
            place.name, lambda file: _unwrap(file, place, _FILE_FORMATS, skim=skim)
        )
        return Checkpoint(number or 1, facts.time, place, version, state)
    except OSError as error:
        lost = isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError)
        if lost or error.errno == errno.EIO:
            raise DamagedCheckpoint(str(error)) from None
        # Storage that is out of reach is no reason to go back to an older checkpoint.
        raise ConfigError(f"the checkpoint {place} can't be read: {error}") from None


def _read_folder(folder: Folder, number: int | None) -> Checkpoint:
    entries = folder.entries()
    if INDEX not in entries:
        raise NoIndex(f"it has no {INDEX}")
    try:
        version, body = folder.read(INDEX, lambda file: _unwrap(file, folder, _FOLDER_FORMATS))
        index = json.loads(body)
        files = [PartFile(**file) for file in index["files"]]
        contents = Contents(files, index["metadata"], index.get("about", {}))
    except ConfigError:  # It is a ValueError too, but a newer format is no damage.
        raise
    except (DamagedCheckpoint, FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise NoIndex(f"its {INDEX} can't be read: {error}") from None
    if problem := wrong_file(files, {name: facts.size for name, facts in entries.items()}):
        raise DamagedCheckpoint(problem)
    if digest_of(folder.read(METADATA, lambda file: file.read())) != contents.metadata:
        raise DamagedCheckpoint(f"the checksum of {METADATA} is wrong")
    return Checkpoint(
        number=index.get("number", 1) if number is None else number,
        time=entries[INDEX].time,
        folder=folder,
        format=version,
        contents=contents,
        score=index.get("score"),
        replaces=tuple(index.get("replaces", ())),
    )


def _unwrap(
    file: BinaryIO, place: Folder, formats: tuple[int, ...], *, skim: bool = False
) -> tuple[int, bytes]:
    """Returns the format, and what follows the first line."""
    line = file.readline(4096)
    try:
        header = json.loads(line)
        version = header["format"]
        is_newer = version > FORMAT
    except (ValueError, KeyError, TypeError, RecursionError):
        raise DamagedCheckpoint("its first line is no checkpoint's header") from None
    if is_newer:
        raise ConfigError(f"{place} has format {version}, which needs a newer raymesh")
    if version not in formats:
        raise DamagedCheckpoint(f"its header has format {version}, which is for another file")
    if file.seek(0, os.SEEK_END) - len(line) != header.get("size"):
        raise DamagedCheckpoint("its size is wrong")
    if skim:
        return version, b""
    file.seek(len(line))
    body = file.read()
    if zlib.crc32(body) != header.get("crc32"):
        raise DamagedCheckpoint("its checksum is wrong")
    return version, body
