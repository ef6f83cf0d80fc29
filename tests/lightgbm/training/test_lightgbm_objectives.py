"""Objectives, metrics and early stopping, with single-process LightGBM as the reference."""

import subprocess
import sys

import lightgbm
import numpy as np
import pytest
from lightgbm_helpers import (
    labelled,
    loaders,
    split,
    stock_dataset,
    stock_train,
    with_categories,
)
from sklearn import datasets, metrics, model_selection

from raymesh import ConfigError

# Few leaves with many rows each, so that no two splits are near a tie.
COARSE = {"num_leaves": 4, "min_data_in_leaf": 100, "min_data_per_group": 50}


def weighted(frame):
    return frame.assign(w=np.random.default_rng(0).uniform(0.5, 2, len(frame)))


@pytest.mark.parametrize(
    "params",
    [
        {"objective": "regression"},
        {"objective": "mse", "reg_sqrt": True},
        {"objective": "huber", "alpha": 5},
        {"objective": "fair", "fair_c": 8},
        {"objective": "poisson", "poisson_max_delta_step": 0.5},
        {"objective": "gamma"},
        {"objective": "tweedie", "tweedie_variance_power": 1.3},
        {"objective": "binary", "sigmoid": 0.7, "scale_pos_weight": 2},
        {"objective": "binary", "is_unbalance": True, "boost_from_average": False},
        {"objective": "multiclass", "num_class": 3},
        {"objective": "multiclassova", "num_class": 3, "is_unbalance": True},
        {"objective": "cross_entropy"},
        {"objective": "cross_entropy_lambda"},
    ],
    ids=lambda params: " ".join(map(str, params.values())),
)
def test_one_member_trains_what_stock_lightgbm_does(warm, params):
    frame = weighted(labelled(params["objective"]))

    result = warm.train(params | COARSE, frame, 1, weight="w")

    expected = stock_train(params | COARSE, frame, 15).predict(with_categories(frame))
    np.testing.assert_allclose(result.predict(frame), expected, rtol=1e-4)


@pytest.mark.parametrize(
    "params",
    [{}, {"lambdarank_norm": False, "sigmoid": 2, "label_gain": [0, 1, 5, 6]}],
    ids=["default", "tuned"],
)
def test_lambdarank_has_stock_lightgbms_gradients(warm, params):
    """Distinct initial scores leave no tie that the order of the rows would break."""
    frame = weighted(labelled("lambdarank"))
    start = np.random.default_rng(1).normal(size=len(frame))
    params = {"objective": "lambdarank", "verbosity": -1, **params, **COARSE}
    options = {"weight": "w", "group": "query", "init_score": "start", "num_boost_round": 5}

    result = warm.train(params, frame.assign(start=start), 1, **options)

    stock = lightgbm.train(params, stock_dataset(frame, init_score=start), 5)
    np.testing.assert_allclose(
        result.predict(frame), stock.predict(with_categories(frame)), atol=1e-4
    )


@pytest.mark.parametrize(
    "params",
    [
        {"objective": "l1"},
        {"objective": "quantile", "alpha": 0.9},
        {"objective": "quantile", "alpha": 0.1, "subsample": 0.7, "subsample_freq": 1},
        {"objective": "mape"},
        {"objective": "lambdarank", "metric": "ndcg", "eval_at": 10},
        {"objective": "rank_xendcg", "metric": "ndcg", "eval_at": 10},
        {
            "objective": "lambdarank",
            "eval_at": 10,
            "bagging_by_query": True,
            "subsample": 0.7,
            "subsample_freq": 1,
        },
        {"objective": "binary", "bagging_fraction": 0.4, "bagging_freq": 2},
        {"objective": "binary", "neg_bagging_fraction": 0.3, "bagging_freq": 1},
        {"objective": "binary", "boosting": "goss"},
        {"objective": "binary", "boosting": "dart"},
        {"objective": "binary", "boosting": "rf", "bagging_fraction": 0.6, "bagging_freq": 1},
        {"objective": "l1", "boosting": "rf", "bagging_fraction": 0.6, "bagging_freq": 1},
    ],
    ids=lambda params: " ".join(map(str, params.values())),
)
def test_accuracy_is_on_a_par_on_shards_sorted_by_label(warm, params):
    frame, held = (labelled(params["objective"], 4000, seed) for seed in (0, 1))
    params, evals = {"num_leaves": 15, **params}, {}
    stock_train(
        params,
        frame,
        40,
        valid_sets=[stock_dataset(held)],
        callbacks=[lightgbm.record_evaluation(evals)],
    )
    options = {"group": "query"} if "query" in frame else {}

    result = warm.train(
        params,
        frame.sort_values("y"),
        2,
        script=[(3, 15)],
        num_boost_round=40,
        valid_sets={"held": held},
        **options,
    )

    ((metric, expected),) = evals["valid_0"].items()
    ours = result.evals["held"][metric][-1]
    assert ours > expected[-1] - 0.02 if options else ours < expected[-1] * 1.06
    assert result.booster.current_iteration() == 40


