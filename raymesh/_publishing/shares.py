"""Settles which of its host's shares a reader uses, and adds those that the host lacks."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from raymesh._publishing.plan_cache import Memo, Outdated
from raymesh._publishing.requests import AddShares, Describe, Located
from raymesh._publishing.state import PublishingState
from raymesh._tasks import in_thread
from raymesh._values import plan as planner
from raymesh._values.catalog import Catalog
from raymesh._values.plan import Division, ReadPlan, ShareLayout
from raymesh._values.wants import Wants
from raymesh.transport._net.address import Address

_MAX_RACES = 256
"""Each is lost to a neighbour, which then has its shares."""


class KeptShare(NamedTuple):
    layout: ShareLayout
    keeper: Address


class Choice(NamedTuple):
    name: Hashable
    """The plan's, in the memo."""
    plan: ReadPlan
    shares: list[KeptShare]


@dataclass
class ShareChooser:
    state: PublishingState
    key: str
    catalog: Catalog
    plans: Memo
    wants: Wants
    name: Hashable
    """That of the wants, in the memo."""
    in_place: bool

    async def choose(self, located: Located, unreachable: frozenset[str]) -> Choice:
        for _ in range(_MAX_RACES):
            if choice := await self._choose(located):
                return choice
            describe = Describe(self.key, located.version.number, self.state.host, unreachable)
            if (newer := await self.state.directory.request(describe)) is None:
                break
            located = newer
        raise Outdated

    async def _choose(self, located: Located) -> Choice | None:
        """`None` if a neighbour has just changed the host's shares."""
        state, plans, catalog = self.state, self.plans, self.catalog
        near = state.near_parts(located.version)
        name = (self.name, near)
        division = await plans.compute_aside(
            name, lambda: planner.divide(catalog, self.wants, near, in_place=self.in_place)
        )
        borrowed, own, replaced = [], [], []
        for share in sorted(located.shares) if division.far else ():
            layout = await state.plans[self.key].share(plans, share.layout)
            relate = functools.partial(planner.relate, layout, division)
            wanted = await plans.compute_aside((name, share.layout), relate)
            if wanted == "all":
                own.append(KeptShare(layout, share.keeper))
            elif wanted == "some" and share.held:
                borrowed.append(KeptShare(layout, share.keeper))
            elif wanted == "some":  # Copying it would bring what nobody here may want.
                replaced.append(share.layout)
        choice = await self._plan(name, division, borrowed + own)
        if not choice.plan.gaps:
            return choice

        me = state.endpoint.local.address
        added = await in_thread(lambda: planner.plan_shares(catalog, division, choice.plan.gaps))
        documents = tuple(plans.keep(each.document.digest, each).document for each in added)
        place = located.version.number, state.host, located.revision
        if not await state.directory.request(
            AddShares(self.key, *place, me, documents, (*replaced,))
        ):
            return None
        own += [KeptShare(layout, me) for layout in added]
        own.sort(
            key=lambda each: each.layout.document.digest
        )  # As the next version will list them.
        return await self._plan(name, division, borrowed + own)

    async def _plan(self, name: Hashable, division: Division, shares: list[KeptShare]) -> Choice:
        layouts = [each.layout for each in shares]
        name = (name, tuple([each.document.digest for each in layouts]))
        make = functools.partial(
            planner.plan_read, self.catalog, self.wants, division, layouts, in_place=self.in_place
        )
        return Choice(name, await self.plans.compute_aside(name, make), shares)
