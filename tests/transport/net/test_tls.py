"""With Ray's TLS on, values arrive as ever, and only those with a certificate get in."""

import random
import socket
import ssl

import numpy
import pytest
from certificates import tls_environment
from click import ClickException
from two_ends import MIB, Ends, block, on_its_loop, scripted
from waiting import WAIT

from raymesh import ConfigError, MemberLostError
from raymesh._connection import _check_reachable
from raymesh.transport import _registry
from raymesh.transport._backends.tcp.receiver import TcpReceiver
from raymesh.transport._harness import stop_endpoint
from raymesh.transport._net import tls


@pytest.fixture(scope="module")
def variables(tmp_path_factory):
    return tls_environment(tmp_path_factory.mktemp("tls"))


@pytest.fixture
def ends(variables, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    backends = {name: each for name, each in _registry._backends.items() if name != "shm"}
    monkeypatch.setattr(_registry, "_backends", backends)
    ends = Ends()
    yield ends
    stop_endpoint(ends.a)
    stop_endpoint(ends.b)


@pytest.mark.parametrize("seed", range(3))
def test_any_mix_of_sizes_arrives_whole_through_sockets_that_are_full(ends, seed):
    chance = random.Random(seed)
    sizes = [1, 100, 16 * 1024 - 1, 16 * 1024, 17 * 1024, 40_000, 300_000, MIB + 1, 3 * MIB]

    def array():
        return numpy.frombuffer(chance.randbytes(chance.choice(sizes)), numpy.uint8)

    values = [[array() for _ in range(chance.choice((1, 1, 2, 9)))] for _ in range(30)]
    values.append([block(number, 50) for number in range(200)] * 9)
    ends.pass_on(None)
    for peer in ends.a.peers():
        peer.writing._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    sends = [ends.send(value) for value in values]
    for value in values:
        assert all(map(numpy.array_equal, ends.recv().result(WAIT), value))
    assert [each.result(WAIT) for each in sends] == [None] * len(sends)


def test_a_broken_connection_loses_nothing(ends):
    ends.pass_on(None)
    for number in range(20):
        ends.send(block(number, 60_000))
        if number % 5 == 0:
            (peer,) = ends.a.peers()
            on_its_loop(ends.a, lambda peer=peer: peer.writing and peer._drop(peer.writing))
    assert [ends.recv().result(WAIT)[0] for _ in range(20)] == list(range(20))


def test_a_back_end_that_cant_encrypt_is_used_only_if_named(ends):
    async def go_on(_sending, _call):
        pass

    own = scripted(go_on)
    route = ends.route()
    assert route.transport == "tcp"
    assert all("can't encrypt" in route.rejected[name] for name in ("gloo", "nixl", own.name))
    for name in (own.name, "nixl"):
        ends.send(block(3), transport=name)
        assert ends.recv().result(WAIT).min() == 3
    own.is_private = True
    assert ends.b.route(ends.a.local.address, "cpu").result(WAIT).transport == own.name


@pytest.mark.parametrize("certificate", ["none", "another authority's"])
def test_a_caller_without_rays_certificate_is_refused(ends, certificate, tmp_path):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if certificate != "none":
        theirs = tls_environment(tmp_path)
        context.load_cert_chain(theirs["RAY_TLS_SERVER_CERT"], theirs["RAY_TLS_SERVER_KEY"])
    with (
        socket.create_connection(ends.a.local.address[1:3], WAIT) as plain,
        context.wrap_socket(plain) as caller,
        pytest.raises(ssl.SSLError, match="ALERT"),
    ):
        caller.recv(1)


def test_a_listener_without_rays_certificate_is_told_nothing(ends, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        for name, value in tls_environment(tmp_path).items():
            patch.setenv(name, value)
        theirs = tls.context(is_listener=True)
    ours = tls.context
    monkeypatch.setattr(
        tls, "context", lambda is_listener: theirs if is_listener else ours(is_listener=False)
    )
    with pytest.raises(MemberLostError, match="don't accept each other's certificates"):
        ends.send(1).result(WAIT)


@pytest.mark.parametrize(
    ("value", "complaint"),
    [("", "Set RAY_TLS_SERVER_KEY in this process"), ("/nowhere", "KEY=/nowhere.*No such file")],
)
def test_files_that_are_missing_are_named(ends, monkeypatch, value, complaint):
    monkeypatch.setenv("RAY_TLS_SERVER_KEY", value)
    with pytest.raises(ConfigError, match=complaint):
        tls.context(is_listener=True)


def test_a_command_says_how_its_tls_differs_from_the_clusters(ends, tmp_path, monkeypatch):
    address = "{}:{}".format(*ends.a.local.address[1:3])
    _check_reachable(address)
    with monkeypatch.context() as patch:
        patch.setenv("RAY_USE_TLS", "0")
        plain = Ends()
        with pytest.raises(ClickException, match=r"it uses TLS\. Set RAY_USE_TLS=1"):
            _check_reachable(address)
    with pytest.raises(ClickException, match="doesn't answer with TLS"):
        _check_reachable("{}:{}".format(*plain.a.local.address[1:3]))
    stop_endpoint(plain.a)
    stop_endpoint(plain.b)
    ours = tls.context(is_listener=True)
    for name, value in tls_environment(tmp_path).items():
        monkeypatch.setenv(name, value)
    theirs = tls.context(is_listener=False)
    monkeypatch.setattr(tls, "context", lambda is_listener: ours if is_listener else theirs)
    with pytest.raises(ClickException, match="don't accept each other's certificates"):
        _check_reachable(address)


@pytest.mark.parametrize("purpose", ["serverAuth", "clientAuth"])
def test_a_certificate_for_one_direction_is_refused_at_the_start(tmp_path, monkeypatch, purpose):
    for name, value in tls_environment(tmp_path, purposes=purpose).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match="both serverAuth and clientAuth"):
        Ends()


def test_a_few_resets_in_a_row_fail_nothing_although_no_other_back_end_is_left(ends, monkeypatch):
    resets, original = [ConnectionResetError()] * 5, TcpReceiver.recv

    async def recv(channel, buffers):
        if resets:
            raise resets.pop()
        await original(channel, buffers)

    ends.route()
    for puller in ends.b._pullers.values():
        puller.dropped["gloo"] = "it stalled"
    monkeypatch.setattr(TcpReceiver, "recv", recv)
    assert ends.pass_on(block(9)).min() == 9 and not resets
