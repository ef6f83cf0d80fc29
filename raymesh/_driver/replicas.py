"""Who holds each part of a commit, and having them make the copies that it lacks."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from typing import TypeVar

from raymesh._commits import orders
from raymesh._commits.placement import plan_copies
from raymesh._commits.service import CommitService
from raymesh._driver.member_actor import LOSS_TIMEOUT, MemberActor, ping_members
from raymesh._future import Future, fail, finish, ignore_failure
from raymesh._publishing.protocol import Holding
from raymesh.errors import MemberLostError, RaymeshError

T = TypeVar("T")

Holder = MemberActor | CommitService
"""The service is the driver's own, which is never lost."""
Stayers = Callable[[], Sequence[Sequence[MemberActor]]]
"""Gives the sets of members that should each have two copies of every part among them."""

_WORTH_SPREADING = 1 << 20


class Replicas:
    """The driver holds every part of a state that isn't sharded, and then no other copy is due."""

    def __init__(self, commit: int, parts: list[orders.CommitPart], *, is_sharded: bool) -> None:
        self.commit = commit
        self.parts = parts
        self.is_sharded = is_sharded
        self._holdings: list[dict[Holder, Holding]] = [{} for _ in parts]
        self._copying = asyncio.Lock()

    def add(self, part: int, holder: Holder, holding: Holding) -> None:
        self._holdings[part][holder] = holding

    def holders(self) -> list[dict[Holder, Holding]]:
        """For each part, the live ones, the earliest first."""
        return [{a: h for a, h in each.items() if not is_lost(a)} for each in self._holdings]

    def writers(self) -> list[tuple[Holder, Holding]]:
        """For each part, who writes its file. Only the driver need see an unsharded state's."""
        return [
            next(
                each for each in held.items() if isinstance(each[0], MemberActor) == self.is_sharded
            )
            for held in self.holders()
        ]

    def loss(self) -> MemberLostError | None:
        for holdings in self._holdings:
            if all(map(is_lost, holdings)):
                actors = [each for each in holdings if isinstance(each, MemberActor)]
                text = "; ".join(f"{actor.address}: {actor.why_lost}" for actor in actors)
                last = actors[-1].error()
                message = f"every copy of a part of it is gone ({text})"
                return MemberLostError(message, last.group, last.rank)
        return None

    def state(self) -> orders.HeldCommit:
        return orders.HeldCommit(self.parts, [list(each.values()) for each in self.holders()])

    async def give_to(self, driver: CommitService) -> None:
        copies = [(part, driver) for part, held in enumerate(self._holdings) if driver not in held]
        await self._copy(copies, orders.HoldPart)
        if loss := self.loss():
            raise loss

    async def complete(self, stayers: Stayers) -> None:
        """Goes on through any loss that leaves each part a holder."""
        async with self._copying:
            while self.is_sharded:
                if loss := self.loss():
                    raise loss
                for members in stayers():
                    nodes: dict[Holder, str] = {a: a.slot.node_id for a in members if not a.lost}
                    if nodes and (copies := plan_copies(self.holders(), nodes)):
                        await self._copy(copies, orders.CopyPart)
                        break
                else:
                    return

    async def spread(self, members: Sequence[MemberActor]) -> None:
        """Brings the first part of an unsharded state to each node, for all ranks there to read.

        Each round doubles the holders. A node that it fails for pulls the part when it restores.
        """
        size = self.parts[0].size
        if self.is_sharded or size < _WORTH_SPREADING:
            return
        served = {each.slot.node_id for each in self.holders()[0] if isinstance(each, MemberActor)}
        by_node = {each.slot.node_id: each for each in members if each.slot.node_id not in served}
        waiting = list(by_node.values())
        while waiting:
            held = list(self.holders()[0].values())
            takers, waiting = waiting[: len(held)], waiting[len(held) :]
            answers = [
                give_order(actor, orders.BringPart(self.commit, size, held[turn:] + held[:turn]))
                for turn, actor in enumerate(takers)
            ]
            for actor, answer in zip(takers, answers, strict=True):
                with contextlib.suppress(RaymeshError):
                    if holding := await answer:
                        self.add(0, actor, holding)

    async def _copy(
        self, copies: Sequence[tuple[int, Holder]], kind: type[orders.CopyPart | orders.HoldPart]
    ) -> None:
        """Raises unless each copy is made, or a member that it needed is lost."""
        if loss := self.loss():
            raise loss
        holders, failure = self.holders(), None
        answers = [
            give_order(holder, kind(self.commit, self.parts[part].size, [*holders[part].values()]))
            for part, holder in copies
        ]
        involved: set[Holder] = set()
        for (part, holder), answer in zip(copies, answers, strict=True):
            try:
                self.add(part, holder, await answer)
            except RaymeshError as error:
                failure = error
                involved |= {holder, *holders[part]}
        if failure is not None:
            actors = [each for each in involved if isinstance(each, MemberActor)]
            await ping_members(actors, LOSS_TIMEOUT)
            lost = [actor for actor in actors if actor.lost]
            if not lost:
                raise type(failure)(f"a part of a commit couldn't be copied: {failure}")
            if not self.is_sharded:  # No other holder can stand in.
                raise lost[0].error()


def is_lost(holder: Holder) -> bool:
    return isinstance(holder, MemberActor) and holder.lost


def give_order(holder: Holder, order: orders.Order[T]) -> Future[T]:
    if isinstance(holder, MemberActor):
        return unwrapped(holder.consult(order))
    return unwrapped(holder.carry_out(order))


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
