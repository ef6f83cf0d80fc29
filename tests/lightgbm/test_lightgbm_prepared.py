"""Many fits on one `prepare`, and cross-validation."""

import os
import signal
import threading
import time

import lightgbm
import numpy as np
import pytest
from lightgbm_helpers import labelled, loaders, split, stock_dataset
from waiting import WAIT

import raymesh
from raymesh import ConfigError, RaymeshError
from raymesh._driver.loop import driver_tasks
from raymesh.lightgbm import StopTraining, prepare
from raymesh.lightgbm._training import folds, setup
from raymesh.lightgbm._training.kept import kept

FRAME, HELD = labelled("binary", 2000), {"held": labelled("binary", 300, 1)}
BINARY = {"objective": "binary", "feature_fraction": 0.8}


def assert_same(result, expected):
    assert result.booster.model_to_string() == expected.booster.model_to_string()
    assert result.evals == expected.evals


def test_each_fit_is_trains_and_bins_are_made_only_when_they_change(solo, monkeypatch):
    first = solo.train(BINARY, FRAME, 1, valid_sets=HELD)
    fits = [
        (BINARY, {}, True),
        (BINARY | {"num_leaves": 5, "seed": 3}, {}, False),
        ({"objective": "l1"}, {}, False),
        ({"objective": "multiclass"}, {}, False),
        (BINARY, {"init_model": first}, False),
        (BINARY | {"max_bin": 7}, {}, True),
        (BINARY | {"max_bin": 7, "min_data_in_leaf": 400}, {}, True),
        (BINARY | {"max_bin": 7, "min_data_in_leaf": 50}, {}, True),
        (BINARY | {"max_bin": 7, "min_data_in_leaf": 10}, {}, False),
        (BINARY | {"max_bin": 7, "min_data_in_leaf": 30}, {}, False),
        (BINARY | {"bin_construct_sample_cnt": 300, "seed": 1}, {}, True),
        (BINARY | {"bin_construct_sample_cnt": 300, "seed": 2}, {}, True),
        (BINARY | {"categorical_feature": ["rare"]}, {}, True),
    ]
    expected = [solo.train(params, FRAME, 1, valid_sets=HELD, **more) for params, more, _ in fits]
    made, bin_rows = [], setup.bin_rows
    monkeypatch.setattr(setup, "bin_rows", lambda *args: made.append(1) or bin_rows(*args))
    with solo.standing_in():
        prepared = prepare(solo, FRAME, scale=1, label="y", valid_sets=HELD).result()
        for (params, more, makes_bins), model in zip(fits, expected, strict=True):
            made.clear()
            assert_same(prepared.train(params, num_boost_round=15, **more).result(), model)
            assert bool(made) == makes_bins, params
    kept.forget()


def test_it_outlives_failures_cancellations_stops_and_losses(mesh, warm, tmp_path):
    def load():
        with open(tmp_path / "reads", "a") as reads:
            reads.write("x")
        return FRAME

    def fit(on_round=None, params=BINARY, rounds=15, **options):
        return prepared.train(params, num_boost_round=rounds, on_round=on_round, **options)

    def at(last, act):
        return lambda done, _: done == last and act()

    def stop():
        raise StopTraining

    def pids():
        return [member.pid for member in mesh.status().result().groups[-1].members]

    def kill():
        os.kill(pids()[0], signal.SIGKILL)

    expected = warm.train(BINARY, FRAME, 2, valid_sets=HELD)
    with prepare(mesh, load, scale=2, label="y", valid_sets=HELD).result(WAIT) as prepared:
        first, started = pids(), threading.Event()
        with pytest.raises(ConfigError, match="refuses the parameters"):
            fit(params=BINARY | {"num_leaves": 1}).result(WAIT)
        with pytest.raises(ZeroDivisionError):
            fit(at(3, lambda: 1 / 0)).result(WAIT)
        endless = fit(at(2, started.set), rounds=10**6)
        assert started.wait(WAIT) and endless.cancel()
        stopped, queued = fit(at(15, stop), rounds=10**6), fit()
        np.testing.assert_array_equal(stopped.result(WAIT).predict(FRAME), expected.predict(FRAME))
        assert stopped.result().evals == expected.evals
        assert_same(queued.result(WAIT), expected)
        assert queued.result().restarts == 0 and pids() == first
        assert (tmp_path / "reads").read_text() == "x"
        disturbed = fit(at(5, kill)).result(WAIT)
        assert_same(disturbed, expected)
        assert disturbed.restarts == 1
        kill()
        assert_same(fit().result(WAIT), expected)
        closing = fit(at(2, started.clear), rounds=10**6)
        while started.is_set():
            time.sleep(0.01)
    for future in (closing, fit()):
        with pytest.raises(RaymeshError, match="closed"):
            future.result(WAIT)


def test_bad_rows_are_refused_by_prepare(solo):
    with solo.standing_in(), pytest.raises(ConfigError, match="no column 'outcome'"):
        prepare(solo, FRAME, scale=1, label="outcome").result()
    kept.forget()


def cv(mesh, params, data, scale, script=(), nfold=3, seed=0, **options):
    with mesh.standing_in():
        prepared = prepare(mesh, data, scale=scale, label="y", **options).result()
        mesh.script = script
        return prepared.cv(params, nfold=nfold, num_boost_round=12, seed=seed).result()


