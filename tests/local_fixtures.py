"""Endpoints and members in the test's own process, without Ray."""

import pytest
from local_mesh import LocalMesh
from local_queues import Queues
from two_ends import Ends

from raymesh.transport import _registry
from raymesh.transport._harness import stop_endpoint
from raymesh.transport._messaging import switchboard


@pytest.fixture
def ends(monkeypatch):
    monkeypatch.setattr(_registry, "_backends", dict(_registry._backends))
    monkeypatch.setattr(switchboard, "TICK", 0.5)
    ends = Ends()
    yield ends
    stop_endpoint(ends.a)
    stop_endpoint(ends.b)


@pytest.fixture
def local_mesh(monkeypatch):
    monkeypatch.setattr(_registry, "_backends", dict(_registry._backends))
    mesh = LocalMesh()
    yield mesh
    mesh.close()


@pytest.fixture
def queues(local_mesh):
    return Queues(local_mesh)
