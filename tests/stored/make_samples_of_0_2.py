"""Writes awkward-0.2/ into the current directory. Needs raymesh 0.2, and tests/ on PYTHONPATH."""

import pickle
import tempfile
from pathlib import Path

import numpy as np
import torch
from stored import awkward
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import raymesh
from raymesh import Scale, Slice, TpuSlice
from raymesh.transport import Ability, Host

FOLDER = Path("awkward-0.2")
PARAMS = {"num_leaves": 4, "min_data_in_leaf": 2, "min_data_per_group": 2, "verbosity": -1}


class ByValue:
    """A class of a script is stored whole. This one has no code, which ties a file to a Python."""


def commit(sharded):
    me = raymesh.context()
    me.init_process_group()
    devices = init_device_mesh("cpu", (2,))
    by_value = ByValue()
    by_value.tensor = torch.ones(2)
    state = awkward.state() | {
        "by_value": by_value,
        "replicated": distribute_tensor(awkward.WHOLE, devices, [Replicate()]),
    }
    if sharded:
        rows = distribute_tensor(awkward.WHOLE, devices, [Shard(0)])
        columns = awkward.WHOLE.numpy()[:, 2 * me.rank : 2 * me.rank + 2]
        state |= {
            "rows": rows,
            "tied_rows": rows,
            "one_row": distribute_tensor(awkward.WHOLE[:1], devices, [Shard(0)]),
            "columns": Slice(columns, (0, 2 * me.rank), (5, 3)),
            "in_tuple": awkward.Pair(Slice(torch.tensor([me.rank]), (me.rank,), (2,)), "b"),
            f"stage{me.rank}": torch.full((2,), me.rank),
        }
    else:
        state["bytes"] = awkward.LARGE_BYTES
    me.commit(state)


def fail(_, error):
    raise error


def fail_with_two_arguments(_):
    raise awkward.TwoArgumentError("disk", 3)


def receive_another_region(_):
    me = raymesh.context()
    me.init_process_group()
    rows = distribute_tensor(awkward.WHOLE, init_device_mesh("cpu", (2,)), [Shard(0)])
    if me.rank == 0:
        me.send(rows, to=1).result()
    else:
        me.recv(0).result()


def error_of(future):
    try:
        future.result()
    except raymesh.MemberError as error:
        error.remote_traceback = "Traceback"  # The frames name this machine's directories.
        return error


async def exchange(_):
    me = raymesh.context()
    if me.rank == 0:
        await me.publish("policy", {"piece": np.arange(4.0)})
        await me.send(np.zeros(1 << 20, np.uint8), to=1)
    else:
        await me.recv(0)
    return await me.fetch("policy"), await me.route(1 - me.rank)


def store(name, value):
    (FOLDER / f"{name}.pickle").write_bytes(pickle.dumps(value))


def store_checkpoints(mesh):
    for name, sharded in (("checkpoint-v2", False), ("checkpoint-v3", True)):
        mesh.run(commit, scale=2, args=(sharded,), checkpoint_dir=FOLDER / name).result()
        (FOLDER / name / "writer.lock").unlink()


def store_values(mesh):
    with mesh.spawn(object, scale=2, name="pair").result() as group:
        published, route = group.call(exchange).result()[1]
        values = {
            "published": published,
            "route": route,
            "status": mesh.status().result(),
            "slice": Slice(np.arange(6).reshape(2, 3).T, [1, 0], [4, 2]),
            "scale": Scale(4, 12, cpus=0, tpu=TpuSlice("v6e", "4x4")),
            "patient_scale": Scale(2, stuck_timeout=5.0),
            "ability": Ability(problem="no port"),
            "host": Host("127.0.0.1", "cuda", "GPU-8f2a"),
            "stop": raymesh.lightgbm.StopTraining("enough"),
        }
        errors = {
            "config": error_of(group[1].call(fail, raymesh.ConfigError("a bad argument"))),
            "transport": error_of(group[1].call(fail, raymesh.TransportError("it broke"))),
            "two_arguments": error_of(group[1].call(fail_with_two_arguments)),
            "region": error_of(group.call(receive_another_region)),
        }
        store("values", values)
        store("errors", errors)


def store_models(mesh):
    table = awkward.table()
    features = table.drop(columns="label")
    params = PARAMS | {"objective": "multiclass", "num_class": 3}
    with tempfile.TemporaryDirectory() as directory:
        result = raymesh.lightgbm.train(
            mesh, params, table, label="label", num_boost_round=3, scale=2, checkpoint_dir=directory
        ).result()
        newest = max(Path(directory).glob("*.ckpt"))
        (FOLDER / "lightgbm-state").mkdir()
        (FOLDER / "lightgbm-state" / newest.name).write_bytes(newest.read_bytes())
    result.save(FOLDER / "lightgbm-model.json")
    options = {"n_estimators": 2, "scale": 2, "mesh": mesh, **PARAMS}
    grades = np.arange(len(table)) % 4
    models = {
        "result": result,
        "classifier": raymesh.lightgbm.Classifier(**options).fit(features, table["label"]),
        "regressor": raymesh.lightgbm.Regressor(**options).fit(features, grades),
        "ranker": raymesh.lightgbm.Ranker(**options).fit(features, grades, group=[10] * 12),
    }
    predictions = {name: model.predict(features).tolist() for name, model in models.items()}
    store("lightgbm", {"models": models, "predictions": predictions})


FOLDER.mkdir()
with (
    raymesh.testing.Cluster(num_cpus=4) as cluster,
    raymesh.start(cluster.address, name="lab") as mesh,
):
    store_models(mesh)
    store_checkpoints(mesh)
    store_values(mesh)
