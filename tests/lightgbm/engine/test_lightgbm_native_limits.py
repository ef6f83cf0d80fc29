"""Where LightGBM's library would crash, overflow or go wrong, left to itself."""

import json
import os
import subprocess
import sys
from pathlib import Path

import lightgbm
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raymesh import ConfigError
from raymesh.lightgbm._engine import limits
from raymesh.lightgbm._engine.limits import check_row_count, check_score_count

RNG = np.random.default_rng(1)
X = RNG.normal(size=(4000, 6))
X[RNG.random(4000) < 0.3, 4] = 0
X[RNG.random(4000) < 0.1, 5] = np.nan
Z = X[:, 0] - X[:, 1] + np.sin(3 * X[:, 0]) + X[:, 2] * X[:, 3] + (X[:, 4] == 0)
Z += 0.3 * RNG.normal(size=4000)


def stock(params, x, y, rounds=15, **options):
    params = {"verbosity": -1, "num_threads": 1, **params}
    return lightgbm.train(params, lightgbm.Dataset(x, y, **options), rounds)


@pytest.mark.parametrize("members", [2, 3])
def test_forced_bins_stay_with_their_columns(warm, tmp_path, members):
    """On the later ranks, a forced column's place in the run is a categorical column's number."""
    x = np.column_stack([np.arange(4000) % 3, X[:, :5]])
    forced = [{"feature": at, "bin_upper_bound": [0.1 * at, 0.77]} for at in (0, 1, 3, 4)]
    for name in ("bins.json", "with space.json"):
        (tmp_path / name).write_text(json.dumps(forced))
    params = {"max_bin": 6, "forcedbins_filename": tmp_path / "with space.json"}

    result = warm.train(params, (x, Z), members, categorical_feature=[0])

    params["forcedbins_filename"] = tmp_path / "bins.json"
    expected = stock(params, x, Z, categorical_feature=[0])
    np.testing.assert_allclose(result.predict(x), expected.predict(x), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("forcedbins_filename", None, "isn't on the driver's node or on rank 0's"),
        ("forcedbins_filename", "[{", "can't read forcedbins_filename .* as JSON"),
        ("forcedbins_filename", '[{"feature": 0}]', "must hold a list of objects"),
        ("forcedbins_filename", '[{"feature": -1, "bin_upper_bound": [1]}]', "from 0 to 1"),
        ("forcedsplits_filename", '[{"feature": 0}]', "must hold an object"),
        ("forcedsplits_filename", '{"feature": "a", "threshold": 1}', "names the feature 'a'"),
        ("forcedsplits_filename", '{"feature": 1, "threshold": 1}', "'Column_1', which varies"),
    ],
)
def test_a_bad_forced_file_is_refused(solo, tmp_path, name, content, message):
    if content is not None:
        (tmp_path / "forced.json").write_text(content)
    with pytest.raises(ConfigError, match=message):
        solo.train({name: tmp_path / "forced.json"}, (X[:, :2] * [1, 0], Z), 1)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"interaction_constraints": [0, 1]}, "takes lists of positions from 0 to 5"),
        ({"interaction_constraints": [[0, 6]]}, "takes lists of positions from 0 to 5"),
        ({"interaction_constraints": [["a"], [-1]]}, "takes lists of positions from 0 to 5"),
        ({"monotone_constraints": [1]}, "monotone_constraints needs 6 values"),
    ],
)
def test_positions_that_no_feature_has_are_refused(solo, params, message):
    with pytest.raises(ConfigError, match=message):
        solo.train(params, (X, Z), 1)


@pytest.mark.parametrize(
    "params",
    [
        {"interaction_constraints": [{0, 1}, range(2, 6)]},
        {"cegb_penalty_feature_coupled": [0, 500, 100, 100, 300, 1e6]},
    ],
    ids=lambda params: next(iter(params)),
)
def test_training_on_one_of_the_members_survives_a_resize(warm, params):
    result = warm.train(params, (X, Z), 3, script=[(2, 8)])

    if "interaction_constraints" in params:
        params = {"interaction_constraints": [[0, 1], [2, 3, 4, 5]]}
    np.testing.assert_allclose(result.predict(X), stock(params, X, Z).predict(X), atol=1e-5)


@pytest.mark.parametrize("code", [-2, np.nan])
def test_a_categorical_column_without_a_category(warm, code):
    x = np.column_stack([np.full(4000, code), X[:, :2], np.full(4000, code)])
    x[0, 3] = 1  # which the sample misses
    params = {"bin_construct_sample_cnt": 50, "feature_pre_filter": False}

    result = warm.train(params, (x, Z), categorical_feature=[0, 3])

    assert result.booster.feature_importance()[[0, 3]].tolist() == [0, 0]
    assert np.var(result.predict(x) - Z) < 0.6 * np.var(Z)


