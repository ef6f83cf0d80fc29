"""Brings the regions that a restore wants from the holders of a commit to this host."""

import asyncio
import contextlib
import functools
from collections.abc import Callable
from typing import Any

from raymesh._commits.memory import KEY, CommitMemory
from raymesh._commits.orders import HeldCommit
from raymesh._event_loop import on_loop
from raymesh._future import Future, all_of
from raymesh._publishing.copying import STREAMS, nearest, pull
from raymesh._publishing.neighbours import Opened, Wanted
from raymesh._publishing.plan_cache import Outdated
from raymesh._publishing.state import PublishingState
from raymesh._values.plan import PrivatePlan, Transfer, chunks_of
from raymesh.errors import TransportError


class HeldParts:
    def __init__(
        self,
        state: PublishingState,
        memory: CommitMemory,
        commit: HeldCommit,
        watch: Callable[[Future[Any]], object],
    ) -> None:
        """`watch` may fail the future that it gets, before anything is written."""
        self.near = frozenset(n for n, each in enumerate(commit.holdings) if nearest(state, each))
        self._state = state
        self._memory = memory
        self._commit = commit
        self._watch = watch

    def open(self, plan: PrivatePlan, until: contextlib.ExitStack) -> dict[int, Opened]:
        state = self._state
        opening: Future[tuple[dict[int, Opened], contextlib.ExitStack]]
        opening = Future("the parts of the last commit", state.endpoint.local.log)
        self._watch(opening)
        state.tasks.launch(self._open(plan), opening, lambda result: result[1].close())
        opened, holds = opening.result()
        until.callback(on_loop, state.endpoint.loop, holds.close)
        return opened

    async def _open(self, plan: PrivatePlan) -> tuple[dict[int, Opened], contextlib.ExitStack]:
        state, commit = self._state, self._commit
        opened = {}
        streams = asyncio.Semaphore(STREAMS)

        async def pull_part(transfer: Transfer, target: Opened) -> None:
            sources = commit.holdings[transfer.origin]
            turn = state.endpoint.local.address.rank % len(sources)  # Readers share the holders.
            async with streams:
                await pull(state, KEY, transfer, sources[turn:] + sources[:turn], target.memory)

        with contextlib.ExitStack() as until:
            pulls = []
            for holder, (size, copy) in enumerate(plan.shares, len(commit.parts)):
                segment = until.enter_context(self._memory.filling(None, size)).segment
                opened[holder] = Opened(segment, segment.start)
                pulls += [(transfer, opened[holder]) for transfer in copy.transfers]
            try:
                await all_of([state.tasks.launch(pull_part(*each)) for each in pulls])
                for part in plan.read.taken.keys() - opened.keys():
                    holding = nearest(state, commit.holdings[part])
                    assert holding is not None
                    chunks = functools.partial(chunks_of, plan.read.taken[part])
                    wanted = Wanted(plan.read.nbytes[part], commit.parts[part].size, chunks)
                    opened[part] = await state.neighbours.open(holding, wanted, until)
            except Outdated:
                raise TransportError("a newer commit has replaced the one being restored") from None
            return opened, until.pop_all()
