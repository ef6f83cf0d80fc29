"""What training gives back."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from raymesh._public_names import public_in
from raymesh.lightgbm._data.blocks import ColumnRoles
from raymesh.lightgbm._data.schema import FeatureSchema
from raymesh.lightgbm._data.sources import read_whole
from raymesh.lightgbm._engine.arrays import is_sparse

if TYPE_CHECKING:
    import lightgbm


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

    @property
    def classes(self) -> list[str] | None:
        """The labels in the order of the predicted probabilities, if they were strings."""
        return self._schema.classes

    def predict(self, table: Any, **options: Any) -> Any:
        """`booster.predict` for data as it was trained on. An unknown category counts as null."""
        roles = ColumnRoles(features=tuple(self._schema.names))
        blocks = read_whole(table, roles, "the table")
        parts = [self.booster.predict(self._schema.encode(block), **options) for block in blocks]
        if not parts:
            one_row = np.zeros((1, len(self._schema.names)))
            return np.asarray(self.booster.predict(one_row, **options))[:0]
        return _stack(parts)


def _stack(parts: list[Any]) -> Any:
    """Contributions for sparse rows are sparse, and come in a list if there are several classes."""
    if isinstance(parts[0], list):
        return [_stack(list(same_class)) for same_class in zip(*parts, strict=True)]
    if is_sparse(parts[0]):
        from scipy import sparse

        return sparse.vstack(parts)
    return np.concatenate(parts)
