"""Chooses how each value of a `State` is saved and loaded."""

from typing import Any

from raymesh._state.modules import Model, ModulesEntry
from raymesh._state.optimizers import Optimizer, OptimizersEntry
from raymesh._state.parameters import Parameters
from raymesh._state.restoring import Entry, items_of, path_of
from raymesh._state.stateful import GeneratorEntry, SchedulersEntry, StatefulEntry
from raymesh._state.stored import Keys
from raymesh._state.values import ContainerEntry, PerRankEntry, TensorEntry, ValueEntry
from raymesh._state.wrappers import loaded, module_of
from raymesh._values.contents import ATOMS, find, holds_pieces
from raymesh._values.per_rank import PerRank
from raymesh._values.sharded_tensors import is_sharded_tensor
from raymesh._values.tensors import is_plain_array, plain_tensor_types
from raymesh.errors import ConfigError

_MAX_DEPTH = 32
"""A container may hold itself."""


def entries_of(named: dict[str, Any]) -> dict[str, Entry]:
    parameters = Parameters()
    return {name: _entry((name,), value, parameters, False) for name, value in named.items()}


def refuse_late_model(name: str, value: Any) -> None:
    """A new `State` would have `None` under that name, and so nothing to load the value into."""
    if _is_stateful(value) or module_of(value) is not None:
        raise ConfigError(
            f"state.{name} was None, so a {type(value).__name__} there couldn't be restored. Give "
            "it to State() from the start, or keep a copy of its state_dict() instead"
        )
    if holds_pieces(value):
        raise ConfigError(
            f"state.{name} was None, so the sharded tensors there would come back whole. Give "
            f"State() ones like them from the start, such as {name}=deepcopy(model.state_dict())"
        )


def refuse_hidden_models(name: str, value: Any, depth: int = 0) -> None:
    """An object without `state_dict` is restored as a copy, which would leave its model behind."""
    if isinstance(value, PerRank):
        refuse_hidden_models(name, value.value, depth)
    elif isinstance(value, dict | list | tuple):
        for inner in items_of(value).values() if depth < _MAX_DEPTH else ():
            refuse_hidden_models(name, inner, depth + 1)
    elif type(value) not in ATOMS and not _is_stateful(value) and module_of(value) is None:
        kinds = (loaded("torch.nn", "Module"), loaded("torch.optim", "Optimizer"))
        hidden = find(value, lambda each: isinstance(each, kinds))
        if hidden is not None:
            raise ConfigError(
                f"state.{name} has a {type(hidden).__name__} inside a {type(value).__name__}, "
                "where it can't be restored in place. Give it to State() under a name of its own, "
                f"or give {type(value).__name__} a state_dict and a load_state_dict"
            )


def _entry(keys: Keys, value: Any, parameters: Parameters, is_per_rank: bool) -> Entry:
    if isinstance(value, PerRank):
        return PerRankEntry(keys, value, _entry(keys, value.value, parameters, True))
    if is_sharded_tensor(value):
        return ValueEntry(keys, value)
    if isinstance(value, plain_tensor_types()) or is_plain_array(value):
        parameters.add_tensor(keys, value, is_per_rank)
        return TensorEntry(keys, value)
    if isinstance(value, loaded("torch", "Generator")):
        return GeneratorEntry(keys, value)
    several = list(value) if type(value) in (list, tuple) and value else [value]
    found = _modules(keys, value, several, parameters, is_per_rank)
    found = found or _optimizers(keys, value, several, parameters)
    if found is not None:
        return found
    if _is_stateful(value):
        return StatefulEntry(keys, value)
    if not isinstance(value, dict | list | tuple) or len(keys) > _MAX_DEPTH:
        return ValueEntry(keys, value)
    inner = {
        key: _entry((*keys, key), each, parameters, is_per_rank)
        for key, each in items_of(value).items()
        if not _is_plain(each, _MAX_DEPTH)
    }
    container = ContainerEntry(keys, value, inner)
    scheduler = loaded("torch.optim.lr_scheduler", "LRScheduler")
    if all(isinstance(each, scheduler) for each in several):
        return SchedulersEntry(keys, value, container, parameters)
    return container


def _modules(
    keys: Keys, value: Any, several: list[Any], parameters: Parameters, is_per_rank: bool
) -> Entry | None:
    if any(module_of(each) is None for each in several):
        return None
    models = [Model(module_of(each)) for each in several]
    names = [name for model in models for name in model.names]
    if len(set(names)) < len(names):
        return None
    for model in models:
        if is_per_rank and model.flat:
            raise ConfigError(f"{path_of(keys)} is sharded by FSDP, so it can't be a PerRank")
        parameters.add_model(keys, model, is_per_rank)
    return ModulesEntry(keys, value, models)


def _optimizers(keys: Keys, value: Any, several: list[Any], parameters: Parameters) -> Entry | None:
    if not all(isinstance(each, loaded("torch.optim", "Optimizer")) for each in several):
        return None
    optimizers = [Optimizer(each) for each in several]
    if not all(each.is_standard for each in optimizers):
        return None
    tensors = [id(tensor) for each in optimizers for tensor in each.tensors]
    if len(several) > 1 and (len(set(tensors)) < len(tensors) or any(o.extras for o in optimizers)):
        return None
    return OptimizersEntry(keys, value, optimizers, parameters)


def _is_stateful(value: Any) -> bool:
    methods = (getattr(type(value), name, None) for name in ("state_dict", "load_state_dict"))
    if all(map(callable, methods)):
        return True
    own = getattr(value, "__dict__", {})
    return not isinstance(value, type) and "state_dict" in own and "load_state_dict" in own


def _is_plain(value: Any, depth: int) -> bool:
    """A quick test for what needs no entry, such as a long history of metrics."""
    kind = type(value)
    if kind not in (dict, list, tuple) or not depth:
        return kind in ATOMS
    inner = value.values() if kind is dict else value
    return ATOMS.issuperset(map(type, inner)) or all(_is_plain(each, depth - 1) for each in inner)
