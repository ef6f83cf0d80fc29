"""One generation of a group."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, overload

from raymesh._driver.member_actor import MemberActor
from raymesh._event_loop import refuse_to_block
from raymesh._future import Future, fail, finish
from raymesh._member.handle import Member
from raymesh._messages.api import MemberApi
from raymesh._tasks import launch
from raymesh.errors import MemberLostError, RaymeshError

if TYPE_CHECKING:
    from raymesh._driver.supervisor import GroupSupervisor

T = TypeVar("T")

LOSS_TIMEOUT = 2.5
"""Ray tells of a killed member or node within this time."""


async def ping_members(actors: Sequence[MemberActor], timeout: float) -> None:
    """Bring out a death that Ray hasn't told of yet. A member too busy to answer isn't lost."""
    if any(actor.lost for actor in actors):
        return
    pings = [asyncio.ensure_future(actor.ask(MemberApi.ping)) for actor in actors]
    await asyncio.wait(pings, timeout=timeout, return_when=asyncio.FIRST_EXCEPTION)
    for ping in pings:
        if not ping.cancel():
            ping.exception()


async def first_cause(
    error: RaymeshError, actors: Sequence[MemberActor], timeout: float
) -> RaymeshError:
    """A member's loss if there is one, since its peers' errors often arrive before the news."""
    await ping_members(actors, timeout)
    lost = [actor for actor in actors if actor.lost]
    if isinstance(error, MemberLostError):
        lost.sort(key=lambda actor: actor.address.rank != error.rank)
    return lost[0].error() if lost else error


class Group:
    """The members of one generation, in rank order. It never changes; `refresh` gives the next."""

    def __init__(
        self,
        supervisor: "GroupSupervisor",
        generation: int,
        members: list[Member],
        actors: list[MemberActor],
    ) -> None:
        self._supervisor = supervisor
        self._generation = generation
        self._members = members
        self._actors = actors
        self._replaced = False
        self._calls: set[Future[Any]] = set()

    @property
    def name(self) -> str:
        return self._supervisor.name

    @property
    def generation(self) -> int:
        return self._generation

    @overload
    def call(
        self, fn: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any
    ) -> Future[list[T]]: ...

    @overload
    def call(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[list[T]]: ...

    def call(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[list[Any]]:
        """Call `fn(instance, *args, **kwargs)` on each member. Results are in rank order."""
        return self._call(fn, args, kwargs, LOSS_TIMEOUT)

    def refresh(self) -> Future["Group"]:
        """Replace the lost and apply a pending resize. Gives this group if nothing changed."""
        return self._supervisor.session.launch(self._supervisor.refresh())

    def close(self) -> None:
        """Stop the members of every generation, and free their resources."""
        if not self._supervisor.session.is_inherited:
            refuse_to_block("close() blocks, so it can't be called from a done callback")
            launch(self._supervisor.close(), self._supervisor.session.loop).result()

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
        lost = sum(actor.lost for actor in self._actors)
        state = "closed" if self._supervisor.failure else "replaced" if self._replaced else ""
        state = state or (f"{lost} lost" if lost else "running")
        return f"<Group {self.name!r}: generation {self.generation}, {len(self)} members, {state}>"

    def _call(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        timeout: float,
        *,
        watched: bool = True,
    ) -> Future[list[Any]]:
        outcome: Future[list[Any]] = Future(log=self._supervisor.log)
        if refusal := self._refusal():
            fail(outcome, refusal)
            return outcome
        packed = self._members[0]._callee.pack(fn, args, kwargs)
        calls = [member._callee.call(packed, watched) for member in self._members]
        futures = [future for future, _ in calls]
        finished, failed = itertools.count(1), itertools.count()

        async def fail_all(error: RaymeshError) -> None:
            error = self._supervisor.failure or await first_cause(error, self._actors, timeout)
            error = self._supervisor.session.failure or error
            fail(outcome, error)
            # The others may be waiting for the one that failed.
            for member, (_, number) in zip(self._members, calls, strict=True):
                if self._supervisor.failure is None:
                    member._callee.interrupt(number, error)

        def on_answer(future: Future[Any]) -> None:
            if future.cancelled():
                return
            try:
                future.result()
            except RaymeshError as error:
                if not next(failed):
                    launch(fail_all(error), self._supervisor.session.loop)
            else:
                if next(finished) == len(futures):
                    finish(outcome, [each.result() for each in futures])

        def on_end(_: object) -> None:
            self._calls.discard(outcome)
            if outcome.cancelled():
                for future in futures:
                    future.cancel()

        self._calls.add(outcome)
        outcome.add_done_callback(on_end)
        for future in futures:
            future.add_done_callback(on_answer)
        return outcome

    def _refusal(self) -> RaymeshError | None:
        if self._supervisor.failure is not None:
            return self._supervisor.failure
        if self._replaced:
            return RaymeshError(
                f"generation {self.generation} of group {self.name!r} has been replaced. "
                "Use the Group that refresh() returned."
            )
        return next((actor.error() for actor in self._actors if actor.lost), None)

    async def _retire(self, timeout: float) -> None:
        """Take no more calls, and give those under way a moment to end with their ranks intact."""
        self._replaced = True
        deadline = asyncio.get_running_loop().time() + timeout
        while self._calls and asyncio.get_running_loop().time() < deadline:
            await asyncio.sleep(0.005)