def test_the_voting_learner_trains_with_a_warning(warm, caplog):
    frame = labelled("l2", 4000)

    result = warm.train({"tree_learner": "voting"}, frame, 2)

    expected = metrics.r2_score(frame["y"], warm.train({}, frame, 2).predict(frame))
    assert metrics.r2_score(frame["y"], result.predict(frame)) > expected - 0.03
    assert "shards that differ give a worse model" in caplog.text


@pytest.mark.parametrize("params", [{"min_gain_to_split": 2000}, {"min_data_in_leaf": 5000}])
def test_rounds_without_a_split_still_count(warm, params):
    frame = labelled("l2")

    result = warm.train({"eta": 0.8, **params}, frame, 2, script=[(2, 10)])

    assert result.booster.current_iteration() == 15
    assert result.booster.dump_model()["tree_info"][-1]["num_leaves"] == 1
    assert result.predict(frame).mean() == pytest.approx(frame["y"].mean(), abs=0.1)


def test_digits_with_string_labels(warm):
    x, y = datasets.load_digits(return_X_y=True)
    x, held_x, y, held_y = model_selection.train_test_split(x, y, random_state=0)
    order = np.argsort(y)
    params = {"objective": "multiclass", "num_leaves": 8, "verbosity": -1, "num_threads": 1}
    stock = lightgbm.train({**params, "num_class": 10}, lightgbm.Dataset(x, y), 15)

    result = warm.train(params, (x[order], y[order].astype(str)), 3)

    assert result.classes == list("0123456789")
    expected = metrics.log_loss(held_y, stock.predict(held_x))
    assert metrics.log_loss(held_y, result.predict(held_x)) < expected * 1.06


@pytest.mark.parametrize(
    "params",
    [
        {"objective": "binary", "metric": ["auc", "binary_logloss", "average_precision"]},
        {"objective": "multiclass", "num_class": 3, "metric": "multi_logloss,multi_error,auc_mu"},
        {"objective": "poisson", "metrics": ["rmse", "poisson"]},
        {"objective": "quantile", "alpha": 0.3},
        {"objective": "lambdarank", "metric": ["ndcg", "map"], "eval_at": [1, 5]},
        {"objective": "binary", "boosting": "rf", "feature_fraction": 0.5},
        {"objective": "binary", "boosting": "dart", "drop_rate": 0.5},
    ],
    ids=lambda params: " ".join(map(str, params.values())),
)
def test_metrics_are_those_of_the_whole_set(warm, params):
    frame = weighted(labelled(params["objective"]))
    held = weighted(labelled(params["objective"], 500, seed=1).sort_values("y", kind="stable"))
    options = {"group": "query"} if "query" in frame else {}
    parts = loaders(split(held, 7, 400))

    result = warm.train(params, frame, 3, weight="w", valid_sets={"held": parts}, **options)

    held = held.sort_values("query", kind="stable") if options else held
    scores = result.predict(held, raw_score=True) / (15 if params.get("boosting") == "rf" else 1)
    judged = {**params, "boosting": "gbdt", "verbosity": -1}
    judge = lightgbm.Booster(judged, stock_dataset(held, init_score=scores))
    expected = {metric: value for _, metric, value, *_ in judge.eval_train()}
    assert {name: values[-1] for name, values in result.evals["held"].items()} == pytest.approx(
        expected
    )


