"""What torch remembers of a process group that has ended, and a new process wouldn't."""

import gc
import inspect
import sys
import weakref
from typing import Any

from raymesh._member.device_meshes import device_meshes
from raymesh._values.pieces import disown

_STALE = "this DeviceMesh is from before this member's rank changed; make a new one"
_WITH_DEFAULT_GROUP = (
    "torch.distributed.nn.functional",
    "torch.distributed.fsdp.sharded_grad_scaler",
    "torch.distributed.optim.zero_redundancy_optimizer",
)
"""These modules have default arguments that hold the group that there was at their import."""


def current_groups() -> list[weakref.ref[Any]]:
    world = sys.modules["torch.distributed.distributed_c10d"]._world
    return [weakref.ref(group) for group in list(world.pg_map)]


def current_backends() -> list[Any]:
    """These own the groups' sockets and threads, and keep no group alive."""
    world = sys.modules["torch.distributed.distributed_c10d"]._world
    groups = list(world.pg_map)
    return [group._get_backend(device) for group in groups for device in group._device_types]


def forget_groups() -> None:
    """Drop what torch has cached of the destroyed groups."""
    _forget_default_arguments()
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


def collect_groups() -> None:
    """Free the destroyed groups that device meshes or cycles hold. This takes tenths of seconds."""
    for mesh in device_meshes():
        getattr(mesh, "_pg_registry", {}).clear()
    gc.collect()


def forget_place(rank: int, *, disconnect: bool) -> None:
    """After a change of rank or size. Without `disconnect`, the old meshes' groups live on.

    torch's caches hand back any device mesh that is equal, and equality ignores the rank. Some are
    per thread, and can't be cleared from here, so the old meshes stop being equal to new ones.
    """
    for mesh in device_meshes():
        if getattr(mesh, "_rank", None) != rank:
            # Its collectives would put its rows in the new rank's place.
            disown(mesh, _STALE if disconnect else None)
    _call(sys.modules.get("torch._dynamo"), "reset")  # Compiled code has the rank as a constant.


def _forget_default_arguments() -> None:
    """Making an optimizer imports the first of these modules, so most programs have one."""
    kind = sys.modules["torch.distributed"].ProcessGroup
    for module in filter(None, map(sys.modules.get, _WITH_DEFAULT_GROUP)):
        for value in list(vars(module).values()):
            function = vars(value).get("__init__") if inspect.isclass(value) else value
            if inspect.isfunction(function):
                function = inspect.unwrap(function)
                defaults = getattr(function, "__defaults__", None) or ()
                if any(isinstance(each, kind) for each in defaults):
                    kept = (None if isinstance(each, kind) else each for each in defaults)
                    function.__defaults__ = tuple(kept)


def _call(owner: Any, *names: str) -> None:
    for name in names:
        owner = getattr(owner, name, None)
    if owner is not None:
        owner()
