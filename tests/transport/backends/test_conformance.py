import pytest

from raymesh.transport._registry import lookup
from raymesh.transport.conformance import Conformance


@pytest.mark.usefixtures("warm_children")
class TestShm(Conformance):
    transport = lookup("shm")


@pytest.mark.usefixtures("warm_children")
class TestTcp(Conformance):
    transport = lookup("tcp")


@pytest.mark.usefixtures("warm_children")
class TestGloo(Conformance):
    transport = lookup("gloo")


@pytest.mark.usefixtures("warm_children")
class TestNixl(Conformance):
    transport = lookup("nixl")


class NixlAsOnRdma(lookup("nixl")):
    """Every byte goes through the arenas, as it does where registering pins memory."""

    name = "nixl-arenas"

    def register(self, kind, span, device_index):
        if span[1] > 2**40:
            raise MemoryError
        return super().register(kind, span, device_index)


@pytest.mark.usefixtures("warm_children")
class TestNixlArenas(Conformance):
    transport = NixlAsOnRdma


@pytest.mark.cuda
class TestNixlCuda(Conformance):
    transport = lookup("nixl")
    device = "cuda"


@pytest.mark.cuda
class TestNccl(Conformance):
    transport = lookup("nccl")
    device = "cuda"
