"""Every kind of input gives the model that one DataFrame gives, or says what is wrong."""

import os
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from lightgbm_helpers import labelled, loaders, split

from raymesh import ConfigError, MemberError

BINARY = {"objective": "binary", "min_data_in_leaf": 5}
FRAME = labelled("binary", 600).assign(y=lambda frame: frame["y"].map({0: "stay", 1: "churn"}))
FEATURES = list(FRAME.columns[:-1])


def write(folder, parts, **options):
    folder.mkdir(parents=True, exist_ok=True)
    for number, part in enumerate(parts):
        part.to_parquet(folder / f"part-{number}.parquet", **options)
    return folder


def spark_output(folder):
    write(folder, split(FRAME.sort_values("y"), 5, 5, 200), row_group_size=70)
    write(folder / "_temporary", [FRAME])
    (folder / "_SUCCESS").touch()
    (folder / ".part-0.parquet.crc").write_text("checksum")
    return folder


def hive(folder):
    table = pa.Table.from_pandas(FRAME)
    pq.write_to_dataset(table, folder, partition_cols=["y", "city", "rare"])
    return folder


def reordered(folder):
    first, second = split(FRAME, 200)
    return write(folder, [first, second.iloc[:, ::-1]])


def own_categories(_):
    parts = split(FRAME.sort_values("city"), 100, 590)
    return [part.astype({"city": "category", "y": "category"}) for part in parts]


def ray_dataset(_):
    import ray.data

    first, second = split(FRAME, 100)
    return [ray.data.from_arrow(pa.table(first)), ray.data.from_pandas(split(second, 10))]


INPUTS = {
    "arrow": lambda _: pa.concat_tables(map(pa.table, split(FRAME, 100))),
    "file": lambda folder: write(folder, [FRAME]) / "part-0.parquet",
    "directory": spark_output,
    "glob": lambda folder: f"{spark_output(folder / 'day' / '1').parents[1]}/**/part-*.parquet",
    "uri": lambda folder: spark_output(folder).as_uri(),
    "brackets in the path": lambda folder: spark_output(folder / "run [1]"),
    "hive": hive,
    "hive by glob": lambda folder: f"{hive(folder)}/y=*",
    "columns in another order": reordered,
    "categories of their own": own_categories,
    "nullable types": lambda _: FRAME.convert_dtypes().astype({"rare": "boolean"}),
    "arrow types": lambda _: FRAME.convert_dtypes(dtype_backend="pyarrow"),
    "objects": lambda _: FRAME.astype(object),
    "x and y": lambda _: (FRAME[FEATURES], FRAME["y"].to_numpy()),
    "one loader": lambda _: [lambda: FRAME],
    "ray dataset": ray_dataset,
    "a mixed list": lambda folder: [
        FRAME.head(0),
        pa.table(FRAME.iloc[:100]),
        write(folder, [FRAME.iloc[100:300]]),
        lambda: (FRAME[FEATURES].iloc[300:], FRAME["y"].iloc[300:]),
        lambda: pd.DataFrame(),
    ],
}


@pytest.fixture(scope="module")
def expected(warm):
    return warm.train(BINARY, FRAME, 2, num_boost_round=5)


@pytest.mark.parametrize("form", INPUTS)
def test_every_form_gives_the_same_model(warm, expected, tmp_path, form):
    options = {"features": FEATURES} if "hive" in form else {}
    data = INPUTS[form](tmp_path)

    result = warm.train(BINARY, data, 3, num_boost_round=5, valid_sets={"same": data}, **options)

    assert (result.num_rows, result.classes) == (600, ["churn", "stay"])
    assert result.booster.feature_name() == FEATURES
    np.testing.assert_array_equal(result.predict(FRAME), expected.predict(FRAME))
    chance = np.where(FRAME["y"] == "stay", result.predict(FRAME), 1 - result.predict(FRAME))
    assert result.evals["same"]["binary_logloss"][-1] == pytest.approx(-np.log(chance).mean())


def test_loaders_run_in_the_members_once_each(warm, tmp_path):
    def load(number, part):
        (tmp_path / f"{number}-{os.getpid()}").open("x").close()
        return part

    parts = enumerate(split(FRAME, 200, 400))
    warm.train(BINARY, [lambda part=part: load(*part) for part in parts], 3)

    numbers, pids = zip(*(path.name.split("-") for path in tmp_path.iterdir()), strict=True)
    assert sorted(numbers) == ["0", "1", "2"]
    assert len(set(pids) - {str(os.getpid())}) == 3


