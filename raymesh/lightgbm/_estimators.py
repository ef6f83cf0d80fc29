"""`Classifier`, `Regressor` and `Ranker`, for scikit-learn. Only `fit` needs Ray."""

import contextlib
import itertools
import numbers
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils import check_random_state
    from sklearn.utils.class_weight import compute_sample_weight
    from sklearn.utils.validation import check_is_fitted
except ImportError as error:
    raise ImportError("the estimators need scikit-learn: pip install 'raymesh[sklearn]'") from error

import raymesh
from raymesh._public_names import public_in
from raymesh.errors import ConfigError
from raymesh.lightgbm._engine.arrays import Array
from raymesh.lightgbm._engine.c_api import aliases
from raymesh.lightgbm._engine.model_text import ModelText
from raymesh.lightgbm._estimator_data import (
    GROUP,
    LABEL,
    WEIGHT,
    DatasetFunction,
    as_column,
    as_features,
    as_labels,
    as_weights,
    class_names,
    count_rows,
    query_ids,
)

_NOT_LIGHTGBMS = ("mesh", "scale", "class_weight", "importance_type")
_CLASSIFYING = re.compile(
    "binary|multiclass|softmax|ova|ovr|cross_entropy$|xentropy", re.IGNORECASE
)


class _Estimator(BaseEstimator):  # type: ignore[misc]
    """It takes the parameters of `lightgbm.LGBMModel`, and any other of LightGBM's by keyword."""

    _default_objective: ClassVar[str]
    _other_names: tuple[str, ...]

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
        return {
            name: getattr(self, name) for name in (*self._get_param_names(), *self._other_names)
        }

    def set_params(self, **params: Any) -> Self:
        known = {name for main, others in aliases().items() for name in (main, *others)}
        new = [name for name in params if name not in self.get_params()]
        if unknown := [name for name in new if name not in known]:
            raise ConfigError(f"Invalid parameter {unknown[0]!r}: LightGBM has none of that name")
        self._other_names += tuple(new)
        self.__dict__.update(params)
        return self

    @property
    def booster_(self) -> Any:
        check_is_fitted(self)
        return self.result_.booster

    @property
    def best_iteration_(self) -> int:
        check_is_fitted(self)
        return int(self.result_.best_iteration)

    @property
    def evals_result_(self) -> Any:
        check_is_fitted(self)
        return self.result_.evals

    @property
    def feature_importances_(self) -> Array:
        return np.asarray(self.booster_.feature_importance(self.importance_type))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "result_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.target_tags.required = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "mesh": None}

    def _predict(self, x: Any, options: dict[str, Any]) -> Any:
        check_is_fitted(self)
        return self.result_.predict(as_features(self, x, reset=False), **options)

    def _fit(self, *arguments: Any) -> Self:
        """A fit that fails leaves the estimator as it was."""
        before = dict(vars(self))
        try:
            self.result_ = self._train(*arguments)
        except BaseException:
            self.__dict__ = before
            raise
        return self

    def _train(
        self,
        sets: list[tuple[Any, Any, Any, Any]],
        names: Sequence[str] | None,
        metric: Any,
        categorical: Any,
        init_model: Any,
    ) -> Any:
        """Each set has its features, labels, weights and queries. The first is trained on."""
        # Only now, since they import Ray.
        from raymesh.lightgbm._arguments import read_data_arguments
        from raymesh.lightgbm._idle_members import borrowed_members
        from raymesh.lightgbm._prepared import Fitter

        start = _starting_model(init_model)  # This comes first, since it may be this estimator.
        are_trained_on = [x is sets[0][0] and y is sets[0][1] for x, y, *_ in sets[1:]]
        names = names or [
            "training" if same and True not in are_trained_on[:at] else f"valid_{at}"
            for at, same in enumerate(are_trained_on)
        ]
        if len(set(names)) != len(sets) - 1:
            raise ConfigError(f"eval_names must give each of {len(sets) - 1} sets its own name")
        data = self._data(*sets[0], is_training=True)
        valid = {
            name: _with_own_targets(data, *each[2:]) if same else self._data(*each)
            for name, each, same in zip(names, sets[1:], are_trained_on, strict=True)
        }
        given = {name for _, targets in (data, *valid.values()) for name in targets}
        weight, group = (name if name in given else None for name in (WEIGHT, GROUP))
        columns = None, LABEL, weight, group, None, categorical
        arguments = read_data_arguments(data, valid, *columns, keeps_rows=False)
        arguments.update(
            same_as_training=list(itertools.compress(names, are_trained_on)),
            weighs_training=WEIGHT in data[1],
            class_names=self._class_names(start),
        )
        metrics = list(metric) if isinstance(metric, list | tuple) else [metric] if metric else []
        params = self._params([each for each in metrics if not callable(each)])
        feval = [DatasetFunction(each) for each in metrics if callable(each)]
        with contextlib.ExitStack() as stack:
            mesh = self.mesh or stack.enter_context(raymesh.start())
            members = stack.enter_context(borrowed_members(mesh, self.scale))
            fitter = Fitter(lambda: members, self.scale, arguments)
            return fitter.train(params, self.n_estimators, feval, start, None).result()

    def _class_names(self, init_model: ModelText | None) -> list[Any] | None:
        return None

    def _data(
        self, x: Any, y: Any, weights: Any, queries: Any, *, is_training: bool = False
    ) -> tuple[Any, dict[str, Array]]:
        if y is None:
            raise ConfigError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        rows = count_rows(x := as_features(self, x, reset=is_training))
        targets = self._targets(y, rows, is_training)
        if weights is not None:
            targets[WEIGHT] = targets.get(WEIGHT, 1) * as_weights(weights, rows)
        if is_training and WEIGHT in targets and not targets[WEIGHT].any():
            raise ConfigError("every sample weight is zero")
        if queries is not None:
            targets[GROUP] = queries(rows)
        return x, targets

    def _targets(self, y: Any, rows: int, is_training: bool) -> dict[str, Any]:
        if self.class_weight is not None:
            raise ConfigError("class_weight is for a Classifier: pass sample_weight to fit")
        return {LABEL: as_column(y, "y", rows, np.float64)}

    def _params(self, metrics: list[str]) -> dict[str, Any]:
        """Those left at their defaults are left out, so that they can't overrule an alias."""
        defaults = _Estimator().get_params()
        params = {
            name: value
            for name, value in self.get_params().items()
            if name not in _NOT_LIGHTGBMS and value is not None
            if not (isinstance(value, str | numbers.Real) and value == defaults.get(name))
        }
        if not isinstance(self.random_state, numbers.Integral | None):
            draw = getattr(self.random_state, "integers", None)
            params["random_state"] = int(
                (draw or check_random_state(self.random_state).randint)(2**31)
            )
        if callable(self.objective):
            params["objective"] = DatasetFunction(self.objective)
        # LightGBM takes an objective's name for that of its metric.
        usual = params["objective"] = _pop(params, "objective") or self._objective()
        own = _pop(params, "metric") or (self._objective() if callable(usual) else usual)
        params["metric"] = [*metrics, *([own] if isinstance(own, str) else own)]
        return params

    def _objective(self) -> str:
        return self._default_objective


