"""Which files a location stands for, and which columns their folders add."""

import numpy as np
import pandas as pd
import pytest
from pyarrow import fs

from raymesh import ConfigError
from raymesh.lightgbm._data.blocks import ColumnRoles
from raymesh.lightgbm._data.listing import _resolve
from raymesh.lightgbm._data.reading import read_whole

FRAME = pd.DataFrame({"x": np.arange(60.0), "year": 2020, "shop": ["1", "a", "b"] * 20})
FRAME["y"] = (FRAME["shop"] == "a") * 1.0


def write(*paths):
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        FRAME[["x", "y"]].to_parquet(path)
    return list(paths)


def read(data, **roles):
    return list(read_whole(data, ColumnRoles(label="y", **roles), "data"))


@pytest.fixture
def hive(tmp_path):
    folder = tmp_path / "run=7" / "table"
    FRAME.to_parquet(folder, partition_cols=["year", "shop"])
    return folder


@pytest.mark.parametrize("pattern", ["*/*/*.parquet", "*/*"], ids=["files", "folders"])
def test_a_list_from_a_hive_directory_keeps_its_keys(solo, hive, pattern):
    paths = sorted(hive.glob(pattern))
    expected = solo.train({}, hive, 1)

    result = solo.train({}, paths, 1, valid_sets={"one shop": paths[1]})

    assert result.booster.feature_name() == ["x", "year", "shop"]
    assert result.booster.pandas_categorical == [["1", "a", "b"]]
    np.testing.assert_array_equal(result.predict(FRAME), expected.predict(FRAME))
    np.testing.assert_array_equal(result.predict(paths[1]), result.predict(FRAME[1::3]))


def test_keys_above_the_data_count_only_if_named(tmp_path):
    files = write(tmp_path / "run=7/a.parquet", tmp_path / "run=7/b.parquet")
    unlike = write(tmp_path / "day=1/a.parquet", tmp_path / "other/a.parquet")
    for data in (files, files[0], files[0].parent, unlike):
        assert {tuple(block.names) for block in read(data)} == {("x",)}
    assert read(files, features=("x", "run"))[0].features[0].tolist() == [0, 7]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("part-?.parquet", ["part-1", "part-2"]),
        ("part-[23]*", ["part-2", "part-30"]),
        ("part-[!1].parque?", ["part-2"]),
        ("?art-??.parquet", ["part-30"]),
        ("a %23*", ["a #1"]),
        ("a #1.parquet", ["a #1"]),
    ],
)
def test_wildcards_in_a_uri(tmp_path, pattern, expected):
    write(*(tmp_path / f"{name}.parquet" for name in ("part-1", "part-2", "part-30", "a #1")))
    found = [block.source for block in read(f"{tmp_path.as_uri()}/{pattern}")]
    assert found == [f"{tmp_path}/{name}.parquet" for name in expected]


@pytest.mark.parametrize("query", ["", "?region=x&endpoint_override=http://127.0.0.1:9"])
def test_a_uris_options_stay_options(monkeypatch, query):
    class Recorder:
        from_uri = staticmethod(lambda uri: (uri, ""))

    monkeypatch.setattr(fs, "FileSystem", Recorder)
    uri, _ = _resolve(f"s3://key:secret@bucket/day=?/[ab]?.parquet{query}")
    assert uri == f"s3://key:secret@bucket/day%3D%3F/%5Bab%5D%3F.parquet{query}"


@pytest.mark.parametrize(
    ("log", "reader"),
    [
        ("_delta_log/00000000000000000000.json", "read_delta"),
        (".hoodie/hoodie.properties", "read_hudi"),
        ("metadata/00001-5f1c.metadata.json", "read_iceberg"),
        ("metadata/v2.metadata.json", "read_iceberg"),
    ],
)
def test_a_table_with_a_log_is_refused(tmp_path, caplog, log, reader):
    table = tmp_path / "lake" / "table"
    (file,) = write(table / "data/day=1/a.parquet")
    (table / log).parent.mkdir()
    (table / log).write_text("{}")
    inside = [table, table.as_uri(), file.parent, [file, file.parent], f"{table}/**/*.parquet"]

    for data in (*inside, table.parent, f"{tmp_path}/*/*/data"):
        with pytest.raises(ConfigError, match=f"table {table} keeps .* ray.data.{reader}"):
            read(data)

    assert len(read([file])) == 1
    assert f"name only current files, or read it with ray.data.{reader}" in caplog.text


def test_plain_files_beside_a_table_or_a_metadata_folder_are_read(tmp_path, caplog):
    write(tmp_path / "plain/a.parquet", tmp_path / "table/a.parquet")
    (tmp_path / "table/_delta_log").mkdir()
    (tmp_path / "metadata").mkdir()
    (tmp_path / "metadata/notes.json").write_text("{}")

    assert len(read([tmp_path / "plain", f"{tmp_path}/p*/*.parquet"])) == 2
    assert not caplog.records
