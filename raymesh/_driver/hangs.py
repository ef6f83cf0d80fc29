"""Finds the rank that never came, after a run's process group has timed out on the others."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import anyio

from raymesh._driver.member_actor import MemberActor
from raymesh._future import Future, all_of, failure_in, until_ended
from raymesh._group import stacks
from raymesh._member.group_errors import is_time_out, time_out_error
from raymesh._messages.api import MemberApi
from raymesh.errors import RaymeshError, TransportError

_IN_TORCH = re.compile(r"/torch/(distributed/|nn/parallel/|autograd/|_ops\.py)")
"""A rank whose innermost frame is in one of these files may be waiting in a collective."""


@dataclass(frozen=True)
class RankReport:
    """What one rank did when the process group failed."""

    found: stacks.Stacks | None
    """Its stacks, or `None` if it didn't answer."""
    is_stuck: bool
    has_timed_out: bool
    has_returned: bool

    @property
    def call(self) -> stacks.Stack | None:
        own = (each for each in self.found or () if each.owner == stacks.MEMBER_THREAD)
        return next(own, None)

    @property
    def is_in_torch(self) -> bool:
        return self.call is not None and bool(_IN_TORCH.search(self.call.frames[-1].file))

    @property
    def is_working(self) -> bool:
        """Whether it seemed to wait for no other rank."""
        if self.has_timed_out or self.call is None:
            return self.found is None and not self.has_timed_out
        return not (self.is_in_torch or stacks.is_in_raymesh(self.call.frames[-1]))


async def examine(
    actors: Sequence[MemberActor], calls: Sequence[Future[Any]], limit: float
) -> list[RankReport] | None:
    """Gives each rank `limit` seconds to leave its call. Returns `None` as soon as one is lost."""
    places = [actor.ask(MemberApi.stacks, with_source=False) for actor in actors]
    returned = [call.done() and failure_in(call) is None for call in calls]
    cause = TransportError("the process group has failed on another rank")
    freeing = [actor.ask(MemberApi.wait_until_free, cause) for actor in actors]
    with contextlib.suppress(RaymeshError), anyio.move_on_after(limit):
        await all_of([*freeing, *places])
    if any(actor.lost for actor in actors):
        return None
    # A rank that was only slow may have gone on into a collective, and be stuck there now.
    later = {
        rank: actor.ask(MemberApi.stacks, with_source=False)
        for rank, actor in enumerate(actors)
        if _has_answered(places[rank]) and not _has_answered(freeing[rank])
    }
    with anyio.move_on_after(limit):
        await until_ended(later.values())
    for rank, place in later.items():
        if _has_answered(place):
            places[rank] = place
    return [
        RankReport(
            found=place.result() if _has_answered(place) else None,
            is_stuck=not _has_answered(freed),
            has_timed_out=is_time_out(failure_in(call)),
            has_returned=has_returned,
        )
        for place, freed, call, has_returned in zip(places, freeing, calls, returned, strict=True)
    ]


def hung_ranks(ranks: Sequence[RankReport]) -> dict[int, str]:
    """Maps each to the reason for its replacement.

    Gloo can't be interrupted, so a rank that waits for the hung one may be stuck as well. The hung
    rank's end frees it.
    """
    stuck = {rank: each for rank, each in enumerate(ranks) if each.is_stuck}
    suspects = {rank: each for rank, each in stuck.items() if each.is_working}
    suspects = suspects or {rank: each for rank, each in stuck.items() if not each.has_timed_out}
    return {rank: _why_hung(each) for rank, each in suspects.items()}


def late_error(ranks: Sequence[RankReport]) -> TransportError:
    """For a time-out after which every rank has left its call."""
    late = {}
    for rank, each in enumerate(ranks):
        if each.has_returned:
            late[rank] = "had returned"
        elif each.call is not None and not (each.has_timed_out or each.is_in_torch):
            late[rank] = f"was at {stacks.place_of(each.call)}"
    advice = (
        "Raise the timeout of init_process_group if a step may take that long, and have all ranks "
        "make the same calls."
    )
    calls = [ranks[rank].call for rank in late]
    if any(call and stacks.is_in_raymesh(call.frames[-1]) for call in calls):
        timed_out = {rank: "timed out" for rank, each in enumerate(ranks) if each.has_timed_out}
        advice = (
            f"Meanwhile {stacks.ranks_by_place(timed_out)} in a collective of torch's. Every rank "
            "must make the same calls in the same order, also of commit()."
        )
    return time_out_error(f"{stacks.ranks_by_place(late) or 'no rank hung'}. {advice}")


def _why_hung(rank: RankReport) -> str:
    if rank.found is None:
        return f"it hung until the process group timed out, and {stacks.NO_ANSWER}"
    where = "" if rank.call is None else f", at {stacks.place_of(rank.call)}"
    return f"it hung until the process group timed out{where}"


def _has_answered(request: Future[Any]) -> bool:
    return request.done() and failure_in(request) is None