class _Supervised(_Estimator):
    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        eval_set: Any = None,
        eval_names: Sequence[str] | None = None,
        eval_sample_weight: Any = None,
        eval_metric: Any = None,
        categorical_feature: Any = "auto",
        init_model: Any = None,
    ) -> Self:
        """`eval_set` lists pairs of `(X, y)`, and `eval_sample_weight` their weights."""
        pairs = _eval_pairs(eval_set)
        weights = _for_each_set(eval_sample_weight, pairs, "eval_sample_weight")
        valid = [(*pair, weight, None) for pair, weight in zip(pairs, weights, strict=True)]
        sets = [(X, y, sample_weight, None), *valid]
        return self._fit(sets, eval_names, eval_metric, categorical_feature, init_model)


@public_in("raymesh.lightgbm")
class Regressor(RegressorMixin, _Supervised):  # type: ignore[misc]
    """`lightgbm.LGBMRegressor`, trained on a mesh."""

    _default_objective = "regression"

    def predict(self, X: Any, **options: Any) -> Any:
        return self._predict(X, options)


@public_in("raymesh.lightgbm")
class Classifier(ClassifierMixin, _Supervised):  # type: ignore[misc]
    """`lightgbm.LGBMClassifier`, trained on a mesh."""

    def predict(self, X: Any, **options: Any) -> Any:
        """The classes, or what `raw_score`, `pred_leaf` or `pred_contrib` asks for."""
        found = self.predict_proba(X, **options)
        return found if _asks_for_other_output(options) else self.classes_[found.argmax(axis=1)]

    def predict_proba(self, X: Any, **options: Any) -> Any:
        """A column for each of `classes_`."""
        found = self._predict(X, options)
        if _asks_for_other_output(options):
            return found
        if callable(self.objective):  # LightGBM gives its raw scores.
            found = np.column_stack([np.zeros(len(found)), found]) if found.ndim == 1 else found
            found = np.exp(found - found.max(axis=1, keepdims=True))
        if found.ndim == 1:
            return np.column_stack([1 - found, found])
        return found / found.sum(axis=1, keepdims=True)

    def _targets(self, y: Any, rows: int, is_training: bool) -> dict[str, Any]:
        labels = as_labels(y, rows)
        if is_training:
            self.classes_ = np.unique(labels)
            self.n_classes_ = len(self.classes_)
            if self.n_classes_ < 2:
                raise ConfigError(f"y has only one class, {self.classes_}")
        if len(unknown := np.setdiff1d(labels, self.classes_)):
            raise ConfigError(f"eval_set has the classes {unknown}, which y lacks")
        targets = {LABEL: np.searchsorted(self.classes_, labels)}
        if is_training and self.class_weight is not None:
            targets[WEIGHT] = compute_sample_weight(self.class_weight, labels)
        return targets

    def _objective(self) -> str:
        return "binary" if self.n_classes_ == 2 else "multiclass"

    def _params(self, metrics: list[str]) -> dict[str, Any]:
        binary = {"logloss": "binary_logloss", "error": "binary_error"}
        several = {"logloss": "multi_logloss", "error": "multi_error"}
        spelled = binary if self.n_classes_ == 2 else several
        params = super()._params([spelled.get(name, name) for name in metrics])
        if self.n_classes_ > 2 or not callable(self.objective):
            _pop(params, "num_class")  # There is a column for each of `classes_`, and no more.
        if self.n_classes_ > 2 and callable(self.objective):
            params["num_class"] = self.n_classes_
        if not (callable(objective := params["objective"]) or _CLASSIFYING.match(objective)):
            raise ConfigError(f"objective={objective!r} gives no probabilities of classes")
        return params

    def _class_names(self, init_model: ModelText | None) -> list[Any] | None:
        names = class_names(self.classes_)
        if init_model is not None and init_model.labels not in (None, names):
            raise ConfigError(
                f"y has the classes {names}, but must have those of init_model, "
                f"{init_model.labels}, in that order"
            )
        return names


