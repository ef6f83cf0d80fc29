"""The fits on one set of members, as the driver runs them."""

import asyncio
import dataclasses
import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from raymesh._driver.kept_members import KeptMembers
from raymesh._driver.loop import driver_tasks
from raymesh._future import Future, has_failed, shield
from raymesh._scaling.scale import ScaleLike, as_scale
from raymesh._tasks import in_thread
from raymesh.errors import ConfigError, MemberError
from raymesh.lightgbm._arguments import DataArguments, read_folds, read_job
from raymesh.lightgbm._progress import OnRound, ProgressReporter
from raymesh.lightgbm._result import TrainResult
from raymesh.lightgbm._steering import Execute, Steering
from raymesh.lightgbm._training.job import TrainingJob, load_rows
from raymesh.lightgbm._training.loop import FitOutcome, fit

Metrics = Callable[..., Any] | Sequence[Callable[..., Any]] | None
Callbacks = Sequence[Callable[..., Any]] | None
T = TypeVar("T")


class Fitter:
    """One set of data on one set of members."""

    def __init__(
        self, members: Callable[[], KeptMembers], scale: ScaleLike, arguments: DataArguments
    ) -> None:
        """`members` is called once, and only if the arguments are good."""
        self.num_rows = 0
        self.is_closed = False
        self._members, self._arguments = functools.cache(members), arguments
        self._max_members = as_scale(scale).max or as_scale(scale).min

    def load(self, wrap: Callable[["Fitter"], T]) -> Future[T]:
        async def drive() -> T:
            try:
                rows = await asyncio.to_thread(self._arguments.locate)
                self.num_rows, checksums = await _first_result(members.run(load_rows, [rows]))
                self._arguments.update(checksums=checksums)
            except BaseException:
                await self.close()
                raise
            return wrap(self)

        members = self._members()
        self._arguments.copy_tables()
        return driver_tasks().launch(drive(), undo=lambda _: driver_tasks().start(self.close()))

    def train(
        self,
        params: Mapping[str, Any],
        rounds: int,
        feval: Metrics,
        init_model: Any,
        on_round: OnRound | None,
        callbacks: Callbacks = None,
        *,
        execute: Execute = in_thread,
        **options: Any,
    ) -> Future[TrainResult]:
        """`execute` runs the callbacks. The `options` are those of `KeptMembers.run`."""
        job = read_job(
            self._arguments,
            self._max_members,
            params,
            rounds,
            feval,
            init_model,
            on_round,
            callbacks,
        )
        runner = None
        if callbacks:
            from raymesh.lightgbm._callbacks import CallbackRunner  # It imports LightGBM.

            runner = CallbackRunner(callbacks, job, params)

        def make_result(outcome: FitOutcome, restarts: int) -> TrainResult:
            result = _result(outcome, restarts)
            vars(result.booster).update(runner.attributes() if runner else {})
            return result

        # The bar is made on this thread, so that a notebook shows it in the caller's cell.
        steering = Steering(job, ProgressReporter(job.params.rounds, on_round), runner, execute)
        return self._start(job, steering, make_result, options)

    def cv(
        self,
        params: Mapping[str, Any],
        rounds: int,
        feval: Metrics,
        nfold: int | None,
        seed: int,
        expanding: bool,
    ) -> Future[dict[str, list[float]]]:
        folds = read_folds(nfold, seed, expanding, self._arguments.rows.roles)
        job = read_job(self._arguments, self._max_members, params, rounds, feval, folds=folds)
        steering = Steering(job, ProgressReporter(job.params.rounds, None))
        return self._start(job, steering, lambda summary, _restarts: summary, {})

    async def close(self) -> None:
        self.is_closed = True
        self._arguments.forget()
        await self._members().close()

    def _start(
        self,
        job: TrainingJob,
        steering: Steering,
        make_result: Callable[[Any, int], Any],
        options: dict[str, Any],
    ) -> Future[Any]:
        async def drive() -> Any:
            rows = await asyncio.to_thread(self._arguments.locate)
            with steering.progress as progress:
                located = dataclasses.replace(job, rows=rows)
                told: dict[str, Any] = {"on_commit": progress.on_commit, "on_end": restarts.append}
                run = await _off_the_loop(lambda: members.run(fit, [located], **(options | told)))
                # The import takes seconds, which the members' start hides.
                driver_tasks().start(asyncio.to_thread(importlib.import_module, "lightgbm"))
                outcome = await steering.during(_first_result(run), members)
            return await asyncio.to_thread(make_result, outcome, sum(restarts))

        members, restarts = self._members(), list[int]()
        self._arguments.copy_tables()
        return driver_tasks().launch(drive())


async def _off_the_loop(start_run: Callable[[], Future[list[Any]]]) -> Future[list[Any]]:
    """Opening a `checkpoint_dir` blocks, for half a minute if another run has just died in it."""
    starting = in_thread(start_run)
    try:
        return await shield(starting)
    except asyncio.CancelledError:
        starting.add_done_callback(lambda _: has_failed(starting) or starting.result().cancel())
        raise


async def _first_result(run: Future[list[Any]]) -> Any:
    try:
        return (await run)[0]
    except MemberError as error:
        if isinstance(error.cause, ConfigError):
            raise error.cause from None
        raise


def _result(outcome: FitOutcome, restarts: int) -> TrainResult:
    import lightgbm

    booster = lightgbm.Booster(model_str=outcome.model)
    booster.best_iteration = outcome.best_iteration
    booster.best_score = outcome.best_score
    facts = outcome.best_iteration, outcome.evals, outcome.num_rows, restarts
    return TrainResult(booster, *facts, outcome.schema)
