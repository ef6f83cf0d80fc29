"""`Classifier`, `Regressor` and `Ranker`, for scikit-learn. Only `fit` needs Ray."""

import re
from collections.abc import Mapping
from typing import Any, Self

import lightgbm
import numpy as np

from raymesh._public_names import public_in
from raymesh.errors import ConfigError
from raymesh.lightgbm._engine.arrays import Array
from raymesh.lightgbm._engine.model_text import ModelText
from raymesh.lightgbm._estimator_base import Estimator, SetByFit, pop_param
from raymesh.lightgbm._estimator_data import RowSet, as_labels, class_names, eval_sets

_MULTICLASS = re.compile("multiclass|softmax|ova|ovr", re.IGNORECASE)
_BINARY = re.compile("binary|cross_entropy$|xentropy", re.IGNORECASE)


@public_in("raymesh.lightgbm")
class Regressor(Estimator, lightgbm.LGBMRegressor):
    """`lightgbm.LGBMRegressor`, trained on a mesh."""

    _default_objective = "regression"

    def fit(  # type: ignore[override]
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        init_score: Any = None,
        eval_set: Any = None,
        eval_names: Any = None,
        eval_sample_weight: Any = None,
        eval_init_score: Any = None,
        eval_metric: Any = None,
        feature_name: Any = "auto",
        categorical_feature: Any = "auto",
        callbacks: Any = None,
        init_model: Any = None,
        *,
        eval_X: Any = None,
        eval_y: Any = None,
    ) -> Self:
        """Takes the arguments of LightGBM's own `fit`."""
        valid = eval_sets(
            eval_set,
            eval_X,
            eval_y,
            weights=("eval_sample_weight", eval_sample_weight),
            init_score=("eval_init_score", eval_init_score),
        )
        return self._fit(
            RowSet(X, y, sample_weight, init_score=init_score),
            valid,
            names=eval_names,
            metric=eval_metric,
            feature_name=feature_name,
            categorical=categorical_feature,
            callbacks=callbacks,
            init_model=init_model,
        )


