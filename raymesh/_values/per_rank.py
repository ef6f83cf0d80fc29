"""`PerRank`: a value of a commit that belongs to one rank."""

from dataclasses import dataclass
from typing import Any

from raymesh._public_names import public


@public
@dataclass(frozen=True, eq=False)
class PerRank:
    """Marks a value of a commit as this rank's own, at any size of the group.

    `restore` gives a rank the value that its rank number committed, or `None` if there was none.
    """

    value: Any

    def __reduce__(self) -> tuple[Any, ...]:
        """As a call to the class, in whose place `restore` puts a function that unwraps it."""
        return PerRank, (self.value,)
