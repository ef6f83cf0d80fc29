"""Tables and arrays, cut into blocks that need nothing but NumPy or SciPy."""

import dataclasses
import functools
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from raymesh.errors import ConfigError
from raymesh.lightgbm._data.columns import (
    ColumnKind,
    NumericColumn,
    UnusableColumnError,
    float_type,
    library_of,
    to_column,
)
from raymesh.lightgbm._data.dates import to_seconds
from raymesh.lightgbm._data.vocabulary import plain_text
from raymesh.lightgbm._engine.arrays import Array, Matrix, is_sparse, spans

_MAX_ROWS = 65_536
_MAX_CELLS = 1 << 19


@dataclass(frozen=True)
class ColumnRoles:
    """The columns that the user named. Without `features`, all the others are features."""

    features: tuple[str, ...] | None = None
    label: str | None = None
    weight: str | None = None
    group: str | None = None
    init_score: tuple[str, ...] = ()
    fold: str | None = None
    categorical: tuple[str | int, ...] = ()
    text: frozenset[str] | None = None
    """Once the training data has settled it, the columns that hold text."""
    dialect: str | None = None
    """That of the training data, as in `RowBlock`."""

    @property
    def label_name(self) -> str:
        """An unnamed `y` goes by a name that no feature is likely to have."""
        return "<y>" if self.label is None else self.label

    @property
    def targets(self) -> list[str]:
        names = (self.label_name, self.weight, self.group, *self.init_score, self.fold)
        return [name for name in names if name is not None]

    @functools.cached_property
    def named(self) -> frozenset[str]:
        categorical = [each for each in self.categorical if isinstance(each, str)]
        return frozenset([*(self.features or ()), *self.targets, *categorical])

    def choose(
        self, available: list[str], source: str, index: Sequence[str] = ()
    ) -> dict[str, str]:
        """Maps the columns to read to their names here, which may differ in case or in padding.

        Those in `index` count only if they are named.
        """
        missing = {name_key(name): name for name in sorted(self.named.difference(available))}
        own = {name: missing.get(name_key(name), name) for name in available if missing}
        own = {name: name if name in self.named else own.get(name, name) for name in available}
        wanted = {*(self.features or ()), *self.targets}
        if self.features is None:
            wanted |= set(own.values()) - set(index)
        for name, count in Counter(map(own.__getitem__, available)).items():
            if count > 1 and name in wanted:
                raise ConfigError(f"{source} has {count} columns named {name!r}")
        return {name: own[name] for name in available if own[name] in wanted}


def name_key(name: str) -> str:
    """NumPy writes "# " before a header."""
    return plain_text(name).removeprefix("# ").casefold()


@dataclass
class RowBlock:
    """Some rows of one source. An array's columns have no `names`, and count by position.

    `declared` and `exact` are as in `NumericColumn`. Only a text file's block has `null_words`,
    which are the ways in which the file's columns of numbers write a null. Its `dialect` is the
    file's separator and then its decimal mark, if it shows one.
    """

    source: str
    features: Matrix
    names: list[str] | None = None
    targets: dict[str, NumericColumn] = field(default_factory=dict)
    kinds: dict[str, ColumnKind] = field(default_factory=dict)
    categories: dict[str, list[Any]] = field(default_factory=dict)
    declared: frozenset[str] = frozenset()
    exact: dict[str, Array] = field(default_factory=dict)
    null_words: frozenset[str] | None = None
    dialect: str | None = None

    def __len__(self) -> int:
        return int(self.features.shape[0])

    def part(self, span: slice) -> "RowBlock":
        if span == slice(0, len(self)):
            return self
        targets = {
            name: NumericColumn(old.values[span], old.categories, is_time=old.is_time)
            for name, old in self.targets.items()
        }
        exact = {name: numbers[span] for name, numbers in self.exact.items()}
        return dataclasses.replace(self, features=self.features[span], targets=targets, exact=exact)

    def values(self, name: str) -> Array:
        """A column of a table, as it is stored."""
        if name in self.targets:
            return self.targets[name].values
        column: Array = self.features[:, (self.names or []).index(name)]
        return column

    def coded(self, name: str) -> NumericColumn:
        """A column of a table as positions among its distinct values, even if they are numbers."""
        values = self.values(name)
        if name in self.targets and self.targets[name].categories:
            return self.targets[name]
        if name in self.categories:
            return NumericColumn(values, self.categories[name])
        present = ~np.isnan(values)
        numbers, found = np.unique(self.exact.get(name, values)[present], return_inverse=True)
        positions = np.full(len(values), np.nan)
        positions[present] = found
        return NumericColumn(positions, numbers.tolist())


