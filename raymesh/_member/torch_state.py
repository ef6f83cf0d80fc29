"""What torch remembers of a process group that has ended, and a new process wouldn't."""

import gc
import sys
from typing import Any

from raymesh._values.pieces import disown

_STALE = "this DeviceMesh is from before this member's rank changed; make a new one"


def forget_groups() -> None:
    """Drop the references that keep a destroyed group's sockets open, and what was cached of it."""
    for mesh in _device_meshes():
        getattr(mesh, "_pg_registry", {}).clear()
    if (tensor := sys.modules.get("torch.distributed.tensor")) is not None:
        propagator = tensor.DTensor._op_dispatcher.sharding_propagator
        # These names are private, and not every version has each.
        _call(propagator, "propagate_op_sharding", "cache_clear")
        _call(propagator, "_propagate_tensor_meta_cached", "cache_clear")
        _call(sys.modules["torch"], "_C", "_clear_DTensor_sharding_propagator_cache")
        _call(tensor, "_redistribute", "_gen_transform_infos", "cache_clear")
        _call(tensor, "_redistribute", "clear_redistribute_planner_cache")
        tensor._random._rng_tracker = None
    if (checkpoint := sys.modules.get("torch.distributed.checkpoint.planner")) is not None:
        for name, plans in vars(checkpoint.SavePlanner).items():
            if name.startswith("_cached_"):
                plans.clear()


def forget_place(rank: int, *, disconnect: bool) -> None:
    """After a change of rank or size. Without `disconnect`, the old meshes' groups live on.

    torch's caches hand back any device mesh that is equal, and equality ignores the rank. Some are
    per thread, and can't be cleared from here, so the old meshes stop being equal to new ones.
    """
    for mesh in _device_meshes():
        if getattr(mesh, "_rank", None) != rank:
            # Its collectives would put its rows in the new rank's place.
            disown(mesh, _STALE if disconnect else None)
    _call(sys.modules.get("torch._dynamo"), "reset")  # Compiled code has the rank as a constant.


def _device_meshes() -> list[Any]:
    """Searches the heap, so only in a process that uses DTensors."""
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DeviceMesh", None)
    return [each for each in gc.get_referrers(kind) if type(each) is kind] if kind else []


def _call(owner: Any, *names: str) -> None:
    for name in names:
        owner = getattr(owner, name, None)
    if owner is not None:
        owner()
