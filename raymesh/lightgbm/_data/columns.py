"""One column of NumPy, pandas or Arrow, as plain numbers."""

import dataclasses
import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import Any, Literal

import numpy as np

from raymesh.lightgbm._data.dates import seconds_of, to_seconds
from raymesh.lightgbm._engine.arrays import Array
from raymesh.lightgbm._engine.intervals import IntervalText

ColumnKind = Literal["numbers", "times", "text", "numbered categories", "blank"]

NULL_WORDS = frozenset(
    {"NA", "N/A", "n/a", "#N/A", "#N/A N/A", "#NA", "NULL", "null", "NaN", "nan", "-NaN", "-nan"}
    | {"1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN", r"\N", "<NA>", "(null)", "[NULL]", "#NV", "?"}
)
"""What programs write for null in a text file."""
_LARGEST_EXACT = 2**53


class UnusableColumnError(Exception):
    """Says what the column holds."""


@dataclass(frozen=True)
class NumericColumn:
    """NaN marks a null. With `categories`, the values are positions in it.

    `is_declared` says that the column had a type for categories. `exact` has whole numbers that
    are too long for a float, with anything in the place of a null. With `is_time`, the values are
    seconds.
    """

    values: Array
    categories: list[Any] | None = None
    is_declared: bool = False
    exact: Array | None = None
    is_time: bool = False

    @property
    def kind(self) -> ColumnKind:
        if self.categories:
            return "text" if isinstance(self.categories[0], str) else "numbered categories"
        return "blank" if np.isnan(self.values).all() else "times" if self.is_time else "numbers"

    def decoded(self) -> "NumericColumn":
        """With numbered categories as the numbers that they stand for."""
        if self.kind != "numbered categories":
            return self
        numbers = self.categories or []
        table = np.array(numbers)
        if table.dtype.kind in "fO" and all(isinstance(number, int) for number in numbers):
            fits = min(numbers) >= 0 and max(numbers) < 2**64
            table = np.array(numbers, np.uint64 if fits else np.float64)
        missing = np.isnan(self.values)
        return _with_nulls(table[np.where(missing, 0, self.values).astype(np.intp)], missing)


def _with_nulls(numbers: Array, missing: Array | None = None) -> NumericColumn:
    is_long = numbers.dtype.kind in "iu" and (
        numbers.max(initial=0) > _LARGEST_EXACT or numbers.min(initial=0) < -_LARGEST_EXACT
    )
    values = numbers if missing is None or not missing.any() else np.where(missing, np.nan, numbers)
    return NumericColumn(values, exact=numbers if is_long else None)


def may_be_rounded(floats: Array) -> Array:
    """Marks the values so large that the type skips whole numbers there."""
    return np.asarray(np.abs(floats) > 2.0 ** (np.finfo(floats.dtype).nmant + 1))


def look_up(positions: Array, table: Array) -> Array:
    missing = np.isnan(positions)
    found: Array = table[np.where(missing, 0, positions).astype(np.intp)]
    return np.where(missing, np.nan, found) if missing.any() else found


def float_type(values: Array) -> type[np.float32 | np.float64]:
    """The narrower of LightGBM's two types that holds the values exactly."""
    if values.dtype.kind == "f":
        return np.float32 if values.itemsize <= 4 else np.float64
    fits = values.min(initial=0) >= -(2**24) and values.max(initial=0) <= 2**24
    return np.float32 if fits else np.float64


def library_of(value: object) -> str:
    """Which of pandas and pyarrow a value is from, found without importing either."""
    packages = {base.__module__.partition(".")[0] for base in type(value).__mro__}
    return next(iter(packages & {"pandas", "pyarrow"}), "")


def to_column(data: Any) -> NumericColumn:
    if library_of(data) == "pyarrow":
        return _from_arrow(data)
    if library_of(data) == "pandas":
        return _from_pandas(data)
    return _from_numpy(np.asarray(data))


def _from_numpy(array: Array) -> NumericColumn:
    if array.ndim != 1:
        raise UnusableColumnError(f"an array of shape {array.shape}")
    if array.dtype.kind in "biuf":
        return _with_nulls(array)
    if array.dtype.kind in "mM":
        return NumericColumn(to_seconds(array), is_time=True)
    if array.dtype.kind not in "OUST":
        raise UnusableColumnError(f"values of type {array.dtype}")
    seen: dict[Any, int] = {}
    try:
        codes = np.array([seen.setdefault(item, len(seen)) for item in array.tolist()])
    except TypeError:
        raise UnusableColumnError("lists or other nested values") from None
    return _from_codes(codes, list(seen)).decoded()


