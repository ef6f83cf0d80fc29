"""`prepare`, the fits on its members, and `train`, which is one such fit."""

import asyncio
import contextlib
import dataclasses
import functools
import importlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from raymesh._driver.kept_members import KeptMembers
from raymesh._driver.loop import driver_tasks
from raymesh._driver.mesh import Mesh, keep_members
from raymesh._event_loop import refuse_to_block
from raymesh._future import Future, has_failed, shield
from raymesh._public_names import public_in
from raymesh._scaling.scale import ScaleLike, as_scale
from raymesh._tasks import in_thread
from raymesh.errors import ConfigError, MemberError, RaymeshError
from raymesh.lightgbm._arguments import DataArguments, read_data_arguments, read_folds, read_job
from raymesh.lightgbm._engine.params import TrainParams
from raymesh.lightgbm._progress import OnRound, ProgressReporter
from raymesh.lightgbm._result import TrainResult
from raymesh.lightgbm._training.job import TrainingJob, load_rows
from raymesh.lightgbm._training.kept import request_stop
from raymesh.lightgbm._training.loop import FitOutcome, fit

if TYPE_CHECKING:
    import lightgbm

Metrics = Callable[..., Any] | Sequence[Callable[..., Any]] | None


def prepare(
    mesh: Mesh,
    data: Any,
    *,
    scale: ScaleLike,
    label: str | None = None,
    features: Sequence[str] | None = None,
    weight: str | None = None,
    group: str | None = None,
    init_score: str | Sequence[str] | None = None,
    categorical_feature: str | Sequence[str | int] = "auto",
    valid_sets: Mapping[str, Any] | None = None,
) -> Future["Prepared"]:
    """Starts members and loads the rows, for many fits. docs/lightgbm.md has the arguments."""
    columns = features, label, weight, group, init_score, categorical_feature
    arguments = read_data_arguments(data, valid_sets, *columns, keeps_rows=True)
    return Fitter(lambda: keep_members(mesh, fit, scale), scale, arguments).load()


def train(
    mesh: Mesh,
    params: Mapping[str, Any],
    data: Any,
    *,
    scale: ScaleLike,
    label: str | None = None,
    num_boost_round: int = 100,
    features: Sequence[str] | None = None,
    weight: str | None = None,
    group: str | None = None,
    init_score: str | Sequence[str] | None = None,
    categorical_feature: str | Sequence[str | int] = "auto",
    valid_sets: Mapping[str, Any] | None = None,
    feval: Metrics = None,
    init_model: "lightgbm.Booster | str | os.PathLike[str] | None" = None,
    on_round: OnRound | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    max_failures: int = 3,
) -> Future[TrainResult]:
    """Trains one LightGBM model on an elastic group. docs/lightgbm.md describes the arguments."""
    columns = features, label, weight, group, init_score, categorical_feature
    # With no fit to follow, the rows are freed as they are binned.
    arguments = read_data_arguments(data, valid_sets, *columns, keeps_rows=False)
    fitter = Fitter(lambda: keep_members(mesh, fit, scale), scale, arguments)
    options = {"checkpoint_dir": checkpoint_dir, "max_failures": max_failures, "then_close": True}
    return fitter.train(params, num_boost_round, feval, init_model, on_round, **options)


