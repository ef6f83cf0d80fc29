"""Checks the arguments of `prepare` and of each fit, in the driver."""

import dataclasses
import functools
import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

from raymesh._uris import is_uri, shown
from raymesh.errors import ConfigError, RaymeshError
from raymesh.lightgbm._data.blocks import ColumnRoles
from raymesh.lightgbm._data.sources import find_fragments, store_tables
from raymesh.lightgbm._engine.c_api import format_param
from raymesh.lightgbm._engine.model_text import ModelText
from raymesh.lightgbm._engine.params import RANKING, TrainParams, read_params
from raymesh.lightgbm._training.folds import Folds
from raymesh.lightgbm._training.forced_files import read_files
from raymesh.lightgbm._training.job import JobRows, TrainingJob
from raymesh.lightgbm._training.param_warnings import warn_about_params


class DataArguments:
    def __init__(self, rows: JobRows, data: Any, valid: dict[str, Any]) -> None:
        self.rows = rows
        """Without its fragments, until it has been located."""
        self._given: tuple[Any, dict[str, Any]] | None = data, valid
        self._is_forgotten = False

    def update(self, **fields: Any) -> None:
        self.rows = dataclasses.replace(self.rows, **fields)

    def copy_tables(self) -> None:
        """Copies what is in memory to the object store, so that the caller may then change it."""
        if self._given is not None:
            store = functools.partial(store_tables, self.rows.roles)
            self._given = _for_each_set(store, *self._given)

    def locate(self) -> JobRows:
        """Blocks the first time, to list files and to materialize Ray Datasets."""
        if self._is_forgotten:
            raise RaymeshError("this Prepared is closed")
        if self._given is not None:
            data, valid = _for_each_set(find_fragments, *self._given)
            self.update(data=data, valid=valid)
            self._given = None
        return self.rows

    def forget(self) -> None:
        self._is_forgotten = True
        self.update(data=[], valid={name: [] for name in self.rows.valid})


def _for_each_set(
    convert: Callable[[Any, str], Any], data: Any, valid: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    converted = convert(data, "data")
    return converted, {
        name: converted if some is data else convert(some, f"valid_sets[{name!r}]")
        for name, some in valid.items()
    }


def read_data_arguments(
    data: Any,
    valid_sets: Any,
    features: Any,
    label: Any,
    weight: Any,
    group: Any,
    init_score: Any,
    categorical_feature: Any,
    *,
    keeps_rows: bool,
    fold: Any = None,
) -> DataArguments:
    if not isinstance(valid_sets, Mapping | None):
        raise ConfigError("valid_sets maps names to data, as in {'valid': table}")
    valid = dict(valid_sets or {})
    roles = _read_roles(features, label, weight, group, init_score, fold)
    categorical = _read_categorical(categorical_feature, TrainParams())
    rows = JobRows(
        id=secrets.token_hex(8),
        roles=dataclasses.replace(roles, categorical=tuple(categorical or ())),
        categorical=categorical,
        same_as_training=[name for name, some in valid.items() if some is data],
        are_kept=keeps_rows,
        data=[],
        valid={name: [] for name in valid},
    )
    return DataArguments(rows, data, valid)


def read_job(
    data: DataArguments,
    max_members: int,
    params: Mapping[str, Any],
    rounds: int,
    feval: Any,
    init_model: Any = None,
    on_round: Any = None,
    callbacks: Any = None,
    folds: Folds | None = None,
) -> TrainingJob:
    settings, categorical = read_params(params, rounds, max_members), data.rows.categorical
    functions = list(feval) if isinstance(feval, Sequence) else [feval] if feval else []
    if not all(map(callable, [*functions, on_round or print])):
        raise ConfigError("feval and on_round take functions")
    if not isinstance(callbacks or [], list | tuple) or not all(map(callable, callbacks or ())):
        raise ConfigError("callbacks takes a list of functions, as in [lightgbm.log_evaluation()]")
    job = TrainingJob(
        id=secrets.token_hex(8),
        rows=data.rows,
        params=settings.without("categorical_feature"),
        categorical=_read_categorical("auto", settings) if categorical is None else categorical,
        feval=functions,
        init_model=read_init_model(init_model),
        reports_each_round=on_round is not None,
        has_callbacks=bool(callbacks),
        forced=read_files(settings, {}),
        folds=folds,
    )
    _check_combination(job)
    warn_about_params(settings, max_members)
    return job


def read_folds(nfold: Any, seed: Any, expanding: bool, roles: ColumnRoles) -> Folds:
    if expanding and roles.fold is None:
        raise ConfigError("expanding needs folds that have an order: pass fold= to prepare")
    if nfold is not None and (not isinstance(nfold, Integral) or int(nfold) < 2):
        raise ConfigError(f"nfold must be a whole number from 2 up, not {nfold!r}")
    if not isinstance(seed, Integral):
        raise ConfigError(f"seed must be a whole number, not {seed!r}")
    return Folds(None if nfold is None else int(nfold), int(seed), bool(expanding))


def _name(argument: str, value: object) -> str:
    if not isinstance(value, str | Integral):
        raise ConfigError(
            f"{argument} takes the names of columns, not a {type(value).__name__}. With arrays, "
            "pass (X, {'y': y, 'w': w}) as the data, and label='y', weight='w'"
        )
    return str(value)


def _read_roles(
    features: Any, label: Any, weight: Any, group: Any, init_score: Any, fold: Any
) -> ColumnRoles:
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
        None if fold is None else _name("fold", fold),
    )
    if roles.features is not None:
        if not roles.features or len(set(roles.features)) < len(roles.features):
            raise ConfigError("features must name at least one column, and each only once")
        if both := sorted(set(roles.features) & set(roles.targets)):
            raise ConfigError(
                f"{both[0]!r} can't be a feature as well as the label, weight, group, init_score "
                "or fold"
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


def read_init_model(model: Any) -> ModelText | None:
    if model is None or isinstance(model, ModelText):
        return model
    model = getattr(model, "booster", model)  # That of a `TrainResult`.
    if hasattr(model, "model_to_string"):
        text = model.model_to_string(num_iteration=-1)
    elif isinstance(model, str | os.PathLike):
        if is_uri(model):
            raise ConfigError(f"init_model takes a local path, not {shown(model)}")
        try:
            text = Path(model).read_text(encoding="utf-8", errors="replace")
        except OSError as error:
            raise ConfigError(f"can't read init_model: {error.strerror}: {model!s:.200}") from None
    else:
        raise ConfigError(f"init_model takes a Booster or a path, not a {type(model).__name__}")
    if not text.startswith("tree\n") or "\nend of trees\n" not in text:
        hint = ". For a file of TrainResult.save, pass load(path)" * text.startswith("{")
        raise ConfigError(f"init_model {model} isn't a whole LightGBM model{hint}")
    return ModelText.parse(text)


def _check_combination(job: TrainingJob) -> None:
    params, rows = job.params, job.rows
    if rows.roles.group is None and (
        params.objective in RANKING or params.flag("bagging_by_query")
    ):
        raise ConfigError("ranking needs group=, the column with each row's query id")
    is_validated = job.folds or len(rows.valid) > len(rows.same_as_training)
    if params.number("early_stopping_round", 0) > 0 and not is_validated:
        raise ConfigError("early stopping needs valid_sets (or eval_set) that it isn't trained on")
    if params["boosting"] == "rf" and (job.init_model or rows.roles.init_score):
        raise ConfigError("rf averages its trees, so it can't start from init_model or init_score")
    if job.init_model is not None and job.init_model.is_forest:
        raise ConfigError("init_model is a random forest, whose average more trees can't add to")
