"""A category means the same to the model in every form, or the form is refused."""

import copy
import pickle
from decimal import Decimal

import lightgbm
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from lightgbm_helpers import STORED, SoloMesh, split
from scipy import sparse

from raymesh import ConfigError
from raymesh.lightgbm import load

QUICK = {"learning_rate": 1}
AGE = np.linspace(18, 80, 600)
EDGES = np.array([17, 30, 45, 60, 80])


def trained_on(categories, dtype="category"):
    """A model whose prediction is a category's position."""
    column = pd.Series(categories * 200, dtype=object).astype(dtype)
    frame = pd.DataFrame({"c": column, "n": 1, "y": [*range(len(categories))] * 200})
    return SoloMesh().train(QUICK, frame, 1), frame


def predicted(result, column):
    return result.predict({"c": column, "n": np.ones(len(column))}).round(3).tolist()


def cut(values=AGE, edges=EDGES, **options):
    return pd.DataFrame({"band": pd.cut(values, edges, **options)})


@pytest.mark.parametrize(
    "frame",
    [
        cut(),
        cut(edges=[-np.inf, 30.5, 60, np.inf], right=False),
        cut(pd.to_datetime(AGE * 1e16), pd.to_datetime(EDGES * 1e16).ceil("D")),
        cut(pd.date_range("2020", periods=600, tz="Europe/Oslo"), 3),
        cut(pd.to_timedelta(AGE.astype(int), "h"), pd.to_timedelta(EDGES, "h")),
    ],
    ids=["whole", "open-ended", "dates", "zoned", "durations"],
)
def test_the_booster_reads_intervals_however_the_result_was_kept(solo, tmp_path, frame):
    frame = frame.assign(word=pd.Categorical(["(1, 2]", "b"] * 300))
    result = solo.train(QUICK, (frame, AGE), 1)
    expected = frame.assign(age=AGE).groupby("band", observed=True)["age"].transform("mean")
    result.save(tmp_path / "model")
    twice = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(result))))
    longer = solo.train(QUICK, (frame, AGE), 1, init_model=twice)
    pickled = pickle.dumps(result.booster)
    boosters = [each.booster for each in (twice, copy.deepcopy(result), load(tmp_path / "model"))]
    for booster in (result.booster, longer.booster, pickle.loads(pickled), *boosters):
        np.testing.assert_allclose(booster.predict(frame), expected, atol=0.2)
    assert b"raymesh.lightgbm" not in pickled


def test_lightgbms_own_file_refuses_intervals_and_still_goes_on(solo):
    path = STORED / "lightgbm-intervals-1.txt"
    with pytest.raises(TypeError, match=r"can't hold the intervals of pd\.cut"):
        lightgbm.Booster(model_file=path).predict(cut())
    result = solo.train({}, (cut(edges=EDGES * 1.0), AGE), 1, init_model=path)
    first = result.booster.predict(cut([20, 40, 50, 70]), num_iteration=1)
    np.testing.assert_allclose(first, [25.94, 38.2, 52.24, 68.98], atol=0.01)


def test_equal_intervals_match_and_other_edges_are_refused(solo):
    halves = [(cut()[::2], AGE[::2]), (cut(edges=EDGES * 1.0)[1::2], AGE[1::2])]
    result = solo.train(QUICK, halves, 1)
    expected = solo.train(QUICK, (cut(), AGE), 1).predict(cut())
    for frame in (cut(), cut(edges=EDGES * 1.0), cut(edges=EDGES * 1.0).astype(str)):
        np.testing.assert_allclose(result.predict(frame), expected)
    beyond = result.predict(cut([20, 90, np.nan], [*EDGES, 99]))
    assert beyond[0] == pytest.approx(expected[0]) and beyond[1] == beyond[2]
    for other in (cut(edges=[17, 30, 50, 80]), cut(right=False), cut(edges=4).astype(str)):
        with pytest.raises(ConfigError, match="Cut it with the edges that training had"):
            result.predict(other)
        with pytest.raises(ConfigError, match="Cut it with the edges that training had"):
            solo.train({}, (cut(), AGE), 1, valid_sets={"v": (other, AGE)})


