"""`network()` and `get_network_params()`, around a training loop of the user's."""

import contextlib
import gc
import os
import re
import signal
import socket
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import pytest
from lightgbm_helpers import Idle
from sklearn import datasets

import raymesh
from raymesh.lightgbm import get_network_params, network


def fit(rank, rounds=5, **options):
    """Only with the other ranks' rows does a model learn that the label is the rank."""
    x = np.random.default_rng(rank).normal(size=(300, 2)) + 4 * rank
    params = {"learning_rate": 1, "verbosity": -1, **get_network_params()}
    return lightgbm.train(params, lightgbm.Dataset(x, np.full(300, rank)), rounds, **options)


def three_fits(_):
    rank, seen = raymesh.context().rank, []
    earlier = None
    for _ in range(3):
        with network():
            params = get_network_params()
            get_network_params().clear()
            with ThreadPoolExecutor() as thread:
                assert thread.submit(get_network_params).result() == params
            with pytest.raises(raymesh.ConfigError, match="inside itself"), network():
                pass

            def drop_the_earlier_booster(_):
                nonlocal earlier
                earlier = None
                gc.collect(0)

            earlier = fit(rank, callbacks=[drop_the_earlier_booster])
        seen.append((params, earlier.predict([[-1, -1], [5, 5]])))
    with pytest.raises(raymesh.ConfigError, match="2 ranks would train on its own rows"):
        get_network_params()
    return seen


def test_concurrent_groups_and_back_to_back_fits_never_collide(mesh, warm):
    groups = [warm.group(2), mesh.spawn(Idle, scale=raymesh.Scale(2, cpus=0.01)).result()]

    results = [call.result() for call in [group.call(three_fits) for group in groups]]

    for first, second in results:
        for fits in zip(first, second, strict=True):
            ports = [params["local_listen_port"] for params, _ in fits]
            machines = ",".join(f"127.0.0.1:{port}" for port in ports)
            for port, (params, predictions) in zip(ports, fits, strict=True):
                assert params == {
                    "num_machines": 2,
                    "local_listen_port": port,
                    "machines": machines,
                    "tree_learner": "data",
                }
                np.testing.assert_allclose(predictions, [0, 1], atol=0.05)
        assert len({params["machines"] for params, _ in first}) == 3
    groups[1].close()


def test_a_killed_member_frees_the_survivor_which_keeps_its_process(mesh, tmp_path):
    def loop():
        me = raymesh.context()
        (tmp_path / f"{me.generation}-{os.getpid()}").touch()

        def die(state):
            if (me.generation, me.rank, state.iteration) == (0, 1, 2):
                os.kill(os.getpid(), signal.SIGKILL)

        with network():
            return fit(me.rank, callbacks=[die]).num_trees(), os.getpid()

    scale = raymesh.Scale(2, stuck_timeout=200)
    (trees, survivor), _ = mesh.run(loop, scale=scale).result(60)

    assert trees == 5
    assert (tmp_path / f"0-{survivor}").exists()


def test_a_stolen_port_costs_one_generation(mesh):
    def loop():
        me = raymesh.context()
        with network(), socket.socket() as thief:
            if (me.generation, me.rank) == (0, 1):
                thief.bind(("127.0.0.1", get_network_params()["local_listen_port"]))
            return me.generation, fit(me.rank).predict([[5, 5]]).round().item()

    scale = raymesh.Scale(2, stuck_timeout=1)
    assert mesh.run(loop, scale=scale).result(60) == [(1, 1), (1, 1)]


def test_the_manuals_ported_loop_runs(mesh, tmp_path):
    manual = (Path(__file__).parents[2] / "docs/lightgbm.md").read_text()
    frame = datasets.load_breast_cancer(as_frame=True).frame.rename(columns={"target": "y"})
    files = [tmp_path / f"{rank}.parquet" for rank in range(2)]
    for rank, file in enumerate(files):
        frame[rank::2].to_parquet(file)
    names = {"raymesh": raymesh, "lightgbm": lightgbm, "pandas": pd, "mesh": mesh}
    names["files"] = files

    exec(re.search(r"becomes:\s+```python\n(.*?)```", manual, re.S)[1], names)

    predictions = names["booster"].predict(frame.drop(columns="y"))
    assert (predictions.round() == frame["y"]).all()


def test_the_same_loop_runs_on_one_machine(caplog):
    with network():
        assert get_network_params() == {}
        assert fit(1).predict([[5, 5]]) == pytest.approx(1)
    assert "LightGBM trains alone" in caplog.text


def test_ipv6_is_refused_with_the_reason(monkeypatch):
    addresses = contextlib.nullcontext([("::1", 1), ("::1", 2)])
    me = types.SimpleNamespace(rank=0, size=2, rendezvous=lambda: addresses)
    monkeypatch.setattr(raymesh, "context", lambda: me)

    for _ in range(2):  # the failure leaves nothing entered
        with pytest.raises(raymesh.ConfigError, match=r"only IPv4.*::1"), network():
            pass
