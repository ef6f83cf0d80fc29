"""What release 0.1.0 pickled still loads, wherever its classes have moved."""

import dataclasses
import json
import pickle
import subprocess
import sys

import pytest
from samples import PICKLES, STORED, assert_has_the_fields_of, stored_json, unpickled
from waiting import WAIT

import raymesh
from raymesh import ConfigError, MemberError, Scale, TpuSlice, TransportError
from raymesh.testing import Node
from raymesh.transport import Ability, Host

(STATUS,) = stored_json("status-v1")["meshes"]
VALUES = {
    "scale": Scale(1, 2, cpus=0.5, labels={"zone": "!a"}, priority=3, grace=7.0),
    "scale-resources": Scale(2, gpus=1, resources={"disk": 2}, stuck_timeout=5.0),
    "scale-tpu": Scale(4, 12, cpus=0, tpu=TpuSlice("v6e", "4x4")),
    "tpu-slice": TpuSlice("v6e", "4x4"),
    "ability": Ability(problem="no port", speed=10, domain="a", distinct_gpus=True, note="slow"),
    "host": Host("127.0.0.1", "cuda", "GPU-8f2a"),
    "node": Node(STATUS["nodes"][0]["node_id"], "127.0.0.1"),
    "route": raymesh.Route(
        "shm",
        "the fastest that both ends can use (both ends share memory)",
        STATUS["routes"][0]["rejected"],
    ),
    "bench-result": raymesh.BenchResult.from_json((STORED / "bench-v1.json").read_text()),
}


@pytest.mark.parametrize("name", VALUES)
def test_a_value_equals_one_made_today(name):
    loaded = unpickled(name)
    assert (loaded, repr(loaded)) == (VALUES[name], repr(VALUES[name]))


def test_a_published_version():
    published = unpickled("published")
    assert type(published) is raymesh.Published
    assert (published.version, published.value["step"]) == (1, 7)
    assert published.value["weights"].tolist() == [0, 1, 2, 3]


def test_a_slice_and_a_status_with_a_published_key():
    files = (STORED / f"pickles-0.2/{name}.pickle" for name in ("slice", "status"))
    piece, status = (pickle.loads(file.read_bytes()) for file in files)
    assert type(piece) is raymesh.Slice
    assert (piece.tensor.tolist(), piece.offsets, piece.shape) == ([0, 1, 2, 3], (2,), (8,))
    (key,) = status.published
    assert dataclasses.astuple(key) == ("policy", 3, 4096, ("pair[0]",), {"pair[1]": 1})


def test_a_status_shows_the_last_safe_commit():
    status = pickle.loads((STORED / "pickles-0.2/status-with-commit.pickle").read_bytes())
    assert dataclasses.asdict(status)["groups"][0]["commit"] == {"number": 42, "age": 3.2}
    assert "last safe commit age metrics pair 42 3 s -" in " ".join(str(status).split())


def test_a_status_shows_a_draining_node():
    status = pickle.loads((STORED / "pickles-0.2/status-with-drain.pickle").read_bytes())
    assert [(node.state, node.deadline) for node in status.nodes] == [("draining", 1.8e9)]
    assert "draining until" in str(status)


def test_a_status_with_every_part():
    status = unpickled("status")
    assert type(status) is raymesh.Status
    fields = json.loads(json.dumps(dataclasses.asdict(status)))
    fields["leases"][0]["expires_in"] = STATUS["leases"][0]["expires_in"]  # Read a moment apart.
    assert fields.pop("published") == fields.pop("queues") == []
    (group,) = fields["groups"]
    added = [group.pop(name) for name in ("commit", "guests", "metrics", "waited_for")]
    assert added == [None, False, None, None]
    assert {node.pop("deadline") for node in fields["nodes"]} == {None}
    assert all(fields.values()) and fields == STATUS
    assert [member.rank for member in status.members] == [0, 1]
    assert "pair[0]" in str(status)


@pytest.mark.parametrize(
    ("name", "kind", "message", "attributes"),
    [
        ("raymesh-error", raymesh.RaymeshError, "closed", {}),
        ("config-error", ConfigError, "a bad argument", {}),
        ("capacity-error", raymesh.CapacityError, "no room", {}),
        ("transport-error", TransportError, "it broke", {}),
        ("member-lost-error", raymesh.MemberLostError, "it is gone", {"group": "pair", "rank": 1}),
    ],
)
def test_an_error(name, kind, message, attributes):
    error = unpickled(name)
    assert (type(error), str(error), vars(error)) == (kind, message, attributes)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("member-error", KeyError("boom")),
        ("member-config-error", ConfigError("a bad argument")),
        ("member-transport-error", TransportError("it broke")),
    ],
)
def test_an_error_from_a_member_is_still_of_both_kinds(name, cause):
    loaded = unpickled(name)
    for error in (loaded, pickle.loads(pickle.dumps(loaded))):
        assert isinstance(error, MemberError)
        for kind in (ConfigError, TransportError):
            assert isinstance(error, kind) == isinstance(cause, kind)
        assert (error.group, error.rank, repr(error.cause)) == ("pair", 1, repr(cause))
        assert error.remote_traceback.startswith("Traceback")
        assert str(error).startswith("rank 1 of group 'pair' raised") and str(cause) in str(error)


# Each file gets a fork of its own, which shares only the imports of other libraries.
LOAD_EACH = """
import anyio, asyncio, numpy, os, pickle, structlog, sys

for path in sys.argv[1:]:
    if not os.fork():
        print(repr(pickle.load(open(path, "rb"))), flush=True)
        os._exit(0)
    assert os.wait()[1] == 0, path
"""


def test_a_process_that_has_not_imported_raymesh_loads_each():
    paths = sorted(PICKLES.iterdir())
    shown = subprocess.check_output([sys.executable, "-c", LOAD_EACH, *paths], text=True)
    assert shown == "".join(f"{unpickled(path.stem)!r}\n" for path in paths)


def test_a_loaded_scale_is_checked_like_a_new_one():
    assert dataclasses.replace(unpickled("scale-tpu"), max=8).max == 8
    with pytest.raises(ConfigError, match="multiples of 4"):
        dataclasses.replace(unpickled("scale-tpu"), max=7)


def test_a_loaded_scale_starts_a_group(mesh):
    with mesh.spawn(object, scale=unpickled("scale")).result(WAIT) as group:
        assert len(group) == 2 and group.refresh().result(WAIT) is group
        (lease,) = mesh.status().result(WAIT).leases
    assert (lease.resources, lease.labels, lease.priority) == ({"CPU": 0.5}, {"zone": "!a"}, 3)


def test_a_missing_json_field_would_be_noticed():
    output = stored_json("doctor-v1")
    assert_has_the_fields_of("doctor-v1", output)
    del output["checks"][1]["probes"][0]["mask"]
    with pytest.raises(AssertionError):
        assert_has_the_fields_of("doctor-v1", output)