@public_in("raymesh.lightgbm")
class Prepared:
    """Members that hold the rows and their bins. Fits take turns."""

    def __init__(self, fitter: "Fitter") -> None:
        self._fitter = fitter

    def train(
        self,
        params: Mapping[str, Any],
        *,
        num_boost_round: int = 100,
        feval: Metrics = None,
        init_model: "lightgbm.Booster | str | os.PathLike[str] | None" = None,
        on_round: OnRound | None = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        max_failures: int = 3,
    ) -> Future[TrainResult]:
        """The model that `raymesh.lightgbm.train` would give."""
        options = {"checkpoint_dir": checkpoint_dir, "max_failures": max_failures}
        return self._fitter.train(params, num_boost_round, feval, init_model, on_round, **options)

    def cv(
        self,
        params: Mapping[str, Any],
        *,
        nfold: int = 5,
        num_boost_round: int = 100,
        feval: Metrics = None,
        seed: int = 0,
    ) -> Future[dict[str, list[float]]]:
        """Each metric's mean and deviation over the folds, by round, as from `lightgbm.cv`."""
        return self._fitter.cv(params, num_boost_round, feval, nfold, seed)

    def close(self) -> None:
        """Stop the members. A fit that is under way fails."""
        refuse_to_block("close() blocks, so it can't be called from a done callback")
        driver_tasks().launch(self._fitter.close()).result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Prepared stays in its driver: run trials in threads, not in processes")

    def __repr__(self) -> str:
        state = "closed" if self._fitter.is_closed else "open"
        return f"<Prepared: {self._fitter.num_rows} rows, {state}>"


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

    def load(self) -> Future[Prepared]:
        async def drive() -> Prepared:
            try:
                rows = await asyncio.to_thread(self._arguments.locate)
                self.num_rows, checksums = await _first_result(members.run(load_rows, [rows]))
                self._arguments.update(checksums=checksums)
            except BaseException:
                await self.close()
                raise
            return Prepared(self)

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
        **options: Any,
    ) -> Future[TrainResult]:
        job = read_job(
            self._arguments, self._max_members, params, rounds, feval, init_model, on_round
        )
        return self._start(job, on_round, _result, options)

    def cv(
        self, params: Mapping[str, Any], rounds: int, feval: Metrics, nfold: int, seed: int
    ) -> Future[dict[str, list[float]]]:
        folds = read_folds(nfold, seed)
        job = read_job(self._arguments, self._max_members, params, rounds, feval, folds=folds)
        return self._start(job, None, lambda summary, _restarts: summary, {})

    async def close(self) -> None:
        self.is_closed = True
        self._arguments.forget()
        await self._members().close()

    def _start(
        self,
        job: TrainingJob,
        on_round: OnRound | None,
        make_result: Callable[[Any, int], Any],
        options: dict[str, Any],
    ) -> Future[Any]:
        def stop_after(rounds: int) -> None:
            with contextlib.suppress(RaymeshError):  # It is asked again at the next commit.
                members.call_rank_0(request_stop, job.id, rounds).result()

        async def drive() -> Any:
            rows = await asyncio.to_thread(self._arguments.locate)
            with progress:
                located = dataclasses.replace(job, rows=rows)
                told: dict[str, Any] = {"on_commit": progress.on_commit, "on_end": restarts.append}
                run = await _off_the_loop(lambda: members.run(fit, [located], **(options | told)))
                # The import takes seconds, which the members' start hides.
                driver_tasks().start(asyncio.to_thread(importlib.import_module, "lightgbm"))
                outcome = await _first_result(run)
                if progress.stopped_at and outcome.rounds > progress.stopped_at:
                    outcome = await train_again(located, progress.stopped_at)
            return await asyncio.to_thread(make_result, outcome, sum(restarts))

        async def train_again(located: TrainingJob, rounds: int) -> Any:
            """Rank 0 was lost with the request to stop, and its successor heard of it too late."""
            again = dataclasses.replace(
                located,
                id=f"{job.id} again",
                params=TrainParams(job.params, num_iterations=rounds),
                reports_each_round=False,
            )
            changed: dict[str, Any] = {"checkpoint_dir": None, "on_end": restarts.append}
            restarts.append(1)
            return await _first_result(members.run(fit, [again], **(options | changed)))

        members, restarts = self._members(), list[int]()
        self._arguments.copy_tables()
        # On this thread, so that a notebook shows it in the caller's cell.
        progress = ProgressReporter(job.params.rounds, on_round, stop_after)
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
    facts = outcome.best_iteration, outcome.evals, outcome.num_rows, restarts
    return TrainResult(booster, *facts, outcome.schema)