@public_in("raymesh.lightgbm")
class Ranker(_Estimator):
    """`lightgbm.LGBMRanker`, trained on a mesh."""

    _default_objective = "lambdarank"

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        group: Any = None,
        qid: Any = None,
        eval_set: Any = None,
        eval_names: Sequence[str] | None = None,
        eval_sample_weight: Any = None,
        eval_group: Any = None,
        eval_qid: Any = None,
        eval_metric: Any = None,
        categorical_feature: Any = "auto",
        init_model: Any = None,
    ) -> Self:
        """`group` has the sizes of the queries, as for LightGBM. Or `qid` has each row's query."""
        pairs = _eval_pairs(eval_set)
        weights = _for_each_set(eval_sample_weight, pairs, "eval_sample_weight")
        groups, qids = (
            _for_each_set(eval_group, pairs, "eval_group"),
            _for_each_set(eval_qid, pairs, "eval_qid"),
        )
        sets = [(X, y, sample_weight, _queries(group, qid, ""))]
        for pair, weight, sizes, ids in zip(pairs, weights, groups, qids, strict=True):
            sets.append((*pair, weight, _queries(sizes, ids, "eval_")))
        return self._fit(sets, eval_names, eval_metric, categorical_feature, init_model)

    def predict(self, X: Any, **options: Any) -> Any:
        return self._predict(X, options)


def _starting_model(given: Any) -> ModelText | None:
    """An estimator's model gets its classes' names, which LightGBM's and older ones lack."""
    from raymesh.lightgbm._arguments import read_init_model

    if not isinstance(given, BaseEstimator):
        return read_init_model(given)
    model = read_init_model(given.booster_)
    if model is None or not hasattr(given, "classes_"):
        return model
    return model.with_labels(class_names(given.classes_))


def _with_own_targets(training: Any, weights: Any, queries: Any) -> Any:
    """The training set for `eval_set`, with any weights or queries that were given for that."""
    x, targets = training
    own = {}
    if weights is not None:
        own[WEIGHT] = as_weights(weights, count_rows(x))
    if queries is not None:
        own[GROUP] = queries(count_rows(x))
    if all(np.array_equal(values, targets.get(name)) for name, values in own.items()):
        return training
    return x, targets | own


def _pop(params: dict[str, Any], name: str) -> Any:
    """Under any of its aliases."""
    found = [params.pop(each) for each in (name, *aliases()[name]) if each in params]
    return found[0] if found else None


def _eval_pairs(eval_set: Any) -> list[tuple[Any, Any]]:
    pairs = [] if eval_set is None else [eval_set] if isinstance(eval_set, tuple) else eval_set
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise ConfigError("eval_set takes a list of pairs, such as [(X_valid, y_valid)]")
    return [(x, y) for x, y in pairs]


def _for_each_set(given: Any, pairs: list[Any], name: str) -> list[Any]:
    if isinstance(given, Mapping) and given.keys() <= set(range(len(pairs))):
        return [given.get(position) for position in range(len(pairs))]
    if isinstance(given, Mapping):
        raise ConfigError(f"the keys of {name} must be positions in eval_set, not {[*given]}")
    if given is not None and len(given) != len(pairs):
        raise ConfigError(f"{name} takes a list with an entry for each of eval_set's {len(pairs)}")
    return [None] * len(pairs) if given is None else list(given)


def _queries(group: Any, qid: Any, prefix: str) -> Any:
    if (group is None) == (qid is None):
        raise ConfigError(f"a Ranker needs either {prefix}group or {prefix}qid")
    return lambda rows: query_ids(group, rows) if qid is None else as_column(qid, "qid", rows)


def _asks_for_other_output(options: dict[str, Any]) -> bool:
    return any(map(options.get, ("raw_score", "pred_leaf", "pred_contrib")))
