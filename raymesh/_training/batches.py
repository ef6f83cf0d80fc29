"""`Batches`: which rows a rank trains on at each step, whatever the group's size."""

import itertools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

from raymesh._public_names import public
from raymesh._training.shuffle import shuffled
from raymesh.errors import ConfigError

_MOST_ROWS = 1 << 62
_ROWS_AT_ONCE = 512


@public
class Batches:
    """`batches[step]` is this rank's row numbers for a step, counted across epochs.

    Which rows a step has doesn't depend on the group's size, and each row comes once an epoch.
    """

    def __init__(self, rows: int, batch_size: int, *, seed: int = 0, shuffle: bool = True) -> None:
        self._rows = whole_number("rows", rows, least=1)
        self._batch_size = whole_number("batch_size", batch_size, least=1)
        self._seed = whole_number("seed", seed)
        if shuffle not in (True, False):
            raise ConfigError(f"shuffle is True or False, not {shuffle!r:.80}")
        self._shuffle = bool(shuffle)
        if self._rows > _MOST_ROWS:
            raise ConfigError(f"Batches takes at most 2**62 rows, not {rows}")
        if self._batch_size > self._rows:
            raise ConfigError(f"a batch of {batch_size} needs more rows than the {rows} there are")
        self._last_place = 0, 1
        self._place()

    def __len__(self) -> int:
        """The steps of an epoch. The rows that are left over are spread among them."""
        return self._rows // self._batch_size

    def __getitem__(self, step: int) -> list[int]:
        first = whole_number("step", step, least=0)
        return next(self._shares(range(first, first + 1)))

    def __iter__(self) -> Iterator[list[int]]:
        """The first epoch. `since` gives any other."""
        return iter(self.since(0))

    def weight(self, step: int) -> float:
        """Multiply this rank's mean loss by it. The mean over the ranks is then the batch's."""
        _, places = self._locate(step)
        rank, size = self._place()
        return len(part_of(places, rank, size)) * size / len(places)

    def since(self, step: int) -> "RestOfEpoch":
        """The steps from this one to the end of its epoch, as a `DataLoader`'s `batch_sampler`."""
        epoch, _ = self._locate(step)
        return RestOfEpoch(self._shares, range(step, (epoch + 1) * len(self)))

    def __repr__(self) -> str:
        options = f"seed={self._seed}, shuffle={self._shuffle}"
        return f"Batches({self._rows}, {self._batch_size}, {options})"

    def _shares(self, steps: range) -> Iterator[list[int]]:
        """The steps are of one epoch. Small ones are shuffled together, which is much faster."""
        epoch = steps.start // len(self)
        at_once = max(1, _ROWS_AT_ONCE // self._batch_size)
        for first in range(0, len(steps), at_once):
            rank, size = self._place()
            some = steps[first : first + at_once]
            shares = [part_of(self._locate(step)[1], rank, size) for step in some]
            rows: Iterator[int] = itertools.chain(*shares)
            if self._shuffle:
                rows = iter(shuffled(rows, self._rows, self._seed, epoch))
            for share in shares:
                yield list(itertools.islice(rows, len(share)))

    def _locate(self, step: int) -> tuple[int, range]:
        """The step's epoch, and the places of its rows in that epoch's order."""
        epoch, offset = divmod(whole_number("step", step, least=0), len(self))
        return epoch, part_of(range(self._rows), offset, len(self))

    def _place(self) -> tuple[int, int]:
        """The rank and the size. A `DataLoader`'s spawned worker has those of its parent."""
        rank, size = self._last_place = _current_place() or self._last_place
        if size > self._batch_size:
            raise ConfigError(
                f"a batch of {self._batch_size} rows can't be shared among {size} ranks. Use a "
                f"larger batch, or a Scale of at most {self._batch_size}"
            )
        return rank, size


class RestOfEpoch:
    def __init__(self, shares: Callable[[range], Iterator[list[int]]], steps: range) -> None:
        self._shares = shares
        self._steps = steps

    def __len__(self) -> int:
        return len(self._steps)

    def __iter__(self) -> Iterator[list[int]]:
        return self._shares(self._steps)


def part_of(whole: range, number: int, parts: int) -> range:
    """The parts' lengths differ by at most one."""
    return whole[number * len(whole) // parts : (number + 1) * len(whole) // parts]


def whole_number(name: str, value: Any, *, least: int | None = None) -> int:
    wanted = "a whole number" if least is None else f"a whole number from {least}"
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or (least is not None and number < least):
        raise ConfigError(f"{name} is {wanted}, not {value!r:.80}")
    return number


def _current_place() -> tuple[int, int] | None:
    """Neither module is imported here, since a `DataLoader`'s worker may need neither."""
    if member := getattr(sys.modules.get("raymesh._member.context"), "current", None):
        return member.rank, member.size
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None
