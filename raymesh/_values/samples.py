"""Digests by which ranks compare their tensors: small ones whole, and large ones by a sample."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from raymesh._memory.addresses import start_of_leaf
from raymesh._memory.strided import View, array_at
from raymesh._values import tensors
from raymesh._values.packed import PackedValue

DIGEST_SIZE = 8
_WHOLE_UP_TO = 64 * 1024
_SAMPLED = 512
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
_QUICK_DTYPES = {1: "u1", 2: "u2", 4: "u4", 8: "u8"}
_RUNNING_STATISTIC = re.compile(r"running_(mean|var)('\])?$")


def may_differ(path: str, shape: tuple[int, ...]) -> bool:
    """Whether any rank's tensor can stand for all: a scalar, or a norm layer's statistic."""
    return not shape or bool(_RUNNING_STATISTIC.search(path))


def digest_of_view(start: int, view: View) -> bytes:
    """The view has a run for each element."""
    import xxhash

    elements = array_at(start, view, _QUICK_DTYPES.get(view.run))
    if view.nbytes > _WHOLE_UP_TO:
        elements = elements[_positions(view.shape)]
    return xxhash.xxh3_64_digest(elements.tobytes())


def digest_leaves(packed: PackedValue, wanted: Iterable[int]) -> bytes:
    """A digest for each leaf where it lies, or zeros for one that isn't `wanted`.

    Equal tensors have equal digests, whatever their strides and devices.
    """
    import xxhash

    specs = packed.manifest.specs
    digests = [bytes(DIGEST_SIZE)] * len(specs)
    by_device: defaultdict[Any, list[int]] = defaultdict(list)
    for number in wanted:
        leaf, spec, item = packed.leaves[number], specs[number], packed.items[number]
        if not spec.nbytes:
            continue
        if spec.nbytes <= _WHOLE_UP_TO and type(item) is memoryview and spec.order is None:
            digests[number] = xxhash.xxh3_64_digest(item)
        elif tensors.is_plain_memory(leaf):
            view = View(0, leaf.itemsize, spec.shape, tensors.byte_strides(leaf))
            digests[number] = digest_of_view(start_of_leaf(leaf), view)
        else:
            by_device[leaf.device].append(number)
    for numbers in by_device.values():
        samples = _bring_samples([packed.leaves[number] for number in numbers])
        for number, sample in zip(numbers, samples, strict=True):
            digests[number] = xxhash.xxh3_64_digest(sample)
    return b"".join(digests)


def _bring_samples(leaves: list[Any]) -> list[Any]:
    """The tensors are on one device, which is waited for only once."""
    import torch

    samples = []
    for leaf in leaves:
        elements = leaf.detach().resolve_conj().resolve_neg()
        if leaf.nbytes > _WHOLE_UP_TO:
            if leaf.itemsize <= 8:  # Not every dtype can be indexed on a device.
                elements = elements.view(getattr(torch, f"int{8 * leaf.itemsize}"))
            elements = elements[_positions_on(leaf.device, tuple(leaf.shape))]
        samples.append(elements.contiguous().view(-1).view(torch.uint8))
    on_host = torch.cat(samples).cpu().split([len(each) for each in samples])
    return [each.numpy() for each in on_host]


@functools.lru_cache(maxsize=256)
def _positions_on(device: Any, shape: tuple[int, ...]) -> tuple[Any, ...]:
    import torch

    return tuple([torch.tensor(axis).to(device) for axis in _positions(shape)])


@functools.lru_cache(maxsize=256)
def _positions(shape: tuple[int, ...]) -> Any:
    """The first element, the last, and others that are spread evenly but in no row or column."""
    import numpy

    count = math.prod(shape)
    spread = (numpy.arange(_SAMPLED - 1) * _GOLDEN_RATIO % 1 * count).astype(numpy.int64)
    return numpy.unravel_index(numpy.append(numpy.sort(spread), count - 1), shape)
