"""A `State`'s schedulers, scalers, generators and other objects that save and load themselves."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

from raymesh._state.parameters import Parameters
from raymesh._state.restoring import Entry, Restoring, items_of, mismatch, path_of
from raymesh._state.stored import Keys
from raymesh._state.values import plan_pieces
from raymesh._state.wrappers import loaded


class StatefulEntry:
    is_required = True

    def __init__(self, keys: Keys, value: Any) -> None:
        self._keys = keys
        self._value = value

    def save(self) -> Any:
        return self._value.state_dict()

    def objects(self, restoring: Restoring) -> Iterator[Keys]:
        if not restoring.has_pieces_under(self._keys):
            yield self._keys

    def plan(self, restoring: Restoring, survey: Any) -> None:
        own = self.save()
        if isinstance(own, dict) and not isinstance(survey, dict):
            raise mismatch(
                f"{path_of(self._keys)} is a {type(self._value).__name__}, and the commit has a "
                f"{type(survey).__name__} there"
            )
        if isinstance(self._value, loaded("torch.optim.lr_scheduler", "LRScheduler")):
            _check_scheduler(self._keys, self._value, survey)
        plan_pieces(restoring, self._keys, own)

    def load(self, committed: Any) -> Any:
        self._value.load_state_dict(committed)
        return self._value


class GeneratorEntry:
    is_required = True

    def __init__(self, keys: Keys, generator: Any) -> None:
        self._keys = keys
        self._generator = generator

    def save(self) -> Any:
        return self._generator.get_state()

    def objects(self, restoring: Restoring) -> Iterable[Keys]:
        return ()

    def plan(self, restoring: Restoring, survey: Any) -> None:
        own = self.save()
        restoring.check_tensor(self._keys, own.shape, own.dtype)
        restoring.fill(self._keys, own)

    def load(self, committed: Any) -> Any:
        self._generator.set_state(committed)
        return self._generator


class SchedulersEntry:
    """A list of schedulers, each saved under the name of its optimizer's first parameter.

    A rank of a pipeline has one for each of its stages, so an index would change with the size.
    """

    is_required = True

    def __init__(self, keys: Keys, value: Any, by_index: Entry, parameters: Parameters) -> None:
        self._keys = keys
        self._value = value
        self._by_index = by_index
        self._parameters = parameters
        self._chosen: list[Any] | None = None

    def _names(self) -> list[str] | None:
        firsts = [
            next(iter(each.optimizer.param_groups[0]["params"]), None) for each in self._value
        ]
        named = self._parameters.named(self._keys, [each for each in firsts if each is not None])
        return [each.names[0] for each in named.values()] if len(named) == len(firsts) else None

    def save(self) -> Any:
        names = self._names()
        if names is None:
            return self._by_index.save()
        return {name: each.state_dict() for name, each in zip(names, self._value, strict=True)}

    def objects(self, restoring: Restoring) -> Iterator[Keys]:
        yield self._keys

    def plan(self, restoring: Restoring, survey: Any) -> None:
        names = self._names()
        committed = items_of(survey)
        if names is None or not any(isinstance(key, str) for key in committed):
            self._by_index.plan(restoring, survey)
            return
        self._chosen = []
        for name, scheduler in zip(names, self._value, strict=True):
            # Where the stages are cut anew, any scheduler will do if all were alike.
            if name not in committed and len(set(map(repr, committed.values()))) > 1:
                raise mismatch(f"the commit has no scheduler for {name!r} in {path_of(self._keys)}")
            chosen = committed.get(name, next(iter(committed.values())))
            _check_scheduler(self._keys, scheduler, items_of(chosen))
            self._chosen.append(copy.deepcopy(chosen))

    def load(self, committed: Any) -> Any:
        if self._chosen is None:
            return self._by_index.load(committed)
        for scheduler, chosen in zip(self._value, self._chosen, strict=True):
            scheduler.load_state_dict(chosen)
        return self._value


def _check_scheduler(keys: Keys, scheduler: Any, committed: dict[str, Any]) -> None:
    """A scheduler loads any dictionary without complaint, even that of another kind."""
    own = scheduler.state_dict()
    lacking = [key for key in own if key not in committed and not key.startswith("_")]
    if lacking:
        raise mismatch(
            f"{path_of(keys)} is a {type(scheduler).__name__}, and the commit lacks its {lacking}"
        )
    if len(own.get("base_lrs", ())) != len(committed.get("base_lrs", ())):
        raise mismatch(f"{path_of(keys)} has another number of parameter groups in the commit")
