"""Predictions for a Ray Dataset, made by its own tasks."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from raymesh.errors import ConfigError
from raymesh.lightgbm._data.blocks import ColumnRoles
from raymesh.lightgbm._data.ray_datasets import absent_columns, column_names, refuse_filled_columns

PREDICTION = "prediction"


def predict_dataset(
    predict: Callable[[Any], Any], dataset: Any, roles: ColumnRoles, keep: Sequence[str]
) -> Any:
    """`predict` takes one block, and reads the columns of `roles`."""
    import ray

    if isinstance(keep, str) or not all(isinstance(name, str) for name in keep):
        raise ConfigError(f"keep takes a list of columns' names, not {keep!r:.80}")
    if PREDICTION in keep:
        raise ConfigError(f"a column named {PREDICTION!r} can't be kept: rename it first")
    kept = list(dict.fromkeys(keep))
    # In the object store, so that it travels once to a node and not with every task.
    reference = ray.put(predict)
    absent = absent_columns(dataset)

    def predict_block(block: Any) -> Any:
        refuse_filled_columns(block, absent, roles)
        return _predict(reference, kept, block)

    # The copy has settings of its own, so the caller's Dataset stays as it was.
    ordered = dataset.copy(dataset, _deep_copy=True)
    ordered.context.execution_options.preserve_order = True
    # Blocks come as they are, since Ray would pickle pandas' text with nulls to make it Arrow's.
    return ordered.map_batches(
        predict_block, batch_format=None, batch_size=None, zero_copy_batch=True
    )


@functools.lru_cache(maxsize=1)
def _fetch(reference: Any) -> Any:
    import ray

    return ray.get(reference)


def _predict(reference: Any, keep: list[str], batch: Any) -> Any:
    import pyarrow as pa

    names = column_names(batch)
    if missing := [name for name in keep if name not in names]:
        raise ConfigError(f"keep names {missing[0]!r}, but the Dataset has {names}")
    values = np.ascontiguousarray(_fetch(reference)(batch))
    column = pa.array(values.ravel())
    if values.ndim > 1:
        column = pa.FixedSizeListArray.from_arrays(column, values.shape[1])
    return pa.table({**{name: batch[name] for name in keep}, PREDICTION: column})
