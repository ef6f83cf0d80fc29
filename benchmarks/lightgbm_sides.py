"""The data of lightgbm_peers.py, and how each side trains on it.

A side is a generator. It prepares, yields, trains, and yields the booster: only training is timed.
The Ray sides start on a running Ray without any worker of theirs; dask's workers are warm and hold
their rows.
"""

import functools
import logging
import time
from contextlib import contextmanager

import numpy as np

import raymesh

PARAMS = {"objective": "binary", "verbosity": -1}
WIDTH = 28


def write_dense(folder, rows):
    import pandas as pd

    def make(rows, seed):
        rng = np.random.default_rng(seed)
        x = rng.standard_normal((rows, WIDTH), np.float32)
        signal = x @ np.linspace(-0.5, 0.5, WIDTH) + x[:, 0] * x[:, 1] + np.sin(3 * x[:, 2])
        y = (signal + rng.logistic(size=rows) > 0).astype(np.float32)
        return pd.DataFrame(x).add_prefix("x").assign(y=y)

    data = folder / f"dense-{rows}"
    if not data.exists():
        data.mkdir()
        for seed, (name, count) in enumerate(
            {"0": rows // 2, "1": rows // 2, "_held": 20_000}.items()
        ):
            make(count, seed).to_parquet(data / f"{name}.parquet")
    return data


def write_sparse(folder, rows):
    """20 categorical columns of 100 values each, one-hot encoded."""
    from scipy import sparse

    data = folder / "sparse"
    data.mkdir()
    rng = np.random.default_rng(0)
    effects = rng.normal(size=2000)
    for name, count in {"0": rows // 2, "1": rows // 2, "_held": 20_000}.items():
        columns = (rng.integers(0, 100, (count, 20)) + 100 * np.arange(20)).ravel()
        x = sparse.csr_matrix(
            (np.ones(len(columns), np.float32), columns, 20 * np.arange(count + 1))
        )
        sparse.save_npz(data / f"{name}.npz", x, compressed=False)
        np.save(data / f"{name}.npy", x @ effects + rng.logistic(size=count) > 0)
    return data


def read(data, name):
    if data.name == "sparse":
        from scipy import sparse

        return sparse.load_npz(data / f"{name}.npz"), np.load(data / f"{name}.npy").astype(float)
    import pandas as pd

    frame = pd.read_parquet(data / f"{name}.parquet")
    return frame.drop(columns="y").to_numpy(), frame["y"].to_numpy()


@contextmanager
def connected_ray():
    import ray

    # Ray Train and Ray Data need CPUs beside those of the two workers.
    with raymesh.testing.Cluster(num_cpus=4) as cluster:
        ray.init(cluster.address, logging_level=logging.ERROR, log_to_driver=False)
        ray.cloudpickle.register_pickle_by_value(__import__(__name__))
        time.sleep(2)  # until the workers that Ray starts in advance are idle
        yield


def note_round(log, done):
    with log.open("a") as file:
        file.write(f"{done} {time.time()}\n")


def noting(log):
    return [lambda state: note_round(log, state.iteration + 1)]


def train_with_raymesh(mesh, data, rounds, on_round):
    options = {"scale": 2, "num_boost_round": rounds, "on_round": on_round}
    if data.name == "sparse":
        loaders = [functools.partial(read, data, rank) for rank in range(2)]
        return raymesh.lightgbm.train(mesh, PARAMS, loaders, **options).result()
    return raymesh.lightgbm.train(mesh, PARAMS, data, label="y", **options).result()


def with_raymesh(data, rounds, log):
    with connected_ray():
        yield
        with raymesh.start() as mesh:
            result = train_with_raymesh(mesh, data, rounds, lambda done, _: note_round(log, done))
            yield result.booster


def with_ray_train(data, rounds, log, own_reads=False):
    """As its guide has it, with Ray Data; or with each worker reading its file, which is faster."""
    import lightgbm
    import ray.data
    from ray import train
    from ray.train.lightgbm import LightGBMTrainer, get_network_params

    def loop():
        rank = train.get_context().get_world_rank()
        if own_reads:
            x, y = read(data, rank)
        else:
            frame = train.get_dataset_shard("train").materialize().to_pandas()
            x, y = frame.drop(columns="y").to_numpy(np.float32), frame["y"].to_numpy()
        params = {**PARAMS, "tree_learner": "data", "pre_partition": True, **get_network_params()}
        dataset = lightgbm.Dataset(x, y)
        booster = lightgbm.train(params, dataset, rounds, callbacks=[] if rank else noting(log))
        if rank == 0:  # its callback would report, and wait for the controller, every round
            booster.save_model(log.with_name("model"))

    with connected_ray():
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
    import dask
    import dask.array
    import distributed
    import lightgbm

    def noting_on_one_worker(state):
        if distributed.get_worker().name == 0:
            note_round(log, state.iteration + 1)

    options = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": 0}
    with distributed.Client(host="127.0.0.1", dashboard_address=None, **options) as client:
        client.run(lambda: lightgbm.__version__)
        parts = [
            [
                dask.array.from_delayed(
                    client.scatter([some], [rank])[0], some.shape, meta=some[:0]
                )
                for some in read(data, rank)
            ]
            for rank in range(2)
        ]
        x, y = (dask.array.concatenate(same) for same in zip(*parts, strict=True))
        yield
        model = lightgbm.DaskLGBMClassifier(n_estimators=rounds, **PARAMS)
        yield model.fit(x, y, callbacks=[noting_on_one_worker]).booster_


def with_one_process(data, rounds, log):
    import lightgbm
    from scipy import sparse

    xs, ys = zip(read(data, 0), read(data, 1), strict=True)
    x = sparse.vstack(xs) if sparse.issparse(xs[0]) else np.vstack(xs)
    yield
    dataset = lightgbm.Dataset(x, np.concatenate(ys))
    yield lightgbm.train({**PARAMS, "num_threads": 2}, dataset, rounds, callbacks=noting(log))


SIDES = {
    "raymesh": with_raymesh,
    "Ray Train": with_ray_train,
    "Ray Train, own reads": functools.partial(with_ray_train, own_reads=True),
    "lightgbm.dask": with_dask,
    "one process": with_one_process,
}


def measure(name, data, rounds, folder):
    import lightgbm  # noqa: F401 - no side is timed for its driver's imports
    from sklearn.metrics import roc_auc_score

    side = SIDES[name](data, rounds, folder / "rounds")
    next(side)
    began = time.perf_counter()
    booster = next(side)
    seconds = time.perf_counter() - began
    side.close()
    assert booster.current_iteration() == rounds
    notes = np.loadtxt(folder / "rounds")
    # raymesh reports the rounds of a commit together, and only the last of them ended just then.
    gaps = np.diff(notes[:, 1], append=np.inf)
    ends = notes[gaps > 0.2 * gaps[:-1].mean()] if name == "raymesh" else notes
    x, y = read(data, "_held")
    return {"seconds": seconds, "ends": ends.tolist(), "auc": roc_auc_score(y, booster.predict(x))}
