"""Tells the coordinator which rank the others wait for most, for `status`."""

from collections import Counter, deque

import anyio

from raymesh._group.membership import Membership
from raymesh._link import Link
from raymesh._messages import WaitedFor
from raymesh._status import WAIT_WINDOW

REPORT_SECONDS = 1.0
_SHORTEST = 0.05
"""Some rank is always the last, so waits that add up to less than this are no news."""


async def report_waits(membership: Membership, link: Link) -> None:
    """Only rank 0 has a table, and so anything to report."""
    tables = membership.main.table, membership.service.table
    generation = -1
    totals: deque[Counter[int]] = deque(maxlen=WAIT_WINDOW + 1)
    """The tables' sums at each of the last reports."""
    reported: WaitedFor | None = None
    while True:
        await anyio.sleep(REPORT_SECONDS)
        position = membership.position
        if position.rank:
            continue
        if position.generation != generation:
            generation = position.generation
            totals.clear()
            totals.append(Counter())
        totals.append(Counter())
        for table in tables:
            totals[-1].update(table.waits(generation))
        recent = totals[-1] - totals[0]
        news = WaitedFor(generation, rank=None, milliseconds=0)
        for rank, seconds in recent.most_common(1):
            if seconds >= _SHORTEST:
                news = WaitedFor(generation, rank, round(1000 * min(seconds, WAIT_WINDOW)))
        if news != reported and (reported is not None or news.rank is not None):
            reported = news
            link.declare(news)
