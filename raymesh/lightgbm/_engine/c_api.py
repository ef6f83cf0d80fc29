"""The part of LightGBM's C API that members use.

The Python package can't fill a dataset block by block, and importing it loads scikit-learn and
pandas, which would cost every member seconds and more memory than many a shard of the data.
"""

import ctypes
import functools
import importlib.util
import json
import runpy
from collections.abc import Iterator, Mapping, Sequence
from ctypes import byref, c_double, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from raymesh.errors import ConfigError
from raymesh.lightgbm._engine.arrays import Array, Matrix, is_sparse

_TYPE_CODES = {"float32": 0, "float64": 1, "int32": 2, "int64": 3}
_RAW_SCORE, _LEAF_INDEX = 1, 2


class NativeError(Exception):
    """LightGBM's library reported an error."""


@functools.cache
def _library() -> ctypes.CDLL:
    spec = importlib.util.find_spec("lightgbm")
    if spec is None or spec.origin is None:
        raise ConfigError("LightGBM isn't installed on this node: pip install lightgbm")
    # LightGBM's own search, which a distribution such as conda-forge patches to fit its layout.
    library: ctypes.CDLL = runpy.run_path(str(Path(spec.origin).with_name("libpath.py")))["_LIB"]
    library.LGBM_GetLastError.restype = ctypes.c_char_p
    return library


def _call(function: str, *args: Any) -> None:
    """An array goes as its `ctypes` view, which keeps it alive while LightGBM runs."""
    converted = [arg.ctypes if isinstance(arg, np.ndarray) else arg for arg in args]
    if getattr(_library(), f"LGBM_{function}")(*converted):
        raise NativeError(_library().LGBM_GetLastError().decode(errors="replace").strip())


def _text(function: str, *args: Any) -> str:
    needed = c_int64(1 << 16)
    while True:
        buffer = ctypes.create_string_buffer(needed.value)
        _call(function, *args, c_int64(len(buffer)), byref(needed), buffer)
        if needed.value <= len(buffer):
            return buffer.value.decode()


def _pointers(target: Array, offsets: Array) -> Any:
    # Imported here, since the transport needs Linux and predicting doesn't.
    from raymesh._memory.pointers import PointerTable

    return PointerTable(target, offsets)


def format_param(value: Any) -> str:
    """A parameter's value as LightGBM reads it."""
    if isinstance(value, list | tuple | np.ndarray):
        return ",".join(f"[{format_param(item)}]" if np.ndim(item) else str(item) for item in value)
    return str(value)


def _encode(params: Mapping[str, Any]) -> bytes:
    """LightGBM ends a value at a space, and would drop the rest of "auc, l2"."""
    return " ".join(
        "".join(f"{name}={format_param(params[name])}".split()) for name in params
    ).encode()


def _csr_arguments(matrix: Matrix) -> tuple[Any, ...]:
    return (
        np.ascontiguousarray(matrix.indptr),
        _TYPE_CODES[matrix.indptr.dtype.name],
        np.ascontiguousarray(matrix.indices, np.int32),
        np.ascontiguousarray(matrix.data),
        _TYPE_CODES[matrix.dtype.name],
        c_int64(len(matrix.indptr)),
        c_int64(matrix.nnz),
        c_int64(matrix.shape[1]),
    )


def _dense_arguments(matrix: Array) -> tuple[Any, ...]:
    return np.ascontiguousarray(matrix), _TYPE_CODES[matrix.dtype.name], *matrix.shape


@functools.cache
def aliases() -> dict[str, list[str]]:
    """Every parameter's main name, with its aliases in order of precedence."""
    return dict(json.loads(_text("DumpParamAliases")))


def init_network(machines: str, port: int, minutes: int, count: int) -> None:
    """Connects this thread to the other `machines`, and waits for them."""
    _call("NetworkInit", machines.encode(), port, minutes, count)


def free_network() -> None:
    _call("NetworkFree")


class BinSample(NamedTuple):
    """The non-zero `values` of some `rows`, column after column, `counts` of them in each."""

    values: Array
    counts: Array
    rows: int


class _NativeHandle:
    _destructor: ClassVar[str]

    def __init__(self, constructor: str, *args: Any) -> None:
        self.handle = c_void_p()
        _call(constructor, *args, byref(self.handle))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        _call(self._destructor, self.handle)


