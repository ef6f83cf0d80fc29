"""Endpoints and members in the test's own process, without Ray."""

import pytest
from local_mesh import LocalMesh
from local_queues import Queues
from two_ends import Ends

from raymesh.transport import _registry
from raymesh.transport._harness import stop_endpoint
from raymesh.transport._messaging import endpoint as _endpoint


@pytest.fixture
def ends(monkeypatch):
    monkeypatch.setattr(_registry, "_backends", dict(_registry._backends))
    monkeypatch.setattr(_endpoint, "TICK", 0.5)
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
def queues():
    queues = Queues()
    yield queues
    queues.close()
