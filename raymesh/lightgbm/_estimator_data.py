"""scikit-learn's arguments as `train` takes them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from lightgbm.basic import LightGBMError
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, column_or_1d, validate_data

from raymesh.errors import ConfigError
from raymesh.lightgbm._data.blocks import ColumnRoles, as_arrow, columns_of
from raymesh.lightgbm._data.columns import library_of
from raymesh.lightgbm._data.reading import is_ray_dataset
from raymesh.lightgbm._engine.arrays import Array

LABEL, WEIGHT, GROUP = "<y>", "<sample_weight>", "<group>"
INIT_SCORE = "<init_score>"
_ARRAY_CHECKS = {"accept_sparse": "csr", "ensure_all_finite": False, "dtype": "numeric"}
_ARROW_NUMBERS = ("int", "uint", "float", "double", "halffloat", "bool")


@dataclass(frozen=True)
class RowSet:
    """What `fit` was given for the training rows, or for one validation set."""

    x: Any
    y: Any
    weights: Any = None
    class_weight: Any = None
    init_score: Any = None
    group: Any = None
    qid: Any = None


def eval_sets(eval_set: Any, eval_x: Any, eval_y: Any, **by_set: tuple[str, Any]) -> list[RowSet]:
    """`by_set` maps a field of `RowSet` to the name and the value of the argument that gives it."""
    if eval_set is not None and (eval_x is not None or eval_y is not None):
        raise ConfigError("pass either eval_set, or eval_X and eval_y")
    if eval_x is not None or eval_y is not None:
        xs, ys = (each if isinstance(each, tuple) else (each,) for each in (eval_x, eval_y))
        if eval_x is None or eval_y is None or len(xs) != len(ys):
            raise ConfigError("eval_X and eval_y take one set each, or tuples of as many sets")
        eval_set = list(zip(xs, ys, strict=True))
    pairs = [] if eval_set is None else [eval_set] if isinstance(eval_set, tuple) else eval_set
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise ConfigError("eval_set takes a list of pairs, such as [(X_valid, y_valid)]")
    fields = {field: _for_each_set(*given, len(pairs)) for field, given in by_set.items()}
    return [
        RowSet(x, y, **{field: values[position] for field, values in fields.items()})
        for position, (x, y) in enumerate(pairs)
    ]


def _for_each_set(name: str, given: Any, count: int) -> list[Any]:
    if isinstance(given, Mapping) and given.keys() <= set(range(count)):
        return [given.get(position) for position in range(count)]
    if isinstance(given, Mapping):
        raise ConfigError(f"the keys of {name} must be positions in eval_set, not {[*given]}")
    if given is not None and len(given) != count:
        raise ConfigError(f"{name} takes a list with an entry for each of eval_set's {count}")
    return [None] * count if given is None else list(given)


def training_features(estimator: Any, x: Any, feature_name: Any) -> Any:
    """A table stays one, with its text and categories. This sets the estimator's feature names."""
    for name in ("feature_names_in_", "renamed_features_"):
        vars(estimator).pop(name, None)
    columns = _table_columns(x)
    if columns is None:
        x = check_array(x, estimator=estimator, input_name="X", **_ARRAY_CHECKS)
    estimator.n_features_in_ = x.shape[1] if columns is None else len(columns)
    own_names = list(columns or ()) if _has_names(x) else None
    if isinstance(feature_name, str) and feature_name == "auto":
        if own_names is not None:
            estimator.feature_names_in_ = np.array(own_names)
        return x if columns is None else columns
    if isinstance(feature_name, str) or len(set(feature_name)) != estimator.n_features_in_:
        raise ConfigError(
            f"feature_name must give X's {estimator.n_features_in_} columns a name each"
        )
    names = list(map(str, feature_name))
    estimator.feature_names_in_, estimator.renamed_features_ = np.array(names), own_names
    return x if columns is None else dict(zip(names, columns.values(), strict=True))


def later_features(estimator: Any, x: Any) -> Any:
    """Columns go by their names if they had any in training, and otherwise by their positions."""
    columns = _table_columns(x)
    names = [*map(str, getattr(estimator, "feature_names_in_", ()))]
    if columns is None or (not names and _has_numbers_only(x)):
        x = x if columns is None else np.column_stack([*columns.values()])
        return validate_data(estimator, x, reset=False, **_ARRAY_CHECKS)
    if not hasattr(estimator, "renamed_features_") or columns.keys() >= set(names):
        return columns
    old_names = estimator.renamed_features_ or list(columns)
    if len(old_names) != len(names) or not columns.keys() >= set(old_names):
        raise ConfigError(f"X has the columns {[*columns]!s:.200}, and not {names!s:.200}")
    return {name: columns[old] for name, old in zip(names, old_names, strict=True)}


def check_feature_order(estimator: Any, x: Any) -> None:
    """For `validate_features`."""
    found = list(_table_columns(x) or ()) if _has_names(x) else []
    for position, name in enumerate(getattr(estimator, "feature_names_in_", ())[: len(found)]):
        if name != found[position]:
            raise LightGBMError(
                f"Expected '{name}' at position {position} but found '{found[position]}'"
            )


def _table_columns(x: Any) -> dict[str, Any] | None:
    """`None` for an array, and for a frame that is one but for its numbered columns."""
    if is_ray_dataset(x):
        raise ConfigError("a Ray Dataset goes to raymesh.lightgbm.train, or to result_.predict")
    if _names_of(x) is None or (not _has_names(x) and _has_numbers_only(x)):
        return None
    return columns_of(as_arrow(x), ColumnRoles(), "X")


def _names_of(x: Any) -> Any:
    return getattr(x, "column_names", None) or getattr(x, "columns", None)


def _has_names(x: Any) -> bool:
    return _names_of(x) is not None and all(isinstance(name, str) for name in _names_of(x))


def _has_numbers_only(table: Any) -> bool:
    if library_of(table) != "pandas":
        return all(str(kind).startswith(_ARROW_NUMBERS) for kind in as_arrow(table).schema.types)
    return all(kind.kind in "biuf" for kind in table.dtypes)


def count_rows(x: Any) -> int:
    return len(next(iter(x.values()), ())) if isinstance(x, dict) else int(x.shape[0])


def init_scores(given: Any, rows: int) -> dict[str, Array]:
    """A column for each class. As in LightGBM, a flat array has one class after the other."""
    scores = np.asarray(given, np.float64)
    if scores.ndim == 1 and len(scores) % max(rows, 1) == 0:
        scores = scores.reshape(-1, rows).T
    if scores.ndim != 2 or len(scores) != rows:
        raise ConfigError(f"init_score has the shape {scores.shape}, but X has {rows} rows")
    return {f"{INIT_SCORE} {number}": column for number, column in enumerate(scores.T)}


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
