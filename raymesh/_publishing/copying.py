"""Brings the bytes of another member's snapshot to this one: whole, or a transfer's regions."""

import contextlib
import functools
import os

from raymesh._memory.addresses import bare_view
from raymesh._memory.segments import Segment
from raymesh._memory.threads import copying_threads, run_in_threads
from raymesh._publishing.deltas import FAST_LINK
from raymesh._publishing.inflow_puller import InflowPuller
from raymesh._publishing.neighbours import Opened, Wanted
from raymesh._publishing.plan_cache import Outdated
from raymesh._publishing.protocol import Holding
from raymesh._publishing.state import PublishingState
from raymesh._publishing.streams import Inflow
from raymesh._tasks import in_thread
from raymesh._values.plan import Transfer, chunks_of, plan_replica
from raymesh._values.staging import WINDOW
from raymesh._values.tiles import Tile
from raymesh.errors import MemberLostError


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
    everything = functools.partial(chunks_of, [Tile(0, ((0, size),), 0, (1,), 1)])
    with contextlib.ExitStack() as until:
        opened = await state.neighbours.open(source, Wanted(size, size, everything), until)
        await in_thread(lambda: _copy(opened, target, size))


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
