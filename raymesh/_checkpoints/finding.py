"""Which checkpoints a directory has. Nothing here writes.

A directory without an index may be an unfinished checkpoint, a half-removed one, or a damaged one.
The first has an empty file `commit-<number>.partial` beside it, which is made before the directory
and removed after the index is written. The second is named by the index of a newer checkpoint.
"""

import re
from collections.abc import Callable, Collection, Iterator
from os import PathLike

from raymesh._checkpoints.folder import Folder
from raymesh._checkpoints.index import (
    INDEX,
    Checkpoint,
    DamagedCheckpoint,
    NoIndex,
    looks_like_one_checkpoint,
    read_checkpoint,
)
from raymesh._log import Log
from raymesh.errors import ConfigError

_MOST_LISTINGS = 5


def checkpoint_name(number: int) -> str:
    return f"commit-{number:012d}.ckpt"


def partial_name(number: int) -> str:
    return f"commit-{number:012d}.partial"


class Inventory:
    """The names that a directory had at one time."""

    def __init__(self, directory: Folder, names: Collection[str]) -> None:
        self.directory = directory
        self.names = names
        self.checkpoints = _numbered(names, "ckpt")
        """Maps the number of each, in whatever state, to its name."""
        self.partials = _numbered(names, "partial")
        self.highest = max([0, *self.checkpoints, *self.partials])

    def renamed(self) -> list[str]:
        counted = set(self.checkpoints.values())
        return sorted(name for name in self.names if name.endswith(".ckpt") and name not in counted)

    def read(
        self,
        on_damage: Callable[[Folder, str], None],
        *,
        skip: Collection[Folder] = (),
        skim: bool = False,
    ) -> Iterator[Checkpoint]:
        """Yields the intact checkpoints, newest first."""
        not_meant_to_be_whole = set(self.partials)
        for number, name in sorted(self.checkpoints.items(), reverse=True):
            place = self.directory / name
            if place in skip:
                continue
            try:
                checkpoint = read_checkpoint(place, number, skim=skim)
            except DamagedCheckpoint as damage:
                if not (isinstance(damage, NoIndex) and number in not_meant_to_be_whole):
                    on_damage(place, str(damage))
            else:
                not_meant_to_be_whole.update(checkpoint.replaces)
                yield checkpoint


def warn_of_damage(log: Log, place: Folder, why: str) -> None:
    log.warning("skipping a damaged checkpoint", path=str(place), why=why)


def find_checkpoints(path: str | PathLike[str] | Folder, log: Log) -> Iterator[Checkpoint]:
    """Yields the one checkpoint that `path` is, or those of a directory with the newest first.

    It yields at least one, or raises `ConfigError`.
    """
    place = Folder.at(path)
    try:
        names = place.names() if place.facts().is_folder else None
        if names is None or _is_one_checkpoint(place, names):
            yield _read_one(place)
        else:
            yield from _read_all(Inventory(place, names), log)
    except (FileNotFoundError, NotADirectoryError):
        raise ConfigError(f"there is no checkpoint at {place}, which doesn't exist") from None
    except OSError as error:
        raise ConfigError(f"{place} can't be read: {error}") from None


def _numbered(names: Collection[str], ending: str) -> dict[int, str]:
    pattern = re.compile(rf"commit-([0-9]+)\.{ending}")
    return {int(match[1]): match[0] for match in map(pattern.fullmatch, sorted(names)) if match}


def _is_one_checkpoint(place: Folder, names: Collection[str]) -> bool:
    if _numbered(names, "ckpt"):
        return False
    return INDEX in names or looks_like_one_checkpoint(names) or place.name.endswith(".ckpt")


def _read_one(place: Folder) -> Checkpoint:
    number = next(iter(_numbered([place.name], "ckpt")), None)
    try:
        return read_checkpoint(place, number)
    except DamagedCheckpoint as damage:
        state = "incomplete or damaged" if isinstance(damage, NoIndex) else "damaged"
        raise ConfigError(f"{place} is {state}, or is no checkpoint of raymesh: {damage}") from None


def _read_all(inventory: Inventory, log: Log) -> Iterator[Checkpoint]:
    directory = inventory.directory
    damaged = []

    def on_damage(place: Folder, why: str) -> None:
        if place.name in directory.names():
            damaged.append(place)
            warn_of_damage(log, place, why)

    for _ in range(_MOST_LISTINGS):
        found = False
        for checkpoint in inventory.read(on_damage):
            found = True
            yield checkpoint
        if found:
            return
        # A run that is writing may have replaced every checkpoint since the listing.
        earlier = inventory
        inventory = Inventory(directory, directory.names())
        if (inventory.checkpoints, inventory.partials) == (earlier.checkpoints, earlier.partials):
            break
    if damaged:
        raise ConfigError(f"every checkpoint in {directory} is damaged")
    problem = f"there is no checkpoint in {directory}: it has no complete commit-<number>.ckpt"
    if renamed := inventory.renamed():
        problem += f". To use one under another name, such as {renamed[0]}, give its own path"
    raise ConfigError(problem)
