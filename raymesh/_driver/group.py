"""One generation of a group."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, overload

from raymesh._driver.member_actor import Seat
from raymesh._event_loop import refuse_to_block
from raymesh._future import Future, fail, finish
from raymesh._member.handle import Member
from raymesh._tasks import launch
from raymesh.errors import MemberLostError, RaymeshError

if TYPE_CHECKING:
    from raymesh._driver.supervisor import Crew

T = TypeVar("T")

LOSS_PATIENCE = 2.5
"""Ray tells of a killed member or node within this time."""


async def roll_call(seats: Sequence[Seat], patience: float) -> None:
    """Bring out a death that Ray hasn't told of yet. A member too busy to answer isn't lost."""
    if any(seat.lost for seat in seats):
        return
    pings = [asyncio.ensure_future(seat.ask("ping")) for seat in seats]
    await asyncio.wait(pings, timeout=patience, return_when=asyncio.FIRST_EXCEPTION)
    for ping in pings:
        if not ping.cancel():
            ping.exception()


async def first_cause(error: RaymeshError, seats: Sequence[Seat], patience: float) -> RaymeshError:
    """A member's loss if there is one, since its peers' errors often arrive before the news."""
    await roll_call(seats, patience)
    lost = [seat for seat in seats if seat.lost]
    if isinstance(error, MemberLostError):
        lost.sort(key=lambda seat: seat.address.rank != error.rank)
    return lost[0].error() if lost else error


class Group:
    """The members of one generation, in rank order. It never changes; `refresh` gives the next."""

    def __init__(
        self, crew: "Crew", generation: int, members: list[Member], seats: list[Seat]
    ) -> None:
        self._crew = crew
        self._generation = generation
        self._members = members
        self._seats = seats
        self._replaced = False
        self._calls: set[Future[Any]] = set()

    @property
    def name(self) -> str:
        return self._crew.name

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
        return self._call(fn, args, kwargs, LOSS_PATIENCE)

    def refresh(self) -> Future["Group"]:
        """Replace the lost and apply a pending resize. Gives this group if nothing changed."""
        return self._crew.session.launch(self._crew.refresh())

    def close(self) -> None:
        """Stop the members of every generation, and free their resources."""
        if not self._crew.session.is_inherited:
            refuse_to_block("close() blocks, so it can't be called from a done callback")
            launch(self._crew.close(), self._crew.session.loop).result()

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
        lost = sum(seat.lost for seat in self._seats)
        state = "closed" if self._crew.failure else "replaced" if self._replaced else ""
        state = state or (f"{lost} lost" if lost else "running")
        return f"<Group {self.name!r}: generation {self.generation}, {len(self)} members, {state}>"

    def _call(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        patience: float,
        *,
        watched: bool = True,
    ) -> Future[list[Any]]:
        outcome: Future[list[Any]] = Future(log=self._crew.log)
        if refusal := self._refusal():
            fail(outcome, refusal)
            return outcome
        request = self._members[0]._callee.request(fn, args, kwargs)
        calls = [member._callee.call(request, watched) for member in self._members]
        futures = [future for future, _ in calls]
        finished, failed = itertools.count(1), itertools.count()

        async def fail_all(error: RaymeshError) -> None:
            error = self._crew.failure or await first_cause(error, self._seats, patience)
            error = self._crew.session.failure or error
            fail(outcome, error)
            # The others may be waiting for the one that failed.
            for member, (_, number) in zip(self._members, calls, strict=True):
                if self._crew.failure is None:
                    member._callee.interrupt(number, error)

        def on_answer(future: Future[Any]) -> None:
            if future.cancelled():
                return
            try:
                future.result()
            except RaymeshError as error:
                if not next(failed):
                    launch(fail_all(error), self._crew.session.loop)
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
        if self._crew.failure is not None:
            return self._crew.failure
        if self._replaced:
            return RaymeshError(
                f"generation {self.generation} of group {self.name!r} has been replaced. "
                "Use the Group that refresh() returned."
            )
        return next((seat.error() for seat in self._seats if seat.lost), None)

    async def _retire(self, patience: float) -> None:
        """Take no more calls, and give those under way a moment to end with their ranks intact."""
        self._replaced = True
        deadline = asyncio.get_running_loop().time() + patience
        while self._calls and asyncio.get_running_loop().time() < deadline:
            await asyncio.sleep(0.005)
