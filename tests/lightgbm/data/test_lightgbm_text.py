"""Text that is no category, words for null, and stray quotes."""

import gzip

import numpy as np
import pandas as pd
import pytest

from raymesh import ConfigError

N = np.arange(120)
DAYS = pd.date_range("2022-01-01", periods=120, freq="25h")
NO_CATEGORIES = {
    "either order": DAYS[:10].strftime("%m/%d/%Y").repeat(12),
    "the year perhaps first": DAYS.strftime("%y/%m/%d"),
    "either century": DAYS.strftime("%d.%m.55"),
    "a zone's name": DAYS.strftime("%Y-%m-%d %H:%M CET"),
    "a day that is none": [*DAYS[1:].strftime("%Y-%m-%d"), "2022-02-30"],
    "a word before a number": [*map(str, N[1:]), "about 12"],
    "units": [f"{n} kg" for n in N],
    "mixed units": [f"{n % 3}.5{'kM'[n % 2]}" for n in N],
    "two currencies": [f"{['EUR', 'USD'][n % 2]} {n}" for n in N],
    "a zone's place": DAYS.strftime("%Y-%m-%d %H:%M America/New_York"),
    "a French month": DAYS.strftime("%d janv. %Y"),
    "minutes beside hours": [f"{n // 60}:{n % 60:02}:10".removeprefix("0:") for n in N],
}


def categories_of(result):
    return result.booster.pandas_categorical


@pytest.mark.parametrize("case", NO_CATEGORIES)
def test_dates_and_numbers_are_categories_only_on_request(solo, tmp_path, case):
    frame = pd.DataFrame({"x": NO_CATEGORIES[case], "y": N})
    frame.to_csv(path := tmp_path / "a.csv", index=False)
    for data in (path,) if "word" in case else (path, frame):
        with pytest.raises(ConfigError, match=r"column 'x' of .* holds (dates|numbers|'\d\d/)"):
            solo.train({}, data, 1)
    expected = [sorted(set(frame["x"]))]
    assert categories_of(solo.train({}, path, 1, categorical_feature=["x"])) == expected
    assert categories_of(solo.train({}, frame.astype({"x": "category"}), 1)) == expected


@pytest.mark.parametrize(
    "values",
    [
        [f"{n % 3 + 3}G" for n in N],
        [f"{n // 6}{'ABCDEF'[n % 6]}" for n in N],
        [f"{n % 12}-{n % 12 + 5}" for n in N],
        [f"v1.{n % 20}.{n % 3}" for n in N],
        DAYS.strftime("%B"),
        [f"{n % 12:02}:00-{n % 12 + 1:02}:00" for n in N],
        [f"{n // 3}{'ABC'[n % 3]}" for n in N],
        ["007", "12", "A1"] * 40,
        [*map(str, N[1:] + 100), "A/5 21171"],
        [f"{2000 + n % 20}-{n % 20 + 1:02}" for n in N],
        ["< 1 year", "10+ years", *(f"{n % 9 + 1} years" for n in N[2:])],
        ["1.0.1", *(f"1.{n % 15}" for n in N[1:])],
    ],
    ids=lambda values: values[1],
)
def test_categories_with_digits_stay_categories(solo, tmp_path, values):
    pd.DataFrame({"x": values, "y": N}).to_csv(tmp_path / "a.csv", index=False)
    assert categories_of(solo.train({}, tmp_path, 1)) == [sorted(set(values))]


@pytest.mark.parametrize(
    ("words", "missing_number", "expected"),
    [
        (["NA", "EU", "APAC"], "0", ["APAC", "EU", "NA"]),
        (["NA", "EU", "APAC"], "NA", ["APAC", "EU"]),
        (["NA", "Oslo", "Lima"], "0", ["Lima", "Oslo"]),
        (["NA", "Oslo", "Lima"], "", ["Lima", "NA", "Oslo"]),
        (["N/A", "", "yes"], "0", ["N/A", "yes"]),
        (["null", "nan", "x"], "null", ["nan", "x"]),
        (["\\N", "a", "b"], "", ["a", "b"]),
        (["?", "a", "b"], "?", ["a", "b"]),
        (["?", "!", "b"], "0", ["!", "?", "b"]),
    ],
)
def test_a_word_is_null_where_the_files_say_null_that_way(
    solo, tmp_path, words, missing_number, expected
):
    for label, word in enumerate(words):
        rows = [f"{word},{missing_number if n % 9 else 1},{label}" for n in range(150)]
        (tmp_path / f"{label}.csv").write_text("\n".join(["word,n,y", *rows]))
    result = solo.train({"learning_rate": 1}, tmp_path, 1)
    assert categories_of(result) == [expected]
    np.testing.assert_allclose(result.predict(tmp_path), np.repeat([0, 1, 2], 150), atol=1e-5)


def test_a_label_na_is_a_class_among_codes_and_else_an_error(solo, tmp_path):
    pd.DataFrame({"x": N, "y": ["NA", "EU"] * 60}).to_csv(tmp_path / "a.csv", index=False)
    assert solo.train({"objective": "binary"}, tmp_path, 1).classes == ["EU", "NA"]
    pd.DataFrame({"x": N, "y": ["NA", "yes"] * 60}).to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(ConfigError, match="holds a null, written 'NA'"):
        solo.train({"objective": "binary"}, tmp_path, 1)


