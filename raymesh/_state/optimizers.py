"""A `State`'s optimizers, saved by their parameters' names as torch's `get_state_dict` does."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from raymesh._state.flat_shards import FlatRun
from raymesh._state.parameters import Parameter, Parameters
from raymesh._state.restoring import (
    Restoring,
    items_of,
    left_out_error,
    mismatch,
    name_of_dtype,
    path_of,
)
from raymesh._state.stored import Keys, StoredTensor
from raymesh._state.values import plan_pieces
from raymesh._state.wrappers import is_lazy, local_optimizer
from raymesh._values.per_rank import PerRank
from raymesh._values.pieces import is_dtensor
from raymesh._values.tensors import plain_tensor_types

_COUNTERS = frozenset({"step", "mu_product", "eta", "mu"})
"""The scalars of torch's optimizers. Only these names tell them from a scalar's moments."""
_NO_SETTINGS = ("params", "param_names")
_UNNAMED = "parameters"
"""The key for the values of parameters that the `State` holds nowhere else."""


class Optimizer:
    """One optimizer, with its state as it is now."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.local = local_optimizer(optimizer)
        self.state_dict = self.local.state_dict()

    @property
    def is_standard(self) -> bool:
        groups = items_of(self.state_dict).get("param_groups", ())
        sizes = [len(group["params"]) for group in self.local.param_groups]
        return "state" in self.state_dict and [len(each["params"]) for each in groups] == sizes

    @property
    def tensors(self) -> list[Any]:
        return [tensor for group in self.optimizer.param_groups for tensor in group["params"]]

    @functools.cached_property
    def numbers(self) -> dict[int, Any]:
        """The key in `state_dict` of each parameter whose state this rank keeps, by its id."""
        groups = zip(self.local.param_groups, self.state_dict["param_groups"], strict=True)
        return {
            id(tensor): number
            for live, saved in groups
            for tensor, number in zip(live["params"], saved["params"], strict=True)
        }

    @property
    def groups(self) -> list[dict[str, Any]]:
        is_zero = self.local is not self.optimizer
        return list(self.optimizer.param_groups if is_zero else self.state_dict["param_groups"])

    @property
    def extras(self) -> dict[str, Any]:
        """What a subclass has added to `state_dict`."""
        return {k: v for k, v in self.state_dict.items() if k not in ("state", "param_groups")}

    def state_of(self, tensor: Any) -> dict[str, Any]:
        return self.state_dict["state"].get(self.numbers.get(id(tensor))) or {}

    def load(self, states: dict[int, Any], settings: list[Any], extras: dict[str, Any]) -> None:
        """`states` go by the parameters' ids."""
        groups = [
            {key: group[key] for key in _NO_SETTINGS if key in group} | own
            for group, own in zip(self.state_dict["param_groups"], settings, strict=True)
        ]
        numbered = {self.numbers[key]: state for key, state in states.items()}
        self.local.load_state_dict({**extras, "state": numbered, "param_groups": groups})
        if self.local is not self.optimizer:
            for group, own in zip(self.optimizer.param_groups, settings, strict=True):
                group.update(own)
        for tensor in self.tensors:
            # torch casts the state to the parameter's dtype, which would round float32 moments.
            for key, value in states.get(id(tensor), {}).items():
                cast = self.local.state.get(tensor, {}).get(key)
                if _is_tensor(value) and _is_tensor(cast) and cast.dtype != value.dtype:
                    self.local.state[tensor][key] = value.to(cast.device)
                elif isinstance(value, str):  # It takes a text for a list, and garbles it.
                    self.local.state[tensor][key] = value


class _OwnParameter(NamedTuple):
    optimizer: Optimizer
    tensor: Any
    parameter: Parameter


