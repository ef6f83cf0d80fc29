"""A model that goes on, in raymesh or in stock LightGBM, keeps what its trees mean."""

import pickle

import lightgbm
import numpy as np
import pandas as pd
import pytest
from lightgbm_helpers import labelled, stock_train, with_categories
from sklearn import metrics

from raymesh import ConfigError

RNG = np.random.default_rng(0)
NAMES = np.array(["basic: a", 'gold "b"', "silver €"])
TIERS = pd.DataFrame({"x": RNG.uniform(0, 3, 600)}).assign(y=lambda f: NAMES[f["x"].astype(int)])
CODES = pd.DataFrame({"x": RNG.normal(size=900), "code": RNG.integers(0, 8, 900)})
CODES["y"] = CODES["x"] + CODES["code"] * 5 % 8
MULTICLASS = {"objective": "multiclass"}


@pytest.mark.parametrize("objective", ["multiclass", "binary"])
def test_classes_keep_their_places_when_some_are_missing(warm, tmp_path, capfd, objective):
    rows = TIERS[TIERS["x"] < (3 if objective == "multiclass" else 2)]
    first, later = warm.train({"objective": objective}, rows), rows[rows["x"] >= 1]
    pickle.loads(pickle.dumps(first.booster)).save_model(tmp_path / "model.txt")

    result = warm.train(
        {"objective": objective}, later, init_model=tmp_path / "model.txt", num_boost_round=2
    )

    assert result.classes == first.classes
    chances = result.predict(later)
    guesses = chances.argmax(1) if objective == "multiclass" else chances.round().astype(int)
    assert np.mean(np.array(result.classes)[guesses] == later["y"]) > 0.99
    assert "raymesh_classes" not in str(capfd.readouterr())


def test_a_class_that_the_model_lacks_is_refused(solo):
    first = solo.train(MULTICLASS, TIERS, 1, num_boost_round=1)
    second = solo.train(MULTICLASS, TIERS, 1, num_boost_round=1, init_model=first.booster)
    with pytest.raises(ConfigError, match=r"holds \['standard'\], but init_model has .*basic"):
        solo.train(MULTICLASS, TIERS.replace(NAMES[0], "standard"), 1, init_model=second.booster)


def test_a_model_without_class_names_goes_on_with_a_warning(solo, caplog):
    numbered = TIERS.assign(y=TIERS["x"].astype(int))
    first = solo.train(MULTICLASS, numbered, 1).booster

    fewer = solo.train(MULTICLASS, numbered[numbered["y"] < 2], 1, init_model=first)
    assert fewer.booster.num_model_per_iteration() == 3
    assert not caplog.records

    assert solo.train(MULTICLASS, TIERS, 1, init_model=first).classes == list(NAMES)
    assert "init_model doesn't name its classes" in caplog.text


@pytest.mark.parametrize(
    ("objective", "labels"),
    [("multiclass", ["dog", "bee", "cat"]), ("multiclass", [3, 1, 2]), ("binary", ["b", "b", "a"])],
)
def test_classes_that_the_models_scores_contradict_are_refused(solo, objective, labels):
    positions = TIERS["x"].astype(int)
    y = positions if objective == "multiclass" else positions // 2
    params = {"objective": objective, "num_class": 3 if objective == "multiclass" else 1}
    first = lightgbm.train(params | {"verbosity": -1}, lightgbm.Dataset(TIERS[["x"]], y), 15)
    renamed = TIERS.assign(y=np.array(labels)[positions])
    with pytest.raises(ConfigError, match="doesn't name its classes, and they can't be"):
        solo.train({"objective": objective}, renamed, 1, init_model=first)