@pytest.mark.parametrize("count", [100, 200_000])
@pytest.mark.parametrize("later", ["box", '"small box', 'box of 12"'])
def test_a_quote_that_swallows_rows_is_refused(solo, tmp_path, count, later):
    rows = [f"{n % 2},{n},item" for n in range(count)]
    rows[10], rows[50] = '0,10,"big box', f"0,50,{later}"
    text = "\n".join(["y,x,name", *rows])
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(text.encode(), 1))
    with pytest.raises(ConfigError, match=r"line 12 of .* opens a quote that isn't closed"):
        solo.train({}, tmp_path, 1, features=["x"])


def test_two_stray_quotes_in_a_first_column_are_refused(solo, tmp_path):
    rows = [f"item,{n},{n}" for n in N]
    rows[10:12] = '"big box,1,1', 'box of 12",2,2'
    (tmp_path / "a.csv").write_text("\n".join(["name,x,y", *rows]))
    with pytest.raises(ConfigError, match="line 12 of"):
        solo.train({}, tmp_path, 1)


def test_categories_may_be_named_as_totals_are(solo, tmp_path):
    frame = pd.DataFrame({"grade": ["Good", "Total", "Average"] * 40, "x": N, "y": N % 7 + 1})
    frame.to_csv(tmp_path / "a.csv", index=False)
    assert solo.train({}, tmp_path, 1).num_rows == 120


@pytest.mark.parametrize("name", ["Total", "", "alles"])
def test_a_row_of_totals_is_refused(solo, tmp_path, name):
    rows = ["shop,x,y", *(f"a,{n},{n / 10}" for n in N), f"{name},{N.sum()},{N.sum() / 10}"]
    (tmp_path / "a.csv").write_text("\n".join(rows))
    with pytest.raises(ConfigError, match="holds the totals"):
        solo.train({}, tmp_path, 1)
    (tmp_path / "a.csv").write_text("\n".join([*rows[:-1], f"{name},1,2"]))
    assert solo.train({}, tmp_path, 1).num_rows == 121


@pytest.mark.parametrize(
    ("first", "last"),
    [
        (["Total,7140,714"], []),
        ([], ["Total,7140,714", "Average,59.5,5.95"]),
        ([], ["Average,59.5,5.95"]),
        ([], ["Grand Total,59.5,715"]),
        ([], ["a Total,7140,714", "Grand Total,7140,714"]),
    ],
)
def test_totals_are_found_at_either_end_and_rounded(solo, tmp_path, first, last):
    rows = ["shop,x,y", *first, *(f"a,{n},{n / 10}" for n in N), *last]
    (tmp_path / "a.csv").write_text("\n".join(rows))
    with pytest.raises(ConfigError, match="holds the totals"):
        solo.train({}, tmp_path, 1)


@pytest.mark.parametrize("values", [["1.1", "1.10"], ["4155550100", "4155550101"]])
def test_named_categories_that_are_no_codes_stay_text(solo, tmp_path, values):
    pd.DataFrame({"x": values * 60, "y": N % 2}).to_csv(tmp_path / "a.csv", index=False)
    result = solo.train({}, tmp_path, 1, categorical_feature=["x"])
    assert categories_of(result) == [values]
    np.testing.assert_allclose(result.predict(tmp_path), N % 2, atol=0.2)


def test_a_quotation_may_begin_a_value_that_has_no_quotes(solo, tmp_path):
    titles = ['"Heroes" live', 'say "hi"', "plain"]
    rows = [f'{titles[n % 3]}\t"a\n""b"" c"\t{n}' for n in N]
    (tmp_path / "a.tsv").write_text("\n".join(["title\tnote\ty", *rows]))
    assert categories_of(solo.train({}, tmp_path, 1)) == [sorted(titles), ['a\n"b" c']]


@pytest.mark.parametrize(("text", "gap"), [("x,z\n1,2\n{}\n3,4\n", ","), ("x\n1\n{}\n3\n", "")])
def test_no_prediction_is_shifted_by_a_row_of_nulls(solo, tmp_path, text, gap):
    frame = pd.DataFrame(dict.fromkeys(text.split()[0].split(","), N))
    result, path = solo.train({}, (frame, N), 1), tmp_path / "a.csv"
    path.write_text(text.format(gap))
    with pytest.raises(ConfigError, match="may be a gap or a row of nulls"):
        result.predict(path)
    path.write_text(text.format(f"NA{gap}") + f"{gap}\n")
    assert len(result.predict(path)) == 3


@pytest.mark.parametrize("order", [["y", "x", "note"], ["y", "note", "x"], ["note", "y", "x"]])
def test_values_may_have_lines_and_quotes(solo, tmp_path, order):
    notes = ['Main St 1,\nOslo, "N", Norway', '12" box', "a\r\nb", "Sizes:\n38, 40, 42\nin stock"]
    pd.DataFrame({"y": N, "x": N, "note": notes * 30})[order].to_csv(
        tmp_path / "a.csv", index=False
    )
    result = solo.train({}, tmp_path, 1)
    assert result.num_rows == 120 and categories_of(result) == [sorted(notes)]


def test_a_null_in_a_file_of_one_column_keeps_its_row(solo, tmp_path):
    frame = pd.DataFrame({"x": np.where(N % 3, N, np.nan)})
    frame.to_csv(tmp_path / "a.csv", index=False)
    result = solo.train({}, (frame, N), 1)
    np.testing.assert_array_equal(result.predict(tmp_path), result.predict(frame))
