"""The one writer of a run's checkpoints."""

import errno
import math
import os
import re
import threading
from pathlib import Path
from typing import SupportsIndex

from raymesh._checkpoints import retention
from raymesh._checkpoints.finding import (
    Inventory,
    checkpoint_name,
    find_checkpoints,
    partial_name,
    warn_of_damage,
)
from raymesh._checkpoints.folder import Folder
from raymesh._checkpoints.index import (
    INDEX,
    Checkpoint,
    Contents,
    looks_like_one_checkpoint,
    write_index,
    wrong_file,
)
from raymesh._checkpoints.lock import WriterLock
from raymesh._checkpoints.marker import Marker
from raymesh._log import Log
from raymesh.errors import ConfigError

_LEFTOVER = re.compile(r"writer-[0-9a-f]+\.marker|writing-[0-9a-f]+\.partial|commit\.partial")
"""What a killed writer leaves. The last two are from the writers of formats 1 to 3."""


class Checkpoints:
    """Its methods block, and any thread may call them.

    `begin`, `complete` and `refresh_marker` raise `OSError` if the storage fails, which a later
    call may outlive. They raise `ConfigError` once another run has taken the directory over.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str] | None,
        log: Log,
        *,
        keep: int = 2,
        resume_from: str | os.PathLike[str] | None = None,
    ) -> None:
        if isinstance(keep, bool) or not isinstance(keep, SupportsIndex) or keep < 1:
            raise ConfigError(f"keep must be a whole number from 1 up, not {keep!r}")
        self._keep = int(keep)
        self._log = log
        self._directory = _folder_for("checkpoint_dir", directory)
        self._resume_from = _folder_for("resume_from", resume_from)
        if self._resume_from == self._directory:
            self._resume_from = None
        self._busy = threading.RLock()
        self._lock: WriterLock | None = None
        self._lapses = 0
        self._highest = 0
        self._inherited = 0
        """The highest number from earlier runs. A damaged checkpoint of theirs is left alone."""
        self._scores: dict[int, float | None] = {}
        """Has an entry for each intact checkpoint. It is replaced whole, for `best_score`."""
        self._with_nans: set[int] = set()
        self._damaged: set[Folder] = set()
        self._begun: dict[Folder, int] = {}
        self._abandoned: set[int] = set()
        """A member's late write may bring the folder of one of these back."""
        self._surplus: set[int] = set()
        """Those that are still to be removed."""
        self.marker: Marker | None = None
        try:
            if self._directory is not None:
                self._open(self._directory)
            self._check_resume_from()
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise ConfigError(
                    f"checkpoint_dir {self._directory} can't be used: {error}"
                ) from None
            raise

    @property
    def is_writable(self) -> bool:
        return self._directory is not None

    @property
    def best_score(self) -> float | None:
        scores = self._scores
        best = retention.best(scores)
        return None if best is None else scores[best]

    def highest_number(self) -> int:
        """New checkpoints take higher numbers. Damaged and unfinished ones have used up theirs."""
        return self._highest

    def load(self) -> Checkpoint | None:
        """The newest that isn't known to be damaged, or `None` if there has been no commit."""
        with self._busy:
            if self._directory is None:
                return self._load_resume_from()
            try:
                inventory = Inventory(self._directory, self._directory.names())
            except OSError as error:
                raise ConfigError(f"{self._directory} can't be read: {error}") from None
            for checkpoint in inventory.read(self._note_damage, skip=self._damaged):
                return checkpoint
            if self._damaged_in(inventory):
                raise ConfigError(
                    f"every checkpoint in {self._directory} is damaged. "
                    "Restore one, or remove them to start from the beginning."
                )
            if self._resume_from is None and inventory.renamed():
                self._log.warning(
                    "starting from the beginning, since only commit-<number>.ckpt counts",
                    directory=str(self._directory),
                    ignored=inventory.renamed()[:5],
                )
            return self._load_resume_from()

    def reject(self, checkpoint: Checkpoint, why: str) -> None:
        with self._busy:
            self._note_damage(checkpoint.folder, why)

    def refresh_marker(self) -> Marker | None:
        """Returns `marker`, having made it and the directory again if they have vanished."""
        with self._busy:
            if self.is_writable:
                self._confirm()
            return self.marker

    def begin(self, number: int) -> Folder:
        """Returns an empty folder to fill, and then to pass to `complete` or `abandon`."""
        with self._busy:
            inventory = self._confirm()
            folder = inventory.directory / checkpoint_name(number)
            if number in inventory.checkpoints:
                is_spoilt = folder in self._damaged and number > self._inherited
                if not (is_spoilt or number in self._abandoned or folder in self._begun):
                    raise FileExistsError(errno.EEXIST, "a checkpoint has this name", str(folder))
                folder.remove_all(first=INDEX)
            self._highest = max(self._highest, number)
            self._abandoned.add(number)  # It stays there if one of the next two steps fails.
            inventory.directory.note(partial_name(number))
            folder.make()
            self._abandoned.remove(number)
            self._damaged.discard(folder)
            self._begun[folder] = number
            return folder

    def complete(
        self, number: int, folder: Folder, contents: Contents, score: float | None
    ) -> None:
        """Makes the checkpoint count, and then removes those that it replaces."""
        score = None if score is None or math.isnan(score) else float(score)
        with self._busy:
            inventory = self._confirm()
            if self._begun.get(folder) != number:
                raise FileNotFoundError(f"{folder} wasn't begun, or has been abandoned")
            sizes = {name: facts.size for name, facts in folder.entries().items()}
            if problem := wrong_file(contents.files, sizes):
                raise OSError(f"{folder} can't be completed: {problem}")
            scores = self._scores | {number: score}
            if contents.has_nans:
                self._note_nans(number)
            surplus = retention.surplus(scores, self._keep, self._with_nans)
            write_index(folder, number, contents, score, sorted(self._surplus | surplus))
            folder.sync()
            inventory.directory.sync()
            del self._begun[folder]
            self._scores = {each: scores[each] for each in scores.keys() - surplus}
            self._with_nans -= surplus
            self._surplus |= surplus
            self._sweep(inventory)

    def abandon(self, folder: Folder) -> None:
        """Removes a checkpoint that wasn't completed. What stays of it is removed later."""
        with self._busy:
            if folder not in self._begun:
                return
            self._abandoned.add(self._begun.pop(folder))
            try:
                self._sweep(self._confirm())
            except (OSError, ConfigError) as error:
                self._warn_of_leftovers(error)

    def close(self) -> None:
        """Lets the next writer in, once a call under way has ended."""
        with self._busy:
            if self._lock is None:
                return
            try:
                for folder in list(self._begun):
                    self.abandon(folder)
                if self.marker is not None:
                    self.marker.directory.remove(self.marker.name)
            except OSError as error:
                self._warn_of_leftovers(error)
            finally:
                self._lock.release()
                self._lock = None

    def _open(self, directory: Folder) -> None:
        _refuse_a_jobs_folder(directory)
        if looks_like_one_checkpoint(directory.names()):
            raise ConfigError(
                f"checkpoint_dir {directory} is one checkpoint. Give it as resume_from, or give "
                "the directory that holds it, in which it is the newest commit-<number>.ckpt"
            )
        self._lock = WriterLock(directory, self._log)
        inventory = Inventory(directory, directory.names())
        self._highest = inventory.highest
        self._inherited = inventory.highest
        intact = list(inventory.read(self._note_damage, skim=True))
        self._scores = {checkpoint.number: checkpoint.score for checkpoint in intact}
        self._with_nans = {
            each.number
            for each in intact
            if isinstance(each.contents, Contents) and each.contents.has_nans
        }
        numbered = inventory.checkpoints.keys() | inventory.partials.keys()
        self._abandoned = numbered - self._scores.keys() - self._damaged_in(inventory)
        self.marker = Marker.new(directory)
        # Removing a file is tried too, since a bucket or its mount may allow only writing.
        directory.note(self.marker.name)
        if problem := self.marker.problem():
            raise ConfigError(f"checkpoint_dir {problem}")
        self._sweep(inventory)
        try:
            for name in filter(_LEFTOVER.fullmatch, inventory.names):
                (directory / name).remove_all(first=INDEX)
        except OSError as error:
            self._warn_of_leftovers(error)

    def _check_resume_from(self) -> None:
        if self._resume_from is None:
            return
        if self._scores or self._damaged:
            # It isn't even looked for, since a restarted run may have outlived it.
            is_inside = self._resume_from.parent == self._directory
            (self._log.warning if is_inside else self._log.info)(
                "resume_from isn't used, since checkpoint_dir has checkpoints",
                resume_from=str(self._resume_from),
            )
        elif checkpoint := self._load_resume_from():
            self._highest = max(self._highest, checkpoint.number)

    def _load_resume_from(self) -> Checkpoint | None:
        if self._resume_from is None:
            return None
        try:
            for checkpoint in find_checkpoints(self._resume_from, self._log):
                if checkpoint.folder not in self._damaged:
                    return checkpoint
        except ConfigError as error:
            raise ConfigError(f"resume_from can't be used: {error}") from None
        raise ConfigError(f"resume_from can't be used: {self._resume_from} is damaged")

    def _note_nans(self, number: int) -> None:
        newest = max(self._scores, default=None)
        if newest is not None and newest not in self._with_nans:
            self._log.warning(
                "the state has NaNs, so the last checkpoint without any is kept too",
                commit=number,
                kept=checkpoint_name(newest),
            )
        self._with_nans.add(number)

    def _note_damage(self, place: Folder, why: str) -> None:
        self._damaged.add(place)
        if place.parent == self._directory:
            lost = Inventory(place.parent, [place.name]).checkpoints
            self._scores = {each: self._scores[each] for each in self._scores.keys() - lost.keys()}
        warn_of_damage(self._log, place, why)

    def _damaged_in(self, inventory: Inventory) -> set[int]:
        return {
            number
            for number, name in inventory.checkpoints.items()
            if inventory.directory / name in self._damaged
        }

    def _confirm(self) -> Inventory:
        """Checks that this is still the directory's writer, and catches up with what vanished."""
        if self._lock is None or self.marker is None:
            raise OSError("checkpoint_dir is closed, or none was given")
        inventory = Inventory(self.marker.directory, self._lock.confirm())
        present = inventory.checkpoints.keys()
        if self._lapses != self._lock.lapses:
            # While the lease was missing, another run may have come, written and gone.
            known = {*self._scores, *self._begun.values(), *self._abandoned, *self._surplus}
            if present - known - self._damaged_in(inventory):
                raise self._lock.give_up()
            self._lapses = self._lock.lapses
        self._scores = {each: self._scores[each] for each in self._scores.keys() & present}
        self._surplus &= present
        if self.marker.name not in inventory.names:
            inventory.directory.note(self.marker.name)
        return inventory

    def _sweep(self, inventory: Inventory) -> None:
        """Removes what is surplus or abandoned, and the `.partial` files that have served."""
        directory = inventory.directory
        served = inventory.partials.keys() - self._begun.values()
        if inventory.highest in self._abandoned:
            # Without this one, a member's late write would look like a newest that is damaged.
            served.discard(inventory.highest)
        for number in sorted(inventory.checkpoints.keys() & (self._surplus | self._abandoned)):
            try:
                (directory / inventory.checkpoints[number]).remove_all(first=INDEX)
                self._surplus.discard(number)
            except OSError as error:
                served.discard(number)
                self._warn_of_leftovers(error)
        try:
            for number in served:
                directory.remove(inventory.partials[number])
        except OSError as error:
            self._warn_of_leftovers(error)

    def _warn_of_leftovers(self, error: Exception) -> None:
        self._log.warning(
            "old files weren't removed from checkpoint_dir",
            directory=str(self._directory),
            error=str(error),
        )


def _folder_for(argument: str, location: str | os.PathLike[str] | None) -> Folder | None:
    try:
        return None if location is None else Folder.at(location)
    except ConfigError as error:
        raise ConfigError(f"{argument} can't be used: {error}") from None


def _refuse_a_jobs_folder(directory: Folder) -> None:
    real = Path(os.path.realpath(directory.path)).as_posix()
    if directory.is_local and "/runtime_resources/working_dir_files/" in real:
        raise ConfigError(
            f"checkpoint_dir {directory} is inside the temporary copy of a Ray job's working_dir. "
            "Ray deletes that copy, and the next job may get another. Give an absolute path on "
            "lasting storage, or a URI such as s3://bucket/run."
        )
