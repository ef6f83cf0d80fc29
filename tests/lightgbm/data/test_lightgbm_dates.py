"""Dates and times are features, however they are stored or spelled."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from lightgbm_helpers import STORED, SoloMesh

from raymesh import ConfigError
from raymesh.lightgbm import load

N = np.arange(200)
MOMENTS = pd.Series(pd.date_range("2023-11-20 09:05", periods=200, freq="1511min"))
DAYS = MOMENTS.dt.normalize()
SECONDS = (MOMENTS - pd.Timestamp(0)).dt.total_seconds()
MIDNIGHTS = SECONDS // 86_400 * 86_400


def model_of(x):
    data = x if not isinstance(x, pd.Series | pa.Array) else {"x": x, "y": N}
    return SoloMesh().train({}, data, 1, num_boost_round=2).booster.model_to_string()


def csv_of(folder, x, name="a.csv"):
    pd.DataFrame({"x": x, "y": N[: len(x)]}).to_csv(folder / name, index=False)
    return folder / name


@pytest.mark.parametrize(
    "form",
    [
        *("%Y-%m-%d", "%d.%m.%Y", "%d.%m.%y", "%d/%m/%Y", "%-m/%-d/%y", "%Y/%m/%d", "%d-%m-%Y"),
        *("%d %b %Y", "%d-%b-%y", "%A, %B %-d, %Y", "%Y年%-m月%-d日"),
        *(
            "%Y-%m-%dT%H:%M:%SZ",
            "%Y-%m-%d %H:%M:%S.%f",
            "%m/%d/%Y %I:%M %p",
            "%a %b %d %H:%M:%S %Y",
        ),
        *(
            "%d.%m.%Y %H:%M UTC",
            "%d/%m/%y",
            "%d-%m-%y",
            "%Y%m%dT%H%M%SZ",
            "%d/%b/%Y:%H:%M:%S +0000",
            "%d%b%Y:%H:%M:%S",
            "%d%b%y:%H:%M:%S",
            "%d-%b-%y %I.%M.%S.%f %p",
            "%d.%m.%Y %H.%M",
            "%a %b %d %Y %H:%M:%S GMT+0000 (Coordinated Universal Time)",
        ),
    ],
)
def test_any_spelling_gives_the_model_of_the_seconds(tmp_path, form):
    text = MOMENTS.dt.strftime(form).mask(N % 9 == 0)
    expected = model_of((SECONDS if "%M" in form else MIDNIGHTS).mask(N % 9 == 0))
    assert model_of(text) == model_of(csv_of(tmp_path, text.fillna("NA"))) == expected


ZONED = MOMENTS.dt.tz_localize("UTC").dt.tz_convert("America/St_Johns")


@pytest.mark.parametrize(
    ("values", "seconds"),
    [
        (MOMENTS.astype("M8[ns]"), SECONDS),
        (ZONED, SECONDS),
        (ZONED.astype(object), SECONDS),
        (ZONED.astype(str), SECONDS),
        (pa.array(ZONED.mask(N == 3)), SECONDS.mask(N == 3)),
        (MOMENTS.dt.date.mask(N == 3), MIDNIGHTS.mask(N == 3)),
        (pa.array(MOMENTS.dt.date), MIDNIGHTS),
        (MOMENTS.dt.to_period("D"), MIDNIGHTS),
        (MOMENTS.dt.time, SECONDS - MIDNIGHTS),
        (pa.array(MOMENTS.dt.time), SECONDS - MIDNIGHTS),
        (MOMENTS.dt.strftime("%H:%M"), SECONDS - MIDNIGHTS),
        (MOMENTS - MOMENTS[9], SECONDS - SECONDS[9]),
        ((MOMENTS - MOMENTS[9]).astype(str), SECONDS - SECONDS[9]),
    ],
    ids=lambda _: "",
)
def test_any_type_gives_the_model_of_the_seconds(values, seconds):
    assert model_of(values) == model_of(seconds)


def test_a_month_with_a_point_is_no_number(tmp_path):
    months = DAYS.dt.to_period("M")
    assert model_of(csv_of(tmp_path, months.dt.strftime("%m.%Y"))) == model_of(months)


def test_the_names_of_folders_and_files_of_two_spellings(tmp_path):
    days = DAYS[:4].repeat(50).reset_index(drop=True)
    frame = pd.DataFrame({"x": days.dt.strftime("%Y-%m-%d"), "y": N})
    frame.to_parquet(tmp_path / "hive", partition_cols=["x"])
    frame[:100].to_csv(tmp_path / "a.csv", index=False)
    frame.assign(x=days.dt.strftime("%d.%m.%Y"))[100:].to_csv(tmp_path / "b.csv", index=False)
    assert model_of(tmp_path / "hive") == model_of(tmp_path / "*.csv") == model_of(days)


def test_later_rows_show_their_own_order_or_have_that_of_training(solo, tmp_path):
    american, british = (DAYS.dt.strftime(form) for form in ("%m/%d/%Y", "%d/%m/%Y"))
    early, typed = DAYS.dt.day <= 12, solo.train({}, {"x": DAYS, "y": N}, 1)
    solo.train({}, csv_of(tmp_path, british), 1).save(tmp_path / "model")
    result, expected = load(tmp_path / "model"), typed.predict({"x": DAYS})

    np.testing.assert_array_equal(result.predict(csv_of(tmp_path, american)), expected)
    np.testing.assert_array_equal(result.predict({"x": british[early]}), expected[early])
    with pytest.raises(ConfigError, match="whether it has the day first or the month first"):
        typed.predict({"x": british[early]})
    with pytest.raises(ConfigError, match="'soon', which isn't a date"):
        typed.predict({"x": british.mask(N == 77, "soon")})
    with pytest.raises(ConfigError, match="holds numbers, unlike the training data"):
        typed.predict({"x": N + 45_000})


def test_the_stored_samples_know_their_dates():
    rows = pd.DataFrame({"x": ["01/12/2023", "01/06/2024"]})
    estimator = pickle.loads((STORED / "lightgbm-estimator-0.3.pickle").read_bytes())
    for model in (load(STORED / "lightgbm-model-2.json"), estimator):
        np.testing.assert_allclose(model.predict(rows), [11, 185], atol=12)
