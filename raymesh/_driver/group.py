"""The user's handle on one generation of a group."""

import weakref
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Iterator
from typing import Any, TypeVar, overload

from raymesh._driver.generation import Generation
from raymesh._driver.loop import driver_tasks
from raymesh._driver.map_results import MapResults
from raymesh._driver.member_actor import LOSS_TIMEOUT
from raymesh._driver.supervisor import GroupSupervisor
from raymesh._event_loop import refuse_to_block
from raymesh._future import Future
from raymesh._member.handle import Member
from raymesh._public_names import public

T = TypeVar("T")


@public
class Group:
    """The members of one generation, in rank order. It never changes; `refresh` gives the next."""

    def __init__(self, supervisor: GroupSupervisor, generation: Generation) -> None:
        self._supervisor = supervisor
        self._generation = generation
        self._members = generation.members

    @property
    def name(self) -> str:
        return self._supervisor.name

    @property
    def generation(self) -> int:
        return self._generation.number

    @overload
    def call(
        self, fn: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any
    ) -> Future[list[T]]: ...

    @overload
    def call(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[list[T]]: ...

    @overload
    def call(self, fn: str, /, *args: Any, **kwargs: Any) -> Future[list[Any]]: ...

    def call(self, fn: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> Future[list[Any]]:
        """Call `fn(instance, *args, **kwargs)`, or the method of that name, on each member.

        Results are in rank order. An argument of `raymesh.each` gives each rank its own value.
        """
        return self._generation.call(fn, args, kwargs, LOSS_TIMEOUT)

    def map(
        self,
        fn: Callable[..., Any] | str,
        items: Iterable[Any] | AsyncIterable[Any],
        *,
        ordered: bool = True,
        max_failures: int = 3,
    ) -> MapResults:
        """Yield `fn(instance, item)` for each item, from whichever member is free.

        A lost member's item goes to another, up to `max_failures` times.
        """
        return MapResults(self._supervisor, fn, items, ordered, max_failures)

    def refresh(self) -> Future["Group"]:
        """Replace the lost and apply a pending resize. Gives this group if nothing changed."""
        supervisor = self._supervisor
        supervisor.note_refresh(
            refresh := supervisor.session.launch(group_of(supervisor, supervisor.refresh))
        )
        return refresh

    def close(self) -> None:
        """Stop the members of every generation, and free their resources."""
        if not self._supervisor.session.is_inherited:
            refuse_to_block("close() blocks, so it can't be called from a done callback")
            driver_tasks().launch(self._supervisor.close()).result()

    def __enter__(self) -> "Group":
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def __len__(self) -> int:
        return len(self._members)

    def __iter__(self) -> Iterator[Member]:
        return iter(self._members)

    @overload
    def __getitem__(self, rank: int) -> Member: ...

    @overload
    def __getitem__(self, rank: slice) -> list[Member]: ...

    def __getitem__(self, rank: int | slice) -> Member | list[Member]:
        return self._members[rank]

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Group stays in its driver; pass its members instead, as list(group)")

    def __repr__(self) -> str:
        lost = sum(actor.lost for actor in self._generation.actors)
        state = (
            "closed"
            if self._supervisor.failure
            else "replaced"
            if self._generation.replaced
            else ""
        )
        state = state or (f"{lost} lost" if lost else "running")
        return f"<Group {self.name!r}: generation {self.generation}, {len(self)} members, {state}>"


_groups: "weakref.WeakValueDictionary[Generation, Group]" = weakref.WeakValueDictionary()


async def group_of(supervisor: GroupSupervisor, step: Callable[[], Awaitable[Generation]]) -> Group:
    """The one `Group` of the generation that `step` gives."""
    generation = await step()
    return _groups.setdefault(generation, Group(supervisor, generation))
