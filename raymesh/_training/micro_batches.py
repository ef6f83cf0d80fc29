"""Cuts a rank's share of each step into micro-batches."""

from collections.abc import Iterator

from raymesh._training.batches import Batches, part_of


class MicroBatches:
    """A `batch_sampler` that gives the rest of the epoch from `start`, a step of the `Batches`.

    A pass may hold collectives, so every rank makes as many at a step. With one row to a pass, a
    rank may have too few rows for that. It then repeats a row, with a weight of zero.
    """

    def __init__(self, batches: Batches, rows: int, size: int, most_rows: int) -> None:
        self.batches = batches
        self.start = 0
        self._rows = range(rows)
        self._size = size
        self._most_rows = most_rows

    def __len__(self) -> int:
        """The steps of a whole epoch, since trainers count their place in it by themselves."""
        return len(self.batches)

    def __iter__(self) -> Iterator[list[int]]:
        for step, rows in enumerate(self.batches.since(self.start), self.start):
            for part in self._parts(len(rows), self._rows_at(step)):
                yield rows[part.start : part.stop] or rows[:1]

    def weights(self, step: int) -> list[float]:
        """The factors for the step's mean losses. Their sum averages 1 over the ranks."""
        total = self._rows_at(step)
        share = round(self.batches.weight(step) * total / self._size)
        return [len(part) * self._size / total for part in self._parts(share, total)]

    def _rows_at(self, step: int) -> int:
        return len(part_of(self._rows, step % len(self.batches), len(self.batches)))

    def _parts(self, share: int, total: int) -> list[range]:
        """An empty one comes last."""
        passes = -(-total // (self._size * self._most_rows))
        filled = min(share, passes)
        parts = [part_of(range(share), number, filled) for number in range(filled)]
        return parts + [range(0)] * (passes - filled)
