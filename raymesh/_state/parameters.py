"""Names an optimizer's parameters by where a `State` holds them."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

from raymesh._state.flat_shards import FlatRun
from raymesh._state.modules import Model
from raymesh._state.restoring import path_of
from raymesh._state.stored import Keys
from raymesh._state.wrappers import is_flattened
from raymesh.errors import ConfigError


class Parameter(NamedTuple):
    tensor: Any
    names: list[str]
    """Only FSDP1's flat parameter has several: one for each of its runs."""
    owner: Keys = ()
    """Where the `State` holds its module."""
    runs: tuple[FlatRun, ...] = ()
    flat_length: int = 0
    is_per_rank: bool = False
    is_unnamed: bool = False
    """Whether the `State` holds it only through an optimizer."""


class Parameters:
    """Collects a `State`'s modules and tensors. Ask for names only when all have been added."""

    def __init__(self) -> None:
        self._models: list[tuple[Keys, Model, bool]] = []
        self._tensors: list[tuple[Keys, Any, bool]] = []

    def add_model(self, keys: Keys, model: Model, is_per_rank: bool) -> None:
        self._models.append((keys, model, is_per_rank))

    def add_tensor(self, keys: Keys, tensor: Any, is_per_rank: bool) -> None:
        self._tensors.append((keys, tensor, is_per_rank))

    def named(self, keys: Keys, tensors: list[Any]) -> dict[int, Parameter]:
        """By id, for the optimizer at `keys`. Names that collide begin with their module's."""
        found: dict[int, Parameter] = {}
        for tensor in tensors:
            known = self._by_id.get(id(tensor))
            if known is None and is_flattened(tensor):
                raise ConfigError(
                    f"{path_of(keys)} has FSDP's shards of a model that the State lacks. Give "
                    "State() the FullyShardedDataParallel model too"
                )
            unnamed = Parameter(tensor, [f"#{len(found)}"], is_unnamed=True)
            found.setdefault(id(tensor), known or unnamed)
        names = [name for each in found.values() for name in each.names]
        if len(set(names)) == len(names):
            return found
        return {key: each._replace(names=_long_names(each)) for key, each in found.items()}

    def has_beside(self, name: str, others: Iterable[Parameter]) -> bool:
        """Whether this rank has a parameter of that name, in a module that has one of `others`."""
        return name in self._owners and any(each.owner in self._owners[name] for each in others)

    @functools.cached_property
    def _owners(self) -> dict[str, set[Keys]]:
        owners: dict[str, set[Keys]] = {}
        for each in self._by_id.values():
            for name in (*each.names, *_long_names(each)):
                owners.setdefault(name, set()).add(each.owner)
        return owners

    @functools.cached_property
    def _by_id(self) -> dict[int, Parameter]:
        found: dict[int, Parameter] = {}
        for keys, model, is_per_rank in self._models:
            for each in _of_model(keys, model):
                own = each._replace(is_per_rank=True) if is_per_rank else each
                found.setdefault(id(each.tensor), own)
        for keys, tensor, is_per_rank in self._tensors:
            name = ".".join(map(str, keys))
            found.setdefault(id(tensor), Parameter(tensor, [name], is_per_rank=is_per_rank))
        return found


def _of_model(keys: Keys, model: Model) -> Iterable[Parameter]:
    for shard in model.unwrapped.flat_shards:
        names = [run.names[0] for run in shard.runs]
        yield Parameter(shard.parameter, names, keys, tuple(shard.runs), shard.local.numel())
        for run in shard.runs:
            if run.original is not None and shard.is_sharded:
                yield Parameter(run.original, run.names[:1], keys, (run,), run.length)
            elif run.original is not None:
                yield Parameter(run.original, run.names[:1], keys)
    for name, tensor in model.parameters.items():
        if not is_flattened(tensor):
            yield Parameter(tensor, [name], keys)


def _long_names(parameter: Parameter) -> list[str]:
    return [".".join([*map(str, parameter.owner), name]) for name in parameter.names]