def _from_pandas(series: Any) -> NumericColumn:
    if series.dtype.name == "category":
        column = _from_codes(series.array.codes, series.array.categories.tolist())
        return dataclasses.replace(column, is_declared=True)
    if hasattr(series.dtype, "pyarrow_dtype"):
        return _from_arrow(series.array.__arrow_array__())
    if series.dtype.kind in "mM":  # With a zone, this gives UTC.
        return _from_numpy(series.to_numpy(f"{series.dtype.kind}8[us]"))
    if series.dtype.kind in "biuf":
        if isinstance(series.dtype, np.dtype) or not series.isna().any():
            return _from_numpy(series.to_numpy())
        if series.dtype.kind in "iu":
            numbers = series.to_numpy(f"{series.dtype.kind}8", na_value=0)
            return _with_nulls(numbers, np.asarray(series.isna()))
        return NumericColumn(series.to_numpy(np.float64, na_value=np.nan))
    try:
        codes, categories = series.factorize()
    except TypeError:
        raise UnusableColumnError("lists or other nested values") from None
    return _from_codes(codes, categories.tolist()).decoded()


def _from_arrow(array: Any) -> NumericColumn:
    import pyarrow as pa

    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    kind, types = array.type, pa.types
    if array.null_count == len(array):
        return NumericColumn(np.full(len(array), np.nan, np.float32))
    if types.is_temporal(kind) and not types.is_interval(kind):
        return _arrow_times(array)
    if types.is_boolean(kind):
        array = array.cast(pa.float32())
    elif types.is_decimal(kind):
        array = _from_decimals(array)
    if types.is_integer(array.type) or types.is_floating(array.type):
        return _arrow_numbers(array)
    if not types.is_dictionary(kind):
        if not str(kind).removeprefix("large_").startswith(("string", "binary")):
            raise UnusableColumnError(f"values of type {kind}")
        array = array.cast(pa.large_binary() if "binary" in str(kind) else pa.large_string())
        array = array.dictionary_encode()
    codes = np.nan_to_num(_arrow_numbers(array.indices).values, nan=-1)
    values = array.dictionary
    is_cut = getattr(values.type, "extension_name", "") == "pandas.interval"
    categories = values.to_pandas().tolist() if is_cut else values.to_pylist()
    column = _from_codes(codes.astype(np.int64), categories)
    return dataclasses.replace(column, is_declared=types.is_dictionary(kind))


def _arrow_times(array: Any) -> NumericColumn:
    import pyarrow as pa

    unit = {"date32[day]": "D", "date64[ms]": "ms"}.get(str(array.type)) or array.type.unit
    ticks = array.view(pa.int32() if array.type.bit_width == 32 else pa.int64()).cast(pa.int64())
    filled = _arrow_numbers(ticks.fill_null(np.iinfo(np.int64).min)).values  # That is NaT.
    return _from_numpy(filled.view(f"m8[{unit}]"))


def _from_decimals(array: Any) -> Any:
    """Databases export their ids as decimals without a fraction."""
    import pyarrow as pa

    for kind in (pa.int64(), pa.uint64()) if array.type.scale == 0 else ():
        with suppress(pa.ArrowException):
            return array.cast(kind)
    return array.cast(pa.float64())


def _arrow_numbers(array: Any) -> NumericColumn:
    """`to_numpy`, which would make every member import pandas."""
    validity, data = array.buffers()
    name = {"halffloat": "float16", "float": "float32"}.get(str(array.type), str(array.type))
    span = slice(array.offset, array.offset + len(array))
    values = np.frombuffer(data, name, span.stop)[span]
    if not array.null_count:
        return _with_nulls(values)
    bits = np.unpackbits(
        np.frombuffer(validity, np.uint8)[span.start // 8 :],
        count=span.start % 8 + len(array),
        bitorder="little",
    )
    return _with_nulls(values, bits[span.start % 8 :] == 0)


def _from_codes(codes: Array, dictionary: Sequence[Any]) -> NumericColumn:
    """Keeps the categories that occur: which others a shard declares mustn't change the model."""
    used, codes = np.unique(codes, return_inverse=True)
    values = [dictionary[code] if code >= 0 else None for code in used.tolist()]
    if seconds_of(next(itertools.filterfalse(_is_null, values), None)) is not None:
        seconds = [np.nan if _is_null(each) else seconds_of(each) for each in values]
        if None in seconds:
            raise UnusableColumnError("both times and other values")
        return NumericColumn(np.array(seconds)[codes], is_time=True)
    categories = list(map(_category, values))
    present = np.array([category is not None for category in categories])
    categories = [category for category in categories if category is not None]
    if len({isinstance(category, str) for category in categories}) > 1:
        raise UnusableColumnError("both text and numbers")
    positions = np.where(present, np.cumsum(present) - 1, np.nan).astype(np.float32)
    return NumericColumn(positions[codes], categories or None)


def _is_null(value: Any) -> bool:
    return value is None or type(value).__name__ == "NAType" or bool(value != value)


def _category(value: Any) -> str | float | None:
    if isinstance(value, np.generic):
        value = value.item()
    if _is_null(value):
        return None
    if isinstance(value, str | int | float):
        return value
    if type(value).__name__ == "Interval":  # Of `pd.cut`.
        return IntervalText(value)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, Decimal) and value.is_finite() and abs(value) > _LARGEST_EXACT:
        return int(value)
    if isinstance(value, Real | Decimal):
        return float(value)
    raise UnusableColumnError(f"values of type {type(value).__name__}")
