"""Ties a member's publishing to Ray: to the coordinator's directory, and to the running call."""

import functools
import itertools
import pickle
from dataclasses import dataclass
from typing import Any, TypeVar

from raymesh._collectives.transfers import RankPlace
from raymesh._member.call import current_group_call, fail_with_call
from raymesh._member.position import Position
from raymesh._messages import Roster
from raymesh._messages.api import CoordinatorApi
from raymesh._messages.coordinator_link import CoordinatorLink
from raymesh._public_names import public
from raymesh._publishing.requests import Request
from raymesh._publishing.service import Together

T = TypeVar("T")


@public
@dataclass(frozen=True)
class Published:
    """One whole version of a published value."""

    value: Any
    version: int


class DirectoryClient:
    def __init__(self, coordinator: CoordinatorLink, member: str) -> None:
        self._coordinator = coordinator
        self._member = member

    async def ask(self, request: Request[T]) -> T:
        pickled = pickle.dumps((self._member, request))
        answer: T = pickle.loads(await self._coordinator.ask(CoordinatorApi.publishing, pickled))
        return answer

    def tell(self, request: Request[Any]) -> None:
        self._coordinator.tell(CoordinatorApi.publishing, pickle.dumps((self._member, request)))


class CallCounter:
    """Pairs each rank's n-th call with the others', counting anew in each `group.call`.

    A rank whose code has raised makes fewer than the rest. Their next calls must not meet its.
    """

    def __init__(self) -> None:
        self._counts: dict[int, dict[Any, Any]] = {}

    def together(self, me: Position) -> Together:
        watch = functools.partial(fail_with_call, True)
        return Together(me.generation, me.size, me.local_size, *self._scope(me.generation), watch)

    def next_collective(self, roster: Roster, member_id: str) -> RankPlace:
        call, counts = self._scope(roster.generation)
        name = roster.generation, call, next(counts.setdefault("collective", itertools.count()))
        rank = next(each.rank for each in roster.addresses if each.id == member_id)
        return RankPlace(name, rank, roster.addresses, roster.node_ids)

    def _scope(self, generation: int) -> tuple[str, dict[Any, Any]]:
        call = current_group_call()
        counts = (call.counts if call else self._counts).setdefault(generation, {})
        return call.shared if call else "", counts
