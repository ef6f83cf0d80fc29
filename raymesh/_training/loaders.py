"""Puts a loader of micro-batches in the place of a trainer's own `DataLoader`."""

import hashlib
from collections.abc import Sized
from typing import Any, NamedTuple

import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from raymesh._member.context import Context
from raymesh._training.batches import Batches
from raymesh._training.micro_batches import MicroBatches
from raymesh.errors import ConfigError

_OWN_LOOP = "or write the loop yourself, with raymesh.Batches or me.take()"


class RowOrder(NamedTuple):
    """All that decides which rows each step has."""

    rows: int
    batch_size: int
    seed: int
    shuffle: bool


def order_of(loader: Any, batch_size: int, seed: int) -> RowOrder:
    """Raises unless `Batches` can stand in for the loader's sampler."""
    if not isinstance(loader, DataLoader):
        raise ConfigError(
            f"elastic training takes one DataLoader, not a {type(loader).__name__}. Join the data "
            f"sets into one, {_OWN_LOOP}"
        )
    dataset, sampler = loader.dataset, loader.sampler
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
        raise ConfigError(
            f"an iterable data set ({type(dataset).__name__}) has no position to go on from after "
            "a resize. Give one with __len__ and __getitem__, such as a datasets.Dataset without "
            f"streaming, {_OWN_LOOP}"
        )
    if loader.batch_size is None:
        raise _unknown_sampler(loader.batch_sampler or sampler)
    if type(sampler) is DistributedSampler:
        return RowOrder(len(dataset), batch_size, sampler.seed, sampler.shuffle)
    is_shuffled = type(sampler) is RandomSampler and not sampler.replacement
    is_known = is_shuffled or type(sampler) is SequentialSampler
    if not (is_known and isinstance(sampler, Sized) and len(sampler) == len(dataset)):
        raise _unknown_sampler(sampler)
    return RowOrder(len(dataset), batch_size, seed, is_shuffled)


def agree_on(me: Context, own: RowOrder, earlier: RowOrder | None) -> RowOrder:
    """The order of the last commit, or else rank 0's. Seeds often differ by rank or by launch."""
    orders: list[RowOrder] = me.all_gather(own).result()
    agreed = earlier or orders[0]
    for rank, order in enumerate(orders):
        if order._replace(seed=agreed.seed) == agreed:
            continue
        if earlier is None:
            raise ConfigError(
                f"rank 0 has {_describe(agreed)}, and rank {rank} {_describe(order)}. Give every "
                "rank the whole data set, since raymesh shares it out"
            )
        raise ConfigError(
            f"training began with {_describe(agreed)}, and rank {rank} now has {_describe(order)}, "
            "so rows would be skipped or repeated. Give every rank the same whole data set and "
            "global_batch_size as before, or start afresh in a new checkpoint_dir"
        )
    return agreed


def elastic_loader(
    me: Context, loader: DataLoader[Any], order: RowOrder, step: int
) -> tuple[DataLoader[Any], MicroBatches]:
    """It has the data set, the collate function and the workers of the user's loader."""
    assert loader.batch_size is not None
    batches = Batches(order.rows, order.batch_size, seed=order.seed, shuffle=order.shuffle)
    sampler = MicroBatches(batches, order.rows, me.size, loader.batch_size)
    seed = hashlib.blake2b(f"{order.seed} {step} {me.rank}".encode(), digest_size=7).digest()
    elastic = DataLoader(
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
        generator=torch.Generator().manual_seed(int.from_bytes(seed)),
    )
    return elastic, sampler


def _unknown_sampler(sampler: object) -> ConfigError:
    return ConfigError(
        f"raymesh can't repeat the batches of a {type(sampler).__name__} at another size of the "
        "group. Use a batch size with plain shuffling or none (for Trainer, a "
        f"train_sampling_strategy of 'random' or 'sequential'), {_OWN_LOOP}"
    )


def _describe(order: RowOrder) -> str:
    manner = "shuffled" if order.shuffle else "unshuffled"
    return f"{order.rows} {manner} rows in batches of {order.batch_size}"
