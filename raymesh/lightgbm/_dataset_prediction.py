"""Predictions for a Ray Dataset, made by its own tasks."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from raymesh.errors import ConfigError

PREDICTION = "prediction"


def predict_dataset(result: Any, dataset: Any, keep: Sequence[str], options: dict[str, Any]) -> Any:
    import ray

    if isinstance(keep, str) or not all(isinstance(name, str) for name in keep):
        raise ConfigError(f"keep takes a list of columns' names, not {keep!r:.80}")
    if PREDICTION in keep:
        raise ConfigError(f"a column named {PREDICTION!r} can't be kept: rename it first")
    kept = list(dict.fromkeys(keep))
    # In the object store, so that it travels once to a node and not with every task.
    predict = functools.partial(_predict, ray.put(result), kept, options)
    return dataset.map_batches(
        lambda batch: predict(batch), batch_format="pyarrow", batch_size=None, zero_copy_batch=True
    )


@functools.lru_cache(maxsize=1)
def _fetch(reference: Any) -> Any:
    import ray

    return ray.get(reference)


def _predict(reference: Any, keep: list[str], options: dict[str, Any], batch: Any) -> Any:
    import pyarrow as pa

    if missing := [name for name in keep if name not in batch.column_names]:
        raise ConfigError(f"keep names {missing[0]!r}, but the Dataset has {batch.column_names}")
    values = np.ascontiguousarray(_fetch(reference).predict(batch, **options))
    column = pa.array(values.ravel())
    if values.ndim > 1:
        column = pa.FixedSizeListArray.from_arrays(column, values.shape[1])
    return pa.table({**{name: batch[name] for name in keep}, PREDICTION: column})
