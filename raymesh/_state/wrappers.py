"""Sees through DDP, FSDP1, ZeRO and torch's other wrappers. Their private names are all here."""

import contextlib
import sys
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from raymesh._state.flat_shards import FlatRun, FlatShard
from raymesh._values.pieces import is_dtensor
from raymesh.errors import ConfigError

FLAT_PARAMETER = "_flat_param"
_WRAPPED = ("_orig_mod.", "_fsdp_wrapped_module.", "_checkpoint_wrapped_module.")
_HOOKS = (
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


def loaded(module: str, name: str) -> Any:
    """A class for `isinstance`. Nothing is an instance of one that hasn't been imported."""
    return getattr(sys.modules.get(module), name, ())


def module_of(value: Any) -> Any:
    """The module that a value is, or that a pipeline's stage runs. Otherwise `None`."""
    if isinstance(value, loaded("torch.distributed.pipelining.stage", "_PipelineStageBase")):
        return value.submod
    return value if isinstance(value, loaded("torch.nn", "Module")) else None


def local_optimizer(optimizer: Any) -> Any:
    """The optimizer that has this rank's state. Only ZeRO's is another."""
    if not isinstance(optimizer, loaded("torch.distributed.optim", "ZeroRedundancyOptimizer")):
        return optimizer
    if optimizer._overlap_with_ddp:
        raise ConfigError(
            "a State can't hold a ZeroRedundancyOptimizer with overlap_with_ddp=True, which has "
            "no state to load until it has taken steps"
        )
    return optimizer.optim


def is_lazy(tensor: Any) -> bool:
    return isinstance(tensor, loaded("torch.nn.parameter", "UninitializedTensorMixin"))


def is_flattened(parameter: Any) -> bool:
    return bool(getattr(parameter, "_fsdp_flattened", False))


class Unwrapped:
    """A model's tensors under the names that they would have without any wrapper."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._modules = list(model.named_modules(remove_duplicate=False))
        ddp = loaded("torch.nn.parallel", "DistributedDataParallel")
        fsdp = loaded("torch.distributed.fsdp", "FullyShardedDataParallel")
        self._replicated = [
            (_bare(f"{path}."), module) for path, module in self._modules if isinstance(module, ddp)
        ]
        self._flattened = list({id(m): m for _, m in self._modules if isinstance(m, fsdp)}.values())
        self.flat_shards = self._find_flat_shards() if self._flattened else []

    def name_of(self, key: str) -> str:
        key = _bare(key)
        for prefix, _ in reversed(self._replicated):
            if key.startswith(f"{prefix}module."):
                key = prefix + key.removeprefix(f"{prefix}module.")
        return key

    def parameters(self) -> Iterator[tuple[str, Any]]:
        """A tied parameter comes once for each of its names."""
        for path, module in self._modules:
            if module._parameters:
                prefix = self.name_of(f"{path}.")
                for name, parameter in module._parameters.items():
                    if parameter is not None:
                        yield prefix + name, parameter

    def buffers_of_another_rank(self) -> Iterator[str]:
        """The buffers that DDP will overwrite with its first rank's, before it uses them."""
        for prefix, ddp in self._replicated:
            if _broadcasts_buffers(ddp) and ddp.process_group.rank() != 0:
                for name, _ in ddp.module.named_buffers(remove_duplicate=False):
                    if name not in ddp.parameters_to_ignore:
                        yield self.name_of(f"{prefix}module.{name}")

    def may_be_a_stage(self) -> bool:
        """Whether other ranks may hold other layers. They can't if a wrapper spans all of them."""
        dist: Any = sys.modules.get("torch.distributed")
        if dist is None or not dist.is_available() or not dist.is_initialized():
            return True
        wrappers = [*(ddp for _, ddp in self._replicated), *self._flattened]
        sizes = [each.process_group.size() for each in wrappers]
        sizes += [each.device_mesh.size() for each in self.model.parameters() if is_dtensor(each)]
        return bool(max(sizes, default=1) < dist.get_world_size())

    def state_dict(self) -> Any:
        with self._without_gathering():
            return self.model.state_dict()

    def load_state_dict(self, state_dict: Any) -> None:
        with self._without_gathering():
            self.model.load_state_dict(state_dict)
        for fsdp in self._flattened:
            _drop_gathered_copy(fsdp)

    @contextlib.contextmanager
    def _without_gathering(self) -> Iterator[None]:
        """FSDP1's hooks gather every parameter. Without them, its shards are ordinary tensors."""
        hooks = [{name: vars(fsdp)[name] for name in _HOOKS} for fsdp in self._flattened]
        for fsdp in self._flattened:
            vars(fsdp).update({name: OrderedDict() for name in _HOOKS})
        try:
            yield
        finally:
            for fsdp, own in zip(self._flattened, hooks, strict=True):
                vars(fsdp).update(own)

    def _find_flat_shards(self) -> list[FlatShard]:
        prefixes: dict[int, list[str]] = {}
        for path, module in self._modules:
            prefixes.setdefault(id(module), []).append(self.name_of(f"{path}."))
        return [_flat_shard(fsdp._handle, prefixes) for fsdp in self._flattened if fsdp._handle]


def _bare(key: str) -> str:
    for step in _WRAPPED:
        key = key.replace(step, "")
    return key.removeprefix(".")


def _broadcasts_buffers(ddp: Any) -> bool:
    name = "forward_sync_buffers" if hasattr(ddp, "forward_sync_buffers") else "broadcast_buffers"
    return bool(getattr(ddp, name))


def _flat_shard(handle: Any, prefixes: dict[int, list[str]]) -> FlatShard:
    flat = handle.flat_param
    if any(each is not None for each in flat._param_extensions):
        raise ConfigError("a State can't hold FSDP1 over tensor parallelism. Use fully_shard")
    names: dict[tuple[int, str], list[str]] = {}
    for info in flat._param_infos:
        own = [prefix + info.param_name for prefix in prefixes[id(info.module)]]
        names[id(info.module), info.param_name] = own
    for info in flat._shared_param_infos:
        tied = names[id(info.prim_module), info.prim_param_name]
        tied += [prefix + info.param_name for prefix in prefixes[id(info.module)]]
    runs = []
    for index, own in enumerate(names.values()):
        held = flat._shard_param_infos[index]
        runs.append(
            FlatRun(
                names=list(dict.fromkeys(own)),
                shape=tuple(flat._shapes[index]),
                strides=None if flat._contiguities[index] else flat._strides[index],
                start=held.intra_param_start_idx or 0,
                length=held.numel_in_shard or 0,
                offset=held.offset_in_shard or 0,
                original=flat._params[index] if flat._params else None,
            )
        )
    local = getattr(flat, "_local_shard", flat).detach()
    return FlatShard(flat, local, runs, handle.uses_sharded_strategy)


def _drop_gathered_copy(fsdp: Any) -> None:
    """After a forward pass without a backward one, FSDP1 would go on with what it gathered then."""
    handle = fsdp._handle
    if handle and hasattr(handle.flat_param, "_full_param_padded"):
        handle.reshard(True)
        handle.post_reshard()
        handle._prefetched = False