class OptimizersEntry:
    """An optimizer, or several for different parameters, such as those of a rank's stages."""

    is_required = True

    def __init__(
        self, keys: Keys, value: Any, optimizers: list[Optimizer], parameters: Parameters
    ) -> None:
        self._keys = keys
        self._value = value
        self._optimizers = optimizers
        self._all_parameters = parameters
        self._stored_as: dict[str, Any] = {}
        """The commit's key for each name. That is a number in an optimizer's own `state_dict`."""
        self._settings: list[list[dict[str, Any]]] = []
        self._flat_states: dict[int, dict[str, Any]] = {}

    @functools.cached_property
    def _parameters(self) -> dict[int, Parameter]:
        tensors = [tensor for each in self._optimizers for tensor in each.tensors]
        return self._all_parameters.named(self._keys, tensors)

    def _held(self) -> Iterator[_OwnParameter]:
        """The parameters whose state this rank keeps."""
        for optimizer in self._optimizers:
            for tensor in optimizer.tensors:
                if id(tensor) in optimizer.numbers:
                    yield _OwnParameter(optimizer, tensor, self._parameters[id(tensor)])

    def _names_in(self, group: dict[str, Any]) -> list[str]:
        return [name for tensor in group["params"] for name in self._parameters[id(tensor)].names]

    def _unnamed(self) -> dict[str, Any]:
        return {each.names[0]: each.tensor for each in self._parameters.values() if each.is_unnamed}

    def save(self) -> dict[str, Any]:
        states: dict[str, Any] = {}
        for optimizer, tensor, parameter in self._held():
            state = optimizer.state_of(tensor)
            if parameter.is_per_rank:
                states[parameter.names[0]] = PerRank(state)
            elif state and not parameter.runs:
                states[parameter.names[0]] = state
            elif state:
                for name, run in _own_runs(parameter):
                    states[name] = {key: _of_run(parameter, run, v) for key, v in state.items()}
        saved: dict[str, Any] = {"state": states, "param_groups": []}
        for each in self._optimizers:
            for live, group in zip(each.optimizer.param_groups, each.groups, strict=True):
                saved["param_groups"].append(group | {"params": self._names_in(live)})
            saved |= each.extras
        unnamed = {name: tensor.detach() for name, tensor in self._unnamed().items()}
        return saved | {_UNNAMED: unnamed} if unnamed else saved

    def objects(self, restoring: Restoring) -> Iterator[Keys]:
        yield (*self._keys, "param_groups")

    def plan(self, restoring: Restoring, survey: Any) -> None:
        groups = items_of(survey).get("param_groups")
        if not isinstance(groups, list):
            raise mismatch(f"{path_of(self._keys)} is an optimizer, but not in the commit")
        self._match_groups(restoring, groups)
        for held in self._held():
            if held.parameter.runs:
                self._plan_flat_state(restoring, held)
            elif not held.parameter.is_per_rank:
                self._plan_state(restoring, held)
        for name, tensor in self._unnamed().items():
            restoring.check_tensor((*self._keys, _UNNAMED, name), tensor.shape, tensor.dtype)
            restoring.fill((*self._keys, _UNNAMED, name), tensor.detach())
        for key in restoring.keys_in(self._keys, survey):
            if key not in ("state", "param_groups", _UNNAMED):
                plan_pieces(restoring, (*self._keys, key), self._optimizers[0].extras.get(key))

    def _match_groups(self, restoring: Restoring, groups: list[dict[str, Any]]) -> None:
        where = path_of(self._keys)
        names = [name for each in self._parameters.values() for name in each.names]
        stored = [key for group in groups for key in group["params"]]
        if stored and not any(isinstance(key, str) for key in stored):
            if len(stored) != len(names):
                raise mismatch(
                    f"{where} has {len(names)} parameters, and {len(stored)} in the commit"
                )
            self._stored_as = dict(zip(names, stored, strict=True))
        else:
            self._stored_as = {name: name for name in names}
            # The other names are those of other ranks' stages.
            for name in () if restoring.partial else sorted(set(stored) - set(names)):
                if self._all_parameters.has_beside(name, self._parameters.values()):
                    raise left_out_error(f"the parameter {name!r} in {where}")
        numbers = {key: n for n, group in [*enumerate(groups)][::-1] for key in group["params"]}
        for name, key in self._stored_as.items():
            if key not in numbers:
                raise mismatch(f"{where} has the parameter {name!r}, but not in the commit")
        for each in self._optimizers:
            settings = []
            taken: set[int] = set()
            for index, live in enumerate(each.optimizer.param_groups):
                sources = sorted({numbers[self._stored_as[name]] for name in self._names_in(live)})
                found = [_settings_of(groups[number]) for number in sources]
                if taken.intersection(sources) or len(set(map(repr, found))) > 1:
                    raise mismatch(f"{where} groups its parameters in another way than the commit")
                taken.update(sources)
                if not found:
                    is_empty_too = index < len(groups) and not groups[index]["params"]
                    found = [_settings_of(groups[index] if is_empty_too else live)]
                _check_kind(where, each, live, found[0])
                settings.append(found[0])
            self._settings.append(settings)

    def _state_keys(self, name: str) -> Keys:
        return (*self._keys, "state", self._stored_as[name])

    def _plan_state(self, restoring: Restoring, held: _OwnParameter) -> None:
        keys = self._state_keys(held.parameter.names[0])
        live = held.optimizer.state_of(held.tensor)
        restoring.whole.append(keys)
        if is_lazy(held.tensor):  # It has no shape yet, so its state comes whole.
            return
        for found in restoring.tensors_under(keys):
            stored = restoring.tensors[found]
            is_direct = len(found) == len(keys) + 1
            if isinstance(stored.dtype, str) and (is_direct or stored.was_in_pieces):
                is_counter = not stored.shape and (held.tensor.dim() or found[-1] in _COUNTERS)
                if not is_counter:
                    current = live.get(found[-1]) if is_direct else None
                    restoring.fill(found, _room_for(stored, held.tensor, current))

    def _plan_flat_state(self, restoring: Restoring, held: _OwnParameter) -> None:
        import torch

        parameter = held.parameter
        live = held.optimizer.state_of(held.tensor)
        flat = self._flat_states.setdefault(id(held.tensor), {})
        for name, run in _own_runs(parameter):
            keys = self._state_keys(name)
            restoring.whole.append(keys)
            for found in restoring.tensors_under(keys):
                stored = restoring.tensors[found]
                key = found[len(keys)]
                if not stored.shape and (run.shape or key in _COUNTERS):
                    continue
                if stored.shape != run.shape or len(found) > len(keys) + 1:
                    raise mismatch(
                        f"{path_of(found)} doesn't have its parameter's shape, so FSDP1 can't "
                        "flatten it"
                    )
                if key not in flat:
                    dtype = getattr(torch, stored.dtype)
                    flat[key] = held.tensor.new_zeros(parameter.flat_length, dtype=dtype)
                    is_complete = all(
                        (*self._state_keys(other), key) in restoring.tensors
                        for other, _ in _own_runs(parameter)
                    )
                    if is_complete and _is_flat(parameter, live.get(key)):
                        flat[key] = live[key] if live[key].dtype == dtype else flat[key]
                restoring.fill(found, _piece(parameter, run, flat[key]))

    def load(self, committed: Any) -> Any:
        stored = items_of(committed.get("state"))
        states: dict[int, Any] = {}
        for _, tensor, parameter in self._held():
            names = (
                [name for name, _ in _own_runs(parameter)] if parameter.runs else parameter.names
            )
            state: dict[str, Any] = {}
            for name in reversed(names):
                state |= stored.get(self._stored_as[name]) or {}
            if state:
                states[id(tensor)] = state | self._flat_states.get(id(tensor), {})
        for name, tensor in self._unnamed().items():
            tensor.detach().copy_(committed[_UNNAMED][name])
        extras = {k: v for k, v in committed.items() if k != _UNNAMED}
        for each, settings in zip(self._optimizers, self._settings, strict=True):
            each.load({k: v for k, v in states.items() if k in each.numbers}, settings, extras)
        return self._value


