"""A cold `raymesh.lightgbm.train`, against Ray Train, `lightgbm.dask` and one process.

Every distributed side has two workers of one thread, and the single process has two threads. The
Ray sides start on a running Ray and read files. dask's workers are warm and hold their rows, as
does the single process. Each run has its own process and cluster, and the sides take turns.
With --bagging below 1, each round draws that share of the rows.
"""

import functools
import itertools
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import lightgbm
import numpy as np

import raymesh
from benchmarks import _lightgbm
from benchmarks._figures import is_installed, median_of_each, report
from benchmarks._lightgbm import PARAMS, read_half
from benchmarks._processes import connected_cluster, new_process

QUICK = {"rows": 2000, "rounds": 12, "runs": 1, "sides": ("raymesh", "one-process")}
SPANS = (10, 100, 400, 700, 1000)
"""Later trees are cheaper or dearer for every side, so a long fit has a figure for each span."""


@contextmanager
def idle_ray():
    with connected_cluster(num_cpus=4):  # Ray Train and Ray Data need CPUs beside the workers'.
        time.sleep(2)  # Ray starts some workers in advance.
        yield


def note_round(log, done):
    with log.open("a") as file:
        file.write(f"{done} {time.time()}\n")


def noting(log):
    return [lambda state: note_round(log, state.iteration + 1)]


# A side is a generator. It prepares, yields, trains, and yields the booster. Training is timed.


def with_raymesh(data, rounds, log):
    options = {"num_boost_round": rounds, "on_round": lambda done, _: note_round(log, done)}
    with idle_ray():
        yield
        with raymesh.start() as mesh:
            training = raymesh.lightgbm.train(mesh, PARAMS, data, label="y", scale=2, **options)
            yield training.result().booster


def with_ray_train(data, rounds, log, own_reads=False):
    """Uses Ray Data, as Ray Train's guide does. With `own_reads`, each worker reads its file."""
    import ray.data
    from ray import train
    from ray.train.lightgbm import LightGBMTrainer, get_network_params

    def loop():
        rank = train.get_context().get_world_rank()
        if own_reads:
            x, y = read_half(data, rank)
        else:
            frame = train.get_dataset_shard("train").materialize().to_pandas()
            x, y = frame.drop(columns="y").to_numpy(np.float32), frame["y"].to_numpy()
        params = {**PARAMS, "tree_learner": "data", "pre_partition": True, **get_network_params()}
        dataset = lightgbm.Dataset(x, y)
        booster = lightgbm.train(params, dataset, rounds, callbacks=[] if rank else noting(log))
        if rank == 0:  # Ray Train's own callback would wait for its controller in every round.
            booster.save_model(log.with_name("model"))

    with idle_ray():
        yield
        files = [str(data / f"{rank}.parquet") for rank in range(2)]
        LightGBMTrainer(
            loop,
            scaling_config=train.ScalingConfig(num_workers=2),
            run_config=train.RunConfig(storage_path=str(log.parent)),
            datasets=None if own_reads else {"train": ray.data.read_parquet(files)},
        ).fit()
        yield lightgbm.Booster(model_file=log.with_name("model"))


def with_dask(data, rounds, log):
    import distributed

    def noting_on_one_worker(state):
        if distributed.get_worker().name == 0:
            note_round(log, state.iteration + 1)

    with _lightgbm.dask_client() as client:
        xs, ys = zip(read_half(data, 0), read_half(data, 1), strict=True)
        x, y = (_lightgbm.on_dask_workers(client, halves) for halves in (xs, ys))
        yield
        model = lightgbm.DaskLGBMClassifier(n_estimators=rounds, **PARAMS)
        yield model.fit(x, y, callbacks=[noting_on_one_worker]).booster_


def with_one_process(data, rounds, log):
    x, y = map(np.concatenate, zip(read_half(data, 0), read_half(data, 1), strict=True))
    yield
    params = {**PARAMS, "num_threads": 2}
    yield lightgbm.train(params, lightgbm.Dataset(x, y), rounds, callbacks=noting(log))


SIDES = {
    "raymesh": with_raymesh,
    "ray-train": with_ray_train,
    "ray-train-own-reads": functools.partial(with_ray_train, own_reads=True),
    "dask": with_dask,
    "one-process": with_one_process,
}
# Ray Data reads files only where aiohttp is installed.
NEEDS = {"ray-train": "aiohttp", "ray-train-own-reads": "ray.train", "dask": "distributed"}
CHOICES = {"sides": tuple(SIDES)}


def measure(side, data, rounds, bagging):
    """Maps each figure's name and unit to its value. It has a process to itself."""
    if bagging < 1:
        PARAMS.update(subsample=bagging, subsample_freq=1)
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "rounds")
        stages = SIDES[side](data, rounds, log)
        next(stages)
        began = time.perf_counter()
        booster = next(stages)
        figures = {("the whole fit", "s"): time.perf_counter() - began}
        stages.close()
        ends = np.loadtxt(log, ndmin=2)
    assert booster.current_iteration() == rounds
    figures["held-out", "AUC"] = _lightgbm.checked_auc(booster, *_lightgbm.dense(20_000, seed=2))

    if side == "raymesh" and rounds > 1:
        # raymesh reports the rounds of a commit together, and only the last one ended just then.
        gaps = np.diff(ends[:, 1], append=np.inf)
        ends = ends[gaps > 0.2 * gaps[:-1].mean()]
    for first, last in itertools.pairwise(SPANS):
        span = ends[(first <= ends[:, 0]) & (ends[:, 0] <= last)]
        if len(span) > 1:
            count, seconds = span[-1] - span[0]
            figures[f"a round, from {first} to {min(last, rounds)}", "ms"] = 1e3 * seconds / count
    return figures


def run(*, rows=100_000, rounds=60, runs=3, bagging=1.0, sides=CHOICES["sides"]):
    results = {side: [] for side in sides if side not in NEEDS or is_installed(side, NEEDS[side])}
    with tempfile.TemporaryDirectory() as folder:
        data = _lightgbm.write_halves(Path(folder, "rows"), rows)
        for _, side in itertools.product(range(runs), results):
            with new_process() as call:
                results[side].append(call(measure, side, data, rounds, bagging))
    for side, figures in results.items():
        for (name, unit), value in median_of_each(figures).items():
            report(f"{side}: {name}", value, unit)
