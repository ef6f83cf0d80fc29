"""Letting a stock booster read columns of `pd.cut`.

LightGBM matches a column's categories with those in `pandas_categorical`, which must therefore be
intervals. But it also writes them into the model's text as JSON, which has no intervals.
"""

from contextlib import suppress
from typing import Any

import numpy as np

from raymesh.lightgbm._engine.intervals import IntervalText, parse_interval
from raymesh.lightgbm._engine.model_text import dump_vocabulary, load_vocabulary


class _Intervals(np.ndarray[Any, Any]):
    """LightGBM matches the elements of an array, and writes what its `tolist` returns."""

    def tolist(self) -> Any:
        return dump_vocabulary([IntervalText(each) for each in self])

    def __reduce__(self) -> Any:
        return np.array, (list(self), object)  # A pickled booster needs no raymesh.


def restore_intervals(booster: Any) -> None:
    """Call it for a booster that was made from a model's text, or was unpickled."""
    vocabularies = booster.pandas_categorical or []
    for position, stored in enumerate(vocabularies):
        if isinstance(stored, np.ndarray):
            vocabularies[position] = stored.view(_Intervals)
        elif isinstance(stored, str):
            # Without pandas, or with edges that it can't read, the booster refuses a DataFrame.
            with suppress(ImportError, ValueError):
                intervals = list(map(_pandas_interval, load_vocabulary(stored)))
                vocabularies[position] = np.array(intervals, object).view(_Intervals)


def _pandas_interval(text: str) -> Any:
    import pandas as pd

    def edge(value: float | str) -> Any:
        if not isinstance(value, str):
            return value
        return pd.Timedelta(value) if "days" in value else pd.Timestamp(value)

    interval = parse_interval(text)
    assert interval is not None
    closed = [["neither", "right"], ["left", "both"]][interval.has_left][interval.has_right]
    return pd.Interval(edge(interval.left), edge(interval.right), closed)
