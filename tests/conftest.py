"""What every test shares: an offline Ray, pickling by value, a cluster and a mesh."""

import importlib.util
import os
import secrets
import shutil
import site
import sys
import tempfile
from pathlib import Path

import pytest

import raymesh

TESTS = Path(__file__).parent


def pytest_configure(config):
    config.addinivalue_line("markers", "hosts: needs root, for test hosts in network namespaces")

    # Before Ray is imported, and in the environment, so that subprocesses stay offline too.
    home = Path(tempfile.mkdtemp(prefix="raymesh-", dir="/tmp"))
    config.add_cleanup(lambda: shutil.rmtree(home, ignore_errors=True))
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")  # Stops the cloud metadata requests.
    os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(
        HOME=str(home),
        PYTHONUSERBASE=site.getuserbase(),
        RAY_TMPDIR=str(home),  # A bare ray.init() then finds no cluster of the developer's.
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Loopback as the node's address.
        RES_OPTIONS="attempts:0",  # No DNS query is sent; torch makes one for each Gloo peer.
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """The tests of a file or a suite share a cluster, so they stay in one process."""
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            item.add_marker(pytest.mark.xdist_group(item.path.relative_to(TESTS).parts[0]))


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


@pytest.fixture(scope="module")
def cluster():
    with raymesh.testing.Cluster(num_cpus=4) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def mesh(cluster):
    with raymesh.start(cluster.address) as mesh:
        yield mesh
