"""Prepares members for a planned end: their sends are delivered, and their puts move here."""

import contextlib
from collections.abc import Sequence

import anyio

from raymesh._driver.member_actor import LOSS_TIMEOUT, MemberActor
from raymesh._driver.session import Session
from raymesh._future import waiting
from raymesh._messages import GetActivity
from raymesh._messages.api import MemberApi
from raymesh.errors import MemberLostError, RaymeshError
from raymesh.transport._net.address import Address

_PATIENCE_SECONDS = 60.0
"""For a member that has values, and whose code holds the GIL."""


async def see_off(actors: Sequence[MemberActor], session: Session, *, whole_group: bool) -> None:
    """Afterwards they answer no call, so the caller must end them."""
    async with anyio.create_task_group() as tasks:
        for actor in actors:
            if actor.ready and not actor.lost:
                tasks.start_soon(_see_off, actor, session, whole_group)


async def _see_off(actor: MemberActor, session: Session, whole_group: bool) -> None:
    with waiting(f"{actor.address} to deliver what it has sent and put", session.log):
        try:
            problem = await _wait_for_departure(actor, session, whole_group)
        except MemberLostError:
            return
        except RaymeshError as error:
            problem = str(error)
    if problem is not None and session.failure is None:
        session.log.warning("a member's values are lost", member=str(actor.address), reason=problem)


async def _wait_for_departure(
    actor: MemberActor, session: Session, whole_group: bool
) -> str | None:
    """Returns why some of its values are lost, if they are."""
    heir: Address | None = None
    limit = LOSS_TIMEOUT
    while session.has_receivers:
        stage = None
        with anyio.move_on_after(limit):
            stage = await actor.ask(MemberApi.depart, heir, whole_group)
        if stage == "stuck" or (stage is None and limit == _PATIENCE_SECONDS):
            return f"its code blocked raymesh for {_PATIENCE_SECONDS:g} s"
        if stage == "done" or (stage is None and not await _has_puts(actor, session)):
            break
        if stage == "needs an heir":
            heir = session.client.address
        limit = _PATIENCE_SECONDS
    return None


async def _has_puts(actor: MemberActor, session: Session) -> bool:
    with contextlib.suppress(RaymeshError), anyio.move_on_after(LOSS_TIMEOUT):
        return (await session.link.request(GetActivity(actor.address.id))).has_puts
    return False
