"""What the estimators share. They are subclasses of LightGBM's, but keep a state of their own."""

import contextlib
import dataclasses
import itertools
import numbers
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import lightgbm
import numpy as np

try:
    from sklearn.base import BaseEstimator
    from sklearn.utils import check_random_state
    from sklearn.utils.class_weight import compute_sample_weight
    from sklearn.utils.validation import check_is_fitted
except ImportError as error:
    raise ImportError("the estimators need scikit-learn: pip install 'raymesh[sklearn]'") from error

import raymesh
from raymesh.errors import ConfigError
from raymesh.lightgbm._engine.arrays import Array
from raymesh.lightgbm._engine.c_api import aliases
from raymesh.lightgbm._engine.model_text import ModelText
from raymesh.lightgbm._estimator_booster import Booster
from raymesh.lightgbm._estimator_data import (
    GROUP,
    INIT_SCORE,
    LABEL,
    WEIGHT,
    RowSet,
    as_column,
    as_weights,
    check_feature_order,
    class_names,
    count_rows,
    init_scores,
    later_features,
    query_ids,
    training_features,
)
from raymesh.lightgbm._estimator_functions import DatasetFunction
from raymesh.lightgbm._result import TrainResult

_FOR_PREDICTION = ("pred_early_stop", "pred_early_stop_freq", "pred_early_stop_margin")
_NOT_FOR_TRAINING = (
    "mesh",
    "scale",
    "class_weight",
    "importance_type",
    "n_estimators",
    *_FOR_PREDICTION,
)


class SetByFit:
    """Hides a property of LightGBM's, so that `fit` can set the attribute."""

    def __set_name__(self, _owner: type, name: str) -> None:
        self._name = name

    def __get__(self, estimator: Any, _owner: type) -> Any:
        if estimator is None:
            return property(lambda each: getattr(each, self._name))
        check_is_fitted(estimator)
        raise AttributeError(
            f"{self._name} isn't set. The training data did not have feature names"
        )


