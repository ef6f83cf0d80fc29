"""A reader's claim on a version, which the directory keeps in place until the claim is closed."""

import itertools
from collections.abc import Set
from typing import NamedTuple

from raymesh._group.meeting import Meeting
from raymesh._publishing.plan_cache import Memo
from raymesh._publishing.requests import Describe, EndRead, Locate, Located, VersionInfo, Viewpoint
from raymesh._publishing.state import PublishingState
from raymesh._values.catalog import Catalog
from raymesh.errors import MemberLostError, RaymeshError

READY = "ready"
AGAIN = "again"

_numbers = itertools.count()


class _Wish(NamedTuple):
    """What one rank asks of the version that all will read."""

    viewpoint: Viewpoint
    min_version: int
    incomplete: int


class VersionClaim:
    """Until its first read has succeeded, a claim may move on to a newer version.

    Ranks that call together find their version through rank 0. For a fetch, rank 0's claim stands
    for all. A claim that `lasts` beyond the meeting is registered by each rank for itself.
    """

    version: VersionInfo
    catalog: Catalog
    plans: Memo
    """The plans that were made from the catalog."""

    def __init__(
        self,
        state: PublishingState,
        key: str,
        min_version: int,
        meeting: Meeting | None,
        *,
        lasts: bool,
    ) -> None:
        self.key = key
        self.is_settled = False
        self._state = state
        self._min_version = min_version
        self._meeting = meeting
        self._number = next(_numbers)
        self._is_follower = meeting is not None and meeting.position.rank > 0
        self._lasts = lasts

    async def locate(self, unreachable: Set[str], incomplete: int) -> Located:
        """`incomplete` is a version of which this reader has found a region missing, or 0."""
        viewpoint = Viewpoint(self._state.host, frozenset(unreachable))
        if self.is_settled:
            return await self._locate_again(viewpoint, incomplete)
        wish = _Wish(viewpoint, self._min_version, incomplete)
        if self._meeting is None:
            (located,) = await self._locate_for([wish])
        else:
            located = await self._meeting.decide(wish, self._locate_for, wants_more=True)
        self.version = located.version
        if self._lasts and self._is_follower:
            me = (self._state.endpoint.local.address.id,)
            await self._ask(Locate(self.key, self._number, me, (), 1, 0, self.version.number))
        return located

    async def vote(self, stage: str | None) -> bool:
        """Whether every rank has this version. A rank that has nothing to write says `None`."""
        if self._meeting is None:
            return stage != AGAIN
        stages = await self._meeting.gather(stage, wants_more=stage is not None)
        return AGAIN not in stages.values()

    async def settle(self) -> None:
        """Waits for the other ranks to end their reads. From then on, the version stays."""
        if self._meeting is not None and not self._meeting.is_over_well:
            await self._meeting.gather()
        self._meeting = None
        self.is_settled = True

    def close(self, *, has_read: bool) -> None:
        number = self.version.number if has_read else 0
        self._state.plans.note_read(self.key, number)
        if self._lasts or not self._is_follower:
            self._state.holdings.end_read(self._number)
            self._state.directory.tell(EndRead(self.key, self._number, number))

    async def _locate_for(self, wishes: list[_Wish]) -> list[Located]:
        me = self._state.endpoint.local.address
        addresses = self._meeting.roster.addresses if self._meeting else [me]
        viewpoints = tuple({each.viewpoint for each in wishes})
        request = Locate(
            self.key,
            self._number,
            readers=tuple([each.id for each in addresses]),
            viewpoints=viewpoints,
            min_version=max(each.min_version for each in wishes),
            incomplete=max(each.incomplete for each in wishes),
        )
        found = dict(zip(viewpoints, await self._ask(request), strict=True))
        return [found[each.viewpoint] for each in wishes]

    async def _ask(self, request: Locate) -> list[Located]:
        self._state.holdings.begin_read(request)
        answer = self._state.directory.request(request)
        return await (self._meeting.unless_failed(answer) if self._meeting else answer)

    async def _locate_again(self, viewpoint: Viewpoint, incomplete: int) -> Located:
        name = f"version {self.version.number} of {self.key!r}"
        describe = Describe(self.key, self.version.number, *viewpoint)
        located = await self._state.directory.request(describe)
        if located is None:
            raise RaymeshError(f"{name} is gone")
        if incomplete and located.version.missing:
            holder = located.version.parts[min(located.version.missing)].holding.holder
            raise MemberLostError(
                f"{holder}, which held a part of {name}, is lost or can't be reached, and no other "
                "member holds what was asked for. Publish the key again.",
                holder.group,
                holder.rank,
            )
        return located
