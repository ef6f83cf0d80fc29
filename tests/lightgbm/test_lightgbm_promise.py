"""The model depends on the rows and the parameters, and on nothing else."""

import numpy as np
import pandas as pd
import pytest
from lightgbm_helpers import labelled, loaders, split, table
from scipy import sparse
from sklearn import datasets

from raymesh.lightgbm._engine.params import _CHOICES

OBJECTIVES = [spellings.split()[0] for spellings in _CHOICES["objective"]]
UNSEEN = table(500, seed=9)[0]
SAMPLED = {"feature_fraction": 0.7, "feature_fraction_bynode": 0.8, "min_data_in_leaf": 5}


def assert_same(first, second, rows=UNSEEN):
    assert first.booster.num_trees() == second.booster.num_trees()
    assert np.ptp(first.predict(rows)) > 0.01
    np.testing.assert_array_equal(first.predict(rows), second.predict(rows))


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("extras", [False, True], ids=["plain", "weights and offsets"])
def test_any_sharding_and_any_resize_give_one_model(warm, objective, extras):
    frame, rng = labelled(objective), np.random.default_rng(1)
    params = {"objective": objective, "bin_construct_sample_cnt": 700, **SAMPLED}
    options = {"group": "query"} if "query" in frame else {}
    if extras:
        offsets = ["s0", "s1", "s2"] if "multiclass" in objective else ["s0"]
        frame[offsets] = 0.3 * rng.normal(size=(len(frame), len(offsets)))
        frame["w"] = rng.lognormal(size=len(frame))
        options |= {"weight": "w", "init_score": offsets}

    whole = warm.train(params, frame, 2, **options)
    by_label = loaders(split(frame.sort_values("y"), 3, 3, 900))
    shuffled = split(frame.sample(frac=1, random_state=0), 100)

    assert_same(whole, warm.train(params, by_label, 3, **options))
    assert_same(whole, warm.train(params, shuffled, 2, script=[(2, 4), (3, 5)], **options))


