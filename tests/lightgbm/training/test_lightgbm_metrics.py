"""Metrics and early stopping, with single-process LightGBM as the reference."""

import lightgbm
import numpy as np
import pytest
from lightgbm_helpers import (
    labelled,
    loaders,
    split,
    stock_dataset,
    stock_train,
    weighted,
)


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