class Estimator(lightgbm.LGBMModel):
    """It takes the parameters of `lightgbm.LGBMModel`, and any other of LightGBM's by keyword."""

    _default_objective: ClassVar[str]
    _other_names: tuple[str, ...]
    result_: TrainResult
    mesh: Any
    scale: Any
    n_features_in_: Any = SetByFit()
    feature_names_in_: Any = SetByFit()

    def __init__(
        self,
        *,
        boosting_type: str = "gbdt",
        num_leaves: int = 31,
        max_depth: int = -1,
        learning_rate: float = 0.1,
        n_estimators: int = 100,
        subsample_for_bin: int = 200_000,
        objective: Any = None,
        class_weight: Any = None,
        min_split_gain: float = 0.0,
        min_child_weight: float = 1e-3,
        min_child_samples: int = 20,
        subsample: float = 1.0,
        subsample_freq: int = 0,
        colsample_bytree: float = 1.0,
        reg_alpha: float = 0.0,
        reg_lambda: float = 0.0,
        random_state: Any = None,
        n_jobs: int | None = None,
        importance_type: str = "split",
        mesh: Any = None,
        scale: Any = 1,
        **kwargs: Any,
    ) -> None:
        named = {name: value for name, value in locals().items() if name not in ("self", "kwargs")}
        self.__dict__.update(named, **kwargs, _other_names=tuple(kwargs))

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """A subclass may name only its own parameters, and pass the others on."""
        bases: Any = [base for base in type(self).__mro__ if issubclass(base, Estimator)]
        names = [name for base in bases for name in base._get_param_names()]  # noqa: SLF001
        return {name: getattr(self, name) for name in (*names, *self._other_names)}

    def set_params(self, **params: Any) -> Self:
        known = {name for main, others in aliases().items() for name in (main, *others)}
        new = [name for name in params if name not in self.get_params()]
        if unknown := [name for name in new if name not in known]:
            raise ConfigError(f"Invalid parameter {unknown[0]!r}: LightGBM has none of that name")
        self._other_names += tuple(new)
        self.__dict__.update(params)
        return self

    @property
    def booster_(self) -> lightgbm.Booster:
        return Booster(self._result)

    @property
    def best_iteration_(self) -> int:
        return int(self._result.best_iteration)

    @property
    def best_score_(self) -> Any:
        return self._result.booster.best_score

    @property
    def evals_result_(self) -> Any:
        return self._result.evals

    @property
    def feature_importances_(self) -> Array:
        return np.asarray(self.booster_.feature_importance(self.importance_type))

    @property
    def feature_name_(self) -> list[str]:
        return self.booster_.feature_name()

    @property
    def n_features_(self) -> int:
        return self.booster_.num_feature()

    @property
    def n_estimators_(self) -> int:
        return self.booster_.current_iteration()

    @property
    def n_iter_(self) -> int:
        return self.n_estimators_

    @property
    def objective_(self) -> Any:
        check_is_fitted(self)
        return self._given_objective()

    @property
    def _result(self) -> TrainResult:
        check_is_fitted(self)
        return self.result_

    def __sklearn_is_fitted__(self) -> bool:
        return "result_" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags: Any = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """The result is flattened, so that MLflow has only this one class to trust."""
        state = {**BaseEstimator.__getstate__(self), "mesh": None}
        if "result_" in state:
            state["result_"] = self.result_.__getstate__()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        BaseEstimator.__setstate__(self, state)
        if isinstance(flattened := state.get("result_"), dict):
            self.result_ = object.__new__(TrainResult)
            self.result_.__setstate__(flattened)

    def predict(
        self,
        X: Any,
        raw_score: bool = False,
        start_iteration: int = 0,
        num_iteration: int | None = None,
        pred_leaf: bool = False,
        pred_contrib: bool = False,
        validate_features: bool = False,
        **kwargs: Any,
    ) -> Any:
        """As LightGBM's, but a table may hold text and dates, and its columns go by name."""
        result = self._result
        if validate_features:
            check_feature_order(self, X)
        options = {
            name: getattr(self, name) for name in self._other_names if name in _FOR_PREDICTION
        }
        if (self.n_jobs or 0) > 0:
            options["n_jobs"] = self.n_jobs
        return result.predict(
            later_features(self, X),
            raw_score=raw_score,
            start_iteration=start_iteration,
            num_iteration=num_iteration,
            pred_leaf=pred_leaf,
            pred_contrib=pred_contrib,
            **options | kwargs,
        )

    def _fit(self, training: RowSet, valid: list[RowSet], **arguments: Any) -> Self:
        """A fit that fails leaves the estimator as it was."""
        before = dict(vars(self))
        try:
            self.result_ = self._train(training, valid, **arguments)
        except BaseException:
            self.__dict__ = before
            raise
        return self

    def _train(
        self,
        training: RowSet,
        valid: list[RowSet],
        *,
        names: Sequence[str] | None,
        metric: Any,
        feature_name: Any,
        categorical: Any,
        callbacks: Any,
        init_model: Any,
        eval_at: Any = None,
    ) -> TrainResult:
        # Only now, since they import Ray.
        from raymesh.lightgbm._fitter import Fitter
        from raymesh.lightgbm._idle_members import borrowed_members
        from raymesh.lightgbm._steering import CallingThread

        start = _starting_model(init_model)  # This comes first, since it may be this estimator.
        arguments = self._data_arguments(training, valid, names, feature_name, categorical)
        arguments.update(class_names=self._class_names(start))
        metrics = list(metric) if isinstance(metric, list | tuple) else [metric]
        params = self._params([each for each in metrics if isinstance(each, str)])
        params["eval_at"] = pop_param(params, "eval_at", eval_at)
        feval = [DatasetFunction(each) for each in metrics if callable(each)]
        with contextlib.ExitStack() as stack:
            mesh = self.mesh or stack.enter_context(raymesh.start())
            members = stack.enter_context(borrowed_members(mesh, self.scale))
            fitter = Fitter(lambda: members, self.scale, arguments)
            thread = CallingThread()
            fit = fitter.train(
                params, self.n_estimators, feval, start, None, callbacks, execute=thread.execute
            )
            return thread.wait_for(fit)

    def _data_arguments(
        self,
        training: RowSet,
        valid: list[RowSet],
        names: Sequence[str] | None,
        feature_name: Any,
        categorical: Any,
    ) -> Any:
        from raymesh.lightgbm._arguments import read_data_arguments

        are_trained_on = [each.x is training.x and each.y is training.y for each in valid]
        names = _set_names(names, are_trained_on)
        x = training_features(self, training.x, feature_name)
        weighted = dataclasses.replace(training, class_weight=self.class_weight)
        data = x, self._targets(weighted, count_rows(x), is_training=True)
        sets = {}
        for name, each, is_trained_on in zip(names, valid, are_trained_on, strict=True):
            with warnings.catch_warnings():  # As in LightGBM, an array may validate a table.
                warnings.filterwarnings("ignore", "X does not have valid feature names")
                features = x if is_trained_on else later_features(self, each.x)
            own = self._targets(each, count_rows(features), is_training=False)
            sets[name] = _with_own_targets(data, own) if is_trained_on else (features, own)
        given = dict.fromkeys(name for _, targets in (data, *sets.values()) for name in targets)
        scores = tuple(name for name in given if name.startswith(INIT_SCORE))
        for name, (features, targets) in sets.items():
            if scores and scores[0] not in targets:
                sets[name] = (
                    features,
                    targets | dict.fromkeys(scores, np.zeros(count_rows(features))),
                )
        weight, group = (name if name in given else None for name in (WEIGHT, GROUP))
        columns = getattr(self, "feature_names_in_", None)
        arguments = read_data_arguments(
            data, sets, columns, LABEL, weight, group, scores, categorical, keeps_rows=False
        )
        own_roles = dataclasses.replace(
            arguments.rows.roles,
            weight=weight if WEIGHT in data[1] else None,
            init_score=tuple(name for name in scores if name in data[1]),
        )
        same = list(itertools.compress(names, are_trained_on))
        arguments.update(same_as_training=same, training_roles=own_roles)
        return arguments

    def _class_names(self, init_model: ModelText | None) -> list[Any] | None:
        return None

    def _targets(self, given: RowSet, rows: int, *, is_training: bool) -> dict[str, Array]:
        if given.y is None:
            raise ConfigError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        labels = self._labels(given.y, rows, is_training)
        targets = {LABEL: labels}
        if given.class_weight is not None:
            targets[WEIGHT] = self._class_weights(given.class_weight, labels)
        if given.weights is not None:
            targets[WEIGHT] = targets.get(WEIGHT, 1) * as_weights(given.weights, rows)
        if is_training and WEIGHT in targets and not targets[WEIGHT].any():
            raise ConfigError("every sample weight is zero")
        if given.init_score is not None:
            targets |= init_scores(given.init_score, rows)
        if given.group is not None:
            targets[GROUP] = query_ids(given.group, rows)
        elif given.qid is not None:
            targets[GROUP] = as_column(given.qid, "qid", rows)
        return targets

    def _labels(self, y: Any, rows: int, is_training: bool) -> Array:
        return as_column(y, "y", rows, np.float64)

    def _class_weights(self, class_weight: Any, labels: Array) -> Array:
        return np.asarray(compute_sample_weight(class_weight, labels))

    def _params(self, metrics: list[str]) -> dict[str, Any]:
        """Those left at their defaults are left out, so that they can't overrule an alias."""
        defaults = Estimator().get_params()
        params = {
            name: value
            for name, value in self.get_params().items()
            if name not in _NOT_FOR_TRAINING and value is not None
            if not (isinstance(value, str | numbers.Real) and value == defaults.get(name))
        }
        if not isinstance(self.random_state, numbers.Integral | None):
            draw = getattr(self.random_state, "integers", None)
            params["random_state"] = int(
                (draw or check_random_state(self.random_state).randint)(2**31)
            )
        pop_param(params, "objective")
        objective = self._given_objective()
        params["objective"] = DatasetFunction(objective) if callable(objective) else objective
        # LightGBM takes an objective's name for that of its metric.
        usual = self._usual_objective() if callable(objective) else objective
        own = pop_param(params, "metric") or usual
        params["metric"] = [*metrics, *([own] if isinstance(own, str) else own)]
        return params

    def _given_objective(self) -> Any:
        given = {name: value for name, value in self.get_params().items() if value is not None}
        return pop_param(given, "objective") or self._usual_objective()

    def _usual_objective(self) -> str:
        return self._default_objective


