"""Keeps an FSDP2 model in step with what a transfer writes to its parameters.

After a forward pass, FSDP2 may keep gathered copies of parameters and compute with them from then
on. `load_state_dict` drops those copies, and so must anything else that writes to the shards.
"""

import functools
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from raymesh._values.contents import contents
from raymesh._values.pieces import is_dtensor
from raymesh._values.tensors import plain_tensor_types
from raymesh.errors import ConfigError


class GatheredCopies:
    """What `named_parameters()` gives after a forward pass, in place of the shards."""

    def __init__(self, groups: list[Any]) -> None:
        self._groups = groups

    def may_be_among(self, storages: Sequence[Any]) -> bool:
        return bool(self._smaller_meshes) or not self._by_storage.keys().isdisjoint(
            map(id, storages)
        )

    def shard_for(self, tensor: Any) -> Any:
        """The shard that is to be filled in this tensor's place, or else `None`."""
        for storage in _storages_of(tensor):
            if (found := self._by_storage.get(id(storage))) is not None:
                copy, parameter = found
                if (tensor.shape, tensor.stride()) != (copy.shape, copy.stride()):
                    raise _not_a_shard("a view of")
                return parameter.sharded_param
        if is_dtensor(tensor) and any(tensor.device_mesh is each for each in self._smaller_meshes):
            raise _not_a_shard("an earlier instance of")
        return None

    def refuse(self, tensor: Any) -> None:
        """For what the caller has placed by hand, which no shard can stand in for."""
        if self.shard_for(tensor) is not None:
            raise _not_a_shard("a Slice of")

    @functools.cached_property
    def _by_storage(self) -> dict[int, tuple[Any, Any]]:
        return {
            id(storage): (copy, parameter)
            for group in self._groups
            for parameter in group.fsdp_params
            for name in ("_unsharded_param", "_sharded_post_forward_param")
            if (copy := getattr(parameter, name, None)) is not None
            for storage in _storages_of(copy)
        }

    @functools.cached_property
    def _smaller_meshes(self) -> list[Any]:
        """With a number for `reshard_after_forward`, each pass leaves new copies on these."""
        return [
            each.post_forward_mesh_info.mesh for each in self._groups if each._use_post_forward_mesh
        ]


def groups_with(storages: Sequence[Any], groups: list[Any]) -> list[Any]:
    """The groups that have a shard in one of the storages. An empty shard has padding there."""
    wanted = set(map(id, storages))
    return [
        group
        for group in groups
        if any(
            id(storage) in wanted
            for parameter in group.fsdp_params
            for storage in _storages_of(parameter._sharded_param_data)
        )
    ]


def drop_copies(groups: Iterable[Any]) -> None:
    """Call this on the user's thread. It leaves alone a group that is in the middle of a pass."""
    for group in groups:
        if group._training_state.name == "IDLE":
            _reshard(group)


def drop_copies_before_use(groups: Iterable[Any]) -> None:
    """Any thread may call this. Freeing the copies at once could crash a pass that reads them."""
    for group in groups:
        group.unshard = functools.partial(_gather_anew, group)


def _gather_anew(group: Any, *arguments: Any, **keywords: Any) -> None:
    vars(group).pop("unshard", None)
    _reshard(group)
    group.unshard(*arguments, **keywords)


def _reshard(group: Any) -> None:
    group.wait_for_unshard()  # A gather that is under way would bring the old weights.
    group._to_sharded()


def _storages_of(tensor: Any) -> list[Any]:
    if type(tensor) in plain_tensor_types():
        return [tensor.untyped_storage()] if tensor.layout is sys.modules["torch"].strided else []
    if is_dtensor(tensor):
        return _storages_of(tensor._local_tensor)
    inner = (each for _, each in contents(tensor))  # Such as a wrapper for float8 training.
    return [each.untyped_storage() for each in inner if hasattr(each, "untyped_storage")]


def _not_a_shard(what: str) -> ConfigError:
    return ConfigError(
        f"`into` holds {what} FSDP's gathered copy of a parameter, so the model would lose what is "
        "written there. Take `into` from the model's state_dict()"
    )
