"""Fit after fit on the same rows: `raymesh.lightgbm.prepare` against `lightgbm.dask`.

Each side has two workers of one thread. The dense --rows have 20 columns, and four times as many
have 2,000 one-hot columns. A search counts from a running Ray or dask, with `start` and `prepare`.
"""

import itertools
import time
from contextlib import ExitStack, contextmanager
from functools import partial

import lightgbm
import numpy as np
from scipy import sparse

import raymesh
from benchmarks._figures import is_installed, median_of_each, medians, report, report_times, timed
from benchmarks._lightgbm import PARAMS, checked_auc, dask_client, dense, on_dask_workers
from benchmarks._processes import usage

QUICK = {"parts": ("dense",), "rows": 1000, "rounds": (2, 5), "fits": 2, "seconds": 0.01}
CHOICES = {"parts": ("dense", "one-hot", "search")}


def one_hot(rows):
    """20 categorical columns of 100 values each."""
    rng = np.random.default_rng(0)
    columns = (rng.integers(0, 100, (rows, 20)) + 100 * np.arange(20)).ravel()
    x = sparse.csr_matrix((np.ones(len(columns), np.float32), columns, 20 * np.arange(rows + 1)))
    return x, (x @ rng.normal(size=2000) + rng.logistic(size=rows) > 0).astype(float)


@contextmanager
def with_raymesh(mesh, x, y):
    def fit(rounds, **params):
        return prepared.train(PARAMS | params, num_boost_round=rounds).result().booster

    with raymesh.lightgbm.prepare(mesh, (x, y), scale=2).result() as prepared:
        yield fit


@contextmanager
def with_dask(client, x, y):
    def fit(rounds, **params):
        model = lightgbm.DaskLGBMClassifier(n_estimators=rounds, **PARAMS, **params)
        return model.fit(*data).booster_

    middle = len(y) // 2
    data = [on_dask_workers(client, [whole[:middle], whole[middle:]]) for whole in (x, y)]
    yield fit


def compare(subject, fits, data, lengths, seconds):
    times = {}
    for rounds in lengths:
        times[rounds] = medians({name: timed(fit, rounds) for name, fit in fits.items()}, seconds)
        report_times(f"{subject}, {rounds} rounds", times[rounds], against="raymesh")
    for short, long in itertools.pairwise(times):
        each = {name: (times[long][name] - times[short][name]) / (long - short) for name in fits}
        report_times(f"{subject}, each further round", each, against="raymesh")
    for fit in fits.values():
        checked_auc(fit(max(lengths)), *data)


def report_growth(mesh, fit, count):
    pids = [member.pid for member in mesh.status().result().members]
    warm_up = max(1, count // 20)
    sizes = []
    for number in range(warm_up + count):
        fit(10, max_bin=255 - number % 3, num_leaves=8 + number % 50)
        sizes.append(max(usage(pid)["MiB"] for pid in pids))
    report(f"a member's growth over {count} fits", sizes[-1] - sizes[warm_up - 1], "MiB")


def search_seconds(side, data, trials, rounds):
    rng = np.random.default_rng(0)
    with ExitStack() as stack:
        if side == "dask":
            client = stack.enter_context(dask_client())
            began = time.perf_counter()
            fit = stack.enter_context(with_dask(client, *data))
        else:
            began = time.perf_counter()
            fit = stack.enter_context(with_raymesh(stack.enter_context(raymesh.start()), *data))
        for _ in range(trials):
            shape = {"num_leaves": rng.integers(8, 64), "min_child_samples": rng.integers(5, 99)}
            booster = fit(rounds, learning_rate=rng.uniform(0.02, 0.3), **shape)
        seconds = time.perf_counter() - began
    checked_auc(booster, *data)
    return seconds


def run(
    mesh, *, parts=CHOICES["parts"], rows=50_000, rounds=(30, 100), fits=200, trials=20, seconds=8.0
):
    sides = ["raymesh", "dask"] if is_installed("dask", "distributed") else ["raymesh"]

    @contextmanager
    def holding(data):
        with ExitStack() as stack:
            fitters = {"raymesh": stack.enter_context(with_raymesh(mesh, *data))}
            if "dask" in sides:
                client = stack.enter_context(dask_client())
                fitters["dask"] = stack.enter_context(with_dask(client, *data))
            yield fitters

    data = dense(rows, width=20)
    if "dense" in parts:
        with holding(data) as fitters:
            compare("a repeated fit", fitters, data, rounds, seconds)
            report_growth(mesh, fitters["raymesh"], fits)
    if "search" in parts:
        search = partial(search_seconds, data=data, trials=trials, rounds=rounds[0])
        times = median_of_each([{side: search(side) for side in sides} for _ in range(3)])
        report_times(f"{trials} trials of {rounds[0]} rounds", times, against="raymesh")
    if "one-hot" in parts:
        data = one_hot(4 * rows)
        with holding(data) as fitters:
            compare("a repeated one-hot fit", fitters, data, (10, 70), seconds)
