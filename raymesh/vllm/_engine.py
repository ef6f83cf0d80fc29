"""`connect` and `Engine`: the side of an update that runs in the user's process."""

import contextlib
import copy
import functools
import json
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

from raymesh._client.ticket import Ticket
from raymesh._event_loop import running_loop
from raymesh._future import FINISHED, Future, block_anywhere, fail, finish, ignore_failure, watch
from raymesh._log import Log
from raymesh._public_names import public_in
from raymesh._publishing.service import least_version, plain_key
from raymesh._tasks import in_thread
from raymesh.errors import ConfigError, RaymeshError
from raymesh.vllm._fronts import Front, front_of
from raymesh.vllm._replies import Reply, WorkerFailure, combined

T = TypeVar("T")

_POLL_SECONDS = (0.001, 0.1)
_POLL_SHARE = 1 / 8
"""Of the time waited so far, so that asking adds at most this much to it."""
_CLOSE_SECONDS = 20.0
_UNCHANGED = "Nothing was written to the engine."
_HALTED = "It serves nothing until the next update() has repaired its weights."


def connect(engine: Any, ticket: str) -> "Engine":
    """Have the workers of an `LLM`, an `AsyncLLM` or the URL of `vllm serve` join as guests."""
    return Engine(front_of(engine), ticket)


class _Update(Future[T]):
    """An `AsyncLLM`'s own loop does a part of the work, so it must not wait in `result`."""

    needs_loop: object = None

    def _block(self, timeout: float | None) -> None:
        if self.needs_loop is not None and running_loop() is self.needs_loop:
            raise ConfigError("result() would block the AsyncLLM's event loop: await instead")
        super()._block(timeout)