@pytest.mark.parametrize("categories", [[10, 20, 30], [0, 1, 2], [-2.5, 7, 2**40]])
def test_an_array_holds_a_numbered_category_itself(categories):
    result, frame = trained_on(categories)
    rows = frame[["c", "n"]][:3].to_numpy(float)
    np.testing.assert_allclose(result.predict(rows), [0, 1, 2], atol=1e-6)


@pytest.mark.parametrize(
    ("categories", "rows"),
    [
        ([1, 2, 3], np.array([[1, 1], [2, 1]])),
        (["1", "2", "3"], np.array([["1", 1]], object)),
        ([10, 20, 30], sparse.csr_matrix([[10, 1]])),
        (["a", "b", "c"], np.array([[30, 1]])),
        ([10, 20, 30], np.array([[0, 1], [1, 1]])),
    ],
)
def test_an_array_that_could_be_misread_is_refused(solo, categories, rows):
    result, frame = trained_on(categories)
    with pytest.raises(ConfigError, match=r"an array doesn't say|knows none"):
        result.predict(rows)
    with pytest.raises(ConfigError, match=r"the array data\[1\] can't"):
        solo.train({}, [frame, (rows, np.zeros(rows.shape[0]))], 1)


@pytest.mark.parametrize(("first", "dtype"), [(2**60, "int64"), (2**63, "uint64")])
def test_long_ids_keep_their_last_digits(solo, tmp_path, first, dtype):
    ids = [first + 1, first + 2, first + 3]
    result, frame = trained_on(ids)
    null = predicted(result, [None])
    for column in (
        pd.array([*ids, None], dtype.replace("i", "I").replace("u", "U")),
        pa.array([*ids, None], dtype),
        pa.array([*map(Decimal, ids), None], pa.decimal128(38)),
        np.array([*ids, None], object),
        np.array([*ids, first], dtype),
    ):
        assert predicted(result, column) == [0, 1, 2, *null]
    frame.to_csv(tmp_path / "a.csv")
    frame.to_parquet(tmp_path / "a.parquet")
    mixed = solo.train(QUICK, [frame[:1], frame[1:].astype({"c": dtype})], 1)
    for path in tmp_path.iterdir():
        np.testing.assert_allclose(mixed.predict(path), frame["y"], atol=1e-6)
    for rounded in (frame.astype({"c": float}), frame[["c", "n"]].to_numpy(float)):
        with pytest.raises(ConfigError, match="lost their last digits"):
            result.predict(rounded)
    with pytest.raises(ConfigError, match="a float rounds query ids this large"):
        solo.train({"objective": "lambdarank"}, frame.astype({"c": float}), 1, group="c")


def test_other_spellings_of_known_text_match(tmp_path):
    result, _ = trained_on(["São Paulo", "NA", "x", "x "], str)
    spelled = ["Sa\N{COMBINING TILDE}o\N{NO-BREAK SPACE}Paulo", " NA", "x", "x "]
    assert predicted(result, spelled) == [0, 1, 2, 3]
    (tmp_path / "a.csv").write_text('n, c\n1, "São Paulo"\n1,NA\n1,x\n1,x \n', "utf-8")
    (tmp_path / "b.csv").write_text("n,c\n1,NA\n")
    np.testing.assert_allclose(result.predict(tmp_path), [0, 1, 2, 3, 1], atol=1e-6)


def test_a_column_in_which_nothing_is_known_is_refused(solo):
    result, frame = trained_on(["Oslo", "Lima", "Pune"], str)
    for city in (frame["c"].str.upper(), "Atlantis"):
        with pytest.raises(ConfigError, match=r"knows none .* column 'c' of the table.*'Lima'"):
            result.predict(frame.assign(c=city))
        with pytest.raises(ConfigError, match=r"knows none .* of valid_sets\['v'\]"):
            solo.train({}, frame, 1, valid_sets={"v": frame.assign(c=city)})
    null = predicted(result, [None])
    assert predicted(result, ["Atlantis"]) == null
    assert predicted(result, ["NA", " ", None]) == 3 * null
    parts = result.predict([frame.assign(c="Atlantis"), frame]).round(3)
    assert parts.tolist() == 600 * null + frame["y"].tolist()


def test_members_agree_on_what_is_known(warm):
    _, frame = trained_on(["Oslo", "Lima", "Pune"], str)
    held = [frame.assign(c="Atlantis"), frame[:1]]
    assert len(warm.train({}, split(frame, 9), 2, valid_sets={"v": held}).evals["v"]["l2"]) == 15