def test_a_users_objective_and_metric(warm):
    frame, held = labelled("l2"), labelled("l2", 300, seed=1)

    def squared(scores, dataset):
        return scores - dataset.get_label(), np.ones(len(scores))

    def median_error(predictions, dataset):
        np.testing.assert_allclose(dataset.get_label(), held["y"], rtol=1e-6)
        return "median", np.median(np.abs(predictions - dataset.get_label())), False

    options = {"valid_sets": {"held": split(held, 10)}, "feval": median_error}
    result = warm.train({"objective": squared}, frame, 3, **options)

    built_in = warm.train({"boost_from_average": False}, frame, 2)
    np.testing.assert_array_equal(result.predict(held), built_in.predict(held))
    expected = np.median(np.abs(result.predict(held) - held["y"]))
    assert result.evals["held"]["median"][-1] == pytest.approx(expected)


@pytest.mark.parametrize(
    "params",
    [
        {"early_stopping": 5},
        {"n_iter_no_change": 4, "early_stopping_min_delta": 0.002, "metric": ["auc", "binary"]},
        {"early_stopping_rounds": 5, "first_metric_only": True, "metric": ["binary", "auc"]},
        {"early_stopping_round": 500},
    ],
    ids=["plain", "min_delta", "first only", "never"],
)
def test_early_stopping_follows_stock_lightgbm_and_survives_a_restart(warm, params):
    frame, held = labelled("binary", 600), labelled("binary", 300, seed=1)
    params = {"objective": "binary", "learning_rate": 0.4, "min_data_in_leaf": 5, **params}
    options = {"valid_sets": {"train": frame, "held": held}, "num_boost_round": 60}

    whole = warm.train(params, frame, 2, **options)
    last = len(whole.evals["held"]["binary_logloss"])
    resumed = warm.train(params, frame, 3, script=[(2, last - 2)], **options)

    history = iter(zip(*whole.evals["held"].values(), strict=True))
    names = list(whole.evals["held"])
    stock = stock_train(
        {**params, "metric": "none", "learning_rate": 0.01},
        frame,
        60,
        valid_sets=[stock_dataset(held)],
        feval=lambda *_: [(n, v, n == "auc") for n, v in zip(names, next(history), strict=True)],
    )
    assert 1 < whole.best_iteration == stock.best_iteration < last
    assert whole.booster.current_iteration() == whole.booster.best_iteration == stock.best_iteration
    assert (resumed.best_iteration, resumed.evals) == (whole.best_iteration, whole.evals)


def test_init_model_goes_on_with_its_columns_and_categories(warm, tmp_path):
    frame = labelled("binary")
    first = stock_train({"objective": "binary"}, frame[frame["city"] != "city 0"], 5)
    first.save_model(tmp_path / "first.txt")
    options = {"init_model": tmp_path / "first.txt", "valid_sets": {"held": frame.head(300)}}

    result = warm.train({"objective": "binary"}, frame.iloc[:, ::-1], 2, script=[(3, 4)], **options)

    assert result.booster.current_iteration() == 20
    assert result.booster.pandas_categorical == [[*first.pandas_categorical[0], "city 0"]]
    np.testing.assert_allclose(
        result.predict(frame, num_iteration=5), first.predict(with_categories(frame))
    )
    loss = metrics.log_loss(frame["y"].head(300), result.predict(frame.head(300)))
    assert result.evals["held"]["binary_logloss"][-1] == pytest.approx(loss)
    with pytest.raises(ConfigError, match=r"init_model and the data differ.*'a'"):
        warm.train({"objective": "binary"}, frame.drop(columns="a"), 1, init_model=first)


def test_the_booster_needs_no_raymesh_and_holds_no_network(warm, tmp_path):
    frame = labelled("multiclass")
    result = warm.train({"objective": "multiclass"}, frame, 2)
    result.booster.save_model(tmp_path / "model.txt")
    with_categories(frame).to_pickle(tmp_path / "rows.pickle")
    program = (
        "import sys; sys.modules['raymesh'] = sys.modules['sklearn'] = None\n"
        "import lightgbm, numpy, pandas\n"
        "booster = lightgbm.Booster(model_file='model.txt')\n"
        "numpy.save('out', booster.predict(pandas.read_pickle('rows.pickle')))\n"
    )

    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)

    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), result.predict(frame))
    text = (tmp_path / "model.txt").read_text()
    assert not [word for word in ("machine", "listen_port", "127.0.0.1") if word in text]
    assert result.booster.params["objective"] == "multiclass"
    contributions = result.predict(frame, pred_contrib=True).reshape(len(frame), 3, -1)
    np.testing.assert_allclose(contributions.sum(2), result.predict(frame, raw_score=True))
