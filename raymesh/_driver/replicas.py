"""Which members hold each part of a sharded commit, and having them make the copies it lacks."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from raymesh._commits import orders
from raymesh._commits.placement import plan_copies
from raymesh._driver.member_actor import LOSS_TIMEOUT, MemberActor, ping_members
from raymesh._future import Future, fail, finish, ignore_failure
from raymesh._messages.api import MemberApi
from raymesh._publishing.protocol import Holding
from raymesh.errors import MemberLostError, RaymeshError

T = TypeVar("T")

Stayers = Callable[[], Sequence[Sequence[MemberActor]]]
"""Gives the sets of members that should each have two copies of every part among them."""


class Replicas:
    def __init__(
        self,
        commit: int,
        parts: list[orders.CommitPart],
        first: Iterable[tuple[MemberActor, Holding]],
        owned: Sequence[orders.OwnedTiles] = (),
    ) -> None:
        """`owned` is what each part writes to disk. One that came from there needs none."""
        self.commit, self.parts, self.owned = commit, parts, owned
        self._holdings = [{actor: holding} for actor, holding in first]
        self._copying = asyncio.Lock()

    def holders(self) -> list[dict[MemberActor, Holding]]:
        """For each part, the live ones, the earliest first."""
        return [{a: h for a, h in each.items() if not a.lost} for each in self._holdings]

    def loss(self) -> MemberLostError | None:
        for holdings in self._holdings:
            if all(actor.lost for actor in holdings):
                text = "; ".join(f"{actor.address}: {actor.why_lost}" for actor in holdings)
                last = [*holdings][-1].error()
                message = f"every copy of a part of it is gone ({text})"
                return MemberLostError(message, last.group, last.rank)
        return None

    def state(self) -> orders.ShardedState:
        return orders.ShardedState(self.parts, [list(each.values()) for each in self.holders()])

    async def complete(self, stayers: Stayers) -> None:
        """Goes on through any loss that leaves each part a holder."""
        async with self._copying:
            while True:
                if loss := self.loss():
                    raise loss
                for members in stayers():
                    nodes = {actor: actor.slot.node_id for actor in members if not actor.lost}
                    if nodes and (copies := plan_copies(self.holders(), nodes)):
                        await self._copy(copies)
                        break
                else:
                    return

    async def _copy(self, copies: list[tuple[int, MemberActor]]) -> None:
        holders, failure = self.holders(), None
        answers = [
            give_order(
                actor,
                orders.CopyPart(self.commit, self.parts[part].size, [*holders[part].values()]),
            )
            for part, actor in copies
        ]
        involved = set()
        for (part, actor), answer in zip(copies, answers, strict=True):
            try:
                self._holdings[part][actor] = await answer
            except RaymeshError as error:
                failure = error
                involved |= {actor, *holders[part]}
        if failure is not None:
            await ping_members(list(involved), LOSS_TIMEOUT)
            if not any(actor.lost for actor in involved):
                raise type(failure)(f"a part of a commit couldn't be copied: {failure}")


def give_order(actor: MemberActor, order: orders.Order[T]) -> Future[T]:
    return unwrapped(actor.ask(MemberApi.carry_out, order))


def unwrapped(answer: Future[T | RaymeshError]) -> Future[T]:
    """Fails with an error that comes as the result."""
    outcome: Future[T] = ignore_failure(Future())

    def settle(_: object) -> None:
        try:
            result = answer.result()
        except Exception as error:
            fail(outcome, error)
        else:
            fail(outcome, result) if isinstance(result, RaymeshError) else finish(outcome, result)

    answer.add_done_callback(settle)
    return outcome
