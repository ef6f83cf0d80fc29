"""The driver's answers to rank 0, which asks after a round whether and how to go on."""

import functools
import queue
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

import anyio

from raymesh._driver.kept_members import KeptMembers
from raymesh._future import Future, finish
from raymesh._tasks import in_thread
from raymesh.errors import RaymeshError
from raymesh.lightgbm._progress import ProgressReporter
from raymesh.lightgbm._training.job import TrainingJob
from raymesh.lightgbm._training.steering import Directions, RoundsNews, next_question

if TYPE_CHECKING:
    from raymesh.lightgbm._callbacks import CallbackRunner

T = TypeVar("T")
Execute = Callable[[Callable[[], Directions]], Future[Directions]]
_RETRY_SECONDS = 0.02


class Steering:
    def __init__(
        self,
        job: TrainingJob,
        progress: ProgressReporter,
        callbacks: "CallbackRunner | None" = None,
        execute: Execute = in_thread,
    ) -> None:
        self.progress = progress
        self._job, self._callbacks, self._execute = job, callbacks, execute

    async def during(self, fit: Awaitable[T], members: KeptMembers) -> T:
        """Answers questions until the fit ends. A callback's error is raised then."""
        if not (self._job.reports_each_round or self._job.has_callbacks):
            return await fit
        error: BaseException | None = None
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._keep_answering, members)
            try:
                outcome = await fit
            except Exception as failure:  # The task group would wrap it.
                error = failure
            tasks.cancel_scope.cancel()
        if error := (self._callbacks and self._callbacks.error) or error:
            raise error
        return outcome

    async def _keep_answering(self, members: KeptMembers) -> None:
        answered = None
        while True:
            try:
                question = await members.call_rank_0(next_question, self._job.id, answered)
            except RaymeshError:  # There is no rank 0 just now. The fit deals with a loss.
                await anyio.sleep(_RETRY_SECONDS)
                continue
            if question is not None:
                ticket, news = question
                answered = ticket, await self._answer(news)

    async def _answer(self, news: RoundsNews) -> Directions:
        directions = Directions(self._job.params.rounds, 0, {})
        if self._callbacks is not None:
            directions = await self._execute(functools.partial(self._callbacks.answer, news))
        if 0 < self.progress.stopped_at < directions.last_round:
            return Directions(self.progress.stopped_at, 0, directions.changes)
        return directions


class CallingThread:
    """Runs callbacks on the thread that waits for the fit, as stock LightGBM does.

    MLflow, for one, keeps its active run by thread.
    """

    def __init__(self) -> None:
        self._work: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def execute(self, function: Callable[[], Directions]) -> Future[Directions]:
        outcome: Future[Directions] = Future()
        self._work.put((function, outcome))
        return outcome

    def wait_for(self, fit: Future[T]) -> T:
        fit.add_done_callback(lambda _: self._work.put(None))
        try:
            while (work := self._work.get()) is not None:
                function, outcome = work
                finish(outcome, function())
        except BaseException:
            fit.cancel()
            raise
        return fit.result()
