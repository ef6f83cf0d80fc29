from raymesh.transport._registry import lookup
from raymesh.transport.conformance import Conformance


class TestShm(Conformance):
    transport = lookup("shm")


class TestTcp(Conformance):
    transport = lookup("tcp")


class TestGloo(Conformance):
    transport = lookup("gloo")


class TestNixl(Conformance):
    transport = lookup("nixl")


class TestNixlCuda(Conformance):
    transport = lookup("nixl")
    device = "cuda"


class TestNccl(Conformance):
    transport = lookup("nccl")
    device = "cuda"