@pytest.mark.parametrize("objective", ["binary", "lambdarank"])
def test_cv_is_the_same_for_any_sharding(warm, objective):
    frame = labelled(objective)
    options = {"group": "query"} if "query" in frame else {}
    params = {"objective": objective, "early_stopping_round": 20}
    expected = cv(warm, params, frame, 2, **options)
    shuffled = loaders(split(frame.sample(frac=1, random_state=0), 10, 900))
    assert cv(warm, params, shuffled, 3, **options) == expected


def test_cv_of_repeated_rows_is_the_same_for_any_sharding(warm):
    frame = labelled("binary")[["city", "rare", "y"]]
    assert cv(warm, BINARY, frame.sort_values("y"), 3) == cv(warm, BINARY, frame, 2)


def test_cv_goes_on_after_a_resize_and_copes_with_tiny_data(warm):
    params = {"objective": "multiclass"}
    expected = cv(warm, params, frame := labelled("multiclass"), 2)
    assert cv(warm, params, frame, 2, script=[(3, 4)]) == expected
    assert len(cv(warm, {}, labelled("regression", 3), 3)["valid l2-mean"]) == 12


@pytest.mark.parametrize("objective", ["multiclass", "lambdarank", "regression"])
def test_cv_gives_what_lightgbm_does_on_the_same_folds(solo, monkeypatch, objective):
    frame, dealt = labelled(objective).drop(columns="city").assign(city="one"), []

    def deal_folds(*args, **options):
        dealt.append(folds.deal_folds(*args, **options))
        return dealt[-1]

    monkeypatch.setattr(setup, "deal_folds", deal_folds)
    params = {"objective": objective, "num_class": 3 if objective == "multiclass" else 1}
    options = {"group": "query"} if "query" in frame else {}
    got, ((fold, _),) = cv(solo, params, frame, 1, **options), dealt
    pairs = [(np.flatnonzero(fold != each), np.flatnonzero(fold == each)) for each in range(3)]
    stock = lightgbm.cv(params | {"verbosity": -1}, stock_dataset(frame), 12, folds=pairs)
    assert list(got) == list(stock)
    for key, values in stock.items():
        np.testing.assert_allclose(got[key], values, rtol=0.02, atol=0.15 if options else 0.005)
    by = frame.assign(fold=fold)
    if objective == "multiclass":
        assert np.ptp(by.groupby(["y", "fold"]).size().unstack().to_numpy(), axis=1).max() <= 1
    elif options:
        assert by.groupby("query")["fold"].nunique().max() == 1
    assert cv(solo, params, frame, 1, seed=1, **options) != got
    kept.forget()


def test_cv_finds_no_skill_in_coin_flips_whose_rows_repeat(solo):
    random = np.random.default_rng(0)
    rows = random.integers(0, 12, (2000, 2)), random.integers(0, 2, 2000)
    params = {"objective": "binary", "metric": "auc", "learning_rate": 0.5}
    scores = cv(solo, params, rows, 1)
    assert scores["valid auc-mean"][-1] == pytest.approx(0.5, abs=0.04)
    assert cv(solo, params, (rows[0][::-1], rows[1][::-1]), 1) == scores
    kept.forget()


def test_data_that_changes_under_prepare_is_refused_when_it_is_read_again(solo, tmp_path):
    FRAME.to_parquet(path := tmp_path / "rows.parquet")
    with solo.standing_in():
        prepared = prepare(solo, path, scale=1, label="y").result()
        kept.forget()  # As in a member that has replaced a lost one.
        assert prepared.train(BINARY, num_boost_round=1).result().num_rows == 2000
        for changed, message in [
            (FRAME.assign(y=1 - FRAME["y"]), "has changed since prepare"),
            (labelled("binary", 3000), "had 2000 rows when it was listed, and has 3000"),
        ]:
            changed.to_parquet(path)
            kept.forget()
            with pytest.raises(ConfigError, match=message):
                prepared.train(BINARY).result()
    kept.forget()


def test_arrays_may_change_once_train_has_returned(solo):
    x, y = FRAME[["a", "b"]].to_numpy(copy=True), FRAME["y"].to_numpy(copy=True)
    expected = solo.train(BINARY, (x, y), 1)
    loop_is_free = threading.Event()

    async def hold_the_loop():
        loop_is_free.wait(WAIT)

    with solo.standing_in():
        driver_tasks().start(hold_the_loop())
        fit = raymesh.lightgbm.train(solo, BINARY, (x, y), scale=1, num_boost_round=15)
        x[:] = y[:] = 0
        loop_is_free.set()
        assert_same(fit.result(), expected)


def test_cv_stops_early_on_the_mean_and_refuses_what_cannot_work(solo):
    params = {"objective": "binary", "learning_rate": 0.9}
    whole = cv(solo, params, FRAME, 1)["valid binary_logloss-mean"]
    cut = cv(solo, params | {"early_stopping_round": 3}, FRAME, 1)["valid binary_logloss-mean"]
    assert len(cut) < 9 and cut == whole[: np.argmin(whole) + 1]
    for message, options in {"from 2 up": {"nfold": 1}, "only 2000 rows": {"nfold": 2001}}.items():
        with pytest.raises(ConfigError, match=message):
            cv(solo, params, FRAME, 1, **options)
    with pytest.raises(ConfigError, match="cv needs a metric"):
        cv(solo, {"metric": "none"}, FRAME, 1)
    kept.forget()


def test_the_first_argument_must_be_a_mesh():
    with pytest.raises(ConfigError, match=r"raymesh\.start"):
        raymesh.lightgbm.prepare(FRAME, FRAME, scale=1)
