"""Members read one text file in parts, and agree on what its columns hold."""

import csv
import gzip

import numpy as np
import pandas as pd
import pytest
from pyarrow.fs import LocalFileSystem

from raymesh import ConfigError
from raymesh.lightgbm import load
from raymesh.lightgbm._data import csv_rows
from raymesh.lightgbm._data.blocks import ColumnRoles
from raymesh.lightgbm._data.reading import read_whole

ROLES = ColumnRoles(label="y")
N = np.arange(600)


@pytest.mark.parametrize("seed", range(12))
def test_the_parts_have_each_row_once_wherever_they_are_cut(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(csv_rows, "_CHUNK", int(rng.integers(12, 200)))
    notes = rng.choice(["plain", "a, b", '12" box', "two\nlines", '"\n\n"'][: 3 + seed % 3], 60)
    text = pd.DataFrame({"y": N[:60], "note": notes}).to_csv(
        index=False,
        quoting=csv.QUOTE_NONNUMERIC if seed % 4 == 2 else None,
        lineterminator=["\n", "\r\n", "\r", "\n"][seed % 4],
    )
    (path := tmp_path / "a.csv").write_bytes(text.encode())
    file = csv_rows.TextFile(LocalFileSystem(), str(path), len(text), ROLES)

    def read(count, is_careful):
        parts = (
            file.tables(slice(at, at + 1), count, is_careful=is_careful) for at in range(count)
        )
        return [row for part in parts for _, table in part for row in table.to_pylist()]

    for count in (1, 2, 7, 97):
        try:
            rows = read(count, False)
        except ConfigError:
            assert seed % 3, "only a value of several lines needs the careful reading"
            rows = read(count, True)
        assert [(int(row["0"]), row["1"].decode()) for row in rows] == list(enumerate(notes))


@pytest.mark.parametrize("name", ["a.csv", "A.CSV.GZ"])
def test_what_only_the_last_member_sees_counts_for_all(warm, tmp_path, name):
    frame = pd.DataFrame(
        {
            "id": [*np.where(N[1:] % 2, "007", "7"), "A1"],
            "amount": [*(1000.0 + N[1:]), 0.5],
            "day": pd.to_datetime([*[f"2024-0{n % 9 + 1}-02" for n in N[1:]], "2024-01-31"]),
            "note": "many\n" * 30,
            "y": N % 2 + N / 100 + N % 9,
        }
    )
    saved = frame.assign(amount=[*(f"1.{n:03}" for n in N[1:]), "0,5"]).rename(columns=str.upper)
    text = saved.to_csv(index=False, sep=";", decimal=",", date_format="%d/%m/%Y").encode()
    (path := tmp_path / name).write_bytes(gzip.compress(text) if "GZ" in name else text)

    result = warm.train({}, path, 3, valid_sets={"again": str(path)})

    expected = warm.train({}, frame, 2, valid_sets={"again": frame})
    np.testing.assert_array_equal(result.predict(frame), expected.predict(frame))
    assert result.evals == expected.evals and result.num_rows == 600


def column_of(folder, cells, separator=",", other="1"):
    rows = [f'"{cell}"{separator}"{other}"' for cell in cells]
    (folder / "a.csv").write_text("\n".join([f"x{separator}y", *rows]), "utf-8")
    (block,) = read_whole(folder / "a.csv", ROLES, "data")
    return block.categories.get("x") or block.values("x").tolist()


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["1,234.5", "12", "1,23,456"], {}, [1234.5, 12, 123456]),
        (["1.234,5", "1\N{NO-BREAK SPACE}000"], {}, [1234.5, 1000]),
        (["1'234.5", "\N{MINUS SIGN}2", "(3)", "4-"], {}, [1234.5, -2, -3, -4]),
        (["$1,234.50", "-$2", "($3)"], {}, [1234.5, -2, -3]),
        (["12,5 €", "3 €"], {}, [12.5, 3]),
        (["12.5%", "-50%"], {}, [0.125, -0.5]),
        (["1.234", "12.345"], {}, [1.234, 12.345]),
        (["1.234", "12"], {"separator": ";", "other": "0,5"}, [1234, 12]),
        (["1,234", "12"], {"other": "0.5"}, [1234, 12]),
        (["1,250", "750"], {}, [1250, 750]),
        (["1.250", "750"], {"separator": ";"}, [1250, 750]),
        (["99,-", "15,50"], {"separator": ";"}, [99, 15.5]),
        ([" $1,200.50 ", " $-   ", " $(3.00)"], {}, [1200.5, 0, -3]),
        ([" 12.00 ", " -   "], {}, [12, 0]),
        (["CHF 1'200.50", "CHF -3"], {}, [1200.5, -3]),
        (["246,53 zł", "1 000 zł"], {}, [246.53, 1000]),
        (["R$ 2,50", "-R$ 3,00"], {}, [2.5, -3]),
        (["EUR1", "EUR2"], {}, ["EUR1", "EUR2"]),
        (["$5", "€5"], {}, ["$5", "€5"]),
        (["TRUE", "false"], {}, [1, 0]),
    ],
    ids=str,
)
def test_numbers_as_spreadsheets_show_them(tmp_path, cells, options, expected):
    assert column_of(tmp_path, cells, **options) == expected


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (["1,234", "12"], {}, "'1,234', and nothing in the file shows"),
        (["1.234", "12"], {"separator": ";"}, "'1.234', and nothing in the file shows"),
        (["1.125", "12.375"], {"other": "1,2"}, "'1.125', and nothing in the file shows"),
        (["1.125"], {"other": "192.168.100.200"}, "'1.125', and nothing in the file shows"),
        (["1.250", "750"], {"separator": ";", "other": "1.2"}, "'1.250', and nothing in the"),
        (["1.250", "750"], {"separator": "\t"}, "'1.250', and nothing in the file shows"),
        (["1,5"], {"other": "0.5"}, "decimal points in column 'y', and decimal commas in 'x'"),
        (['5\\" disk', '6\\" disk'], {}, "a backslash before a quote"),
        (['1","2'], {}, "has 2 columns, but 3 values in the row"),
    ],
    ids=str,
)
def test_what_could_be_read_in_two_ways_is_named(tmp_path, cells, options, message):
    with pytest.raises(ConfigError, match=message):
        column_of(tmp_path, cells, **options)


@pytest.mark.parametrize(
    ("separator", "cells"), [("\t", ["750,5", "12.000"]), (",", ["750.5", '"12,000"'])]
)
def test_a_later_file_has_the_decimal_mark_of_training(solo, tmp_path, separator, cells):
    def written(name, rows, between=separator):
        (tmp_path / name).write_text("\n".join(map(between.join, [("x", "y"), *rows])))
        return tmp_path / name

    rows = [(cell, str(label)) for label, cell in enumerate(cells)]
    later = written("later.csv", rows[1:])
    result = solo.train(
        {"learning_rate": 1}, written("a.csv", rows * 30), 1, valid_sets={"v": later}
    )
    result.save(tmp_path / "model")

    assert result.evals["v"]["l2"][-1] == pytest.approx(0)
    assert load(tmp_path / "model").predict(later) == pytest.approx([1])
    with pytest.raises(ConfigError, match="decimals or thousands"):
        result.predict(written("other.csv", rows[1:], "|"))
