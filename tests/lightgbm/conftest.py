"""One cluster for all the tests here that don't break it."""

import functools
from contextlib import ExitStack
from pathlib import Path

import pytest
from lightgbm_helpers import WarmMesh

import raymesh

_shared = ExitStack()


@functools.cache
def _start():
    cluster = _shared.enter_context(raymesh.testing.Cluster(num_cpus=4))
    return _shared.enter_context(raymesh.start(cluster.address)), {}


@pytest.fixture
def shared_mesh():
    return _start()[0]


@pytest.fixture
def warm(shared_mesh):
    return WarmMesh(shared_mesh, groups=_start()[1])


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(nextitem):
    here = nextitem is not None and nextitem.path.is_relative_to(Path(__file__).parent)
    if not here or nextitem.get_closest_marker("hosts"):
        _start.cache_clear()
        _shared.close()