def test_numbers_are_not_taken_for_a_models_named_classes(solo):
    first = solo.train(MULTICLASS, TIERS, 1, num_boost_round=1)
    with pytest.raises(ConfigError, match=r"holds \[0, 1, 2\], but init_model has .*basic"):
        solo.train(MULTICLASS, TIERS.assign(y=TIERS["x"].astype(int)), 1, init_model=first)
    numbered = TIERS.assign(y=TIERS["x"].astype(int))
    first = solo.train(MULTICLASS, numbered, 1, num_boost_round=1)
    with pytest.raises(ConfigError, match=r"holds \[5\], but init_model has .*\[0, 1, 2\]"):
        solo.train(MULTICLASS, numbered.replace({"y": {2: 5}}), 1, init_model=first)


@pytest.mark.parametrize("origin", ["raymesh", "stock"])
def test_categorical_codes_stay_categorical(warm, caplog, origin):
    params, chosen = {"min_data_per_group": 10, "verbosity": -1}, {"categorical_feature": ["code"]}
    if origin == "stock":
        rows = lightgbm.Dataset(CODES[["x", "code"]], CODES["y"], **chosen)
        first = lightgbm.train(params, rows, 3)
    else:
        first = warm.train(params, CODES, num_boost_round=3, **chosen).booster

    result = warm.train(params, CODES, init_model=first)

    nodes = result.booster.trees_to_dataframe().query("split_feature == 'code' and tree_index > 2")
    assert set(nodes["decision_type"]) == {"=="}
    assert result.booster.params["categorical_feature"] == [1]
    assert "categorical_feature" not in warm.stored["params"]  # as 0.1's checkpoints have it
    assert not caplog.records

    warm.train(params, CODES, 1, init_model=first, categorical_feature=[])
    assert "categorical_feature leaves out ['code']" in caplog.text


def test_text_in_another_column_than_before_is_refused(solo):
    first = solo.train({}, CODES.astype({"code": str}), 1).booster
    moved = CODES.assign(x=CODES["x"].round().astype(str))
    with pytest.raises(ConfigError, match="'x' holds text or categories, but init_model had numb"):
        solo.train({}, moved, 1, init_model=first)


def test_an_ordered_category_of_a_stock_model_goes_on(solo):
    frame = CODES.assign(code=pd.Categorical(CODES["code"] * 10, ordered=True))
    features = frame[["x", "code"]]
    first = lightgbm.train({"verbosity": -1}, lightgbm.Dataset(features, frame["y"]), 3)

    result = solo.train({}, frame, 1, init_model=first)

    np.testing.assert_allclose(result.predict(frame, num_iteration=3), first.predict(features))


def test_positions_in_another_order_than_the_datas_must_be_the_models_own(solo, caplog):
    params = {"monotone_constraints": [1, 0]}
    first = solo.train(params, CODES, 1).booster
    solo.train(params, CODES, 1, init_model=first)
    assert not caplog.records

    solo.train(params, CODES.iloc[:, ::-1], 1, init_model=first)

    assert "positions in monotone_constraints count init_model's columns" in caplog.text
    for changed, options in [({"mc": [0, 1]}, {}), ({}, {"categorical_feature": [0]})]:
        with pytest.raises(ConfigError, match="could count the data's columns or init_model's"):
            solo.train(changed, CODES.iloc[:, ::-1], 1, init_model=first, **options)


@pytest.mark.parametrize(
    "params",
    [
        {"objective": "l2"},
        {"objective": "l2", "boost_from_average": False},
        {"objective": "poisson"},
        {"objective": "multiclass", "num_class": 3},
    ],
    ids=str,
)
def test_refit_gives_what_it_gives_for_a_stock_model(warm, params):
    x = CODES[["x"]].to_numpy()
    y = np.digitize(x[:, 0], [0, 1]) if "num_class" in params else x[:, 0] + 100
    params = {"num_leaves": 2, "verbosity": -1, "num_threads": 1, **params}
    stock = lightgbm.train(params, lightgbm.Dataset(x, y), 15)

    ours = warm.train(params, (x, y)).booster

    expected = stock.refit(x[:500], y[:500]).predict(x, raw_score=True)
    refitted = ours.refit(x[:500], y[:500]).predict(x, raw_score=True)
    np.testing.assert_allclose(refitted, expected, atol=1e-4)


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
