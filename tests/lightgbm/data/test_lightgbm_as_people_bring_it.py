"""Text files, other libraries' frames, stray files and labels of any numbers."""

import csv
import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from lightgbm_helpers import SoloMesh, labelled

from raymesh import ConfigError
from raymesh.lightgbm._data import parquet
from raymesh.lightgbm._data.blocks import ColumnRoles

FRAME = labelled("binary", 400).round(3)
BINARY = {"objective": "binary"}
TEXT = FRAME.to_csv(index=False)


@pytest.fixture(scope="module")
def expected():
    return SoloMesh().train(BINARY, FRAME, 1).predict(FRAME)


def written(folder, name, text, encoding="utf-8"):
    (folder / name).write_text(text, encoding, newline="")
    return folder / name


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("clean.csv", TEXT),
        ("tabs.TSV", FRAME.to_csv(index=False, sep="\t")),
        ("index.csv", FRAME.to_csv()),
        ("export.csv", "\ufeff" + TEXT.replace("\n", "\r\n,,,,,,,\r\n\r\n \r\n")),
        ("trailing.csv", TEXT.replace("\n", ",,\n")),
        ("padded.csv", TEXT.replace(",", ", ")),
        ("quoted.csv", FRAME.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC).replace(",", ", ")),
        ("mixed.csv", TEXT.replace(",city 1,", ", city\N{NO-BREAK SPACE}1\0,", 9)),
        ("semicolons.csv", FRAME.to_csv(index=False, sep=";")),
        ("german.csv", FRAME.to_csv(index=False, sep=";", decimal=",")),
        ("commas.csv", FRAME.to_csv(index=False, decimal=",")),
        ("tabs.csv", FRAME.to_csv(index=False, sep="\t")),
        ("unknown.csv", FRAME.fillna({"city": ""}).to_csv(index=False, na_rep="?")),
        ("title.csv", "Sales in May\n\n" + TEXT),
        ("details.csv", "sep=,\nTarget,y,,,,,,\n" + TEXT),
        ("comment.csv", "# columns: " + TEXT.partition("\n")[0] + "\n" + TEXT),
        (
            "sqlcmd.csv",
            TEXT.replace("\n", "\n-,-,-,-,-,----,----,-\n", 1) + "\n(400 rows affected)",
        ),
        ("names.csv", FRAME.rename(index=str).to_csv(quoting=csv.QUOTE_NONNUMERIC)[3:]),
        ("open.csv", TEXT.replace("\n", ",\n").replace(",\n", "\n", 1)),
        ("mac.csv", TEXT.replace("\n", "\r")),
        ("from_r.csv", FRAME.to_csv(index=False, na_rep="NA")),
    ],
    ids=lambda each: each[:12].partition(".")[0] if each.count(".") == 1 else "",
)
def test_a_text_file_gives_the_frames_model(solo, tmp_path, expected, name, text):
    path = written(tmp_path, name, text)
    for data in (path, tmp_path):
        np.testing.assert_array_equal(solo.train(BINARY, data, 1).predict(path), expected)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_named(solo, tmp_path, encoding):
    with pytest.raises(ConfigError, match="isn't UTF-8"):
        solo.train(BINARY, written(tmp_path, "a.csv", TEXT.replace("city ", "cité "), encoding), 1)


def test_a_column_keeps_the_type_that_it_had_in_training(solo, tmp_path):
    frame = FRAME.assign(zip=np.where(FRAME["y"], "01", "x"))[["a", "zip", "y"]]
    result, ones = solo.train(BINARY, frame, 1), frame[frame["zip"] == "01"]
    ones.to_parquet(tmp_path / "hive", partition_cols=["zip"])
    ones.to_csv(tmp_path / "ones.csv")
    for path in (tmp_path / "hive", tmp_path / "ones.csv"):
        np.testing.assert_array_equal(result.predict(path), result.predict(ones))
        held = solo.train(BINARY | {"metric": "binary_error"}, frame, 1, valid_sets={"v": path})
        assert held.evals["v"]["binary_error"][-1] == 0


class Stream:
    """As polars offers its frames and series."""

    def __init__(self, data):
        self.__arrow_c_stream__ = data.__arrow_c_stream__


def test_anything_with_an_arrow_stream(solo, expected):
    table = pa.Table.from_pandas(FRAME)
    table = table.set_column(5, "city", pa.array(table["city"].to_pylist(), pa.string_view()))
    for data in (
        Stream(table),
        table.to_reader(99),
        (Stream(table.drop(["y"])), Stream(table["y"])),
    ):
        np.testing.assert_array_equal(solo.train(BINARY, data, 1).predict(Stream(table)), expected)


def test_intervals_are_categories(solo):
    frame = pd.DataFrame({"band": pd.cut(FRAME["a"], 4), "y": FRAME["y"]})
    named = frame.assign(band=frame["band"].cat.rename_categories(str))
    ours, theirs = (solo.train(BINARY, each, 1).predict(each) for each in (frame, named))
    assert np.array_equal(ours, theirs) and len(set(ours)) > 2
    assert np.array_equal(solo.train(BINARY, frame, 1).predict(pa.table(frame)), ours)


