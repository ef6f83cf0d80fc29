"""Labels, weights, queries and initial scores, checked against the objective."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from raymesh.errors import ConfigError
from raymesh.lightgbm._data.blocks import ColumnRoles, RowBlock
from raymesh.lightgbm._data.columns import look_up, may_be_rounded
from raymesh.lightgbm._data.dates import ORDERS, date_orders, text_seconds
from raymesh.lightgbm._data.init_model import kept_classes
from raymesh.lightgbm._data.vocabulary import Vocabulary
from raymesh.lightgbm._engine.arrays import Array, mix_bits, stable_hash
from raymesh.lightgbm._engine.communicator import RankCommunicator
from raymesh.lightgbm._engine.model_text import ModelText
from raymesh.lightgbm._engine.params import MULTICLASS, RANKING, TrainParams

_MOST_CLASSES = 10_000
_MOST_FOLDS = 100
_LARGEST = float(np.finfo(np.float32).max)


def numbered_classes(
    comm: RankCommunicator,
    blocks: list[RowBlock],
    roles: ColumnRoles,
    params: TrainParams,
    init_model: ModelText | None,
) -> list[Any] | None:
    """The classes of whole-number labels that aren't positions, such as 1 and 2, or 200 and 404."""
    if params.objective not in ("binary", *MULTICLASS):
        return None
    mine = [np.unique(_numbers(block, roles.label_name, "label")) for block in blocks]
    found = comm.allgather(np.unique(np.concatenate(mine))[:_MOST_CLASSES] if mine else None)
    labels = np.unique(np.concatenate([each for each in found if each is not None]))
    if init_model is not None and init_model.class_names is not None:
        return kept_classes(init_model.class_names, labels.tolist())
    if (labels != np.floor(labels.astype(np.float64))).any():
        return None
    if params.objective == "binary":
        capacity = 2
        are_positions = len(labels) <= 2 and bool(np.isin(labels, (-1, 0, 1)).all())
        if labels.tolist() == [-1, 0, 1]:
            raise ConfigError("the label holds -1, 0 and 1, but binary takes only two classes")
    else:
        capacity = int(params.number("num_class", 0))
        room = capacity or max(len(labels), init_model.classes if init_model else 2)
        are_positions = labels[0] >= 0 and labels[-1] < room
    if not capacity and len(labels) >= _MOST_CLASSES:
        raise ConfigError(
            f"the label has {_MOST_CLASSES} values or more. If they are classes, number them from "
            "0 and set num_class. Otherwise use the objective regression"
        )
    # If the labels are more or fewer than the classes asked for, one is more likely a mistake.
    if are_positions or capacity not in (0, len(labels)):
        return None
    if init_model is not None and init_model.labels is not None:
        return kept_classes(init_model.labels, labels.tolist())
    return [int(label) for label in labels]


def count_classes(
    comm: RankCommunicator,
    blocks: list[RowBlock],
    roles: ColumnRoles,
    classes: list[Any] | None,
    params: TrainParams,
    fewest: int,
) -> int:
    """The scores a row has. Without num_class, all shards' labels decide, from `fewest` up."""
    objective, label = params.objective, roles.label_name
    if classes is not None:
        if objective not in ("binary", "custom", *MULTICLASS):
            text = [block.source for block in blocks if block.kinds.get(label) == "text"]
            raise ConfigError(
                f"the label {label!r} of {next(iter(text), 'the data')} holds text, which needs "
                f"the objective binary or multiclass, not {objective}"
            )
        if len(classes) < 2:
            raise ConfigError(f"the label {label!r} has only one class, {classes[0]!r}")
        capacity = 2 if objective == "binary" else params.number("num_class", len(classes))
        if len(classes) > max(capacity, 2):
            raise ConfigError(
                f"the label {label!r} has {len(classes)} classes ({str(classes[:5])[1:-1]}), "
                f"but {objective} is set up for {max(capacity, 2):g}"
            )
    if objective not in MULTICLASS or "num_class" in params:
        return params.classes
    if classes is not None:
        return len(classes)
    highest = max((int(_numbers(block, label, "label").max()) for block in blocks), default=0)
    return max(2, fewest, 1 + max(comm.allgather(highest)))


def number_folds(
    comm: RankCommunicator, blocks: list[RowBlock], name: str, *, need_order: bool
) -> dict[Any, int]:
    """Maps each value of the fold column to its place among them, from the lowest up."""
    mine: set[Any] = set()
    for block in blocks:
        _values(block, name, "fold")
        if len(mine) <= _MOST_FOLDS:
            mine.update(block.coded(name).categories or ())
    values = sorted(set().union(*comm.allgather(mine)))
    if len(values) > _MOST_FOLDS:
        raise ConfigError(
            f"the fold column {name!r} has over {_MOST_FOLDS} values, and each would get a model. "
            "Give it fewer, such as the year of a date, or an id modulo 5"
        )
    if need_order and isinstance(values[0], str):
        orders = date_orders(values)
        if len(orders) not in (1, len(ORDERS)):
            raise ConfigError(
                f"expanding needs folds that have an order, but the column {name!r} holds text "
                f"such as {values[0]!r}. Number them, or write dates as in 2024-01-31"
            )
        values = [values[place] for place in np.argsort(text_seconds(values, min(orders)))]
    return {value: place for place, value in enumerate(values)}