def test_types_that_differ_between_files_but_agree(warm, tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"n": rng.integers(0, 9, 400), "word": rng.choice(["a", "b"], 400)})
    frame = frame.assign(flag=frame["n"] > 4, y=frame["n"] + (frame["word"] == "a"))
    frame.loc[:99, "word"] = None
    first, second, third = split(frame, 100, 200)
    first = first.assign(word=np.nan, n=first["n"].astype(np.float32))
    second = second.assign(n=second["n"].map(Decimal), word=second["word"].map(str.encode))
    third = third.astype({"n": "uint8", "flag": "Int64", "word": "category"})

    result = warm.train({}, write(tmp_path, [first, second, third]), 2)

    np.testing.assert_array_equal(result.predict(frame), warm.train({}, frame).predict(frame))


def test_categories_of_numbers_predict_alike_in_stock_lightgbm(warm):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "zip": pd.Categorical(rng.choice([10115, 80331, 2**40], 900)),
            "flag": pd.Categorical(rng.random(900) < 0.5),
            "code": rng.integers(0, 5, 900),
        }
    )
    y = (frame["zip"] == 80331) * 4.0 + (frame["code"] % 2) + 2 * frame["flag"].astype(bool)
    first, second = split(frame.assign(y=y), 300)
    parts = [first, second.astype({"zip": float})]

    result = warm.train({"learning_rate": 0.5}, parts, 2, categorical_feature=["code"])

    assert result.booster.pandas_categorical == [[10115, 80331, 2**40], [False, True]]
    assert "[categorical_feature: 0,1,2]" in result.booster.model_to_string()
    np.testing.assert_allclose(result.booster.predict(frame), y, atol=0.01)
    np.testing.assert_array_equal(result.predict(frame.astype(int)), result.booster.predict(frame))


def test_categories_of_numbers_stay_categories_in_parquet(warm, tmp_path):
    frame = FRAME.assign(city=pd.Categorical(10 * FRAME["city"].factorize()[0]))
    expected = warm.train(BINARY, frame, 2).predict(frame)
    result = warm.train(BINARY, write(tmp_path, split(frame, 200)), 2)
    for table in (frame, tmp_path, pd.read_parquet(tmp_path)):
        np.testing.assert_array_equal(result.predict(table), expected)


def test_names_that_lightgbm_refuses(warm):
    names = ['price [€], "net"', "a b", "a_b", "a:b", "", 7, "line\nbreak"]
    frame = FRAME.set_axis([*names, "y"], axis=1)

    result = warm.train(BINARY, frame, 2)

    assert len(set(result.booster.feature_name())) == 7
    assert result.booster.feature_name()[2] == "a_b"
    expected = warm.train(BINARY, FRAME, 2).predict(FRAME)
    np.testing.assert_array_equal(result.predict(frame.iloc[:, ::-1]), expected)


def test_predict_takes_tables_as_they_come(warm, tmp_path):
    result = warm.train(BINARY, FRAME, 2)
    expected = result.predict(FRAME)

    np.testing.assert_array_equal(result.predict(pa.table(FRAME)), expected)
    np.testing.assert_array_equal(result.predict(write(tmp_path, split(FRAME, 9))), expected)
    np.testing.assert_array_equal(result.predict(FRAME.assign(at=pd.Timestamp(0))), expected)
    cities = (FRAME["city"].mask(FRAME["a"] > 0, city) for city in ("Atlantis", None))
    unknown, null = (result.predict(FRAME.assign(city=city)) for city in cities)
    np.testing.assert_array_equal(unknown, null)
    assert result.predict(FRAME.head(0)).shape == (0,)
    with pytest.raises(ConfigError, match="the table has no column 'b'"):
        result.predict(FRAME.drop(columns="b"))
    with pytest.raises(ConfigError, match="column 'a' of the table holds text"):
        result.predict(FRAME.assign(a="1.5"))


def test_arrays_take_their_other_columns_from_y(warm):
    frame = labelled("lambdarank").drop(columns="city").assign(w=lambda f: 1 + f.index % 3)
    names = list("abcde")
    options = {"features": names, "label": "y", "weight": "w", "group": "query"}
    y = {"y": frame["y"].tolist(), "w": frame["w"], "query": frame["query"].to_numpy()}

    result = warm.train({"objective": "lambdarank"}, (frame[names].to_numpy(), y), 2, **options)

    expected = warm.train({"objective": "lambdarank"}, frame, 2, **options)
    np.testing.assert_array_equal(result.predict(frame), expected.predict(frame))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda part: part.drop(columns="c"), r"part-1\.parquet has no column 'c'"),
        (lambda part: part.assign(extra=1), r"part-0\.parquet has no column 'extra'"),
        (lambda part: part.drop(columns="y"), r"part-1\.parquet has no column 'y' for the label"),
        (lambda part: part.assign(c="x"), r"'c' holds text in .*part-1.* numbers in .*part-0"),
        (lambda part: part.assign(y=1), r"'y' holds text in .*part-0.* numbers in .*part-1"),
        (lambda part: part.assign(y=None), r"label column 'y' of .*part-1\.parquet holds a null"),
        (lambda part: part.assign(y=part["y"].shift()), r"'y' of .*part-1\.parquet holds a null"),
        (lambda part: part.assign(y="maybe"), r"label 'y' has 3 classes"),
        (lambda part: part.assign(c=pd.Timestamp(0)), r"'c' holds times in .*part-1\.parquet"),
    ],
)
def test_a_bad_file_is_named_with_its_column(solo, tmp_path, spoil, message):
    first, second = split(FRAME, 300)
    with pytest.raises(ConfigError, match=message):
        solo.train(BINARY, write(tmp_path, [first, spoil(second)]), 1)


