"""A member's part in one entry into the function of `mesh.run`."""

import asyncio
import inspect
import traceback
from typing import Any

import ray

from raymesh._client.call import current_call
from raymesh._client.client import Client
from raymesh._commits.service import CommitService
from raymesh._event_loop import on_loop
from raymesh._future import Future, finish
from raymesh._member import payloads
from raymesh._member.committer import Committer, Resize, get
from raymesh._member.group_errors import group_error_of
from raymesh._member.run_puts import RunPuts
from raymesh._messages.commits import AttemptReply, AttemptReport, AttemptSetup
from raymesh._queues.borrower import Borrower
from raymesh.errors import MemberLostError, TransportError


class Attempt:
    """The driver asks for one report after another, and each request answers the last."""

    def __init__(
        self, client: Client, service: CommitService, setup: AttemptSetup, node_id: str
    ) -> None:
        self.running = False
        self.has_trained = False
        """Whether a library's trainer has begun, and so owns the commits."""
        self._generation = client.membership.position.generation
        keeper = None if node_id == setup.driver_node else setup.driver
        self.borrower = Borrower(setup.run, self._generation, keeper)
        self.commits = Committer(service, client, self.borrower, setup, self._tell_driver)
        self._queues = client.queues
        self.puts = RunPuts()
        self._endpoint = client.endpoint
        self._loop = client.service_endpoint.loop
        self._reports: asyncio.Queue[AttemptReport] = asyncio.Queue()
        self._reply: Future[AttemptReply] | None = None

    async def report(self, reply: AttemptReply | None) -> AttemptReport:
        if reply is not None and self._reply is not None:
            finish(self._reply, reply)
        return await self._reports.get()

    def enter(self, job: Any, last_commit: Any) -> Any:
        self.commits.last_commit, self.running = last_commit, True
        ending: AttemptReport = "raised"
        try:
            packed = get(job) if isinstance(job, ray.ObjectRef) else job
            function, args, kwargs = payloads.unpack(packed)
            result = function(*args, **kwargs)
            ending = "returned"
            if not inspect.iscoroutine(result):
                on_loop(self._endpoint.loop, self._endpoint.announce_return, self._generation)
            return result
        except Resize:
            ending = "resizing"
        except Exception as error:
            # The error may be kept for long, and its frames hold the model and its process group.
            traceback.clear_frames(error.__traceback__)
            if isinstance(error, RuntimeError) and (ours := group_error_of(error)):
                raise ours from error
            raise
        finally:
            self.running, self.commits.last_commit = False, None
            if call := current_call():
                call.end_receiving()
            if self.borrower.has_begun:  # The driver's verdict on the loans mustn't overtake them.
                self._queues.catch_up(self.borrower).exception()
            on_loop(self._loop, self._reports.put_nowait, ending)

    def _tell_driver(self, report: AttemptReport, reply: Future[AttemptReply]) -> None:
        self._reply = reply
        on_loop(self._loop, self._reports.put_nowait, report)


def ends_only_the_attempt(error: BaseException) -> bool:
    """Whether the function is entered again after this, unless the run has failed too often."""
    if isinstance(error, Resize | MemberLostError | TransportError):
        return True
    return isinstance(error, RuntimeError) and group_error_of(error) is not None


class RunInstance:
    """The instance of a run's member.

    Unpickling the function imports its modules. A joiner does that here, while nobody waits for it.
    """

    def __init__(self, _function: object) -> None:
        self.attempt: Attempt | None = None


def enter_attempt(instance: RunInstance, job: Any, last_commit: Any) -> Any:
    assert instance.attempt is not None
    return instance.attempt.enter(job, last_commit)
