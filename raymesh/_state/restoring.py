"""One restore of a `State`: what the commit lists, and what the state's entries ask of it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

from raymesh._state.stored import Keys, StoredCommit, StoredTensor
from raymesh._values.tensors import is_plain_array, plain_tensor_types
from raymesh.errors import ConfigError


class Entry(Protocol):
    """One value of a `State`. It is made anew for each commit and each restore."""

    is_required: bool
    """Whether the program holds on to the value, so that it must be loaded in place."""

    def save(self) -> Any: ...

    def objects(self, restoring: "Restoring") -> Iterable[Keys]:
        """Where the commit may have objects, which can't be unpickled without their tensors."""

    def plan(self, restoring: "Restoring", survey: Any) -> None:
        """Asks for tensors, and changes nothing. `survey` is the committed value without them."""

    def load(self, committed: Any) -> Any:
        """Returns what the `State` holds from now on."""


class Restoring:
    def __init__(
        self, tensors: Mapping[Keys, StoredTensor], partial: bool, commit: StoredCommit | None
    ) -> None:
        """There is no `commit` for the value of a `PerRank`, which has been read already."""
        self.tensors = tensors
        self.partial = partial
        self.into: dict[Any, Any] = {}
        self.whole: list[Keys] = []
        self.claimed: set[int] = set()
        """The addresses of the tensors and containers that will be filled in place."""
        self._commit = commit
        self._under: dict[Keys, list[Keys]] = {}
        for keys in tensors:
            for depth in range(len(keys) + 1):
                self._under.setdefault(keys[:depth], []).append(keys)

    def tensors_under(self, keys: Keys) -> list[Keys]:
        return self._under.get(keys, [])

    def has_pieces_under(self, keys: Keys) -> bool:
        return any(self.tensors[each].was_in_pieces for each in self.tensors_under(keys))

    def keys_in(self, keys: Keys, survey: Any) -> list[Any]:
        """The keys or indices of a committed container, with those that the survey leaves out."""
        depth = len(keys)
        listed = [each[depth] for each in self.tensors_under(keys) if len(each) > depth]
        return list(dict.fromkeys([*items_of(survey), *listed]))

    def fill(self, keys: Keys, target: Any) -> None:
        place = self.into
        for key in keys[:-1]:
            place = place.setdefault(key, {})
        place[keys[-1]] = target

    def check_tensor(self, keys: Keys, shape: Iterable[int], dtype: Any) -> None:
        stored = self.tensors.get(keys)
        if stored is None:
            raise mismatch(f"the State has a tensor at {path_of(keys)}, and the commit has none")
        if (stored.shape, stored.dtype) != (tuple(shape), name_of_dtype(dtype)):
            raise mismatch(
                f"at {path_of(keys)} the commit has a {stored.dtype} {list(stored.shape)}, and "
                f"the State a {name_of_dtype(dtype)} {list(shape)}"
            )

    def check_left_out(self, left_out: Iterable[Keys], *, may_be_a_stage: bool = False) -> None:
        """A rank needn't ask for what only some ranks held, such as another stage of a pipeline.

        In a group that has grown, a stage may also have given some of its layers away.
        """
        commit = self._commit
        if self.partial or (may_be_a_stage and commit is not None and commit.has_grown):
            return
        for keys in left_out:
            if commit is None or commit.is_on_every_rank(keys):
                raise left_out_error(path_of(keys))


def items_of(container: Any) -> dict[Any, Any]:
    """By key or by index. Anything but a dictionary, a list or a tuple has none."""
    if isinstance(container, list | tuple):
        return dict(enumerate(container))
    return container if isinstance(container, dict) else {}


def list_tensors(keys: Keys, value: Any) -> Iterator[tuple[Keys, StoredTensor]]:
    """Lists a value that has been read whole, as a commit would."""
    if isinstance(value, plain_tensor_types()) or is_plain_array(value):
        yield keys, StoredTensor(tuple(value.shape), name_of_dtype(value.dtype), False)
    for key, inner in items_of(value).items():
        yield from list_tensors((*keys, key), inner)


def name_of_dtype(dtype: Any) -> Any:
    return str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype


def path_of(keys: Keys) -> str:
    return f"state.{keys[0]}" + "".join(f"[{key!r}]" for key in keys[1:])


def left_out_error(what: str) -> ConfigError:
    return mismatch(
        f"the commit has {what}, and the State doesn't (partial=True would leave it out)"
    )


def mismatch(detail: str) -> ConfigError:
    return ConfigError(f"the State doesn't match the commit: {detail}. Nothing was changed")