def block_rows(width: int) -> int:
    return min(_MAX_ROWS, max(1024, _MAX_CELLS // max(width, 1)))


def index_columns(schema: Any) -> list[str]:
    """The columns of an Arrow schema that only hold a pandas index."""
    stored = (schema.pandas_metadata or {}).get("index_columns", [])
    # Ray Data drops the metadata, and only the name shows an index then.
    unnamed = [name for name in schema.names if re.fullmatch(r"__index_level_\d+__", name)]
    return [name for name in stored if isinstance(name, str)] + unnamed


def to_blocks(data: Any, roles: ColumnRoles, source: str) -> Iterator[RowBlock]:
    """The blocks of a table, a matrix or `(X, y)`."""
    if isinstance(data, tuple) and len(data) != 2:
        raise ConfigError(f"{source} is a tuple but not (X, y); partitions go in a list")
    x, y = map(as_arrow, data if isinstance(data, tuple) else (data, None))
    table = columns_of(x, roles, source)
    matrix = _as_matrix(x, source) if table is None else None
    columns = {**(table or {}), **_targets_of(y, roles, source)}
    lengths = {len(column) for column in columns.values()}
    lengths |= set() if matrix is None else {matrix.shape[0]}
    if len(lengths) > 1:
        raise ConfigError(f"X and y of {source} differ in their rows: {sorted(lengths)}")
    names = None if table is None else [name for name in table if name not in roles.targets]
    width = len(columns) if matrix is None else 1 if is_sparse(matrix) else matrix.shape[1]
    for span in spans(max(lengths, default=0), block_rows(width)):
        found = {name: _read(column, span, name, source) for name, column in columns.items()}
        if names is None:
            features = _as_floats(matrix[span], source)  # type: ignore[index]
        else:
            features = _join([found[name] for name in names], span.stop - span.start)
        targets = {name: found[name].decoded() for name in roles.targets if name in found}
        kinds = {name: column.kind for name, column in (found | targets).items()}
        categories = {name: some for name in names or () if (some := found[name].categories)}
        declared = frozenset(name for name in names or () if found[name].is_declared)
        exact = {name: ids for name in names or () if (ids := found[name].exact) is not None}
        yield RowBlock(source, features, names, targets, kinds, categories, declared, exact)


def as_arrow(data: Any) -> Any:
    """A table or a column of polars, DuckDB or whatever else offers an Arrow stream."""
    is_known = library_of(data) == "pandas" or hasattr(data, "num_chunks") or _is_arrow_table(data)
    if is_known or not hasattr(data, "__arrow_c_stream__"):
        return data
    try:
        import pyarrow as pa
    except ImportError:
        kind = type(data).__name__
        raise ConfigError(f"a {kind} needs pyarrow: pip install 'raymesh[tables]'") from None
    chunks = pa.chunked_array(data)
    return pa.Table.from_struct_array(chunks) if pa.types.is_struct(chunks.type) else chunks


def _is_arrow_table(data: Any) -> bool:
    return library_of(data) == "pyarrow" and hasattr(data, "column_names")


def columns_of(table: Any, roles: ColumnRoles, source: str) -> dict[str, Any] | None:
    """The columns to read by name, or None if this is no table."""
    index: list[str] = []
    if isinstance(table, Mapping) or (library_of(table) == "pandas" and table.ndim == 2):
        columns = [(str(name), column) for name, column in table.items()]
    elif _is_arrow_table(table):
        columns = list(zip(table.column_names, table.columns, strict=True))
        index = index_columns(table.schema)
    else:
        return None
    by_name = dict(columns)
    chosen = roles.choose([name for name, _ in columns], source, index)
    if roles.features and not chosen and any(map(len, by_name.values())):  # No rows would count.
        raise ConfigError(f"{source} has no column {roles.features[0]!r}, only {[*by_name]!s:.200}")
    return {own: by_name[name] for name, own in chosen.items()}


def _targets_of(y: Any, roles: ColumnRoles, source: str) -> dict[str, Any]:
    if y is None:
        return {}
    table = columns_of(y, ColumnRoles(), source)
    if table is None:
        column = y if library_of(y) else np.atleast_1d(y)
        return {
            roles.label_name: column[:, 0] if getattr(column, "shape", ())[1:] == (1,) else column
        }
    if roles.label is None and len(table) == 1:
        return {roles.label_name: table.popitem()[1]}
    return {name: table[name] for name in roles.targets if name in table}


def _as_matrix(x: Any, source: str) -> Matrix:
    if not (is_sparse(x) or isinstance(x, np.ndarray)):
        lazy = next((name for name in ("collect", "compute") if hasattr(x, name)), None)
        raise ConfigError(
            f"{source} is a {'lazy ' * bool(lazy)}{type(x).__name__}; "
            f"pass {f'its {lazy}(), ' if lazy else ''}a "
            "DataFrame, an Arrow table, (X, y) with NumPy or SciPy, the path of Parquet or CSV "
            "files, a Ray Dataset, or a list of these or of loaders"
        )
    if x.ndim != 2:
        raise ConfigError(f"X of {source} must have two dimensions, not the shape {x.shape}")
    return x.tocsr() if is_sparse(x) else x


def _as_floats(matrix: Matrix, source: str) -> Matrix:
    if is_sparse(matrix):
        matrix = matrix.astype(float_type(matrix.data))
        matrix.sum_duplicates()
        return matrix
    if matrix.dtype.kind in "mM":
        return to_seconds(matrix)
    try:
        dtype = float_type(matrix) if matrix.dtype.kind in "biuf" else np.float64
        return np.ascontiguousarray(np.ma.filled(matrix.astype(dtype, copy=False), np.nan))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"X of {source} isn't all numbers ({error}); pass a table") from None


def _read(column: Any, span: slice, name: str, source: str) -> NumericColumn:
    try:
        return to_column(getattr(column, "iloc", column)[span])
    except UnusableColumnError as error:
        raise ConfigError(
            f"column {name!r} of {source} holds {error}, which LightGBM can't use; "
            "convert it, or leave it out with features="
        ) from None


def _join(columns: list[NumericColumn], rows: int) -> Matrix:
    dtype = np.result_type(np.float32, *{float_type(column.values) for column in columns})
    matrix = np.empty((rows, len(columns)), dtype)
    for position, column in enumerate(columns):
        matrix[:, position] = column.values
    return matrix
