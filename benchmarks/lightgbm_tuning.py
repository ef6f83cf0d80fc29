"""Fit after fit on the same rows: `prepare` against `lightgbm.dask`, with two one-thread workers.

Usage: python benchmarks/lightgbm_tuning.py [repeat] [trials] [onehot] [memory]

The sides take turns, and figures are medians. The `peers` extra has dask.
"""

import contextlib
import logging
import sys
import time
from functools import partial

import dask.array
import distributed
import lightgbm
import numpy as np
import psutil
from _harness import MIB, against, medians, report
from scipy import sparse

import raymesh
from raymesh._bench.timing import time_rounds
from raymesh.testing import Cluster

PARAMS = {"objective": "binary", "verbosity": -1}


def dense():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((50_000, 20))
    signal = x @ np.linspace(-0.5, 0.5, 20) + x[:, 0] * x[:, 1]
    return x, (signal + rng.logistic(size=len(x)) > 0).astype(float)


def one_hot(rows=200_000):
    """20 categorical columns of 100 values each."""
    rng = np.random.default_rng(0)
    columns = (rng.integers(0, 100, (rows, 20)) + 100 * np.arange(20)).ravel()
    x = sparse.csr_matrix((np.ones(len(columns), np.float32), columns, 20 * np.arange(rows + 1)))
    return x, (x @ rng.normal(size=2000) + rng.logistic(size=rows) > 0).astype(float)


@contextlib.contextmanager
def with_raymesh(x, y):
    """It starts Ray too, as the other starts dask."""

    def fit(rounds, **params):
        return prepared.train(PARAMS | params, num_boost_round=rounds).result().booster

    with Cluster(num_cpus=2) as cluster, contextlib.ExitStack() as stack:
        fit.cluster_up_at = time.perf_counter()
        mesh = stack.enter_context(raymesh.start(cluster.address, logging_level=logging.ERROR))
        prepared = raymesh.lightgbm.prepare(mesh, (x, y), scale=2).result()
        fit.pids = [member.pid for member in mesh.status().result().members]
        yield fit


@contextlib.contextmanager
def with_dask(x, y):
    options = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": 0}
    with distributed.Client(host="127.0.0.1", dashboard_address=None, **options) as client:

        def on_the_workers(whole):
            halves = whole[: len(y) // 2], whole[len(y) // 2 :]
            parts = [
                dask.array.from_delayed(
                    client.scatter([half], [rank])[0], half.shape, meta=half[:0]
                )
                for rank, half in enumerate(halves)
            ]
            return dask.array.concatenate(parts)

        def fit(rounds, **params):
            model = lightgbm.DaskLGBMClassifier(n_estimators=rounds, **PARAMS, **params)
            return model.fit(*data).booster_

        fit.cluster_up_at = time.perf_counter()
        data = on_the_workers(x), on_the_workers(y)
        yield fit


def repeat():
    with with_dask(*dense()) as theirs, with_raymesh(*dense()) as ours:
        for rounds in (30, 100):
            times = medians([partial(time_rounds, partial(f, rounds)) for f in (ours, theirs)], 8)
            what = f"a repeated fit of {rounds} rounds, faster than dask"
            report(what, times[1] / times[0], "x", detail=against(*times))


def trials():
    def search(side):
        rng, began = np.random.default_rng(0), time.perf_counter()
        with side(*data) as fit:
            for _ in range(20):
                shape = {
                    "num_leaves": rng.integers(8, 64),
                    "min_child_samples": rng.integers(5, 99),
                }
                fit(30, learning_rate=rng.uniform(0.02, 0.3), **shape)
            return [time.perf_counter() - start for start in (began, fit.cluster_up_at)]

    data = dense()
    runs = [[search(side) for side in (with_raymesh, with_dask)] for _ in range(3)]
    for what, times in zip(("from nothing", "on a cluster"), np.median(runs, 0).T, strict=True):
        what = f"20 trials of 30 rounds, {what}, faster than dask"
        report(what, times[1] / times[0], "x", detail=against(*times))


def onehot():
    """A round is the difference between fits of 70 and of 10."""
    with with_dask(*one_hot()) as theirs, with_raymesh(*one_hot()) as ours:
        ways = [partial(fit, rounds) for rounds in (10, 70) for fit in (ours, theirs)]
        times = medians([partial(time_rounds, way) for way in ways], 1)
        each = [(long - short) / 60 for short, long in zip(times[:2], times[2:], strict=True)]
        report(
            "2,000 one-hot columns: a round's time", each[0] / each[1], "x", detail=against(*each)
        )
        report("the whole fit of 70 rounds", times[2] / times[3], "x", detail=against(*times[2:]))


def memory():
    with with_raymesh(*dense()) as fit:
        sizes = []
        for number in range(210):
            fit(10, max_bin=255 - number % 3, num_leaves=8 + number % 50)
            sizes.append(max(psutil.Process(pid).memory_info().rss for pid in fit.pids) / MIB)
        detail = ", ".join(f"{size:.0f}" for size in sizes[9::50]) + " MiB"
        report("a member's growth over 200 fits", sizes[-1] - sizes[9], " MiB", detail=detail)


PARTS = {part.__name__: part for part in (repeat, trials, onehot, memory)}

if __name__ == "__main__":
    if not PARTS.keys() >= set(sys.argv[1:]):
        sys.exit(__doc__)
    for name in sys.argv[1:] or PARTS:
        PARTS[name]()