@public_in("raymesh.lightgbm")
class Classifier(Estimator, lightgbm.LGBMClassifier):
    """`lightgbm.LGBMClassifier`, trained on a mesh."""

    classes_: Any = SetByFit()
    n_classes_: Any = SetByFit()

    def fit(  # type: ignore[override]
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        init_score: Any = None,
        eval_set: Any = None,
        eval_names: Any = None,
        eval_sample_weight: Any = None,
        eval_class_weight: Any = None,
        eval_init_score: Any = None,
        eval_metric: Any = None,
        feature_name: Any = "auto",
        categorical_feature: Any = "auto",
        callbacks: Any = None,
        init_model: Any = None,
        *,
        eval_X: Any = None,
        eval_y: Any = None,
    ) -> Self:
        """Takes the arguments of LightGBM's own `fit`."""
        valid = eval_sets(
            eval_set,
            eval_X,
            eval_y,
            weights=("eval_sample_weight", eval_sample_weight),
            init_score=("eval_init_score", eval_init_score),
            class_weight=("eval_class_weight", eval_class_weight),
        )
        return self._fit(
            RowSet(X, y, sample_weight, init_score=init_score),
            valid,
            names=eval_names,
            metric=eval_metric,
            feature_name=feature_name,
            categorical=categorical_feature,
            callbacks=callbacks,
            init_model=init_model,
        )

    def predict(self, X: Any, *arguments: Any, **options: Any) -> Any:
        """The classes, or what `raw_score`, `pred_leaf` or `pred_contrib` asks for."""
        found = self.predict_proba(X, *arguments, **options)
        if _asks_for_other_output(arguments, options):
            return found
        return self.classes_[found.argmax(axis=1)]

    def predict_proba(self, X: Any, *arguments: Any, **options: Any) -> Any:
        """A column for each of `classes_`."""
        found = super().predict(X, *arguments, **options)
        if _asks_for_other_output(arguments, options):
            return found
        if self.booster_.params.get("objective") == "custom":  # LightGBM gives its raw scores.
            found = np.column_stack([np.zeros(len(found)), found]) if found.ndim == 1 else found
            found = np.exp(found - found.max(axis=1, keepdims=True))
        if found.ndim == 1:
            return np.column_stack([1 - found, found])
        return found / found.sum(axis=1, keepdims=True)

    def decision_function(self, X: Any, **options: Any) -> Any:
        """The raw scores."""
        return super().predict(X, raw_score=True, **options)

    def _labels(self, y: Any, rows: int, is_training: bool) -> Array:
        labels = as_labels(y, rows)
        if is_training:
            self.classes_ = np.unique(labels)
            self.n_classes_ = len(self.classes_)
            if self.n_classes_ < 2:
                raise ConfigError(f"y has only one class, {self.classes_}")
        if len(unknown := np.setdiff1d(labels, self.classes_)):
            raise ConfigError(f"eval_set has the classes {unknown}, which y lacks")
        return np.asarray(np.searchsorted(self.classes_, labels))

    def _class_weights(self, class_weight: Any, labels: Array) -> Array:
        if not isinstance(class_weight, Mapping):
            return super()._class_weights(class_weight, labels)
        weights = np.array([class_weight.get(each, np.nan) for each in self.classes_], float)
        if 0 < np.isnan(weights).sum() > len(weights) - len(class_weight):
            raise ConfigError(f"class_weight names {[*class_weight]}, but y has {self.classes_}")
        return np.asarray(np.nan_to_num(weights, nan=1)[labels])

    def _usual_objective(self) -> str:
        return "binary" if self.n_classes_ == 2 else "multiclass"

    def _params(self, metrics: list[str]) -> dict[str, Any]:
        objective = self._given_objective()
        if not (callable(objective) or _MULTICLASS.match(objective) or _BINARY.match(objective)):
            raise ConfigError(f"objective={objective!r} gives no probabilities of classes")
        is_multiclass = self.n_classes_ > 2 or (
            not callable(objective) and _MULTICLASS.match(objective)
        )
        spelled = rf"{'multi' if is_multiclass else 'binary'}_\2"
        params = super()._params(
            [re.sub("^(binary_|multi_)?(logloss|error)$", spelled, name) for name in metrics]
        )
        if self.n_classes_ > 2 or not callable(objective):
            pop_param(params, "num_class")  # There is a column for each of `classes_`, and no more.
        if self.n_classes_ > 2 and callable(objective):
            params["num_class"] = self.n_classes_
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
class Ranker(Estimator, lightgbm.LGBMRanker):
    """`lightgbm.LGBMRanker`, trained on a mesh."""

    _default_objective = "lambdarank"

    def fit(  # type: ignore[override]
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        init_score: Any = None,
        group: Any = None,
        eval_set: Any = None,
        eval_names: Any = None,
        eval_sample_weight: Any = None,
        eval_init_score: Any = None,
        eval_group: Any = None,
        eval_metric: Any = None,
        eval_at: Any = (1, 2, 3, 4, 5),
        feature_name: Any = "auto",
        categorical_feature: Any = "auto",
        callbacks: Any = None,
        init_model: Any = None,
        *,
        eval_X: Any = None,
        eval_y: Any = None,
        qid: Any = None,
        eval_qid: Any = None,
    ) -> Self:
        """`group` has the sizes of the queries, as for LightGBM. Or `qid` has each row's query."""
        valid = eval_sets(
            eval_set,
            eval_X,
            eval_y,
            weights=("eval_sample_weight", eval_sample_weight),
            init_score=("eval_init_score", eval_init_score),
            group=("eval_group", eval_group),
            qid=("eval_qid", eval_qid),
        )
        training = RowSet(X, y, sample_weight, init_score=init_score, group=group, qid=qid)
        for each in (training, *valid):
            if (each.group is None) == (each.qid is None):
                prefix = "" if each is training else "eval_"
                raise ConfigError(f"a Ranker needs either {prefix}group or {prefix}qid")
        return self._fit(
            training,
            valid,
            names=eval_names,
            metric=eval_metric,
            feature_name=feature_name,
            categorical=categorical_feature,
            callbacks=callbacks,
            init_model=init_model,
            eval_at=eval_at,
        )


def _asks_for_other_output(arguments: tuple[Any, ...], options: dict[str, Any]) -> bool:
    names = ("raw_score", "start_iteration", "num_iteration", "pred_leaf", "pred_contrib")
    given = dict(zip(names, arguments, strict=False)) | options
    return any(map(given.get, ("raw_score", "pred_leaf", "pred_contrib")))
