"""`State`, its form in a commit, and how it is restored from one."""

from typing import Any

from raymesh._public_names import public
from raymesh._state.entries import entries_of, refuse_hidden_models, refuse_late_model
from raymesh._state.restoring import Restoring, mismatch
from raymesh._state.stored import StoredCommit
from raymesh._values.per_rank import PerRank


@public
class State:
    """What a training loop commits and restores. Its names are attributes.

    Modules, optimizers and anything else with `state_dict` and `load_state_dict` are saved and
    loaded through those. Other values are kept as they are.
    """

    __slots__ = ("__dict__", "_per_rank")

    def __init__(self, /, **named: Any) -> None:
        self._per_rank: set[str] = set()
        for name, value in named.items():
            refuse_hidden_models(name, value)
            _assign(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_per_rank":
            return object.__setattr__(self, name, value)
        if name not in vars(self):
            raise AttributeError(
                f"this State has no {name!r}. Give State() every name from the start, such as "
                f"{name}=None, so that a new State matches the commit"
            )
        if vars(self)[name] is None:
            refuse_late_model(name, value.value if isinstance(value, PerRank) else value)
        return _assign(self, name, value)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"this State has no {name!r}. It has {', '.join(vars(self))}")

    def __repr__(self) -> str:
        shown = [
            f"{name}={value!r}"
            if isinstance(value, int | float | str | None)
            else f"{name}=<{type(value).__name__}>"
            for name, value in vars(self).items()
        ]
        return f"State({', '.join(shown)})"


def saved_form(state: State) -> dict[str, Any]:
    """The dictionary to commit. Its tensors are the live ones, and not copies."""
    return {name: entry.save() for name, entry in entries_of(_marked(state)).items()}


def restore_state(state: State, commit: StoredCommit, *, partial: bool) -> None:
    """Reads the commit twice: once to check it against the state, and once to fill the tensors."""
    entries = entries_of(_marked(state))
    restoring = Restoring(commit.tensors, partial, commit)
    objects = [keys for entry in entries.values() for keys in entry.objects(restoring)]
    survey = commit.read({}, objects)
    if not isinstance(survey, dict):
        raise mismatch(f"the commit is a {type(survey).__name__}, and not a dictionary")
    names = restoring.keys_in((), survey)
    for name in entries:
        if name not in names:
            raise mismatch(f"the State has {name!r}, and the commit has only {names}")
    restoring.check_left_out([(name,) for name in names if name not in entries])
    for name, entry in entries.items():
        entry.plan(restoring, survey.get(name))
    committed = commit.read(restoring.into, [*objects, *restoring.whole])
    for name, entry in entries.items():
        _assign(state, name, entry.load(committed.get(name)))


def _assign(state: State, name: str, value: Any) -> None:
    """A name stays a `PerRank` once it has been one."""
    if isinstance(value, PerRank):
        state._per_rank = state._per_rank | {name}  # noqa: SLF001
        value = value.value
    vars(state)[name] = value


def _marked(state: State) -> dict[str, Any]:
    per_rank = state._per_rank  # noqa: SLF001
    return {name: PerRank(each) if name in per_rank else each for name, each in vars(state).items()}
