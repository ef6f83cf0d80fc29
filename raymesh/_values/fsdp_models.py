"""Finds the FSDP2 models of this process, by torch's private records. It imports none of torch."""

import sys
from collections.abc import Sequence
from typing import Any

_STATES = "torch.distributed.fsdp._fully_shard._fsdp_state"


def is_loaded() -> bool:
    return _STATES in sys.modules


def may_own(storages: Sequence[Any]) -> bool:
    """A quick test. Each of FSDP2's storages has a user beside one tensor and its Python object."""
    if not (storages and is_loaded()):
        return False
    count_users = sys.modules["torch"]._C._storage_Use_Count
    return any(count_users(storage._cdata) > 2 for storage in storages)


def parameter_groups() -> list[Any]:
    """Those of all live FSDP2 models. A group's parameters are gathered and freed together."""
    kind = getattr(sys.modules.get(_STATES), "FSDPState", None)
    if kind is None:
        return []
    registry = sys.modules["torch.distributed._composable_state"]._module_state_mapping
    groups: dict[Any, None] = {}
    for reference in list(registry.data.values()):  # Another thread may be adding a model.
        if isinstance(state := reference(), kind):
            # In older versions of torch, a module has one group at most.
            own = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            groups |= dict.fromkeys(filter(None, own))
    return list(groups)


def is_cut_by_fsdp(spec: Any) -> bool:
    """Whether a DTensor's spec is that of a parameter of FSDP2, or of a tensor made like one."""
    if getattr(spec.mesh, "_root_mesh", None) is not None:
        return True  # FSDP2 joins its mesh from the slices of another.
    own = (each._sharding_spec for group in parameter_groups() for each in group.fsdp_params)
    return any((each.mesh, each.placements) == (spec.mesh, spec.placements) for each in own)
