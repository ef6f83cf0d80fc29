"""What the driver asks of the members, and how each turns it into its rows."""

import dataclasses
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from raymesh.errors import ConfigError
from raymesh.lightgbm._data.blocks import Block, Roles
from raymesh.lightgbm._data.init_model import doubts
from raymesh.lightgbm._data.schema import Schema, agree_on_schema
from raymesh.lightgbm._data.shards import Share, make_share
from raymesh.lightgbm._data.sources import Piece, read_share
from raymesh.lightgbm._data.targets import TargetReader, count_classes
from raymesh.lightgbm._engine.arrays import stable_hash
from raymesh.lightgbm._engine.c_api import spell
from raymesh.lightgbm._engine.communicator import Crew
from raymesh.lightgbm._engine.limits import check_score_count
from raymesh.lightgbm._engine.model_text import Model
from raymesh.lightgbm._engine.params import PER_FEATURE, Params
from raymesh.lightgbm._training.checkpoint import describe
from raymesh.lightgbm._training.forced_files import check_files, read_files


@dataclass(frozen=True)
class Job:
    """`unwatched` names the validation sets that are the training data, and can't stop it.

    `categorical` is None for "auto". `forced` has the JSON of the files that the driver found.
    """

    params: Params
    roles: Roles
    categorical: list[str | int] | None
    feval: list[Callable[..., Any]]
    earlier: Model | None
    reports_each_round: bool
    unwatched: list[str]
    forced: dict[str, Any]
    data: list[Piece] = dataclasses.field(default_factory=list)
    valid: dict[str, list[Piece]] = dataclasses.field(default_factory=dict)


class Loaded(NamedTuple):
    """The parameters completed from the data, and this rank's training and validation shares.

    `schema.categorical` adds `init_model`'s to the parameter's, as a checkpoint has them apart.
    """

    params: Params
    schema: Schema
    shares: list[Share]
    forced: dict[str, Any]
    warnings: list[str]


def load(crew: Crew, job: Job) -> Loaded:
    blocks = list(read_share(job.data, job.roles, crew.rank, crew.size))
    earlier, categorical = job.earlier, job.categorical or []
    schema = agree_on_schema(crew, blocks, job.roles, categorical, earlier)
    params, fewest = Params(job.params), earlier.classes if earlier else 1
    params["num_class"] = count_classes(crew, blocks, job.roles, schema.classes, params, fewest)
    if schema.categorical:
        params["categorical_feature"] = schema.categorical
    warnings: list[str] = []
    if earlier is not None:
        given = job.roles.features or next((block.names for block in blocks), None)
        is_reordered = any(crew.allgather(list(given or schema.names) != schema.names))
        warnings += doubts(earlier, params, categorical, schema.classes, is_reordered)
        missing = earlier.categorical - set(schema.categorical)
        if job.categorical is None:
            both = sorted([*schema.categorical, *missing])
            schema = dataclasses.replace(schema, categorical=both)
        elif missing:
            names = [schema.names[position] for position in sorted(missing)]
            warnings.append(f"categorical_feature leaves out {names}, which init_model had in it")
    _check(job, params, schema)
    forced = crew.broadcast(read_files(params, job.forced) if crew.rank == 0 else {})
    check_files(params, forced, len(schema.names))
    shares = _make_shares(crew, job, blocks, schema, params)
    return Loaded(params, schema, shares, forced, warnings)


def _make_shares(
    crew: Crew, job: Job, blocks: list[Block], schema: Schema, params: Params
) -> list[Share]:
    reader = TargetReader(job.roles, schema.classes, params)
    shares = [make_share(crew, blocks, schema, reader, "the data")]
    largest = max(crew.allgather(len(shares[0])))
    check_score_count(largest, params.classes, "the data", "use more members")
    roles = dataclasses.replace(job.roles, features=tuple(schema.names))
    for key, pieces in job.valid.items():
        blocks, name = list(read_share(pieces, roles, crew.rank, crew.size)), f"valid_sets[{key!r}]"
        shares.append(make_share(crew, blocks, schema, reader, name, shares[0]))
        check_score_count(shares[-1].total, params.classes, name, "validate on fewer rows")
    return shares


def fingerprint(crew: Crew, job: Job, schema: Schema, shares: list[Share]) -> dict[str, str]:
    """What a checkpoint must match. It is the same for any order and sharding of the rows."""
    sums = crew.allgather([int(share.columns["hash"].sum()) for share in shares])
    names = ["data", *(f"valid_sets[{name!r}]" for name in job.valid)]
    inputs = {
        name: f"{share.total} rows with checksum {sum(parts) % 2**64:016x}"
        for name, share, *parts in zip(names, shares, *sums, strict=True)
    }
    columns = stable_hash(schema.names, schema.vocabularies, schema.classes)
    inputs["the set of columns"] = f"{len(schema.names)} features with checksum {columns:016x}"
    if job.earlier is not None:
        inputs["init_model"] = f"a model with checksum {stable_hash(job.earlier.trees):016x}"
    if job.feval:
        inputs["feval"] = ", ".join(map(describe, job.feval))
    return inputs


def _check(job: Job, params: Params, schema: Schema) -> None:
    if (given := len(job.roles.init_score)) not in (0, params.classes):
        raise ConfigError(f"init_score needs {params.classes} columns, one a class, not {given}")
    if job.earlier is not None and job.earlier.classes != params.classes:
        raise ConfigError(f"init_model has {job.earlier.classes} classes, not {params.classes}")
    width = len(schema.names)
    for name in PER_FEATURE:
        if (given := len(params.numbers(name))) not in (0, width):
            raise ConfigError(f"{name} needs {width} values, one a feature, not {given}")
    _check_interactions(spell(params.get("interaction_constraints", "")), width)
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