def _is_tensor(value: Any) -> bool:
    return isinstance(value, plain_tensor_types())


def _own_runs(parameter: Parameter) -> list[tuple[str, FlatRun]]:
    """A rank with none of a parameter's elements takes no steps for it, so it has no say."""
    pairs = zip(parameter.names, parameter.runs, strict=True)
    return [(name, run) for name, run in pairs if not run.is_elsewhere]


def _is_flat(parameter: Parameter, value: Any) -> bool:
    return _is_tensor(value) and value.shape == (parameter.flat_length,)


def _piece(parameter: Parameter, run: FlatRun, flat: Any) -> Any:
    return run.piece(flat) if parameter.tensor is run.original else run.piece_of_shard(flat)


def _of_run(parameter: Parameter, run: FlatRun, value: Any) -> Any:
    """Each run gets a copy of a counter. Unflattened, a shared one would count each step often."""
    if _is_flat(parameter, value):
        return _piece(parameter, run, value)
    return value.clone() if _is_tensor(value) else value


def _settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _NO_SETTINGS}


def _check_kind(where: str, own: Optimizer, live: dict[str, Any], stored: dict[str, Any]) -> None:
    """A scheduler or a new version of torch adds settings. Another optimizer has other ones."""
    lacking = sorted(own.local.defaults.keys() - stored.keys())
    extra = sorted(stored.keys() - live.keys() - {"initial_lr"})
    if lacking and extra:
        raise mismatch(f"{where} has the settings {lacking}, and the commit's optimizer {extra}")


def _room_for(stored: StoredTensor, parameter: Any, current: Any) -> Any:
    """A tensor to fill, cut and placed as the optimizer would have made it."""
    import torch

    is_alike = _is_tensor(current) and is_dtensor(current) == is_dtensor(parameter)
    if is_alike and (current.shape, name_of_dtype(current.dtype)) == (stored.shape, stored.dtype):
        return current
    dtype = getattr(torch, stored.dtype)
    if stored.shape == parameter.shape:
        return torch.empty_like(parameter, dtype=dtype, requires_grad=False)
    return parameter.detach().new_zeros(stored.shape, dtype=dtype)
