"""What every test shares: an offline Ray, pickling by value, a cluster and a mesh."""

import functools
import gc
import importlib.util
import os
import runpy
import secrets
import shutil
import site
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from waiting import WAIT, until

import raymesh
from raymesh import _reports

pytest_plugins = ["buckets", "local_fixtures"]

TESTS = Path(__file__).parent

# Each process takes the next group when it is nearly done with its own, so the longest come first.
# Those of many short tests come last, where they even the load out.
GROUP_ORDER = [
    "lightgbm",
    "common cluster",
    "test_examples.py",
    "test_elastic_fsdp.py",
    "test_tpu_slices_on_ray.py",
    "test_faults.py",
    "any other file",
    "transport",
    "no cluster",
]

# Marked here, since the conformance suite also runs in projects that don't know our markers.
SLOW = {"test_a_tensor_above_2_gib", "test_a_peers_death_is_an_error_and_its_replacement_works"}


def pytest_addoption(parser):
    parser.addoption("--uvloop", action="store_true", help="Run every event loop on uvloop.")


def pytest_configure(config):
    choose_event_loops(config.getoption("uvloop"))
    # Before Ray is imported, and in the environment, so that subprocesses stay offline too.
    home = Path(tempfile.mkdtemp(prefix="raymesh-", dir="/tmp"))
    config.add_cleanup(lambda: shutil.rmtree(home, ignore_errors=True))
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")  # Stops the cloud metadata requests.
    os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(
        AWS_EC2_METADATA_DISABLED="true",  # An S3 client then asks no metadata address.
        HOME=str(home),
        PYTHONUSERBASE=site.getuserbase(),
        RAY_TMPDIR=str(home),  # A bare ray.init() then finds no cluster of the developer's.
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Loopback as the node's address.
        RES_OPTIONS="attempts:0",  # No DNS query is sent; torch makes one for each Gloo peer.
    )


def choose_event_loops(on_uvloop):
    """vLLM's processes run on uvloop, and so do Ray's workers wherever it is installed."""
    os.environ["RAY_USE_UVLOOP"] = str(int(on_uvloop))
    if on_uvloop:
        folder = TESTS / "on_uvloop"
        runpy.run_path(str(folder / "sitecustomize.py"))
        paths = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The libraries make a million objects, which no later search of the heap needs to visit.

    raymesh searches it whenever a process group ends, and so does every full collection.
    """
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if {"cluster", "mesh"} & {*item.fixturenames} or item.get_closest_marker("hosts"):
            item.add_marker(pytest.mark.cluster)
        if item.name in SLOW:
            item.add_marker(pytest.mark.slow)
        if config.pluginmanager.hasplugin("xdist"):
            item.add_marker(pytest.mark.xdist_group(group_of(item)))
    places = {group: place for place, group in enumerate(GROUP_ORDER)}
    items.sort(key=lambda item: places.get(group_of(item), places["any other file"]))


def group_of(item):
    """The tests of a group share a cluster or other processes, so they run together."""
    folder = item.path.relative_to(TESTS).parts[0]
    if folder in ("lightgbm", "transport"):
        return folder
    if "common_cluster" in item.fixturenames:
        return "common cluster"
    return item.path.name if item.get_closest_marker("cluster") else "no cluster"


def pytest_collection_finish(session):
    """Members can't import test modules, so their functions and classes travel by value."""
    may_use_ray = any(TESTS / "transport" not in item.path.parents for item in session.items)
    if may_use_ray and importlib.util.find_spec("ray"):
        from ray import cloudpickle

        for module in list(sys.modules.values()):
            file = getattr(module, "__dict__", {}).get("__file__")
            if file and file.startswith(f"{TESTS}{os.sep}"):
                cloudpickle.register_pickle_by_value(module)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("hosts") and (sys.platform != "linux" or os.geteuid() != 0):
        refuse = pytest.fail if os.environ.get("CI") else pytest.skip
        refuse("test hosts are network namespaces, which need root on Linux")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Keeps Ray out of `make quick`. A hook, so that it covers fixtures of every scope."""

    def forbid(owner, name):
        @functools.wraps(getattr(owner, name))
        def refuse(*_args, **_kwargs):
            pytest.fail("a test that starts Ray needs @pytest.mark.cluster")

        patch.setattr(owner, name, refuse)

    with pytest.MonkeyPatch.context() as patch:
        if not item.get_closest_marker("cluster"):
            forbid(raymesh.testing.Cluster, "add_node")
            if "ray" in sys.modules:
                forbid(sys.modules["ray"], "init")
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(nextitem):
    try:
        return (yield)
    finally:
        # A process can use only one Ray at a time.
        if nextitem is None or "common_cluster" not in nextitem.fixturenames:
            _start_common.cache_clear()
            _common.close()


@pytest.fixture(scope="module", autouse=True)
def small_heap():
    """Does what `pytest_collection` does, for the libraries that earlier files have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def caplog(caplog, monkeypatch):
    """It has no reports of the waits and the failures that earlier tests have left behind."""
    gc.collect()
    _reports.waits.clear()
    monkeypatch.setattr(_reports, "reporter", _reports.Reporter())
    return caplog


_common = ExitStack()


@functools.cache
def _start_common():
    cluster = _common.enter_context(raymesh.testing.Cluster(num_cpus=4))
    return cluster, _common.enter_context(raymesh.start(cluster.address))


@pytest.fixture(scope="module")
def common_cluster():
    return _start_common()[0]


@pytest.fixture(scope="module")
def cluster(common_cluster):
    """One node with four CPUs, shared among files. A file that changes nodes overrides this."""
    return common_cluster


@pytest.fixture(scope="module")
def mesh(cluster, request):
    """On the common cluster, the mesh is shared too: a file closes the groups that it spawns."""
    if "common_cluster" in request.fixturenames:
        mesh = _start_common()[1]
        until(lambda: not mesh.status().result(WAIT).leases)
        yield mesh
    else:
        with raymesh.start(cluster.address) as mesh:
            yield mesh


@pytest.fixture(scope="session")
def model_folder():
    """distilgpt2, fetched in a process of its own, since this one may not look up host names."""
    files = ["config.json", "model.safetensors", "tokenizer*.json"]
    program = (
        "from huggingface_hub import snapshot_download as download;"
        f"print(download('distilbert/distilgpt2', allow_patterns={files}))"
    )
    offline = ("RES_OPTIONS", "HF_HUB_OFFLINE")
    env = {name: value for name, value in os.environ.items() if name not in offline}
    return subprocess.check_output([sys.executable, "-c", program], env=env, text=True).strip()
