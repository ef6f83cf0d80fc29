"""One column of NumPy, pandas or Arrow, as plain numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import Any, Literal

import numpy as np

from raymesh.lightgbm._engine.arrays import Array

ColumnKind = Literal["numbers", "text", "numbered categories", "blank"]


class UnusableColumnError(Exception):
    """Says what the column holds."""


@dataclass(frozen=True)
class NumericColumn:
    """NaN marks a null. With `categories`, the values are positions in it."""

    values: Array
    categories: list[Any] | None = None

    @property
    def kind(self) -> ColumnKind:
        if self.categories:
            return "text" if isinstance(self.categories[0], str) else "numbered categories"
        return "blank" if np.isnan(self.values).all() else "numbers"

    def decoded(self) -> "NumericColumn":
        """With numbered categories as the numbers that they stand for."""
        if self.kind != "numbered categories":
            return self
        return NumericColumn(look_up(self.values, np.array(self.categories)))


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
        return NumericColumn(array)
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
        return _from_codes(series.array.codes, series.array.categories.tolist())
    if hasattr(series.dtype, "pyarrow_dtype"):
        return _from_arrow(series.array.__arrow_array__())
    if series.dtype.kind in "biuf":
        if isinstance(series.dtype, np.dtype) or not series.hasnans:
            return _from_numpy(series.to_numpy())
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
    if types.is_boolean(kind) or types.is_decimal(kind):
        array = array.cast(pa.float32() if types.is_boolean(kind) else pa.float64())
    if types.is_integer(array.type) or types.is_floating(array.type):
        return NumericColumn(_arrow_numbers(array))
    if not types.is_dictionary(kind):
        if not str(kind).removeprefix("large_").startswith(("string", "binary")):
            raise UnusableColumnError(f"values of type {kind}")
        array = array.cast(pa.large_binary() if "binary" in str(kind) else pa.large_string())
        array = array.dictionary_encode()
    codes = np.nan_to_num(_arrow_numbers(array.indices), nan=-1)
    values = array.dictionary
    is_cut = getattr(values.type, "extension_name", "") == "pandas.interval"
    categories = values.to_pandas().tolist() if is_cut else values.to_pylist()
    return _from_codes(codes.astype(np.int64), categories)


def _arrow_numbers(array: Any) -> Array:
    """`to_numpy`, which would make every member import pandas."""
    validity, data = array.buffers()
    name = {"halffloat": "float16", "float": "float32"}.get(str(array.type), str(array.type))
    span = slice(array.offset, array.offset + len(array))
    values = np.frombuffer(data, name, span.stop)[span]
    if not array.null_count:
        return values
    bits = np.unpackbits(
        np.frombuffer(validity, np.uint8)[span.start // 8 :],
        count=span.start % 8 + len(array),
        bitorder="little",
    )
    return np.where(bits[span.start % 8 :], values, np.nan)


def _from_codes(codes: Array, dictionary: Sequence[Any]) -> NumericColumn:
    """Keeps the categories that occur: which others a shard declares mustn't change the model."""
    used, codes = np.unique(codes, return_inverse=True)
    categories = [_category(dictionary[code]) if code >= 0 else None for code in used.tolist()]
    present = np.array([category is not None for category in categories])
    categories = [category for category in categories if category is not None]
    if len({isinstance(category, str) for category in categories}) > 1:
        raise UnusableColumnError("both text and numbers")
    positions = np.where(present, np.cumsum(present) - 1, np.nan).astype(np.float32)
    return NumericColumn(positions[codes], categories or None)


def _category(value: Any) -> str | float | None:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value).__name__ == "NAType" or value != value:
        return None
    if isinstance(value, str | int | float):
        return value
    if type(value).__name__ == "Interval":  # Of `pd.cut`.
        return str(value)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, Real | Decimal):
        return float(value)
    raise UnusableColumnError(f"values of type {type(value).__name__}")
