"""`train`: checks the arguments in the driver, and runs `fit` on an elastic group."""

import asyncio
import dataclasses
import importlib
import os
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raymesh._driver.loop import driver_tasks
from raymesh._future import Future
from raymesh._scaling.scale import ScaleLike, as_scale
from raymesh.errors import ConfigError, MemberError
from raymesh.lightgbm._data.blocks import ColumnRoles
from raymesh.lightgbm._data.sources import find_fragments
from raymesh.lightgbm._engine.c_api import format_param
from raymesh.lightgbm._engine.model_text import ModelText
from raymesh.lightgbm._engine.params import RANKING, TrainParams, read_params
from raymesh.lightgbm._result import TrainResult
from raymesh.lightgbm._training.forced_files import read_files
from raymesh.lightgbm._training.job import TrainingJob
from raymesh.lightgbm._training.loop import FitOutcome, fit
from raymesh.lightgbm._training.param_warnings import warn_about_params
from raymesh.lightgbm._training.progress import OnRound, ProgressReporter

if TYPE_CHECKING:
    import lightgbm

    from raymesh._driver.mesh import Mesh


def train(
    mesh: "Mesh",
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
    feval: Callable[..., Any] | Sequence[Callable[..., Any]] | None = None,
    init_model: "lightgbm.Booster | str | os.PathLike[str] | None" = None,
    on_round: OnRound | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    max_failures: int = 3,
) -> Future[TrainResult]:
    """Trains one LightGBM model on an elastic group. docs/lightgbm.md describes the arguments."""
    scale = as_scale(scale)
    max_members = scale.max or scale.min
    settings = read_params(params, num_boost_round, max_members)
    if not isinstance(valid_sets, Mapping | None):
        raise ConfigError("valid_sets maps names to data, as in {'valid': table}")
    valid = dict(valid_sets or {})
    functions = list(feval) if isinstance(feval, Sequence) else [feval] if feval else []
    if not all(map(callable, [*functions, on_round or print])):
        raise ConfigError("feval and on_round take functions")
    job = TrainingJob(
        params=settings.without("categorical_feature"),
        roles=_read_roles(features, label, weight, group, init_score),
        categorical=_read_categorical(categorical_feature, settings),
        feval=functions,
        init_model=_read_model(init_model),
        reports_each_round=on_round is not None,
        same_as_training=[name for name, some in valid.items() if some is data],
        forced=read_files(settings, {}),
    )
    _check_combination(job, valid)
    warn_about_params(settings, max_members)

    def locate() -> TrainingJob:
        return dataclasses.replace(
            job,
            data=find_fragments(data, job.roles, "data"),
            valid={
                name: find_fragments(some, job.roles, f"valid_sets[{name!r}]")
                for name, some in valid.items()
            },
        )

    progress = ProgressReporter(
        settings.rounds, on_round
    )  # on this thread, so in the caller's cell

    async def drive() -> TrainResult:
        located = await asyncio.to_thread(locate)
        with progress:
            run = mesh.run(
                fit,
                scale=scale,
                args=(located,),
                max_failures=max_failures,
                checkpoint_dir=checkpoint_dir,
                on_commit=progress.on_commit,
            )
            # The import takes seconds, which the members' start hides.
            driver_tasks().start(asyncio.to_thread(importlib.import_module, "lightgbm"))
            try:
                outcome: FitOutcome = (await run)[0]
            except MemberError as error:
                if isinstance(error.cause, ConfigError):
                    raise error.cause from None
                raise
        return await asyncio.to_thread(_result, outcome)

    return driver_tasks().launch(drive())


def _result(outcome: FitOutcome) -> TrainResult:
    import lightgbm

    booster = lightgbm.Booster(model_str=outcome.model)
    booster.best_iteration = outcome.best_iteration
    return TrainResult(
        booster,
        outcome.best_iteration,
        outcome.evals,
        outcome.num_rows,
        outcome.generation,
        outcome.schema,
    )


def _name(argument: str, value: object) -> str:
    if not isinstance(value, str | Integral):
        raise ConfigError(
            f"{argument} takes the names of columns, not a {type(value).__name__}. With arrays, "
            "pass (X, {'y': y, 'w': w}) as the data, and label='y', weight='w'"
        )
    return str(value)


def _read_roles(features: Any, label: Any, weight: Any, group: Any, init_score: Any) -> ColumnRoles:
    if isinstance(features, str):
        raise ConfigError(f"features takes a list of names, not {features!r}")
    if not isinstance(init_score, list | tuple):
        init_score = [] if init_score is None else [init_score]
    roles = ColumnRoles(
        None if features is None else tuple(_name("features", name) for name in features),
        None if label is None else _name("label", label),
        None if weight is None else _name("weight", weight),
        None if group is None else _name("group", group),
        tuple(_name("init_score", name) for name in init_score),
    )
    if roles.features is not None:
        if not roles.features or len(set(roles.features)) < len(roles.features):
            raise ConfigError("features must name at least one column, and each only once")
        if both := sorted(set(roles.features) & set(roles.targets)):
            raise ConfigError(
                f"{both[0]!r} can't be a feature as well as the label, weight, group or init_score"
            )
    return roles


def _read_categorical(given: Any, params: TrainParams) -> list[str | int] | None:
    if isinstance(given, str):
        if given != "auto":
            raise ConfigError(f"categorical_feature takes a list or 'auto', not {given!r}")
        if (given := params.get("categorical_feature")) is None:
            return None
    if isinstance(given, str | Integral):  # as LightGBM spells it: "0,2" or "name:a,b"
        if format_param(given).startswith("name:"):
            return list(format_param(given).removeprefix("name:").split(","))
        return [int(position) for position in params.numbers("categorical_feature")]
    return [int(item) if isinstance(item, Integral) else str(item) for item in given]


def _read_model(model: Any) -> ModelText | None:
    if model is None:
        return None
    if hasattr(model, "model_to_string"):
        text = model.model_to_string(num_iteration=-1)
    elif isinstance(model, str | os.PathLike):
        try:
            text = Path(model).read_text(encoding="utf-8", errors="replace")
        except OSError as error:
            raise ConfigError(f"can't read init_model: {error.strerror}: {model!s:.200}") from None
    else:
        raise ConfigError(f"init_model takes a Booster or a path, not a {type(model).__name__}")
    if not text.startswith("tree\n") or "\nend of trees\n" not in text:
        raise ConfigError(f"init_model {model} isn't a whole LightGBM model")
    return ModelText.parse(text)


def _check_combination(job: TrainingJob, valid: Mapping[str, Any]) -> None:
    params = job.params
    if job.roles.group is None and (params.objective in RANKING or params.flag("bagging_by_query")):
        raise ConfigError("ranking needs group=, the column with each row's query id")
    if params.number("early_stopping_round", 0) > 0 and len(valid) == len(job.same_as_training):
        raise ConfigError("early stopping needs valid_sets with data that isn't trained on")
    if params["boosting"] == "rf" and (job.init_model or job.roles.init_score):
        raise ConfigError("rf averages its trees, so it can't start from init_model or init_score")
    if job.init_model is not None and job.init_model.is_forest:
        raise ConfigError("init_model is a random forest, whose average more trees can't add to")
