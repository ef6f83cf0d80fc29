"""What a `State` needs of the commit that it is restored from."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Protocol

Keys = tuple[Any, ...]
"""The keys and list indices that lead from a state to one of its values."""


class StoredTensor(NamedTuple):
    shape: tuple[int, ...]
    """That of the whole tensor."""
    dtype: Any
    """The name of a torch dtype, or an array's NumPy dtype."""
    was_in_pieces: bool
    """Whether it was committed as a DTensor or another piece, even by a group of one."""


class StoredCommit(Protocol):
    """One commit, as this rank sees it."""

    @property
    def tensors(self) -> Mapping[Keys, StoredTensor]:
        """Those that plain keys lead to, also other ranks'. Listing them moves no bytes."""

    @property
    def has_grown(self) -> bool:
        """Whether the group that reads it is larger than the group that made it."""

    def is_on_every_rank(self, keys: Keys) -> bool:
        """Whether each rank that made it had more than `None` there."""

    def read(self, into: Any, whole: Collection[Keys]) -> Any:
        """Fills the tensors and pieces of `into` in place, and returns the committed value.

        Any other tensor is new and whole if it lies at or under some keys in `whole`. The rest
        are left out of their dictionaries. A mismatch raises before anything is written.
        """