X, Y = np.arange(40.0).reshape(20, 2), np.arange(20)


@pytest.mark.parametrize(
    ("params", "data", "options", "message"),
    [
        ({}, [], {}, "the data has no rows"),
        ({}, "/no/such/*.parquet", {}, "no Parquet, .csv or .tsv file at /no/such"),
        ({}, __file__, {}, "can't read .*tables.py as Parquet"),
        ({}, 7, {}, "data is a int; pass a DataFrame"),
        ({}, FRAME, {"label": None}, "has no label: name its column"),
        ({}, FRAME, {}, "holds text, which needs the objective binary or multiclass"),
        ({}, pd.concat([FRAME, FRAME["a"]], axis=1), {}, "2 columns named 'a'"),
        ({}, (X, Y[:5]), {}, r"differ in their rows: \[5, 20\]"),
        ({}, (X[:, 0], Y), {}, "must have two dimensions"),
        ({}, [(X, Y), (X[:, :1], Y)], {"label": None}, r"data\[1\] has 1 features, not 2"),
        ({}, (X, Y * np.nan), {}, "holds a null"),
        ({}, (X, Y + np.inf), {}, "the label must be finite"),
        ({}, (X, {"y": Y, "w": -Y}), {"label": "y", "weight": "w"}, "can't be negative"),
        ({}, (X, {"y": Y, "w": 0 * Y}), {"label": "y", "weight": "w"}, "every weight is zero"),
        ({}, (X / 3, Y), {"categorical_feature": [1]}, "'Column_1' of data holds 0.33"),
        ({}, (X, Y), {"categorical_feature": ["z"]}, "names 'z', which isn't a feature"),
        ({}, (X, Y), {"valid_sets": {"v": []}}, r"valid_sets\['v'\] has no rows"),
        ({}, (X, Y), {"valid_sets": {"v": (X, Y)}, "feval": lambda *_: 1}, "feval must return"),
        ({"objective": "binary"}, (X, Y % 3), {}, "holds 2: .* must be 0 or 1"),
        ({"objective": "softmax", "num_class": 5}, (X, Y), {}, "holds 5: .* from 0 to 4"),
        ({"objective": "poisson"}, (X, Y - 1), {}, "holds -1: .* 0 or more"),
        ({"objective": "tweedie"}, (X, 0 * Y), {}, "every label is zero"),
        ({"num_leaves": 1}, (X, Y), {}, "LightGBM refuses the parameters: .*num_leaves"),
        ({"mc": [1, 0], "cat_feature": "0"}, (X, Y), {}, "'Column_0' can't be monotone"),
        (BINARY, FRAME, {"valid_sets": {"v": FRAME.assign(y="?")}}, r"'\?', which isn't a class"),
    ],
)
def test_bad_data_is_refused(solo, params, data, options, message):
    with pytest.raises(ConfigError, match=message):
        solo.train(params, data, 1, **options)


def test_a_loaders_own_error_keeps_its_traceback(warm):
    with pytest.raises(MemberError, match="ZeroDivisionError"):
        warm.train(BINARY, [*loaders([FRAME]), lambda: 1 / 0], 1)


def test_arrays_need_neither_pandas_nor_pyarrow_nor_the_python_package():
    program = """
import sys
sys.modules["pandas"] = sys.modules["pyarrow"] = None
import numpy, raymesh, scipy.sparse
from raymesh.lightgbm._data.blocks import ColumnRoles
from raymesh.lightgbm._engine.params import read_params
from raymesh.lightgbm._data.reading import read_whole

read_params({"eta": 1}, 1, 1)
parts = [(numpy.eye(3), ["a", "b", "a"]), (scipy.sparse.eye(3), numpy.arange(3))]
assert [len(block) for block in read_whole(parts, ColumnRoles(), "data")] == [3, 3]
assert not {"lightgbm", "sklearn", "torch"} & set(sys.modules)
next(read_whole("x.parquet", ColumnRoles(), "data"))
"""
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ran.stderr.endswith("reading files needs pyarrow: pip install 'raymesh[tables]'\n")
