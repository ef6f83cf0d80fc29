"""torch's `ShardedTensor`, of FSDP1 and TorchRec. It travels as the `Slices` that it holds."""

import sys
from typing import Any

from raymesh._values.slices import Slice, Slices


def is_sharded_tensor(value: Any) -> bool:
    module = sys.modules.get("torch.distributed._shard.sharded_tensor.api")
    return isinstance(value, getattr(module, "ShardedTensorBase", ()))


def slices_of(tensor: Any) -> Slices:
    """They share the shards' memory. A rank without a shard has one empty `Slice`."""
    metadata = tensor.metadata()
    shape = tuple(metadata.size)
    slices = [
        Slice(shard.tensor, shard.metadata.shard_offsets, shape) for shard in tensor.local_shards()
    ]
    if not slices:
        empty = sys.modules["torch"].empty((0, *shape[1:]), dtype=metadata.tensor_properties.dtype)
        slices.append(Slice(empty, (0,) * len(shape), shape))
    return Slices(slices)
