"""One cluster for all the tests here that need members, and none for those that don't."""

import functools
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

import lightgbm
import pytest
from lightgbm_helpers import SoloMesh, WarmMesh

import raymesh

HERE = Path(__file__).parent
_shared = ExitStack()


@functools.cache
def _start():
    # LightGBM imports scikit-learn if it can, which doubles the start of a member that imports it.
    hiding = _shared.enter_context(tempfile.TemporaryDirectory())
    Path(hiding, "sklearn.py").write_text("raise ImportError('hidden from members')")
    path = os.pathsep.join(filter(None, [hiding, os.environ.get("PYTHONPATH")]))
    cluster = _shared.enter_context(raymesh.testing.Cluster(num_cpus=4, env={"PYTHONPATH": path}))
    return _shared.enter_context(raymesh.start(cluster.address)), {}


@pytest.fixture(scope="module")
def mesh():
    return _start()[0]


@pytest.fixture(scope="module")
def warm(mesh):
    return WarmMesh(mesh, groups=_start()[1])


@pytest.fixture
def solo():
    return SoloMesh()


@pytest.fixture(scope="module", autouse=True)
def one_lightgbm_thread():
    """OpenMP's idle threads spin, on the cores that the members need."""
    lightgbm.basic._LIB.LGBM_SetMaxThreads(1)
    yield
    lightgbm.basic._LIB.LGBM_SetMaxThreads(-1)


def pytest_collection_modifyitems(items):
    """Tests between hosts need a cluster of their own, so they go before the shared one starts."""
    places = [place for place, item in enumerate(items) if item.path.is_relative_to(HERE)]
    ours = [items[place] for place in places]
    ours.sort(key=lambda item: not item.get_closest_marker("hosts"))
    for place, item in zip(places, ours, strict=True):
        items[place] = item


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(nextitem):
    here = nextitem is not None and nextitem.path.is_relative_to(HERE)
    if not here or nextitem.get_closest_marker("hosts"):
        _start.cache_clear()
        _shared.close()
