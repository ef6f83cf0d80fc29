"""Makes an `into` ready for its call: its memory must be writable, and FSDP2 must use it."""

from collections.abc import Callable
from typing import Any

from raymesh._memory.pins import storages_of
from raymesh._memory.protection import are_writable
from raymesh._values import fsdp, fsdp_models
from raymesh._values.contents import path_to
from raymesh._values.packed import PackedValue, pick
from raymesh.errors import ConfigError


def prepare_target(
    into: Any, split: Callable[..., PackedValue], split_anew: Callable[..., PackedValue]
) -> PackedValue:
    """`split` may remember values. `split_anew` can put FSDP2's shards in its copies' place."""
    packed = None
    try:
        packed = _writable(into, split(into, True, False))
    except ConfigError:
        if not fsdp_models.is_loaded():  # Otherwise it may be about a copy that FSDP2 has freed.
            raise
    if packed is not None and not fsdp_models.may_own(packed.storages):
        return packed
    groups = fsdp_models.parameter_groups()
    copies = fsdp.GatheredCopies(groups)
    if packed is None or copies.may_be_among(packed.storages):
        packed = _writable(into, split_anew(into, True, False, copies))
    packed.fsdp_groups = fsdp.groups_with(packed.storages, groups)
    fsdp.drop_copies(packed.fsdp_groups)
    return packed


def _writable(into: Any, packed: PackedValue) -> PackedValue:
    """It is checked at each call, since other memory may be mapped where known tensors were."""
    if packed.manifest.tensors:
        own = pick(packed.leaves, packed.manifest.tensors)
        packed.storages = storages = storages_of(own)
        if not are_writable(storages):
            tensor = next(each for each in own if not are_writable(storages_of([each])))
            where = path_to(into, packed.outermost(tensor)).replace("value", "into", 1)
            raise ConfigError(f"the tensor at {where} lies in read-only memory. Give a clone of it")
    return packed
