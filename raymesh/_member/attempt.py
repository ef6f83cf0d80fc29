"""A member's part in one entry into the function of `mesh.run`."""

import asyncio
import inspect
import re
from collections.abc import Callable
from typing import Any

from ray.cloudpickle import CloudPickler

from raymesh._event_loop import on_loop, refuse_to_block
from raymesh._future import Future, finish
from raymesh._log import Log
from raymesh._member import payloads
from raymesh._member.call_runner import interruptible
from raymesh._messages import AttemptReport, Commit, CommitReply
from raymesh.errors import ConfigError, TransportError
from raymesh.transport._facade import dump_state, load_state

_BROKEN_GLOO = re.compile(r"gloo/transport/.*(Connection (closed|reset)|Broken pipe)")


class _Resize(BaseException):
    """Unwinds the function at a safe point, past its `except Exception` clauses."""


class Attempt:
    """The driver asks for one report after another, and each request answers the last."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, log: Log, on_return: Callable[[], None]
    ) -> None:
        self._on_return = on_return
        self.running = False
        self._loop = loop
        self._log = log
        self._reports: asyncio.Queue[AttemptReport] = asyncio.Queue()
        self._reply: Future[CommitReply] | None = None
        self._last_commit: Any = None

    async def report(self, reply: CommitReply | None) -> AttemptReport:
        if reply is not None and self._reply is not None:
            finish(self._reply, reply)
        return await self._reports.get()

    def enter(self, job: Any, last_commit: Any) -> Any:
        self._last_commit, self.running = last_commit, True
        ending: AttemptReport = "raised"
        try:
            function, args, kwargs = payloads.unpack(_get(job))
            result = function(*args, **kwargs)
            ending = "returned"
            if not inspect.iscoroutine(result):
                on_loop(self._loop, self._on_return)
            return result
        except _Resize:
            ending = "resizing"
        except RuntimeError as error:
            if _BROKEN_GLOO.search(str(error)):
                raise TransportError(f"a connection of the process group broke: {error}") from error
            raise
        finally:
            self.running, self._last_commit = False, None
            on_loop(self._loop, self._reports.put_nowait, ending)

    def commit(self, rank: int, state: Any, metrics: Any) -> None:
        refuse_to_block("commit() blocks, so it can't be called from async code")
        report = Commit()
        if rank == 0:
            try:
                report = Commit(dump_state(state, CloudPickler), payloads.pack(metrics))
            except ConfigError:
                raise
            except Exception as error:
                raise ConfigError(f"the state or the metrics can't be pickled: {error}") from error
        self._reply = interruptible(
            True, Future, "the other ranks and the driver to commit", self._log
        )
        if not self._reply.done():
            on_loop(self._loop, self._reports.put_nowait, report)
        reply = self._reply.result()
        self._last_commit = reply.commit
        if reply.resize:
            raise _Resize

    def restore(self) -> Any:
        refuse_to_block("restore() blocks, so it can't be called from async code")
        if self._last_commit is None:
            return None
        return load_state(_get(self._last_commit).state)


class RunInstance:
    """The instance of a run's member.

    Unpickling the function imports its modules. A joiner does that here, while nobody waits for it.
    """

    def __init__(self, _function: object) -> None:
        self.attempt: Attempt | None = None


def enter_attempt(instance: RunInstance, job: Any, last_commit: Any) -> Any:
    assert instance.attempt is not None
    return instance.attempt.enter(job, last_commit)


def _get(reference: Any) -> Any:
    # `ray.get` would warn of blocking an async actor, although this isn't its loop's thread.
    return reference.future().result()
