"""scikit-learn's arguments as `train` takes them."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, column_or_1d, validate_data

from raymesh.errors import ConfigError
from raymesh.lightgbm._data.reading import is_ray_dataset
from raymesh.lightgbm._engine.arrays import Array, is_sparse

LABEL, WEIGHT, GROUP = "<y>", "<sample_weight>", "<group>"
_ROLES_BY_NAME = {
    **dict.fromkeys(("w", "weight", "weights", "sample_weight", "sample_weights"), "weight"),
    **dict.fromkeys(("group", "groups"), "group"),
}


def as_features(estimator: Any, x: Any, *, reset: bool) -> Any:
    """A table stays one, with its text and categories. Its columns are matched by name."""
    if is_ray_dataset(x):
        raise ConfigError("a Ray Dataset goes to raymesh.lightgbm.train, or to result_.predict")
    names = getattr(x, "column_names", None) or getattr(x, "columns", None)
    if names is None or not all(isinstance(name, str) for name in names):
        if names is not None and not reset and not _has_numbers_only(x):
            return x
        if names is None or _has_numbers_only(x):
            checks = {"accept_sparse": "csr", "ensure_all_finite": False, "dtype": "numeric"}
            return validate_data(estimator, x, reset=reset, **checks)
    if reset:
        estimator.n_features_in_ = len(names)
        vars(estimator).pop("feature_names_in_", None)
        if all(isinstance(name, str) for name in names):
            estimator.feature_names_in_ = np.array(names, object)
    elif not hasattr(estimator, "feature_names_in_"):
        return validate_data(estimator, x, reset=False, ensure_all_finite=False)
    return x


def _has_numbers_only(table: Any) -> bool:
    return all(getattr(kind, "kind", "O") in "biuf" for kind in table.dtypes)


def count_rows(x: Any) -> int:
    return int(x.shape[0] if is_sparse(x) else len(x))


def as_column(values: Any, name: str, rows: int, dtype: Any = None) -> Array:
    checked = check_array(values, ensure_2d=False, dtype=dtype, input_name=name)
    column: Array = column_or_1d(checked, warn=True)
    if len(column) != rows:
        raise ConfigError(f"{name} has {len(column)} values, but X has {rows} rows")
    return column


def as_labels(y: Any, rows: int) -> Array:
    """scikit-learn's checks would turn pandas' integers into floats, and refuse its intervals."""
    if getattr(y, "hasnans", False):
        raise ConfigError("y holds a null")
    labels = as_column(np.asarray(y) if hasattr(y, "hasnans") else y, "y", rows)
    if not hasattr(y, "cat"):
        check_classification_targets(labels)
    return labels


def as_weights(weights: Any, rows: int) -> Array:
    if np.ndim(given := np.asarray(weights)) > 1:
        raise ConfigError(f"sample_weight must have one dimension, not the shape {given.shape}")
    return as_column(
        np.full(rows, given) if not given.ndim else given, "sample_weight", rows, float
    )


def class_names(classes: Array) -> list[Any]:
    """A classifier's classes as a model stores them, which is as text or as numbers."""
    values = classes.astype(str) if classes.dtype.kind in "mMS" else classes
    plain = [each.item() if isinstance(each, np.generic) else each for each in values.tolist()]
    return [each if isinstance(each, str | int | float) else str(each) for each in plain]


def query_ids(group: Any, rows: int) -> Array:
    """From LightGBM's sizes of the queries, which follow each other."""
    sizes = np.asarray(group)
    are_counts = sizes.dtype.kind in "iuf" and (sizes == np.abs(np.floor(sizes))).all()
    if sizes.ndim != 1 or not are_counts or sizes.sum(dtype=np.float64) != rows:
        raise ConfigError(
            f"group lists the queries' sizes, which must add up to the {rows} rows. For each "
            "row's query id, which also survives a split of the rows, pass qid="
        )
    return np.repeat(np.arange(len(sizes)), sizes.astype(np.int64))


class DatasetFunction:
    """An objective or a metric of `(y_true, y_pred[, weight[, group]])`, for `train` to call."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.__qualname__ = getattr(function, "__qualname__", type(function).__name__)

    def __call__(self, predictions: Array, dataset: Any) -> Any:
        signature = inspect.signature(self._function)
        call = signature.bind_partial(dataset.get_label(), predictions)
        call.apply_defaults()
        values = {"weight": dataset.get_weight(), "group": dataset.get_group()}
        for position, parameter in list(enumerate(signature.parameters.values()))[2:]:
            role = _role_of(parameter, position)
            if role is None:
                continue
            if parameter.kind is parameter.VAR_POSITIONAL:
                call.arguments[parameter.name] = (values[role],)
            elif values[role] is not None or parameter.default is parameter.empty:
                call.arguments[parameter.name] = values[role]
        return self._function(*call.args, **call.kwargs)


def _role_of(parameter: inspect.Parameter, position: int) -> str | None:
    """Whether a parameter takes the weights or the groups. One such as `gamma=2` takes neither."""
    by_name = _ROLES_BY_NAME.get(parameter.name)
    is_unset = parameter.default is None or parameter.default is parameter.empty
    if parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD):
        return by_name if is_unset else None  # `functools.partial` may have set it.
    return by_name or ({2: "weight", 3: "group"}.get(position) if is_unset else None)