@dataclass(frozen=True)
class TargetReader:
    roles: ColumnRoles
    classes: list[Any] | None
    params: TrainParams
    folds: dict[Any, int] | None = None
    """From `number_folds`, for the training data of a cross-validation."""

    def read(self, block: RowBlock, *, weighted: bool) -> dict[str, Array]:
        targets = {"label": self._label(block).astype(np.float32)}
        if weighted and self.roles.weight is not None:
            weights = _numbers(block, self.roles.weight, "weight")
            _require(weights >= 0, weights, block, self.roles.weight, "weights can't be negative")
            targets["weight"] = weights.astype(np.float32)
        if self.roles.group is not None:
            targets["query"] = _query_keys(block, self.roles.group)
        if self.roles.init_score:
            columns = [_numbers(block, name, "init_score") for name in self.roles.init_score]
            targets["offset"] = np.stack(columns, axis=1, dtype=np.float64)
        if self.folds:
            column = block.coded(str(self.roles.fold))
            numbers = np.array([self.folds[value] for value in column.categories or ()], np.uint8)
            targets["fold"] = look_up(column.values, numbers)
        return targets

    def _label(self, block: RowBlock) -> Array:
        name, objective = self.roles.label_name, self.params.objective
        if self.classes is not None:
            return self._class_numbers(block, self.classes)
        labels = _numbers(block, name, "label").astype(np.float64)

        def require(valid: Array, what: str) -> None:
            _require(valid, labels, block, name, f"the labels of {objective} must be {what}")

        if objective == "binary":
            require(np.isin(labels, (-1, 0, 1)), "0 or 1, or two other whole numbers or strings")
        elif objective in (*MULTICLASS, *RANKING):
            count = self.params.classes
            if objective in RANKING:
                count = len(self.params.numbers("label_gain")) or 31
            valid = labels == np.clip(np.floor(labels), 0, count - 1)
            require(valid, f"whole numbers from 0 to {count - 1}")
        elif objective in ("poisson", "tweedie", "gamma"):
            require(labels >= 0, "0 or more")
        elif objective.startswith("cross_entropy"):
            require((labels >= 0) & (labels <= 1), "from 0 to 1")
        return labels

    def _class_numbers(self, block: RowBlock, classes: list[Any]) -> Array:
        name = self.roles.label_name
        _values(block, name, "label")
        column, where = block.coded(name), f"the label {name!r} of {block.source}"
        categories = column.categories or []
        positions = Vocabulary(classes).codes(categories, where)
        for category in itertools.compress(categories, np.isnan(positions)):
            raise ConfigError(
                f"{where} holds {category!r}, which isn't a class of the training data"
            )
        return look_up(column.values, positions)


def _values(block: RowBlock, name: str, role: str) -> Array:
    if name not in block.targets:
        if name == ColumnRoles().label_name:
            raise ConfigError(f"{block.source} has no label: name its column with label=")
        others = f"; it has {block.names!s:.200}" if block.names else ""
        raise ConfigError(f"{block.source} has no column {name!r} for the {role}{others}")
    values = block.targets[name].values
    if np.isnan(values).any():
        raise ConfigError(f"the {role} column {name!r} of {block.source} holds a null")
    return values


def _numbers(block: RowBlock, name: str, role: str) -> Array:
    values = _values(block, name, role)
    if block.targets[name].categories:
        raise ConfigError(f"the {role} column {name!r} of {block.source} holds text, not numbers")
    if block.targets[name].is_time:
        raise ConfigError(f"the {role} column {name!r} of {block.source} holds times, not numbers")
    finite = np.abs(values, dtype=np.float64) <= _LARGEST
    _require(finite, values, block, name, f"the {role} must be finite")
    return values


def _require(valid: Array, values: Array, block: RowBlock, name: str, rule: str) -> None:
    if not valid.all():
        raise ConfigError(f"column {name!r} of {block.source} holds {values[~valid][0]:g}: {rule}")


def _query_keys(block: RowBlock, name: str) -> Array:
    """A key for each query id, the same whether a shard stores 7 or 7.0."""
    values = _values(block, name, "group")
    if categories := block.targets[name].categories:
        return look_up(
            values, np.array([stable_hash(category) for category in categories], np.uint64)
        )
    if values.dtype.kind == "f":
        _require(values == np.floor(values), values, block, name, "query ids can't be fractions")
        rule = "a float rounds query ids this large; store them as whole numbers or as text"
        _require(~may_be_rounded(values), values, block, name, rule)
    return mix_bits(values.astype(np.int64).view(np.uint64))
