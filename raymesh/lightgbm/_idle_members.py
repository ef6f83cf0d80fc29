"""Members that wait a moment after an estimator's fit, since a search brings the next at once."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from raymesh._driver.kept_members import KeptMembers
from raymesh._driver.loop import driver_tasks
from raymesh._driver.mesh import Mesh, keep_members
from raymesh._scaling.scale import ScaleLike, as_scale
from raymesh.lightgbm._training.loop import fit

IDLE_SECONDS = 2.0

_idle: dict[tuple[Mesh, str], dict[object, KeptMembers]] = {}
"""Whoever pops an entry has its members, be it a fit or the task that closes them."""


@contextmanager
def borrowed_members(mesh: Mesh, scale: ScaleLike) -> Iterator[KeptMembers]:
    key = mesh, repr(as_scale(scale))
    try:
        _, members = _idle[key].popitem()
    except KeyError:
        members = keep_members(mesh, fit, scale)
    try:
        yield members
    finally:
        waiting, ticket = _idle.setdefault(key, {}), object()
        waiting[ticket] = members
        driver_tasks().start(_close_if_unused(key, waiting, ticket))


async def _close_if_unused(
    key: tuple[Mesh, str], waiting: dict[object, KeptMembers], ticket: object
) -> None:
    await asyncio.sleep(IDLE_SECONDS)
    if (members := waiting.pop(ticket, None)) is not None:
        if not waiting:
            _idle.pop(key, None)
        await members.close()
