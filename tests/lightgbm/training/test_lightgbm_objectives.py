"""Objectives and kinds of boosting, with single-process LightGBM as the reference."""

import lightgbm
import numpy as np
import pytest
from lightgbm_helpers import (
    labelled,
    stock_dataset,
    stock_train,
    weighted,
    with_categories,
)
from sklearn import datasets, metrics, model_selection

# Few leaves with many rows each, so that no two splits are near a tie.
COARSE = {"num_leaves": 4, "min_data_in_leaf": 100, "min_data_per_group": 50}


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
def test_one_member_trains_what_stock_lightgbm_does(solo, params):
    frame = weighted(labelled(params["objective"]))

    result = solo.train(params | COARSE, frame, 1, weight="w")

    expected = stock_train(params | COARSE, frame, 15).predict(with_categories(frame))
    np.testing.assert_allclose(result.predict(frame), expected, rtol=1e-4)


@pytest.mark.parametrize(
    "params",
    [{}, {"lambdarank_norm": False, "sigmoid": 2, "label_gain": [0, 1, 5, 6]}],
    ids=["default", "tuned"],
)
def test_lambdarank_has_stock_lightgbms_gradients(solo, params):
    """Distinct initial scores leave no tie that the order of the rows would break."""
    frame = weighted(labelled("lambdarank"))
    start = np.random.default_rng(1).normal(size=len(frame))
    params = {"objective": "lambdarank", "verbosity": -1, **params, **COARSE}
    options = {"weight": "w", "group": "query", "init_score": "start", "num_boost_round": 5}

    result = solo.train(params, frame.assign(start=start), 1, **options)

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
