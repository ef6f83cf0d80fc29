"""Reads a claimed version: gets all that it wants of it onto this host, and only then writes."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from raymesh._publishing.claim import AGAIN, READY, VersionClaim
from raymesh._publishing.filling import (
    Reading,
    check_ties,
    fill_into,
    fill_leaves,
    fill_new,
    write_into,
)
from raymesh._publishing.keeper import Keeper
from raymesh._publishing.plan_cache import Outdated
from raymesh._publishing.reads import Portion, Target, VersionRead
from raymesh._publishing.requests import Located, distinct_skeletons
from raymesh._publishing.sources import Opening, Sources
from raymesh._publishing.state import PublishingState
from raymesh._tasks import in_thread
from raymesh._values.wants import Wants
from raymesh.errors import ConfigError, TransportError

_MAX_ATTEMPTS = 32
"""At one version. Each further one follows a loss, or a race with a neighbour."""
_QUICK_SECONDS = 0.0005
"""A thread would take about as long to start and to report back."""


class Reader:
    def __init__(self, state: PublishingState, keeper: Keeper) -> None:
        self._state = state
        self._keeper = keeper

    async def read(
        self, claim: VersionClaim, read: VersionRead, prefetched: Mapping[Hashable, Sources] = {}
    ) -> Any:
        """Gives the value, or `Leaves` for a read that wants no value."""
        while True:
            with contextlib.ExitStack() as until:
                wants, sources = await self.open(claim, read, until, prefetched)
                reading = Reading(
                    claim.version.number,
                    claim.catalog,
                    wants,
                    sources.plan,
                    sources.opened,
                    _skeletons(claim, read),
                    read.threads,
                )
                if read.into is None:  # Nobody sees new tensors before the read has ended.
                    value = await self._fill(claim, read, reading)
                    if not await claim.vote(None):
                        continue
                else:
                    if wants.doubtful:
                        with _naming(claim):
                            await in_thread(functools.partial(check_ties, reading, read.into))
                    read.guard.promise()
                    if not await claim.vote(READY):
                        read.guard.settle(0)
                        continue
                    value = await self._fill(claim, read, reading)
            await claim.settle()
            return value

    async def open(
        self,
        claim: VersionClaim,
        read: VersionRead,
        until: contextlib.ExitStack,
        prefetched: Mapping[Hashable, Sources] = {},
    ) -> tuple[Wants, Sources]:
        """Brings what the read wants to this host, where it stays open for `until`."""
        if prefetched:
            with _naming(claim):
                opening = await self._opening(claim, read, until)
                if sources := await opening.from_prefetched(prefetched):
                    return opening.wants, sources
        while True:
            located = await claim.locate(read.unreachable, read.incomplete)
            number = located.version.number
            read.attempts[number] += 1
            if read.attempts[number] > _MAX_ATTEMPTS:
                raise TransportError(f"no holder gives out version {number} of {claim.key!r}")
            with contextlib.ExitStack() as attempt, _naming(claim), contextlib.suppress(Outdated):
                found = await self._attempt(claim, read, located, attempt)
                until.push(attempt.pop_all())
                return found
            await asyncio.sleep(0.002 * (read.attempts[number] - 1))
            await claim.vote(AGAIN)

    async def _attempt(
        self, claim: VersionClaim, read: VersionRead, located: Located, until: contextlib.ExitStack
    ) -> tuple[Wants, Sources]:
        if not claim.is_settled:
            cache = self._state.plans[claim.key]
            claim.catalog, claim.plans = await cache.catalog_of(located.version)
        opening = await self._opening(claim, read, until)
        if read.is_private:
            return opening.wants, await opening.privately(located.version)
        return opening.wants, await opening.through_shares(located, self._keeper)

    async def _opening(
        self, claim: VersionClaim, read: VersionRead, until: contextlib.ExitStack
    ) -> Opening:
        skeletons = tuple(_skeletons(claim, read))
        name = read.name, skeletons
        wants = await claim.plans.compute_aside(name, lambda: read.wants(claim.catalog, skeletons))
        return Opening(self._state, claim, read, wants, name, until)

    async def _fill(self, claim: VersionClaim, read: VersionRead, reading: Reading) -> Any:
        """Unpickling may run the user's code, so this takes a thread unless it was quick before."""
        quick = self._state.plans[claim.key].quick_fills
        parts = claim.version.parts
        name = id(reading.plan), *(parts[rank].skeleton for rank in reading.skeletons)
        local = self._state.endpoint.local

        def fill() -> Any:
            began = time.monotonic()
            value: Any
            if isinstance(read.wanted, Target):
                fill_target = fill_into if read.wanted.wants_value else write_into
                value = fill_target(reading, read.wanted.packed, read.guard)
            elif read.wanted is Portion.VALUE:
                value = fill_new(reading, read.device_type, local.pool, read.guard)
            else:
                value = fill_leaves(reading, read.device_type, None, read.guard)
            quick.keep(name, reading.plan if time.monotonic() - began < _QUICK_SECONDS else None)
            return value

        is_on_host = local.host.device_type == "cpu"
        is_on_host &= read.into is None or read.into.manifest.on_host
        return fill() if is_on_host and quick.get(name) else await in_thread(fill)


def _skeletons(claim: VersionClaim, read: VersionRead) -> dict[int, int]:
    return {} if isinstance(read.wanted, tuple) else distinct_skeletons(claim.version.parts)


@contextlib.contextmanager
def _naming(claim: VersionClaim) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        verb = "read" if claim.is_settled else "fetch"
        raise ConfigError(f"can't {verb} {claim.key!r}: {error}.") from None
