"""What the driver asks of the members, and how each turns it into its rows."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from raymesh.errors import ConfigError
from raymesh.lightgbm._arrays import stable_hash
from raymesh.lightgbm._blocks import Roles
from raymesh.lightgbm._crew import Crew
from raymesh.lightgbm._model import Model
from raymesh.lightgbm._params import Params
from raymesh.lightgbm._schema import Schema, agree_on_schema
from raymesh.lightgbm._shares import Share, make_share
from raymesh.lightgbm._sources import Piece, read_share
from raymesh.lightgbm._state import describe
from raymesh.lightgbm._targets import TargetReader, count_classes


@dataclass(frozen=True)
class Job:
    """`unwatched` names the validation sets that are the training data, and can't stop it."""

    params: Params
    roles: Roles
    categorical: list[str | int]
    feval: list[Callable[..., Any]]
    earlier: Model | None
    reports_each_round: bool
    unwatched: list[str]
    data: list[Piece] = dataclasses.field(default_factory=list)
    valid: dict[str, list[Piece]] = dataclasses.field(default_factory=dict)


def load(crew: Crew, job: Job) -> tuple[Params, Schema, list[Share]]:
    """The parameters completed from the data, and this rank's training and validation shares."""
    blocks = list(read_share(job.data, job.roles, crew.rank, crew.size))
    schema = agree_on_schema(crew, blocks, job.roles, job.categorical, job.earlier)
    params = Params(job.params)
    params["num_class"] = count_classes(crew, blocks, job.roles, schema.classes, params)
    if schema.categorical:
        params["categorical_feature"] = schema.categorical
    _check(job, params, schema)
    reader = TargetReader(job.roles, schema.classes, params)
    shares = [make_share(crew, blocks, schema, reader, "the data")]
    roles = dataclasses.replace(job.roles, features=tuple(schema.names))
    for name, pieces in job.valid.items():
        blocks = list(read_share(pieces, roles, crew.rank, crew.size))
        shares.append(make_share(crew, blocks, schema, reader, f"valid_sets[{name!r}]", shares[0]))
    return params, schema, shares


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
    constraints = dict(enumerate(params.numbers("monotone_constraints")))
    for position in schema.categorical:
        if constraints.get(position):
            raise ConfigError(
                f"the categorical column {schema.names[position]!r} can't be monotone"
            )