@public_in("raymesh.vllm")
class Engine:
    """A connection to one vLLM. Its calls take effect in the order in which they were made."""

    def __init__(self, front: Front, ticket: str) -> None:
        read = Ticket.read(ticket)
        self._front = front
        self._ticket = ticket
        self._group = read.terms.group
        self._invitation = read.terms.id
        self._size = read.terms.size
        self._log = Log(mesh=read.access.mesh, group=self._group)
        self._job = ""
        """Names this connection's latest job, since another connection may begin one too."""
        self._has_joined = False
        self._is_closed = False
        self._turns = threading.Lock()
        self._last_turn: Future[None] = FINISHED
        if front.can_block():
            self._join(Future())

    def update(self, key: str, *, min_version: int = 1) -> Future[int]:
        """Wait for `min_version` of the key, and load its newest version. Gives that number."""
        if self._is_closed:
            raise ConfigError("this connection has been closed. Call raymesh.vllm.connect() again.")
        key = plain_key(key)
        least = least_version(min_version)
        outcome: _Update[int] = _Update()
        outcome.needs_loop = self._front.find_loop()
        watch(outcome, ("the engine to load version {} of {!r}", least, key), self._log)
        self._in_turn(functools.partial(self._update, key, least, outcome), outcome)
        return outcome

    def close(self) -> None:
        """Have the workers leave the mesh. The engine goes on with the weights that it has."""
        if not self._is_closed:
            self._is_closed = True
            self._in_turn(self._leave, ignore_failure(Future()))
        ended = threading.Event()
        self._last_turn.add_done_callback(lambda _: ended.set())
        if self._front.can_block() and not ended.wait(_CLOSE_SECONDS):
            self._log.warning("the engine doesn't answer, and its workers will leave once it does")

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    async def __aenter__(self) -> "Engine":
        return self

    async def __aexit__(self, *_error: object) -> None:
        await in_thread(self.close)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "an Engine can't be sent: pass the ticket, and connect in the other process"
        )

    def __repr__(self) -> str:
        return f"<Engine: {self._size} workers in group {self._group!r}>"

    def _in_turn(self, work: Callable[[], T], outcome: Future[T]) -> None:
        ended: Future[None] = Future()
        with self._turns:
            previous = self._last_turn
            self._last_turn = ended

        def take_turn() -> None:
            block_anywhere(previous)
            try:
                end = functools.partial(finish, outcome, work())
            except Exception as error:
                end = functools.partial(fail, outcome, error)
            finally:
                finish(ended, None)
            end()

        if self._front.is_in_process:
            take_turn()
        else:
            in_thread(take_turn)

    def _join(self, outcome: Future[Any]) -> None:
        has_backend, size = self._front.describe()
        if not has_backend:
            raise ConfigError(
                "the engine's workers don't have raymesh's back end. Start it with "
                'weight_transfer_config={"backend": "raymesh"}'
            )
        if size != self._size:
            raise ConfigError(
                f"the engine has {size} workers, and the ticket is for {self._size}. "
                f"Invite it with size={size}"
            )
        self._has_joined = False
        _raise_failure(self._run_job("join", outcome, ticket=self._ticket))
        self._has_joined = True

    def _leave(self) -> None:
        if self._has_joined:
            self._run_job("leave", None)

    def _update(self, key: str, min_version: int, outcome: Future[int]) -> int:
        with _ending_with(_UNCHANGED):
            self._stop_if_unwanted(outcome)
            wish = {"invitation": self._invitation, "key": key, "min_version": min_version}
            reply = Reply(must_join=True)
            if self._has_joined:
                reply = self._run_job("download", outcome, **wish)
            if reply.must_join:  # The engine is new, has been restarted, or was given up as lost.
                self._join(outcome)
                reply = self._run_job("download", outcome, **wish)
            _raise_failure(reply)
            self._stop_if_unwanted(outcome)
            must_resume = self._pause() or reply.owes_resume
        self._write(key, reply.version, must_resume=must_resume)
        return reply.version

    def _pause(self) -> bool:
        """Returns whether the engine was serving."""
        front = self._front
        was_serving = not front.is_paused()
        try:
            if was_serving:
                # If this process dies now, the next update must not take the pause for the user's.
                self._ask("owe_resume", owes=True)
                front.pause()
            else:
                front.clear_caches()
        except Exception:
            with contextlib.suppress(Exception):
                self._ask("abandon", job=self._job)
                if was_serving:
                    self._resume()
            raise
        return was_serving

    def _resume(self) -> None:
        self._front.resume()
        self._ask("owe_resume", owes=False)

    def _write(self, key: str, version: int, *, must_resume: bool) -> None:
        try:
            reply = self._ask("write", job=self._job)
        except Exception as error:
            reply = Reply(failure=WorkerFailure.of(error), has_written=True)
        if reply.failure is None:
            with _ending_with(f"The engine has version {version}, and may still be paused."):
                self._front.label(version)
                if must_resume:
                    self._resume()
        elif reply.has_written or reply.is_halted:
            problem = f"the engine couldn't write version {version} of {key!r}"
            reason = f"{problem}: {reply.failure.text.rstrip('.')}. {_HALTED}"
            with contextlib.suppress(Exception):  # An engine that doesn't answer is paused or dead.
                self._front.halt(reason)
                self._ask("halt")
            raise RaymeshError(reason)
        else:
            with _ending_with(_UNCHANGED):
                if must_resume:
                    self._resume()
                _raise_failure(reply)

    def _run_job(self, name: str, outcome: Future[Any] | None, **arguments: Any) -> Reply:
        began = time.monotonic()
        shortest, longest = _POLL_SECONDS
        self._job = secrets.token_hex(8)
        reply = self._ask(name, job=self._job, **arguments)
        while reply.is_pending:
            if outcome is not None:
                self._stop_if_unwanted(outcome)
            time.sleep(min(max((time.monotonic() - began) * _POLL_SHARE, shortest), longest))
            reply = self._ask("poll", job=self._job)
        return reply

    def _stop_if_unwanted(self, outcome: Future[Any]) -> None:
        if outcome.done() or self._is_closed:
            if self._has_joined:
                self._ask("abandon", job=self._job)
            ignore_failure(outcome)
            raise RaymeshError("the connection to the engine was closed")

    def _ask(self, name: str, **arguments: Any) -> Reply:
        replies = self._front.ask_workers(json.dumps([name, arguments]))
        return combined(list(map(Reply.read, replies)))


def _raise_failure(reply: Reply) -> None:
    if reply.failure is not None:
        raise reply.failure.error()


@contextlib.contextmanager
def _ending_with(state: str) -> Iterator[None]:
    """Has each error say what has become of the engine."""
    try:
        yield
    except RaymeshError as error:
        explained = copy.copy(error)
        explained.args = (f"{str(error.args[0]).rstrip('.')}. {state}", *error.args[1:])
        raise explained from None
    except Exception as error:
        raise RaymeshError(f"a call to vLLM failed with {error!r}. {state}") from error
