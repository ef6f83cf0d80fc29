"""The generated rows that the LightGBM benchmarks train on, and how dask comes to hold them."""

from contextlib import contextmanager

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

PARAMS = {"objective": "binary", "verbosity": -1}
WIDTH = 28


def dense(rows, *, width=WIDTH, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((rows, width), np.float32)
    signal = x @ np.linspace(-0.5, 0.5, width) + x[:, 0] * x[:, 1] + np.sin(3 * x[:, 2])
    return x, (signal + rng.logistic(size=rows) > 0).astype(np.float32)


def write_halves(folder, rows):
    """Writes one Parquet file for each of two workers, with the label in column `y`."""
    folder.mkdir()
    for rank in range(2):
        x, y = dense(rows // 2, seed=rank)
        pd.DataFrame(x).add_prefix("x").assign(y=y).to_parquet(folder / f"{rank}.parquet")
    return folder


def read_half(folder, rank):
    frame = pd.read_parquet(folder / f"{rank}.parquet")
    return frame.drop(columns="y").to_numpy(), frame["y"].to_numpy()


def checked_auc(booster, x, y):
    auc = roc_auc_score(y, booster.predict(x))
    assert auc > 0.6, f"the model has learned nothing: its AUC is {auc}"
    return auc


@contextmanager
def dask_client():
    """Two workers of one thread, which have imported LightGBM."""
    import distributed
    import lightgbm

    options = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": 0}
    with distributed.Client(host="127.0.0.1", dashboard_address=None, **options) as client:
        client.run(lambda: lightgbm.__version__)
        yield client


def on_dask_workers(client, halves):
    """One dask array, with each half on its own worker."""
    import dask.array

    parts = [
        dask.array.from_delayed(client.scatter([half], [rank])[0], half.shape, meta=half[:0])
        for rank, half in enumerate(halves)
    ]
    return dask.array.concatenate(parts)