def test_rounding_never_breaks_a_tie_differently(warm):
    """With LightGBM's own gradients, two and three members disagree on this by more than 0.1."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20_000, 8))
    y = x @ rng.normal(size=8) > 0
    x[rng.random(x.shape) < 0.01] = np.nan
    params = {"objective": "binary", "learning_rate": 0.3, "min_sum_hessian_in_leaf": 1e-6}

    models = [warm.train(params, (x, y), size, num_boost_round=200) for size in (2, 3)]

    assert_same(*models, rows=rng.normal(size=(5000, 8)))


@pytest.mark.parametrize(
    ("load", "objective"),
    [
        (datasets.load_breast_cancer, "binary"),
        (datasets.load_wine, "multiclass"),
        (datasets.load_diabetes, "regression"),
    ],
)
def test_real_data_sorted_by_label(warm, load, objective):
    frame = load(as_frame=True).frame.rename(columns={"target": "y"})
    params = {"objective": objective, "min_data_in_leaf": 5}

    first = warm.train(params, frame, 2)
    second = warm.train(params, split(frame.sort_values("y"), 10), 3, script=[(2, 7)])

    assert_same(first, second, frame * 1.01)


@pytest.mark.parametrize("lose", [[], [0], [0, 1]], ids=["none", "one", "a pair"])
def test_kept_scores_continue_as_predicted_ones_do(warm, lose):
    frame = labelled("multiclass")
    frame = pd.concat([frame, frame.head(50)])
    options = {"valid_sets": {"held": labelled("multiclass", 300, seed=3)}}

    whole = warm.train({"objective": "multiclass"}, frame, 3, **options)
    resumed = warm.train(
        {"objective": "multiclass"}, frame, 3, script=[(3, 6)], lose=lose, **options
    )

    assert_same(whole, resumed)
    assert whole.evals == resumed.evals


def test_sparse_and_dense_rows_are_the_same_rows(warm):
    rng = np.random.default_rng(0)
    x = sparse.random(1500, 60, density=0.05, format="csr", dtype=np.float32, random_state=rng)
    y = x @ rng.normal(size=60)
    params = {"min_data_in_leaf": 5, "bin_construct_sample_cnt": 1000}
    mixed = [(x[:400].tocsc(), y[:400]), (x[400:].toarray().astype(np.float64), y[400:])]

    first = warm.train(params, (x, y), 2)
    second = warm.train(params, mixed, 3, label=None, script=[(2, 5)])

    assert_same(first, second, x)


def test_repeated_rows_all_reach_the_bins(warm):
    x = np.tile(np.arange(40.0), 500)[:, None]
    params = {"bin_construct_sample_cnt": 1000, "num_leaves": 40, "learning_rate": 1}

    result = warm.train(params, (x, x[:, 0]), 3, num_boost_round=1)

    np.testing.assert_allclose(result.predict(x[:40]), x[:40, 0], atol=1e-4)


def test_a_rare_feature_survives_the_sample(warm):
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.normal(size=20_000), np.arange(20_000) < 100])

    result = warm.train({"bin_construct_sample_cnt": 2000}, (x, 10 * x[:, 1]), 2)

    assert result.predict(x[:100]).min() > 7


def test_fewer_queries_than_members(warm):
    frame = labelled("lambdarank", 300).assign(query=np.arange(300) % 2)
    options = {"group": "query", "valid_sets": {"held": labelled("lambdarank", 200, seed=2)}}

    first, second = (warm.train({"objective": "lambdarank"}, frame, n, **options) for n in (2, 3))

    assert_same(first, second)
    assert first.evals == second.evals


@pytest.mark.parametrize("objective", ["l2", "l1"])
def test_fewer_rows_than_members(warm, objective):
    x = np.array([[1.0], [2.0]])
    params = {"min_data_in_leaf": 1, "min_data_in_bin": 1, "learning_rate": 1}

    result = warm.train({"objective": objective, **params}, (x, [10, 20]), 3, script=[(3, 2)])

    np.testing.assert_allclose(result.predict(x), [10, 20])
    assert result.booster.current_iteration() == 15


def test_threads_and_extra_trees(warm):
    frame = labelled("binary", 70_000)
    params = {"objective": "binary", "extra_trees": True, "num_leaves": 7}

    first = warm.train(params, frame, 2, num_boost_round=4)
    second = warm.train({**params, "n_jobs": 2}, frame, 2, script=[(2, 2)], num_boost_round=4)

    assert_same(first, second)


@pytest.mark.parametrize(
    "params",
    [{"boosting": "dart", "drop_rate": 0.5}, {"boosting": "rf", "feature_fraction": 0.6}],
    ids=["dart", "rf"],
)
def test_dart_and_rf_end_as_if_undisturbed(warm, params):
    frame, rounds = labelled("l2"), []
    options = {"valid_sets": {"held": labelled("l2", 300, seed=3)}}

    whole = warm.train(params, frame, 2, **options)
    resumed = warm.train(
        params, frame, 3, script=[(2, 6)], on_round=lambda done, _: rounds.append(done), **options
    )

    assert_same(whole, resumed)
    assert whole.evals == resumed.evals
    assert rounds == list(range(1, 16))


BAGS = {"bagging_fraction": 0.6, "bagging_freq": 2}
FEW = {"bagging_fraction": 0.4, "bagging_freq": 2, "num_leaves": 7}
GOSS = {"data_sample_strategy": "goss", "learning_rate": 0.3}


@pytest.mark.parametrize(
    ("objective", "params", "rows"),
    [
        ("binary", BAGS, 1200),
        ("binary", {"neg_bagging_fraction": 0.4, "bagging_freq": 1}, 1200),
        ("binary", BAGS | {"boosting": "rf"}, 1200),
        ("multiclass", GOSS, 1200),
        ("quantile", BAGS, 1200),
        ("l2", BAGS | {"boosting": "dart"}, 1200),
        ("lambdarank", BAGS, 1200),
        ("lambdarank", BAGS | {"bagging_by_query": True}, 1200),
        ("multiclass", FEW, 26_000),
        ("l1", FEW, 26_000),
        ("binary", GOSS | {"top_rate": 0.1, "other_rate": 0.3, "num_leaves": 7}, 34_000),
    ],
    ids=str,
)
def test_sampling_rows_gives_one_model_too(warm, objective, params, rows):
    frame = labelled(objective, rows)
    frame = pd.concat([frame, *[frame.head(30)] * 5])
    options = {"group": "query"} if "query" in frame else {}
    options |= {"num_boost_round": 9, "valid_sets": {"held": labelled(objective, 300, seed=3)}}
    params = {"objective": objective, **params}

    whole = warm.train(params, frame, 2, **options)
    resumed = warm.train(params, frame.sort_values("y"), 3, script=[(2, 5)], **options)

    assert_same(whole, resumed)
    if not options.get("group"):
        assert whole.evals == resumed.evals
    other_seed = warm.train(params | {"bagging_seed": 1}, frame, 2, **options)
    assert not np.array_equal(whole.predict(UNSEEN), other_seed.predict(UNSEEN))


@pytest.mark.parametrize("rows", [2000, 40_000], ids=["zeroed", "copied"])
def test_equal_rows_are_drawn_each_by_itself(warm, rows):
    x = (np.arange(rows) % 2.0)[:, None]
    params = {"bagging_fraction": 0.3, "bagging_freq": 1}

    trees = warm.train(params, (x, x[:, 0]), 2, num_boost_round=8).booster.trees_to_dataframe()

    drawn = trees["weight"][trees["split_feature"].isna()] / (rows / 2)
    assert len(drawn) == 16 and drawn.between(0.25, 0.35).all() and drawn.nunique() > 8
