"""Finds the survivors of a failure that can't enter another generation."""

import contextlib
from collections.abc import Sequence

import anyio

from raymesh._driver.member_actor import LOSS_TIMEOUT, MemberActor
from raymesh._driver.session import Session
from raymesh._future import until_ended, waiting
from raymesh._log import Log
from raymesh._messages import GetActivity
from raymesh._messages.api import MemberApi
from raymesh.errors import MemberLostError, RaymeshError


async def may_continue(
    actor: MemberActor, cause: RaymeshError, limit: float, session: Session, log: Log
) -> bool:
    """Whether its plain call can't be waiting on the others."""
    with contextlib.suppress(MemberLostError):
        answer = actor.ask(MemberApi.may_continue, cause)
        with anyio.move_on_after(limit):
            await until_ended([answer])
        # One that holds its GIL can't say, but the coordinator saw any rendezvous.
        if not answer.done():
            activity = await session.link.request(GetActivity(actor.address.id))
            if activity.had_rendezvous:
                answer.cancel()
                return False
        with waiting(f"{actor.address}, which holds its GIL", log):
            return await answer
    return False


async def stays_stuck(actor: MemberActor, cause: RaymeshError, limit: float) -> bool:
    """Whether its plain call outlasts `limit`, although its mesh operations raise `cause`."""
    with contextlib.suppress(MemberLostError), anyio.move_on_after(limit) as scope:
        await actor.ask(MemberApi.wait_until_free, cause)
    return scope.cancelled_caught


async def silent(actors: Sequence[MemberActor], limit: float) -> list[MemberActor]:
    """Those that live, but hold their GIL or are frozen."""
    pings = {actor: actor.ask(MemberApi.ping) for actor in actors}
    with anyio.move_on_after(max(limit, LOSS_TIMEOUT)):
        await until_ended(pings.values())
    return [actor for actor, ping in pings.items() if not ping.done()]