@pytest.mark.parametrize("most", [488, 489, 5000])
def test_long_categorical_splits_arrive_whole(warm, caplog, most):
    x, params = np.column_stack([np.arange(4000) % 9, X]), {"max_cat_threshold": most}

    result = warm.train(params, (x, Z + x[:, 0] % 2), categorical_feature=[0])

    expected = stock(params, x, Z + x[:, 0] % 2, categorical_feature=[0])
    np.testing.assert_allclose(result.predict(x), expected.predict(x), atol=1e-5)
    assert ("max_cat_threshold counts as 488" in caplog.text) == (most > 488)


def test_a_monotone_method_without_constraints_changes_nothing(solo):
    x, options = np.column_stack([np.arange(4000) % 9, X]), {"categorical_feature": [0]}
    result = solo.train({"mc_method": "advanced"}, (x, x[:, 0] % 2 + Z), 1, **options)
    expected = stock({}, x, x[:, 0] % 2 + Z, **options)
    np.testing.assert_allclose(result.predict(x), expected.predict(x), atol=1e-5)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "params",
    [{"bin_construct_sample_cnt": 1}, {"bagging_fraction": 0.3, "bagging_freq": 1}],
    ids=["bins", "bag"],
)
def test_a_sample_may_come_out_empty(warm, params, seed):
    x = np.column_stack([np.arange(6), X[:6, 0]])
    params = {"seed": seed, "min_data_in_bin": 1, "feature_pre_filter": False, **params}

    result = warm.train(params, (x, Z[:6]), categorical_feature=[0])

    np.testing.assert_allclose(result.predict(x), Z[:6].mean(), rtol=1e-6)


@pytest.mark.parametrize("rows", [0, 20])
def test_gamma_has_one_processes_loss(warm, rows):
    """A row with a label near 0 must not get a leaf of its own, nor a leaf a count of 0."""
    params, y = {"objective": "gamma", "num_leaves": 15}, np.exp(Z / 2)

    def loss(model):
        means = model.predict(X[3000:])
        return np.mean(y[3000:] / means + np.log(means))

    result = warm.train(params | {"min_data": rows}, (X[:3000], y[:3000]), num_boost_round=10)

    assert loss(result) == pytest.approx(loss(stock(params, X[:3000], y[:3000], 10)), rel=0.01)


def test_too_many_rows_are_refused_before_any_is_read(solo, tmp_path):
    zeros = np.zeros(2**23, np.int8)
    pq.write_table(pa.table({"x": zeros, "y": zeros}), tmp_path / "part.parquet")
    arrays = np.broadcast_to(np.float32(0), (2**31, 1)), np.broadcast_to(np.float32(0), 2**31)
    for data in ([tmp_path / "part.parquet"] * 256, arrays):
        with pytest.raises(ConfigError, match=r"data has 2,147,483,648 rows, but LightGBM counts"):
            solo.train({}, data)
        with pytest.raises(ConfigError, match=r"valid_sets\['v'\] has 2,147,483,648 rows"):
            solo.train({}, (X, Z), valid_sets={"v": data})
    check_row_count(2**31 - 1, "data")
    check_score_count(2**30 - 1, 2, "data", "")


@pytest.mark.parametrize(
    ("rows", "held", "message"),
    [
        (101, 10, "the data has 101 rows"),
        (40, 10, "40 rows of the data with 3 classes .* use more members"),
        (30, 40, r"40 rows of valid_sets\['v'\] with 3 classes .* fewer rows"),
    ],
)
def test_a_loaders_rows_and_all_classes_scores_are_counted(solo, monkeypatch, rows, held, message):
    def loader(count):
        return lambda: (np.eye(count, 2), np.arange(count) % 3)

    monkeypatch.setattr(limits, "_MAX_COUNT", 100)
    options = {"valid_sets": {"v": loader(held)}, "label": None}
    with pytest.raises(ConfigError, match=message):
        solo.train({"objective": "multiclass"}, loader(rows), 1, **options)


def test_the_library_is_found_where_lightgbm_looks_for_it(tmp_path):
    """conda-forge keeps it outside the package, and patches `libpath.py` to match."""
    package, library = tmp_path / "lightgbm", Path(lightgbm.libpath._LIB._name)
    package.mkdir()
    (package / "__init__.py").write_text("raise ImportError('members must not import it')")
    (package / "libpath.py").write_text(f"import ctypes\n_LIB = ctypes.CDLL({str(library)!r})")
    program = "from raymesh.lightgbm._engine.c_api import aliases; print(aliases()['num_class'])"

    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)

    assert printed == "['num_classes']\n"
