"""Brings the bytes of another member's snapshot to this one: whole, or a transfer's regions."""

import contextlib
import functools
import os
from collections.abc import Iterator

from raymesh._memory.addresses import bare_view
from raymesh._memory.segments import Segment
from raymesh._memory.threads import copying_threads, run_in_threads
from raymesh._publishing.deltas import FAST_LINK
from raymesh._publishing.inflow_puller import InflowPuller
from raymesh._publishing.neighbours import Opened, Wanted
from raymesh._publishing.plan_cache import Outdated
from raymesh._publishing.protocol import Holding
from raymesh._publishing.requests import VersionInfo
from raymesh._publishing.state import PublishingState
from raymesh._publishing.streams import Inflow
from raymesh._tasks import in_thread
from raymesh._values.moves import make_moves
from raymesh._values.plan import ReadPlan, Transfer, chunks_of, plan_replica
from raymesh._values.staging import WINDOW
from raymesh._values.tiles import Tile
from raymesh.errors import MemberLostError
from raymesh.transport._net.address import Address

STREAMS = 4
"""At once, for one share. Hosts take them in one order, so no two wait for each other."""


@contextlib.contextmanager
def noting_loss(unreachable: set[str], holder: Address) -> Iterator[None]:
    """Turns the holder's loss into another attempt, which will go around it."""
    try:
        yield
    except MemberLostError:
        unreachable.add(holder.id)
        raise Outdated from None


def nearest(state: PublishingState, holdings: list[Holding]) -> Holding | None:
    """This member's own, or else one on its host."""
    me = state.endpoint.local.address.id
    near = [each for each in holdings if each.host == state.host]
    return min(near, key=lambda each: each.holder.id != me, default=None)


async def pull(
    state: PublishingState, key: str, transfer: Transfer, sources: list[Holding], target: Segment
) -> None:
    document, inflow = transfer.document, Inflow(transfer.chunks, target)
    puller = InflowPuller(state.endpoint, key, document.digest, inflow, FAST_LINK, document.data)
    if not await puller.pull(list(sources)):
        for holder in (each.holder for each in sources if each.holder.id in puller.unreachable):
            raise MemberLostError(f"{holder} is lost, with its copy", holder.group, holder.rank)
        raise puller.error or Outdated


async def copy_part(
    state: PublishingState, key: str, sources: list[Holding], size: int, target: Segment
) -> None:
    if (source := nearest(state, sources)) is None:
        return await pull(state, key, plan_replica(size), sources, target)
    with contextlib.ExitStack() as until:
        opened = await open_part(state, source, size, until)
        await in_thread(lambda: _copy(opened, target, size))


async def open_part(
    state: PublishingState, source: Holding, size: int, until: contextlib.ExitStack
) -> Opened:
    """All of a snapshot on this host."""
    everything = functools.partial(chunks_of, [Tile(0, ((0, size),), 0, (1,), 1)])
    return await state.neighbours.open(source, Wanted(size, size, everything), until)


async def copy_near_parts(
    state: PublishingState,
    version: VersionInfo,
    plan: ReadPlan,
    target: Segment,
    unreachable: set[str],
) -> None:
    """Only a share of whole tensors, which are to be used in place, repeats what its host has."""
    sources: dict[int, Opened] = {}

    def copy() -> None:
        run_in_threads(target.allocation_steps(target.size), copying_threads())
        places = {part: each.start for part, each in sources.items()}, [target.start], ()
        jobs = [functools.partial(make_moves, window, *places) for window in plan.windows]
        run_in_threads(jobs, copying_threads())

    with contextlib.ExitStack() as until:
        for rank, tiles in plan.taken.items():
            part = version.parts[rank]
            wanted = Wanted(plan.nbytes[rank], part.size, functools.partial(chunks_of, tiles))
            with noting_loss(unreachable, part.holding.holder):
                sources[rank] = await state.neighbours.open(part.holding, wanted, until)
        if sources:
            await in_thread(copy)


def _copy(source: Opened, target: Segment, size: int) -> None:
    descriptor = getattr(source.memory, "descriptor", None)

    def copy(offset: int) -> None:
        window = bare_view(target.start + offset, min(WINDOW, size - offset))
        # Through the mapping, the neighbour's pages would count as this process's memory too.
        if descriptor is None or os.preadv(descriptor, [window], offset) < len(window):
            window[:] = bare_view(source.start + offset, len(window))

    run_in_threads(target.allocation_steps(size), copying_threads())
    run_in_threads(
        [functools.partial(copy, at) for at in range(0, size, WINDOW)], copying_threads()
    )
