"""Whatever happens to a ticket or a checkpoint's header, it is read right or refused by name."""

import base64
import io
import json
import random
import zlib

import pytest

from raymesh import ConfigError
from raymesh._checkpoints import index
from raymesh._client.ticket import Ticket
from raymesh._link import Access
from raymesh._messages.guests import InvitationTerms
from raymesh.transport._net.address import Address

ODD = [None, True, -1, 2**80, 0.5, float("nan"), "", "4", "\udc80", [], [[]], {}, {"format": 4}]


def damaged(chance, data):
    data = bytearray(data)
    for _ in range(chance.randrange(1, 4)):
        start = chance.randrange(len(data) + 1)
        noise = bytes(chance.choices(data or b"a", k=chance.choice((0, 1, 1, 9))))
        data[start : start + chance.choice((0, 1, 1, 9, 9999))] = noise
    return bytes(data)


def any_ticket(chance):
    def text():
        return "".join(chance.choices("a-: \"'\n/é𝄞", k=chance.randrange(1, 30)))

    def address():
        return Address(text(), chance.choice(("10.0.0.1", "fe80::1")), chance.randrange(65536))

    access = Access(text(), address(), chance.randbytes(32), chance.random() < 0.5, address())
    return Ticket(access, InvitationTerms(text(), text(), chance.randint(1, 9), chance.random()))


def packed(body):
    return "raymesh-ticket-1-" + base64.b32encode(zlib.compress(body)).decode().rstrip("=")


def read_or_refused(text):
    try:
        return Ticket.read(text)
    except ConfigError as error:
        assert "ticket" in str(error) and (len(text) < 60 or text[20:60] not in str(error))
        return None


@pytest.mark.parametrize("seed", range(5))
def test_a_ticket_is_read_as_it_was_written_or_not_at_all(seed):
    chance = random.Random(seed)
    for _ in range(200):
        ticket = any_ticket(chance)
        assert Ticket.read(text := ticket.write()) == ticket
        assert read_or_refused(damaged(chance, text.encode()).decode()) in (None, ticket)


@pytest.mark.parametrize("seed", range(5))
def test_a_whole_ticket_with_odd_contents_is_refused(seed):
    chance = random.Random(seed)
    for _ in range(200):
        text = any_ticket(chance).write().rpartition("-")[2]
        fields = json.loads(zlib.decompress(base64.b32decode(text + "=" * (-len(text) % 8), True)))
        row = chance.choice([fields, *(each for each in fields if isinstance(each, list))])
        place = chance.randrange(len(row))
        row[place] = chance.choice([each for each in ODD if type(each) is not type(row[place])])
        is_optional = row is fields and place == 4 and row[place] is None
        assert is_optional or read_or_refused(packed(json.dumps(fields).encode())) is None


@pytest.mark.parametrize("body", [b"[" * 100_000, b" " * 50_000_000], ids=["deep", "huge"])
def test_a_ticket_that_would_unfold_without_end_is_refused(body):
    assert read_or_refused(packed(body)) is None


def unwrapped(data):
    try:
        return index._unwrap(io.BytesIO(data), "here", (3, 4))[1]
    except (index.DamagedCheckpoint, ConfigError):
        return None


@pytest.mark.parametrize("seed", range(5))
def test_a_checkpoints_header_lets_only_its_own_bytes_through(seed):
    chance = random.Random(seed)
    for _ in range(300):
        body = chance.randbytes(chance.randrange(200))
        header = {"format": 4, "size": len(body), "crc32": zlib.crc32(body)}
        whole = json.dumps(header).encode() + b"\n" + body
        assert unwrapped(whole) == body
        assert unwrapped(damaged(chance, whole)) in (None, body)
        header[chance.choice([*header])] = chance.choice(ODD)
        assert unwrapped(json.dumps(header).encode() + b"\n" + body) is None
    for line in (b"[" * 4000, b"9" * 5000, *(json.dumps(each).encode() for each in ODD)):
        assert unwrapped(line + b"\n") is None
