import pytest

from raymesh import ConfigError
from raymesh.transport import Ability, Host, Transport, _registry, register
from raymesh.transport._interface import SharingAbility
from raymesh.transport._messaging.negotiation import Abilities, Negotiation, negotiate

NAMES = {"shm", "tcp", "nixl", "gloo", "nccl"}
MISSING = Ability(problem="it isn't installed")


def end(host="a", gpu=None, device="cuda", rdma=False, **overrides):
    abilities = {
        "shm": SharingAbility(speed=100, domain=host),
        "tcp": Ability(speed=50),
        "nixl": Ability(speed=80 if rdma else 20),
        "gloo": Ability(speed=30),
        "nccl": Ability(speed=70, distinct_gpus=True),
    }
    devices = {name: _registry.lookup(name).devices for name in NAMES}
    return Abilities(
        Host("10.0.0.1", device if gpu else "cpu", gpu), abilities | overrides, devices
    )


CASES = {
    "one host": (end(), end(), "cpu", "shm", "tcp", "slower"),
    "two hosts": (end(), end("b"), "cpu", "tcp", "shm", "don't share memory"),
    "RDMA": (end(rdma=True), end("b", rdma=True), "cpu", "nixl", "tcp", "slower"),
    "RDMA at one end": (end(rdma=True), end("b"), "cpu", "tcp", "nixl", "slower"),
    "two GPUs": (end(gpu="0"), end(gpu="1"), "cuda", "nccl", "shm", "doesn't carry cuda"),
    "one GPU": (end(gpu="0"), end(gpu="0"), "cuda", "nixl", "nccl", "same GPU"),
    "no library": (end(gpu="0"), end(gpu="0", nixl=MISSING), "cuda", "shm", "nixl", "installed"),
    "no GPU there": (end(gpu="0"), end("b"), "cuda", "tcp", "nccl", "receiver holds no cuda"),
    "XPU": (end(gpu="0", device="xpu"), end(gpu="1", device="xpu"), "xpu", "shm", "nccl", "carry"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_choice_and_the_reason_against_each_other(case):
    sender, receiver, device, chosen, loser, reason = CASES[case]
    route = negotiate(Negotiation(sender, receiver, device))
    assert route.transport == chosen
    assert set(route.rejected) == NAMES - {chosen}
    assert reason in route.rejected[loser]
    staged = device not in _registry.lookup(chosen).devices
    assert route.staged == staged == ("staged through host memory" in route.reason)


def test_each_drop_gives_the_next_until_none_is_left():
    dropped = {}
    while (route := negotiate(Negotiation(end(), end(), "cpu", dropped))).transport:
        dropped[route.transport] = "it broke"
    assert list(dropped) == ["shm", "tcp", "gloo", "nixl"]


def test_a_built_in_name_cant_be_taken():
    with pytest.raises(ConfigError, match="built-in"):
        register(type("Mine", (Transport,), {"name": "tcp"}))
