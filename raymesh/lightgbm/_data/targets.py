"""Labels, weights, queries and initial scores, checked against the objective."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from raymesh.errors import ConfigError
from raymesh.lightgbm._data.blocks import ColumnRoles, RowBlock
from raymesh.lightgbm._data.columns import look_up
from raymesh.lightgbm._engine.arrays import Array, mix_bits, stable_hash
from raymesh.lightgbm._engine.communicator import RankCommunicator
from raymesh.lightgbm._engine.params import MULTICLASS, RANKING, TrainParams

_MOST_CLASSES = 10_000
_LARGEST = float(np.finfo(np.float32).max)


def numbered_classes(
    comm: RankCommunicator,
    blocks: list[RowBlock],
    roles: ColumnRoles,
    params: TrainParams,
    known: list[Any] | None,
) -> list[Any] | None:
    """The classes of whole-number labels that LightGBM wouldn't take as they are, such as 1 and 2.

    `known` are `init_model`'s.
    """
    if params.objective not in ("binary", *MULTICLASS):
        return None
    if known and not isinstance(known[0], str):
        return known
    mine = [np.unique(_numbers(block, roles.label_name, "label")) for block in blocks]
    found = comm.allgather(np.unique(np.concatenate(mine))[:_MOST_CLASSES] if mine else None)
    labels = np.unique(np.concatenate([each for each in found if each is not None]))
    if params.objective == "binary":
        capacity, are_positions = 2, bool(np.isin(labels, (-1, 0, 1)).all())
    else:
        capacity = int(params.number("num_class", _MOST_CLASSES - 1))
        are_positions = labels[0] >= 0 and (labels[-1] < capacity or "num_class" not in params)
    # Where it gives more classes than there are labels, one of them is more likely a mistake.
    fits = len(labels) == capacity or ("num_class" not in params and 2 <= len(labels) < capacity)
    if are_positions or not fits or (labels != np.floor(labels.astype(np.float64))).any():
        return None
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
        capacity = 2 if objective == "binary" else params.number("num_class", len(classes))
        if not 2 <= len(classes) <= max(capacity, 2):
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


@dataclass(frozen=True)
class TargetReader:
    roles: ColumnRoles
    classes: list[Any] | None
    params: TrainParams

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
        values = _values(block, name, "label")
        categories = block.targets[name].categories
        numbers = {category: number for number, category in enumerate(classes)}
        if categories is None:
            unique, values = np.unique(values, return_inverse=True)
            categories = unique.tolist()
        for category in categories:
            if category not in numbers:
                raise ConfigError(
                    f"the label {name!r} of {block.source} holds {category!r}, which isn't a class "
                    "of the training data"
                )
        return look_up(values, np.array([numbers[category] for category in categories]))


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
    return mix_bits(values.astype(np.int64).view(np.uint64))
