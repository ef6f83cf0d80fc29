"""What the driver asks of the members, and how each turns it into its rows."""

import dataclasses
import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import raymesh
from raymesh.errors import ConfigError
from raymesh.lightgbm._data.blocks import ColumnRoles, RowBlock
from raymesh.lightgbm._data.init_model import positional_warnings
from raymesh.lightgbm._data.schema import FeatureSchema, agree_on_schema
from raymesh.lightgbm._data.shards import Shard, make_shard
from raymesh.lightgbm._data.sources import Fragment, read_shard
from raymesh.lightgbm._data.targets import (
    TargetReader,
    count_classes,
    number_folds,
    numbered_classes,
)
from raymesh.lightgbm._engine.arrays import mix_bits, stable_hash
from raymesh.lightgbm._engine.c_api import format_param
from raymesh.lightgbm._engine.communicator import RankCommunicator
from raymesh.lightgbm._engine.limits import check_score_count
from raymesh.lightgbm._engine.model_text import ModelText
from raymesh.lightgbm._engine.params import PER_FEATURE, TrainParams
from raymesh.lightgbm._training.checkpoint import describe_setting
from raymesh.lightgbm._training.folds import Folds
from raymesh.lightgbm._training.forced_files import check_files, read_files
from raymesh.lightgbm._training.kept import kept


@dataclass(frozen=True)
class JobRows:
    """`same_as_training` names the validation sets that are the training data, and can't stop it.

    `categorical` is None for "auto". With `are_kept`, other fits will follow on the same members,
    and `checksums` are those of the rows that `load_rows` found.

    An estimator may give weights or initial scores to its validation sets only, and
    `training_roles` then lacks them. It gives a classifier's labels as positions, and
    `class_names` says what they stand for.
    """

    id: str
    roles: ColumnRoles
    categorical: list[str | int] | None
    same_as_training: list[str]
    are_kept: bool
    data: list[Fragment]
    valid: dict[str, list[Fragment]]
    checksums: dict[str, str] | None = None
    training_roles: ColumnRoles | None = None
    class_names: list[Any] | None = None


@dataclass(frozen=True)
class TrainingJob:
    """`categorical` may also come from `params`. `forced` has the JSON that the driver found."""

    id: str
    rows: JobRows
    params: TrainParams
    categorical: list[str | int] | None
    feval: list[Callable[..., Any]]
    init_model: ModelText | None
    reports_each_round: bool
    has_callbacks: bool
    forced: dict[str, Any]
    folds: Folds | None


class LoadedJob(NamedTuple):
    """The parameters completed from the data, and this rank's training and validation shards.

    `schema.categorical` adds `init_model`'s to the parameter's, as a checkpoint has them apart.
    """

    params: TrainParams
    schema: FeatureSchema
    shards: list[Shard]
    forced: dict[str, Any]
    warnings: list[str]


def load_rows(rows: JobRows) -> tuple[int, dict[str, str]]:
    """Reads the rows, and checks them as far as no objective is needed.

    It returns their count and their checksums.
    """
    comm = RankCommunicator(raymesh.context())
    blocks = _read(comm, rows, None, rows.roles)
    schema = agree_on_schema(comm, blocks, rows.roles, rows.categorical, None)
    any_objective = TrainParams(objective="custom")
    folds = None
    if rows.roles.fold is not None:
        folds = number_folds(comm, blocks, rows.roles.fold, need_order=False)
    shards = _make_shards(comm, rows, list(rows.valid), blocks, schema, any_objective, folds=folds)
    checksums = _checksums(comm, rows, schema, shards)
    if folds:  # A row's hash leaves its fold out.
        in_folds = mix_bits(shards[0].columns["hash"] + shards[0].columns["fold"])
        checksums["folds"] = f"{sum(comm.allgather(int(in_folds.sum()))) % 2**64:016x}"
    if rows.checksums not in (None, checksums):
        kept.forget()
        raise ConfigError(
            "the members had to read the data again, and it has changed since prepare. Call "
            "prepare again, and leave its files as they are while it is open"
        )
    kept.checked_share = _share(comm, rows)
    return shards[0].total, checksums


def load_job(comm: RankCommunicator, job: TrainingJob, *, alone: bool = False) -> LoadedJob:
    """With `alone`, rank 0 gets all the rows."""
    roles, init_model, categorical = job.rows.roles, job.init_model, job.categorical or []
    if job.rows.checksums and any(comm.allgather(kept.checked_share != _share(comm, job.rows))):
        load_rows(job.rows)
    blocks = _read(comm, job.rows, None, roles)
    schema = agree_on_schema(comm, blocks, roles, categorical, init_model)
    params, fewest = TrainParams(job.params), init_model.classes if init_model else 1
    if schema.classes is None and job.rows.class_names is None:
        classes = numbered_classes(comm, blocks, roles, params, init_model)
        schema = dataclasses.replace(schema, classes=classes)
    params["num_class"] = count_classes(comm, blocks, roles, schema.classes, params, fewest)
    if schema.categorical:
        params["categorical_feature"] = schema.categorical
    warnings: list[str] = []
    if init_model is not None:
        given = roles.features or next((block.names for block in blocks), None)
        if any(comm.allgather(list(given or schema.names) != schema.names)):
            warnings += positional_warnings(init_model, params, categorical)
        missing = init_model.categorical - set(schema.categorical)
        if job.categorical is None:
            both = sorted([*schema.categorical, *missing])
            schema = dataclasses.replace(schema, categorical=both)
        elif missing:
            names = [schema.names[position] for position in sorted(missing)]
            warnings.append(f"categorical_feature leaves out {names}, which init_model had in it")
    _check(job, params, schema)
    forced = comm.broadcast(read_files(params, job.forced) if comm.rank == 0 else {})
    check_files(params, forced, len(schema.names))
    valid = [] if job.folds else list(job.rows.valid)
    folds = None
    if job.folds and roles.fold is not None:
        folds = number_folds(comm, blocks, roles.fold, need_order=job.folds.expanding)
    shards = _make_shards(comm, job.rows, valid, blocks, schema, params, alone, folds)
    if job.rows.class_names not in (None, list(range(max(params.classes, 2)))):
        schema = dataclasses.replace(schema, classes=job.rows.class_names)
    if init_model is not None and init_model.class_names is None and schema.classes:
        warnings.append(
            f"init_model doesn't name its classes, so they are taken to be {schema.classes}"
        )
    return LoadedJob(params, schema, shards, forced, warnings)