def _set_names(names: Sequence[str] | None, are_trained_on: list[bool]) -> list[str]:
    names = [names] if isinstance(names, str) else names
    names = names or [
        "training" if same and True not in are_trained_on[:at] else f"valid_{at}"
        for at, same in enumerate(are_trained_on)
    ]
    if len(set(names)) != len(are_trained_on):
        raise ConfigError(f"eval_names must give each of {len(are_trained_on)} sets its own name")
    return list(names)


def _with_own_targets(training: tuple[Any, dict[str, Array]], own: dict[str, Array]) -> Any:
    """The training set as a validation set, with any weights, scores or queries of its own."""
    x, targets = training
    if all(np.array_equal(values, targets.get(name, ())) for name, values in own.items()):
        return training
    return x, targets | own


def _starting_model(given: Any) -> ModelText | None:
    """An estimator's model gets its classes' names, which LightGBM's and older ones lack."""
    from raymesh.lightgbm._arguments import read_init_model

    if not isinstance(given, BaseEstimator):
        return read_init_model(given)
    model = read_init_model(given.booster_)
    if model is None or not hasattr(given, "classes_"):
        return model
    return model.with_labels(class_names(given.classes_))


def pop_param(params: dict[str, Any], name: str, default: Any = None) -> Any:
    """Under any of its aliases."""
    found = [params.pop(each) for each in (name, *aliases()[name]) if each in params]
    return found[0] if found else default
