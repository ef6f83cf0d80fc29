"""A `State`'s modules, saved under the keys of torch's `get_model_state_dict`."""

import functools
from collections.abc import Iterator
from typing import Any

from raymesh._memory.addresses import start_of
from raymesh._state.flat_shards import FlatRun, FlatShard
from raymesh._state.restoring import Restoring, items_of, mismatch, name_of_dtype, path_of
from raymesh._state.stored import Keys
from raymesh._state.values import plan_pieces
from raymesh._state.wrappers import FLAT_PARAMETER, Unwrapped, is_lazy
from raymesh._values.pieces import is_dtensor
from raymesh._values.samples import may_differ
from raymesh._values.sharded_tensors import is_sharded_tensor
from raymesh._values.tensors import plain_tensor_types

_EXTRA_STATE = "_extra_state"


class Model:
    """One module, with its state as it is now."""

    def __init__(self, module: Any) -> None:
        self.unwrapped = Unwrapped(module)
        self.state_dict = self.unwrapped.state_dict()
        self.flat: dict[str, tuple[FlatShard, FlatRun]] = {
            name: (shard, run)
            for shard in self.unwrapped.flat_shards
            for run in shard.runs
            for name in run.names
        }
        self.keys: dict[str, str] = {}
        """Maps each name, but for those of FSDP1's parameters, to its key in `state_dict`."""
        for key in self.state_dict:
            name = self.unwrapped.name_of(key)
            if name not in self.flat and not name.endswith(FLAT_PARAMETER):
                self.keys[name] = key

    @property
    def names(self) -> list[str]:
        return [*self.flat, *self.keys]

    @functools.cached_property
    def parameters(self) -> dict[str, Any]:
        return dict(self.unwrapped.parameters())

    def flat_pieces(self) -> Iterator[tuple[str, Any]]:
        for name, (shard, run) in self.flat.items():
            if run.shape or run.length:  # A scalar has no empty piece.
                yield name, run.piece_of_shard(shard.local)

    def save(self) -> dict[str, Any]:
        saved = dict(self.flat_pieces())
        saved |= {name: self.state_dict[key] for name, key in self.keys.items()}
        for name in self.unwrapped.buffers_of_another_rank():
            # A commit lets scalars and running statistics differ. Other buffers must agree.
            if name in saved and not may_differ(name, saved[name].shape):
                del saved[name]
        return saved


class ModulesEntry:
    """A module, or several whose names don't collide, such as a rank's stages of a pipeline."""

    is_required = True

    def __init__(self, keys: Keys, value: Any, models: list[Model]) -> None:
        self.keys = keys
        self.models = models
        self._value = value

    def save(self) -> dict[str, Any]:
        return {name: value for model in self.models for name, value in model.save().items()}

    def objects(self, restoring: Restoring) -> Iterator[Keys]:
        for model in self.models:
            for name, key in model.keys.items():
                keys = (*self.keys, name)
                is_free = _is_free_form(name, model.state_dict[key])
                if is_free and not restoring.has_pieces_under(keys):
                    yield keys

    def plan(self, restoring: Restoring, survey: Any) -> None:
        committed = set(restoring.keys_in(self.keys, survey))
        for model in self.models:
            for name, (shard, run) in model.flat.items():
                restoring.check_tensor((*self.keys, name), run.shape, shard.local.dtype)
            for name, piece in model.flat_pieces():
                restoring.fill((*self.keys, name), piece)
            for name, key in model.keys.items():
                keys = (*self.keys, name)
                value = model.state_dict[key]
                if name not in committed:
                    raise mismatch(f"the State has {path_of(keys)}, and the commit doesn't")
                if _is_free_form(name, value):
                    plan_pieces(restoring, keys, value)
                else:
                    _plan_tensor(restoring, keys, value, name in model.parameters)
        own = {name for model in self.models for name in model.names}
        if committed - own:
            restoring.check_left_out(
                [(*self.keys, name) for name in sorted(committed - own, key=str)],
                may_be_a_stage=all(model.unwrapped.may_be_a_stage() for model in self.models),
            )

    def load(self, committed: Any) -> Any:
        for model in self.models:
            for name, key in model.keys.items():
                model.state_dict[key] = items_of(committed)[name]
            # Most tensors are filled already. This loads the rest, and runs the modules' hooks.
            model.unwrapped.load_state_dict(model.state_dict)
        return self._value


def _is_free_form(name: str, value: Any) -> bool:
    """Whether the module takes whatever was committed, of any shape."""
    is_tensor: bool = isinstance(value, plain_tensor_types())
    if name.endswith(_EXTRA_STATE) or not is_tensor or is_sharded_tensor(value):
        return True
    return bool(is_lazy(value) or value.is_quantized or value.is_sparse)


def _plan_tensor(restoring: Restoring, keys: Keys, tensor: Any, is_parameter: bool) -> None:
    stored = restoring.tensors.get(keys)
    if not is_parameter and not is_dtensor(tensor):
        # A buffer may get its size in the first pass, and mixed precision casts it then.
        is_cast = stored is not None and stored.dtype != name_of_dtype(tensor.dtype)
        if not tensor.numel() or (is_cast and stored and stored.shape == tensor.shape):
            restoring.whole.append(keys)
            return
    if stored is None and type(tensor) not in plain_tensor_types() and not is_dtensor(tensor):
        restoring.fill(keys, tensor)  # A wrapper's tensors aren't listed, so reading checks them.
        return
    restoring.check_tensor(keys, tensor.shape, tensor.dtype)
    restoring.claimed.add(start_of(tensor))
    restoring.fill(keys, tensor)
