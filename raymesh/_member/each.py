"""`raymesh.each`: an argument of `group.call` that has a value for each rank."""

import itertools
from collections.abc import Iterable, Mapping, Set
from typing import Any

from raymesh.errors import ConfigError

_MOST = 1_000_000
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def each(values: Iterable[Any]) -> Any:
    """As an argument of `group.call`, this gives rank `i` the value `values[i]`."""
    yields_other_things = isinstance(values, str | bytes | Mapping | Set) or hasattr(
        values, "columns"
    )
    if yields_other_things or not isinstance(values, Iterable):
        raise ConfigError(f"each takes a list with a value for each rank, not {values!r:.80}")
    return Each(list(itertools.islice(values, _MOST)))  # An iterator may be endless.


class Each:
    def __init__(self, values: list[Any]) -> None:
        self.values = values

    def __repr__(self) -> str:
        return f"raymesh.each({self.values!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        raise ConfigError("raymesh.each works only as a whole argument of group.call")


def by_rank(args: tuple[Any, ...], kwargs: dict[str, Any], size: int) -> list[Arguments]:
    """Each rank's arguments, or just one set if all get the same."""
    varying = [value for value in (*args, *kwargs.values()) if isinstance(value, Each)]
    for count in (len(value.values) for value in varying):
        if count != size:
            raise ConfigError(
                f"the length of raymesh.each is {count if count < _MOST else 'endless'}, and the "
                f"group's size is {size}. Give a value for each rank, or use group.map."
            )

    def pick(value: Any, rank: int) -> Any:
        return value.values[rank] if isinstance(value, Each) else value

    return [
        (tuple(pick(value, rank) for value in args), {k: pick(v, rank) for k, v in kwargs.items()})
        for rank in range(size if varying else 1)
    ]
