import contextlib
import pickle
import random
import socket

import numpy
import psutil
import pytest
from waiting import WAIT

from raymesh import MemberLostError
from raymesh.transport._harness import start_endpoint, stop_endpoint
from raymesh.transport._net import handshake
from raymesh.transport._net.frames import LENGTH, MAX_CONTROL_FRAME, MAX_FRAME, FrameParser, frame

unpickled = []


def trip():
    unpickled.append(True)


class Tripwire:
    def __reduce__(self):
        return trip, ()


@pytest.fixture
def endpoint():
    endpoint = start_endpoint()
    yield endpoint
    stop_endpoint(endpoint)


def connect(endpoint):
    return socket.create_connection(endpoint.local.address[1:3], timeout=WAIT)


def assert_hung_up(connection):
    with connection, contextlib.suppress(ConnectionResetError):
        while connection.recv(4096):
            pass


def test_it_listens_on_the_nodes_address_only(endpoint):
    port = endpoint.local.address.port
    sockets = psutil.Process().net_connections()
    assert [s.laddr.ip for s in sockets if s.laddr.port == port] == ["127.0.0.1"]


def test_junk_and_stalls_are_refused_unread_and_disturb_no_transfer(endpoint, monkeypatch):
    monkeypatch.setattr(handshake, "HANDSHAKE_TIMEOUT", 0.5)
    greeting = handshake._MAGIC + bytes(32)
    inputs = [frame(Tripwire()), greeting + bytes(32) + frame(Tripwire()), greeting, b"\xff" * 9999]
    strangers = [connect(endpoint) for _ in range(2 * handshake.MAX_UNAUTHENTICATED)]
    for stranger, junk in zip(reversed(strangers), inputs, strict=False):
        stranger.sendall(junk)
    value, address = numpy.arange(3_000_000), endpoint.local.address
    endpoint.send(value, address).result(WAIT)
    assert numpy.array_equal(endpoint.recv(address).result(WAIT), value)
    for stranger in strangers:
        assert_hung_up(stranger)
    assert not unpickled


@pytest.mark.parametrize("length", [MAX_FRAME, 60_000], ids=["oversized", "endless"])
def test_a_greeting_that_doesnt_end_is_cut_off_even_with_the_secret(endpoint, monkeypatch, length):
    monkeypatch.setattr(handshake, "HANDSHAKE_TIMEOUT", 0.2 if length < MAX_FRAME else 3600)
    caller = connect(endpoint)
    caller.sendall(handshake._MAGIC + bytes(32))
    with caller.makefile("rb") as replies:
        nonces = bytearray(32) + replies.read(64)[:32]
    caller.sendall(handshake._proof(endpoint.local.secret, b"dialler", nonces))
    caller.sendall(LENGTH.pack(length) + bytes(1000))
    assert_hung_up(caller)
    assert not endpoint._peers


def test_another_meshs_member_gets_nothing_in(endpoint):
    other = start_endpoint(secret=b"another secret")
    with pytest.raises(MemberLostError, match="secret"):
        other.send(Tripwire(), endpoint.local.address).result(WAIT)
    stop_endpoint(other)
    assert not unpickled and not endpoint._peers


@pytest.mark.parametrize("seed", range(200))
def test_the_parser_survives_any_split_and_any_damage(seed):
    chance = random.Random(seed)
    messages = [chance.randbytes(chance.randrange(300)) for _ in range(chance.randrange(1, 20))]
    stream = bytearray(b"".join(map(frame, messages)))

    def parse():
        cuts = sorted(chance.randrange(len(stream)) for _ in range(chance.randrange(30)))
        parser = FrameParser()
        pieces = (stream[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True))
        return [body for piece in pieces for body in parser.feed(bytes(piece))]

    assert list(map(pickle.loads, parse())) == messages
    for _ in range(chance.randrange(1, 8)):
        stream[chance.randrange(len(stream))] = chance.randrange(256)
    with contextlib.suppress(ConnectionError):
        assert stream.startswith(b"".join(LENGTH.pack(len(body)) + body for body in parse()))


def test_an_oversized_frame_is_refused_before_it_is_buffered():
    with pytest.raises(ConnectionError, match="limit"):
        FrameParser().feed(LENGTH.pack(MAX_CONTROL_FRAME + 1))