def test_a_table_with_none_of_the_features_is_refused(solo, tmp_path):
    result, other = solo.train(BINARY, FRAME, 1), FRAME.add_prefix("other ")
    other.to_parquet(tmp_path / "a.parquet")
    other.to_csv(tmp_path / "a.csv")
    for table in (other, pa.table(other), tmp_path / "a.parquet", tmp_path / "a.csv"):
        with pytest.raises(ConfigError, match="has no column 'a'"):
            result.predict(table)


def test_notes_in_a_folder_are_skipped_but_no_table_is(solo, tmp_path, expected):
    FRAME[:100].to_parquet(tmp_path / "000000_0")
    FRAME[100:].to_parquet(tmp_path / "part.parquet")
    written(tmp_path, "README.md", "About")
    np.testing.assert_array_equal(solo.train(BINARY, tmp_path, 1).predict(FRAME), expected)
    for name, message in {"cut.parquet": "can't read", "more.csv": "both Parquet and text"}.items():
        stray = written(tmp_path, name, TEXT)
        with pytest.raises(ConfigError, match=message):
            solo.train(BINARY, tmp_path, 1)
        stray.unlink()


def test_labels_that_do_not_start_at_0_are_classes(solo, expected):
    shifted = FRAME.assign(y=FRAME["y"] + 1)
    result = solo.train(BINARY, shifted, 1, valid_sets={"ones": shifted[shifted["y"] == 1]})
    assert result.classes == [1, 2] and np.array_equal(result.predict(FRAME), expected)
    longer = solo.train(BINARY, shifted[shifted["y"] == 1], 1, init_model=result)
    assert longer.classes == [1, 2] and longer.predict(FRAME).mean() < expected.mean()
    three = labelled("multiclass").assign(y=lambda frame: frame["y"] + 1)
    assert solo.train({"objective": "multiclass", "num_class": 3}, three, 1).classes == [1, 2, 3]


@pytest.mark.parametrize("labels", [[1, 2, 3], [200, 404, 500], [0, 1, 3], [-5, 0, 2**60 + 1]])
def test_there_is_a_class_for_each_label_and_no_more(solo, labels):
    three, params = labelled("multiclass", 300), {"objective": "multiclass"}
    result = solo.train(params, three.assign(y=np.array(labels)[three["y"]]), 1)
    assert result.classes == labels
    np.testing.assert_array_equal(
        result.predict(three), solo.train(params, three, 1).predict(three)
    )


def test_num_class_or_init_model_makes_labels_positions(solo):
    three = labelled("multiclass", 300).assign(y=lambda frame: frame["y"] + 1)
    first = solo.train({"objective": "multiclass", "num_class": 4}, three, 1)
    second = solo.train({"objective": "multiclass"}, three, 1, init_model=first)
    assert second.classes is None and second.predict(three).shape[1] == 4


def test_labels_that_are_no_set_of_classes_are_refused(solo):
    x = np.zeros((10_000, 1))
    for objective, y, message in [
        ("binary", np.arange(10_000) % 3 - 1, "-1, 0 and 1"),
        ("multiclass", np.full(10_000, 500), "only one class, 500"),
        ("multiclass", np.arange(10_000) * 7, "10000 values or more"),
    ]:
        with pytest.raises(ConfigError, match=message):
            solo.train({"objective": objective}, (x, y), 1)


@pytest.mark.parametrize("name", ["part-2", "part-2.txt", "more.csv.xz", "more.orc"])
def test_rows_that_a_folder_has_in_another_format_are_not_skipped(solo, tmp_path, name):
    for each in ("part-1.csv", "part-1.csv.zip", "notes.txt"):
        written(tmp_path, each, TEXT)
    assert solo.train(BINARY, tmp_path, 1).num_rows == 400
    written(tmp_path, name, TEXT)
    with pytest.raises(ConfigError, match=f"{name} seems to hold rows"):
        solo.train(BINARY, tmp_path, 1)


def test_a_remote_file_is_read_in_a_few_requests(tmp_path):
    class Counting(io.FileIO):
        def read(self, size=-1):
            requests.append(size)
            return super().read(size)

    class Remote:
        type_name = "s3"

        def open_input_file(self, path):
            return pa.PythonFile(Counting(path), "r")

    requests, frame = (
        [],
        pd.DataFrame(np.random.default_rng(0).random((40_000, 20))).add_prefix("x"),
    )
    frame.to_parquet(path := tmp_path / "a.parquet", row_group_size=20_000)
    batches = list(parquet.read_columns(Remote(), path, ColumnRoles(), slice(5, 30_000)))
    got = np.concatenate([batch["x19"].to_numpy() for batch in batches])
    assert np.array_equal(got, frame["x19"][5:30_000]) and len(requests) <= 4
