"""A member's end of calls: takes their records on the service loop, and answers them."""

import asyncio
import contextvars
import functools
import inspect
import pickle
from collections.abc import Callable
from typing import Any

from raymesh._event_loop import Mailbox
from raymesh._future import Future, failure_in
from raymesh._member import payloads
from raymesh._member.call_protocol import (
    AS_MESSAGE,
    IN_FRAME,
    PUBLISHED,
    AbandonCall,
    CallAnswer,
    CancelCall,
    RecallBatch,
    StartCall,
)
from raymesh._member.call_runner import CallRunner, check_method, pack_result, refuse_generator
from raymesh._member.courier import Courier, way_for
from raymesh._member.failure import failure_of
from raymesh._member.item_batch import ItemBatch
from raymesh._messages import Failure
from raymesh.errors import TransportError
from raymesh.transport._messaging.endpoint import Endpoint
from raymesh.transport._messaging.peer import Peer
from raymesh.transport._messaging.switchboard import Service


class CallServer(Service):
    instance: Any = None
    """That of the user's class."""

    def __init__(self, courier: Courier, runner: CallRunner, main: Endpoint) -> None:
        self._courier = courier
        self._runner = runner
        self._main = main
        self._arrivals: Mailbox[tuple[Peer, StartCall]] = Mailbox(main.loop, self._begin)
        self._tasks: dict[asyncio.Task[None], tuple[Peer, str, int]] = {}
        self._receiving: dict[tuple[str, int], Future[Any]] = {}
        self._uncollected: dict[tuple[str, int], tuple[Peer, Any]] = {}
        """The results that wait for their callers to get them through Ray."""
        self._binds: dict[str, tuple[Any, bool]] = {}
        """Maps each method's name to its function, and to whether that is async."""
        endpoint = courier.endpoint
        endpoint.services.append(self)
        endpoint.handle(StartCall, self._on_start)
        endpoint.handle(CancelCall, self._on_cancel)
        endpoint.handle(AbandonCall, self._on_abandon)
        endpoint.handle(RecallBatch, self._on_recall)

    async def run(self, start: StartCall, freeze: payloads.Freeze | None) -> Any:
        """Call this on the main loop. Gives the payload of the call's answer."""
        caller, number, shared, map_id, _, payload = start
        address = self._main.local.address
        try:
            fn, args, kwargs = payloads.unpack(payload[0] if map_id else payload)
            function, is_async = self._bind(fn)
        except (Exception, SystemExit) as error:
            self._runner.cancel(caller, number)
            return failure_of(error, address)
        if not map_id:
            bound = functools.partial(function, *args, **kwargs)
            pack = functools.partial(pack_result, freeze=freeze)
            return await self._runner.run(caller, number, bound, is_async, shared, pack)
        batch = ItemBatch(function, payload[1:], map_id, address)
        run = batch.run_async if is_async else batch.run
        return await self._runner.run(caller, number, run, is_async, shared, list, batch)

    def collect(self, caller: str, number: int) -> Any:
        return self._uncollected.pop((caller, number))[1]

    def on_disconnected(self, peer: Peer) -> None:
        for key, (owner, _) in self._uncollected.copy().items():
            if owner is peer:
                self._uncollected.pop(key, None)

    def _on_start(self, peer: Peer, start: StartCall) -> None:
        if start.way == IN_FRAME:
            return self._arrivals.put((peer, start))

        def on_end(receiving: Future[Any]) -> None:
            del self._receiving[start.caller, start.number]
            if (error := failure_in(receiving)) is None:
                got = receiving.result()
                payload = got.value if start.way == PUBLISHED else got
                self._arrivals.put((peer, start._replace(payload=payload)))
            elif not receiving.cancelled():
                self._runner.cancel(start.caller, start.number)
                self._fail(peer, start.caller, start.number, "arguments", error)

        receiving = self._courier.receive(peer, start)
        self._receiving[start.caller, start.number] = receiving
        receiving.add_done_callback(on_end)

    def _on_cancel(self, _peer: Peer, cancel: CancelCall) -> None:
        self._runner.cancel(*cancel)
        self._uncollected.pop(cancel, None)
        if receiving := self._receiving.get(cancel):
            receiving.cancel()

    def _on_abandon(self, _peer: Peer, abandon: AbandonCall) -> None:
        try:
            error = pickle.loads(abandon.pickled_error) if abandon.pickled_error else None
            self._runner.abandon(abandon.shared, error)
        finally:
            self._runner.cancel(abandon.caller, abandon.number)  # Only now may a retry start.

    def _on_recall(self, peer: Peer, recall: RecallBatch) -> None:
        so_far = self._runner.recall(recall.caller, recall.batch)
        self._runner.cancel(recall.caller, recall.number)
        self._answer(peer, recall.caller, recall.number, so_far, is_batch=True)

    def _begin(self, arrivals: list[tuple[Peer, StartCall]]) -> None:
        # One for each call, so a bare task: docs/architecture.md has a task group's cost.
        for peer, start in arrivals:
            work = self._serve(peer, start)
            task = self._main.loop.create_task(work, context=contextvars.Context())
            self._tasks[task] = peer, start.caller, start.number
            task.add_done_callback(self._on_task_end)

    async def _serve(self, peer: Peer, start: StartCall) -> None:
        """It answers before it ends, since the next call may block the loop."""
        payload = await self.run(start, self._courier.freeze)
        self._answer(peer, start.caller, start.number, payload, is_batch=bool(start.map_id))

    def _on_task_end(self, task: "asyncio.Task[None]") -> None:
        peer, caller, number = self._tasks.pop(task)
        if error := asyncio.CancelledError() if task.cancelled() else task.exception():
            self._runner.cancel(caller, number)
            self._answer(peer, caller, number, failure_of(error, self._main.local.address))

    def _answer(
        self, peer: Peer, caller: str, number: int, payload: Any, *, is_batch: bool = False
    ) -> None:
        way = way_for(payload[0] if is_batch and type(payload) is list else [payload])
        answer = CallAnswer(caller, number, way, payload)
        if way == IN_FRAME:
            self._courier.send(peer.address, answer)
        elif way == AS_MESSAGE:
            on_failure = functools.partial(self._fail, peer, caller, number, "result")
            self._courier.send_apart(peer.address, answer, on_failure)
        else:
            self._uncollected[caller, number] = peer, payload
            self._courier.send(peer.address, answer._replace(payload=None))

    def _fail(self, peer: Peer, caller: str, number: int, part: str, error: BaseException) -> None:
        problem = f"the {part} of a call on {self._main.local.address} didn't get through: {error}"
        self._answer(peer, caller, number, Failure(TransportError(problem)))

    def _bind(self, fn: Callable[..., Any] | str) -> tuple[Callable[..., Any], bool]:
        """With whether it is async."""
        if not isinstance(fn, str):
            return functools.partial(fn, self.instance), inspect.iscoroutinefunction(fn)
        cls = type(self.instance)
        method, is_async = self._binds.get(fn, (None, False))
        if method is None or getattr(cls, fn, None) is not method:
            if not inspect.isfunction(method := inspect.getattr_static(cls, fn, None)):
                check_method(cls, fn)
                bound = getattr(self.instance, fn)
                return bound, inspect.iscoroutinefunction(bound)
            refuse_generator(method)
            is_async = inspect.iscoroutinefunction(method)
            self._binds[fn] = method, is_async
        return functools.partial(method, self.instance), is_async
