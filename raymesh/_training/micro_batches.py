"""Cuts a rank's share of each step into micro-batches, and loads a trainer's data in those."""

from collections.abc import Iterator, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from raymesh._training.batches import Batches, part_of
from raymesh.errors import ConfigError


class MicroBatches:
    """A `batch_sampler` that gives the rest of the epoch from `start`, a step of the `Batches`.

    A pass may hold collectives, so every rank makes `per_step` of them at every step. With one row
    to a pass, a rank may have too few rows for that. It then repeats a row, with a weight of zero.
    """

    def __init__(self, batches: Batches, rows: int, size: int, most_rows: int) -> None:
        self.batches = batches
        self.start = 0
        self._rows = range(rows)
        self._size = size
        largest_step = -(-rows // len(batches))
        self.per_step = -(-largest_step // (size * most_rows))

    def __len__(self) -> int:
        """That of a whole epoch, since trainers count their place in it by themselves."""
        return len(self.batches) * self.per_step

    def __iter__(self) -> Iterator[list[int]]:
        for rows in self.batches.since(self.start):
            for part in self._parts(len(rows)):
                yield rows[part.start : part.stop] or rows[:1]

    def weights(self, step: int) -> list[float]:
        """The factors for the step's mean losses. Their sum averages 1 over the ranks."""
        total = len(part_of(self._rows, step % len(self.batches), len(self.batches)))
        share = round(self.batches.weight(step) * total / self._size)
        return [len(part) * self._size / total for part in self._parts(share)]

    def _parts(self, share: int) -> list[range]:
        """An empty one comes last."""
        filled = min(share, self.per_step)
        parts = [part_of(range(share), number, filled) for number in range(filled)]
        return parts + [range(0)] * (self.per_step - filled)


def count_rows(dataset: Any) -> int:
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
        raise ConfigError(
            f"a {type(dataset).__name__} has no row numbers, so training couldn't go on from the "
            "same sample after a resize. Give a data set with __len__ and __getitem__, such as a "
            "datasets.Dataset without streaming, or stream through me.take() in your own loop"
        )
    return len(dataset)


def loader_like(loader: Any, sampler: MicroBatches, seed: int) -> DataLoader[Any]:
    """It has the data set, the collate function and the workers of the user's loader."""
    return DataLoader(
        loader.dataset,
        batch_sampler=sampler,
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
        pin_memory=loader.pin_memory,
        timeout=loader.timeout,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        prefetch_factor=loader.prefetch_factor,
        persistent_workers=loader.persistent_workers,
        # Or resuming would draw the workers' seed from torch's generator, and so shift dropout.
        generator=torch.Generator().manual_seed(seed % (1 << 63)),
    )
