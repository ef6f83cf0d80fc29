"""What training gives back."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from raymesh._public_names import public_in
from raymesh.errors import ConfigError
from raymesh.lightgbm._data.blocks import ColumnRoles, RowBlock
from raymesh.lightgbm._data.booster_intervals import restore_intervals
from raymesh.lightgbm._data.reading import alone, is_ray_dataset, read_whole
from raymesh.lightgbm._data.schema import FeatureSchema
from raymesh.lightgbm._data.vocabulary import UnknownCategories
from raymesh.lightgbm._dataset_prediction import predict_dataset
from raymesh.lightgbm._engine.arrays import is_sparse
from raymesh.lightgbm._model_file import read_model, write_model

if TYPE_CHECKING:
    import lightgbm

_FACTS = ("best_iteration", "num_rows", "restarts")


@public_in("raymesh.lightgbm")
@dataclass(frozen=True)
class TrainResult:
    """`booster` is a stock LightGBM model, which ends at `best_iteration` if that isn't 0.

    `evals[name][metric]` has a value for every round. `restarts` counts the generations after the
    first, whether a loss or a resize began them.
    """

    booster: "lightgbm.Booster" = field(repr=False)
    best_iteration: int
    evals: dict[str, dict[str, list[float]]] = field(repr=False)
    num_rows: int
    restarts: int
    _schema: FeatureSchema = field(repr=False)

    def __post_init__(self) -> None:
        restore_intervals(self.booster)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle names no private class."""
        return vars(self) | {"_schema": self._schema.__getstate__()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(state["_schema"], dict):
            vars(self)["_schema"] = FeatureSchema(**state["_schema"])
        restore_intervals(self.booster)

    @property
    def classes(self) -> list[Any] | None:
        """The labels in the order of the predicted probabilities, unless they are its positions."""
        return self._schema.classes

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file for `load`. If that fails, an older file of the name stays whole."""
        content = {
            "model": self.booster.model_to_string(num_iteration=-1),
            **{name: getattr(self, name) for name in _FACTS},
            "evals": list(self.evals.items()),  # A set's name needn't be a string.
            "best_score": list(self.booster.best_score.items()),
            "columns": dataclasses.asdict(self._schema),
        }
        write_model(path, content)

    def predict(self, table: Any, *, keep: Sequence[str] = (), **options: Any) -> Any:
        """`booster.predict` for data as it was trained on. An unknown category counts as null.

        A column of several rows in which the model knows no category is a `ConfigError`.
        A Ray Dataset gives another, with the column `prediction` and those in `keep`.
        """
        if is_ray_dataset(table):
            roles = ColumnRoles(features=tuple(self._schema.names))
            predict = functools.partial(self._predict, options=options, is_whole=False)
            return predict_dataset(predict, table, roles, keep)
        if keep:
            raise ConfigError("keep is for a Ray Dataset. Any other table's rows keep their order")
        return self._predict(table, options, is_whole=True)

    def _predict(self, table: Any, options: dict[str, Any], *, is_whole: bool) -> Any:
        schema = self._schema
        source = "the table" if is_whole else "a block of the Dataset"
        unknown = UnknownCategories()
        blocks: Iterable[RowBlock]
        blocks = read_whole(table, schema.roles_after_training(ColumnRoles()), source)
        if schema.times:
            blocks = list(blocks)
            schema = schema.for_dates_in(blocks, alone)
            if not is_whole:
                _refuse_other_orders(self._schema, schema)
        parts = [self.booster.predict(schema.encode(block, unknown), **options) for block in blocks]
        unknown.check(schema.vocabularies, source, is_whole=is_whole)
        if not parts:
            one_row = np.zeros((1, len(self._schema.names)))
            return np.asarray(self.booster.predict(one_row, **options))[:0]
        return _stack(parts)


def load(path: str | os.PathLike[str]) -> TrainResult:
    """What `TrainResult.save` wrote. It needs no Ray, and runs no code from the file."""
    import lightgbm

    content = read_model(path)
    booster = lightgbm.Booster(model_str=content["model"])
    booster.best_iteration = content["best_iteration"]
    booster.best_score = dict(content.get("best_score", ()))
    return TrainResult(
        booster,
        evals=dict(content["evals"]),
        _schema=FeatureSchema(**content["columns"]),
        **{name: content[name] for name in _FACTS},
    )


def _refuse_other_orders(training: FeatureSchema, block: FeatureSchema) -> None:
    """Another block, whose days are all below 13, would be read in the order of training."""
    for name, order in training.times.items():
        if order not in (None, block.times[name]):
            raise ConfigError(
                f"column {name!r} of the Dataset has the {block.times[name]}, but had the {order} "
                "in training. Write dates as in 2024-01-31"
            )


def _stack(parts: list[Any]) -> Any:
    """Contributions for sparse rows are sparse, and come in a list if there are several classes."""
    if isinstance(parts[0], list):
        return [_stack(list(same_class)) for same_class in zip(*parts, strict=True)]
    if is_sparse(parts[0]):
        from scipy import sparse

        return sparse.vstack(parts)
    return np.concatenate(parts)
