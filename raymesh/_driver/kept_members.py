"""The members of `mesh.run`. LightGBM keeps them for one run after another."""

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from raymesh._checkpoints.directory import Checkpoints
from raymesh._commits.dcp_metadata import import_dcp
from raymesh._driver.generation import Generation
from raymesh._driver.member_actor import LOSS_TIMEOUT, MemberSpec, ping_members
from raymesh._driver.run import MetricsHooks, Run
from raymesh._driver.session import Session
from raymesh._driver.stored_call import StoredCall
from raymesh._driver.supervisor import GroupSupervisor, HeldState
from raymesh._event_loop import running_loop
from raymesh._future import Future, block_anywhere, fail, waiting
from raymesh._messages.api import MemberApi
from raymesh.errors import ConfigError, RaymeshError

_ending: set[Future[None]] = set()
"""Each is a run that was cancelled, and that still writes to its `checkpoint_dir`."""


class KeptMembers:
    """The first run starts them. Runs take turns, and each begins a new generation."""

    def __init__(self, session: Session, spec: MemberSpec) -> None:
        self._session, self._spec = session, spec
        self._supervisor: GroupSupervisor | None = None
        self._turn = asyncio.Lock()
        self._interruption: RaymeshError | None = None
        """Of the last run, whose function may not have ended everywhere yet."""
        self._runs: set[Future[Any]] = set()
        self._closed = False

    def run(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        max_failures: int = 3,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        keep: int = 2,
        keep_best: Callable[[Any], object] | None = None,
        resume_from: str | os.PathLike[str] | None = None,
        on_commit: Callable[[Any], object] | None = None,
        then_close: bool = False,
        on_end: Callable[[int], object] = lambda _restarts: None,
    ) -> Future[list[Any]]:
        """As `mesh.run`. `on_end` is told how many generations have followed the first."""
        if not isinstance(max_failures, int) or max_failures < 0:
            raise ConfigError(
                f"max_failures must be a whole number from 0 up, not {max_failures!r}"
            )
        job, log = StoredCall(fn, args, kwargs), self._session.log.bind(group=self._spec.group)
        checkpoints = None
        if checkpoint_dir is not None or resume_from is not None:
            for ending in list(_ending) if running_loop() is not self._session.loop else ():
                block_anywhere(ending)
            checkpoints = Checkpoints(checkpoint_dir, log, keep=keep, resume_from=resume_from)
        hooks = MetricsHooks(on_commit, keep_best)
        run = Run(self._session, self._begin, job, max_failures, checkpoints, hooks, log)

        def on_done(_: object) -> None:
            self._runs.discard(future)
            ending = run.end()
            if checkpoint_dir is not None:
                _ending.add(ending)
                ending.add_done_callback(_ending.discard)

        future = self._session.launch(self._serve(run, then_close, on_end))
        self._runs.add(future)
        future.add_done_callback(on_done)
        if checkpoints is not None:
            import_dcp()  # The driver reads and writes an unsharded state. Members start meanwhile.
        return future

    def call_rank_0(self, fn: Callable[..., Any], *args: Any) -> Future[Any]:
        """During a run, for an async function."""
        if self._supervisor is None or not self._supervisor.has_started:
            raise RaymeshError(f"group {self._spec.group!r} has yet to start")
        return self._supervisor.current.members[0].call(fn, *args)

    async def close(self) -> None:
        self._closed = True
        for run in list(self._runs):
            fail(run, self._closed_error())
        if self._supervisor is not None:
            await self._supervisor.close()

    async def _serve(
        self, run: Run, then_close: bool, on_end: Callable[[int], object]
    ) -> list[Any]:
        with waiting(f"the earlier runs of group {self._spec.group!r}", self._session.log):
            await self._turn.acquire()
        try:
            return await run.run()
        except BaseException:
            if not then_close:
                self._interrupt()
            raise
        finally:
            self._turn.release()
            on_end(run.restarts)
            if self._supervisor is not None and then_close:
                await self._supervisor.close()
            elif self._supervisor is not None:
                self._supervisor.held = None

    async def _begin(self, held: HeldState) -> tuple[GroupSupervisor, Generation]:
        if self._closed:
            raise self._closed_error()
        supervisor = self._supervisor
        if supervisor is None or supervisor.failure is not None:
            supervisor = self._supervisor = GroupSupervisor(self._session, self._spec, held)
            return supervisor, await supervisor.start()
        supervisor.held = held
        await ping_members(supervisor.actors, LOSS_TIMEOUT)
        generation = await supervisor.refresh(self._interruption, restart=True)
        self._interruption = None
        return supervisor, generation

    def _interrupt(self) -> None:
        self._interruption = error = RaymeshError("the run has ended")
        if self._supervisor is not None and self._supervisor.failure is None:
            for actor in self._supervisor.actors:
                actor.ask(MemberApi.wait_until_free, error)

    def _closed_error(self) -> RaymeshError:
        return RaymeshError(f"group {self._spec.group!r} is closed")
