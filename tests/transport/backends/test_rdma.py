"""An active port alone doesn't make NIXL the route. The cards are files, and NIXL is real."""

from dataclasses import replace

import psutil
import pytest
from two_ends import block
from waiting import WAIT

from raymesh.transport import Ability, Host
from raymesh.transport._backends import nixl, rdma
from raymesh.transport._messaging.negotiation import Negotiation, negotiate
from raymesh.transport._registry import lookup


@pytest.fixture
def card(tmp_path, monkeypatch):
    for folder in ("cards/mlx5_0/ports/1", "cards/mlx5_0/device/infiniband_verbs/uverbs3", "dev"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "cards/mlx5_0/ports/1/state").write_text("4: ACTIVE\n")
    (tmp_path / "dev/uverbs3").touch()
    monkeypatch.setattr(rdma, "_CARDS", tmp_path / "cards")
    monkeypatch.setattr(rdma, "_DEVICES", tmp_path / "dev")
    monkeypatch.setattr(nixl.Nixl, "_rdma_is_unused", False)
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    monkeypatch.setattr(lookup("shm"), "probe", lambda host: Ability(problem="taken away"))
    return tmp_path


def note():
    return nixl.Nixl.probe(Host("127.0.0.1")).note.partition(",")[0]


def test_a_port_counts_only_if_it_is_active_and_its_device_is_there(card):
    assert note() == "RDMA"
    (card / "dev/uverbs3").rename(card / "dev/uverbs0")
    assert note() == "no RDMA hardware"
    (card / "dev/uverbs3").touch()
    (card / "cards/mlx5_0/ports/1/state").write_text("1: DOWN\n")
    assert note() == "no RDMA hardware"


def test_an_open_device_is_seen(card):
    assert not rdma.open_devices()
    with (card / "dev/uverbs3").open() as device:
        assert rdma.open_devices() == {str(device.fileno())}


def listening():
    return {each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"}


def test_without_a_card_it_isnt_even_the_last_resort(ends):
    problem = Ability(problem="taken away")
    ours = ends.a.tasks.launch(ends.a.local.abilities("cpu")).result(WAIT)
    ours = replace(
        ours, transports=dict.fromkeys(ours.transports, problem) | {"nixl": ours.transports["nixl"]}
    )
    assert "must be asked for" in negotiate(Negotiation(ours, ours, "cpu")).rejected["nixl"]
    assert negotiate(Negotiation(ours, ours, "cpu", forced="nixl")).transport == "nixl"


def test_a_card_that_ucx_doesnt_open_loses_to_tcp_and_leaves_no_socket(card, ends):
    before = listening()
    route = ends.route()
    assert listening() <= before
    assert route.transport == "tcp" and "UCX can't use the RDMA hardware" in route.rejected["nixl"]


def test_nixl_can_still_be_forced_there(card, ends):
    ends.send(block(1), transport="nixl").result(WAIT)
    assert ends.recv().result(WAIT).all()


def test_a_first_read_that_never_ends_drops_nixl(card, ends, monkeypatch):
    descriptors = iter(range(1000))
    monkeypatch.setattr(rdma, "open_devices", lambda: {next(descriptors)})
    monkeypatch.setenv("UCX_TLS", "tcp")  # It stands in for the card.
    monkeypatch.setattr(nixl, "_RDMA_TRIAL_SECONDS", 0.05)
    monkeypatch.setattr(nixl._NixlChannel, "_finish_read", lambda _: nixl.asyncio.Event().wait())
    route = ends.route()
    assert route.transport == "tcp" and "a first NIXL read failed" in route.rejected["nixl"]