class NativeDataset(_NativeHandle):
    _destructor = "DatasetFree"

    @classmethod
    def from_sample(
        cls, sample: BinSample, rows: int, total_rows: int, params: Mapping[str, Any]
    ) -> Self:
        """Room for `rows` of the `total_rows` that the sample was drawn from."""
        values, counts, sampled_rows = sample
        return cls(
            "DatasetCreateFromSampledColumn",
            _pointers(values, np.cumsum(counts) - counts),
            None,  # only bundling reads the values' row numbers
            len(counts),
            counts.astype(np.int32),
            sampled_rows,
            rows,
            c_int64(total_rows),
            _encode({**params, "enable_bundle": False}),
        )

    def with_same_bins(self, rows: int) -> "NativeDataset":
        return NativeDataset("DatasetCreateByReference", self.handle, c_int64(rows))

    def subset(self, rows: Array, params: Mapping[str, Any]) -> "NativeDataset":
        """A copy of the rows that have these rising numbers."""
        numbers = rows.astype(np.int32)
        return NativeDataset("DatasetGetSubset", self.handle, numbers, len(rows), _encode(params))

    def push(self, matrix: Matrix, start: int) -> None:
        if is_sparse(matrix):
            _call("DatasetPushRowsByCSR", self.handle, *_csr_arguments(matrix), c_int64(start))
        else:
            _call("DatasetPushRows", self.handle, *_dense_arguments(matrix), start)

    def set(self, field: str, values: Array) -> None:
        dtype = {"init_score": "float64", "group": "int32"}.get(field, "float32")
        flat = np.ascontiguousarray(values, dtype)
        _call("DatasetSetField", self.handle, field.encode(), flat, flat.size, _TYPE_CODES[dtype])

    def name_features(self, names: Sequence[str]) -> None:
        encoded = (ctypes.c_char_p * len(names))(*(name.encode() for name in names))
        _call("DatasetSetFeatureNames", self.handle, encoded, len(names))


class NativeBooster(_NativeHandle):
    """Scores have one row a class. Set 0 is the training set, and validation sets follow."""

    _destructor = "BoosterFree"

    @classmethod
    def create(cls, dataset: NativeDataset, params: Mapping[str, Any]) -> Self:
        return cls("BoosterCreate", dataset.handle, _encode(params))

    @classmethod
    def load(cls, model: str) -> Self:
        return cls("BoosterLoadModelFromString", model.encode(), byref(c_int()))

    def _count(self, function: str, *args: Any) -> int:
        count = c_int()
        _call(function, self.handle, *args, byref(count))
        return count.value

    def add_valid(self, dataset: NativeDataset) -> None:
        _call("BoosterAddValidData", self.handle, dataset.handle)

    def reset(self, params: Mapping[str, Any]) -> None:
        _call("BoosterResetParameter", self.handle, _encode(params))

    def grow(self, gradients: Array, hessians: Array) -> bool:
        """Adds a round, and says whether any of its trees has a split."""
        return not self._count("BoosterUpdateOneIterCustom", gradients, hessians)

    def roll_back(self) -> None:
        _call("BoosterRollbackOneIter", self.handle)

    def rounds(self) -> int:
        return self._count("BoosterGetCurrentIteration")

    def set_leaf(self, tree: int, leaf: int, value: float) -> None:
        _call("BoosterSetLeafValue", self.handle, tree, leaf, c_double(value))

    def text(self, start: int = 0, rounds: int = -1) -> str:
        return _text("BoosterSaveModelToString", self.handle, start, rounds, 0)

    def read_scores(self, dataset: int, into: Array) -> Array:
        _call("BoosterGetPredict", self.handle, dataset, byref(c_int64()), into)
        return into

    def metrics(self) -> Iterator[tuple[str, float]]:
        count, width = self._count("BoosterGetEvalCounts"), 256
        names = np.zeros(count, f"S{width}")
        pointers = _pointers(names, np.arange(count))
        sizes = byref(c_int()), c_size_t(width), byref(c_size_t())
        _call("BoosterGetEvalNames", self.handle, count, *sizes, pointers)
        values = np.empty(count)
        _call("BoosterGetEval", self.handle, 0, byref(c_int()), values)
        return zip((name.decode() for name in names.tolist()), values.tolist(), strict=True)

    def predict(self, matrix: Matrix, params: Mapping[str, Any], *, leaves: bool = False) -> Array:
        """A row's raw scores, or its leaf in every tree."""
        width = self._count("BoosterNumberOfTotalModel" if leaves else "BoosterGetNumClasses")
        result = np.empty((matrix.shape[0], width))
        kind = _LEAF_INDEX if leaves else _RAW_SCORE
        rest = kind, 0, -1, _encode(params), byref(c_int64()), result
        if is_sparse(matrix):
            _call("BoosterPredictForCSR", self.handle, *_csr_arguments(matrix), *rest)
        else:
            _call("BoosterPredictForMat", self.handle, *_dense_arguments(matrix), 1, *rest)
        return result
