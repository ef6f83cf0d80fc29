"""Ray Data fills a column that a Parquet file lacks with nulls."""

import numpy as np
import pytest
import ray.data
from lightgbm_helpers import labelled, split

from raymesh import ConfigError
from raymesh.lightgbm._data.ray_datasets import absent_columns

FRAME = labelled("regression", 200)


def test_a_file_without_a_column_is_refused_unless_nulls_are_meant(warm, tmp_path):
    first, second = split(FRAME.set_axis(np.arange(200) ** 2), 100)
    first.to_parquet(tmp_path / "1.parquet")
    second.drop(columns="a").to_parquet(tmp_path / "2.parquet")
    dataset = ray.data.read_parquet(tmp_path)
    message = r"2\.parquet has no column 'a'"

    with pytest.raises(ConfigError, match=message):
        warm.train({}, dataset, 1)
    with pytest.raises(ray.exceptions.RayTaskError, match=message):
        warm.train({}, FRAME, 1).predict(dataset).materialize()

    result = warm.train({}, dataset.drop_columns(["a"]), 1)
    assert result.booster.feature_name() == ["b", "c", "d", "e", "city", "rare"]
    assert absent_columns(ray.data.read_parquet(tmp_path, merge_schema=True)) == {}
