"""`raymesh.load`, and any other read of a checkpoint by a process on its own."""

import bisect
import contextlib
import itertools
import os
from collections.abc import Callable
from typing import Any

import cloudpickle

from raymesh._checkpoints.finding import find_checkpoints, warn_of_damage
from raymesh._checkpoints.folder import Folder
from raymesh._checkpoints.index import Contents
from raymesh._commits.part_files import DamagedPart, StoredPart, read_index, read_items
from raymesh._commits.parts import describe_part
from raymesh._commits.pickled_state import load_state
from raymesh._commits.rank_view import RankView
from raymesh._commits.restoring import CommitReader, check_partial
from raymesh._log import Log
from raymesh._memory.segments import Segment
from raymesh._memory.threads import copying_threads
from raymesh._publishing.neighbours import Opened
from raymesh._values.capture import fill_snapshot, plan_snapshot
from raymesh._values.packed import PackedValue
from raymesh._values.plan import PrivatePlan
from raymesh._values.split import splitter
from raymesh._values.tiles import byte_range
from raymesh.errors import ConfigError


def load(path: str | os.PathLike[str], *, into: Any = None, partial: bool = False) -> Any:
    """The state in a checkpoint, or in the newest of a directory, as a group of one restores it.

    It needs no Ray. `into` and `partial` are as for `restore`.
    """
    check_partial(into, partial)
    log = Log()
    split = splitter(cloudpickle.Pickler, numbered=True, compact=True)
    for checkpoint in find_checkpoints(path, log):
        try:
            if isinstance(checkpoint.contents, bytes):
                return restore_pickled(checkpoint.contents, into, partial, split)
            return _load_files(checkpoint.folder, checkpoint.contents, into, partial, split)
        except DamagedPart as error:
            damage = f"{checkpoint.folder} is damaged: {error}"
            warn_of_damage(log, checkpoint.folder, str(error))
        except (ConfigError, OSError) as error:
            raise ConfigError(f"can't load {checkpoint.folder}: {error}") from error.__cause__
    raise ConfigError(damage)


def restore_pickled(
    stored: bytes, into: Any, partial: bool, split: Callable[..., PackedValue]
) -> Any:
    """For formats 1 and 2. To fill `into`, the state is read as a commit of one part."""
    state = load_state(stored)
    if into is None:
        return state
    packed = split(state)
    part, described = describe_part(packed)
    segment = Segment(part.size, is_shared=False)
    fill_snapshot(segment, packed, plan_snapshot(packed, described.layout), 1)
    del state, packed
    view = RankView([part._replace(ranks=(0,))], rank=0, size=1)
    return CommitReader(view, _OnePart(segment), split).restore(into, partial)


def _load_files(
    folder: Folder, contents: Contents, into: Any, partial: bool, split: Callable[..., PackedValue]
) -> Any:
    stored = [read_index(folder, file) for file in contents.files]
    view = RankView([each.part for each in stored], rank=0, size=1)
    reader = CommitReader(view, _PartFiles(stored), split, threads=copying_threads())
    return reader.restore(into, partial)


class _OnePart:
    near = frozenset({0})

    def __init__(self, segment: Segment) -> None:
        self._segment = segment

    def open(self, plan: PrivatePlan, until: contextlib.ExitStack) -> dict[int, Opened]:
        return {0: Opened(self._segment, self._segment.start)}


class _PartFiles:
    """Only the items that a plan takes from are read, and only they take any memory."""

    def __init__(self, stored: list[StoredPart]) -> None:
        self.near = frozenset(range(len(stored)))
        self._stored = stored

    def open(self, plan: PrivatePlan, until: contextlib.ExitStack) -> dict[int, Opened]:
        opened = {}
        for number, taken in plan.read.taken.items():
            stored = self._stored[number]
            ranges = sorted(byte_range([tile]) for tile in taken)
            starts = [start for start, _ in ranges]
            reaches = list(itertools.accumulate((stop for _, stop in ranges), max))
            wanted = []
            for item in stored.items:
                if item.tile is not None:
                    start, stop = byte_range([item.tile])
                    earlier = bisect.bisect_left(starts, stop)
                    if earlier and reaches[earlier - 1] > start:
                        wanted.append(item)
            segment = Segment(stored.part.size, is_shared=False)
            read_items(stored, wanted, segment)
            opened[number] = Opened(segment, segment.start)
        return opened