def _share(comm: RankCommunicator, rows: JobRows) -> Hashable:
    """Names this rank's part of the data."""
    return rows.id, comm.rank, comm.size


def _read(
    comm: RankCommunicator, rows: JobRows, name: str | None, roles: ColumnRoles
) -> list[RowBlock]:
    """This rank's part of the validation set of that name, or else of the training data."""

    def read() -> list[RowBlock]:
        fragments = rows.data if name is None else rows.valid[name]
        return read_shard(comm, fragments, roles)

    return kept.blocks(_share(comm, rows), name, read) if rows.are_kept else read()


def _make_shards(
    comm: RankCommunicator,
    rows: JobRows,
    valid: list[str],
    blocks: list[RowBlock],
    schema: FeatureSchema,
    params: TrainParams,
    alone: bool = False,
    folds: dict[Any, int] | None = None,
) -> list[Shard]:
    reader = TargetReader(rows.roles, schema.classes, params)
    training_reader = TargetReader(rows.training_roles or rows.roles, schema.classes, params, folds)
    shards = [make_shard(comm, blocks, schema, training_reader, "the data", alone=alone)]
    largest = max(comm.allgather(len(shards[0])))
    check_score_count(largest, params.classes, "the data", "use more members")
    roles = schema.roles_after_training(rows.roles)
    for key in valid:
        blocks, name = _read(comm, rows, key, roles), f"valid_sets[{key!r}]"
        own = schema.for_dates_in(blocks, comm.allgather)
        shards.append(make_shard(comm, blocks, own, reader, name, shards[0]))
        check_score_count(shards[-1].total, params.classes, name, "validate on fewer rows")
    return shards


def fingerprint(
    comm: RankCommunicator, job: TrainingJob, schema: FeatureSchema, shards: list[Shard]
) -> dict[str, str]:
    """What a checkpoint must match. It is the same for any order and sharding of the rows."""
    inputs = _checksums(comm, job.rows, schema, shards)
    if job.init_model is not None:
        inputs["init_model"] = f"a model with checksum {stable_hash(job.init_model.trees):016x}"
    if job.feval:
        inputs["feval"] = ", ".join(map(describe_setting, job.feval))
    return inputs


def _checksums(
    comm: RankCommunicator, rows: JobRows, schema: FeatureSchema, shards: list[Shard]
) -> dict[str, str]:
    sums = comm.allgather([int(shard.columns["hash"].sum()) for shard in shards])
    names = ["data", *(f"valid_sets[{name!r}]" for name in rows.valid)][: len(shards)]
    checksums = {
        name: f"{shard.total} rows with checksum {sum(parts) % 2**64:016x}"
        for name, shard, *parts in zip(names, shards, *sums, strict=True)
    }
    columns = stable_hash(schema.names, schema.vocabularies, schema.classes)
    checksums["the set of columns"] = f"{len(schema.names)} features with checksum {columns:016x}"
    return checksums


def _check(job: TrainingJob, params: TrainParams, schema: FeatureSchema) -> None:
    if (given := len(job.rows.roles.init_score)) not in (0, params.classes):
        raise ConfigError(f"init_score needs {params.classes} columns, one a class, not {given}")
    if job.init_model is not None and job.init_model.classes != params.classes:
        raise ConfigError(f"init_model has {job.init_model.classes} classes, not {params.classes}")
    width = len(schema.names)
    for name in PER_FEATURE:
        if (given := len(params.numbers(name))) not in (0, width):
            raise ConfigError(f"{name} needs {width} values, one a feature, not {given}")
    _check_interactions(format_param(params.get("interaction_constraints", "")), width)
    constraints = dict(enumerate(params.numbers("monotone_constraints")))
    for position in schema.categorical:
        if constraints.get(position):
            raise ConfigError(
                f"the categorical column {schema.names[position]!r} can't be monotone"
            )


def _check_interactions(groups: str, width: int) -> None:
    """LightGBM would ignore a flat list, and crash on a feature that isn't there."""
    items = re.findall(r"[^\[\],\s]+", groups)
    if items and not ("[" in groups and all(i.isdecimal() and int(i) < width for i in items)):
        raise ConfigError(
            f"interaction_constraints takes lists of positions from 0 to {width - 1}, such as "
            f"[[0, 1], [2]], not {groups}"
        )
