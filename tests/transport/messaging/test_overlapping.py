"""A pair's pulls overlap, and its rings grow with its traffic."""

import asyncio
import mmap
import os
import random
import threading
from collections import deque

import numpy
import pytest
from two_ends import MIB, block, on_its_loop, scripted
from waiting import WAIT, until

from raymesh._memory.shared import reserve
from raymesh.transport._messaging import push_ring
from raymesh.transport._messaging.flow_control import CREDIT


class Gate:
    """Holds the sender's first call of a channel back until it is opened."""

    def __init__(self):
        self.reached, self.opened, self.sent = threading.Event(), threading.Event(), 0
        scripted(self.act)

    async def act(self, sending, _call):
        self.sent += sending
        if sending and self.sent == 1:
            self.reached.set()
            while not self.opened.is_set():
                await asyncio.sleep(0.002)


def asked_for(ends):
    """How many pulls wait at the sender."""
    servers = ends.a._outbox._servers
    return on_its_loop(ends.a, lambda: sum(each.requests.qsize() for each in servers.values()))


def test_pending_sends_are_all_asked_for_before_the_first_has_come(ends):
    gate = Gate()
    receives = [ends.recv(into=block(0)) for _ in range(20)]
    for fill in range(20):
        ends.send(block(fill))
    until(lambda: asked_for(ends) == 19)
    gate.opened.set()
    assert [set(each.result(WAIT)[::4096]) for each in receives] == [{n} for n in range(20)]


@pytest.mark.parametrize("size", [100_000, MIB])
def test_a_small_message_passes_a_large_one_with_another_tag(ends, size):
    gate = Gate()
    large = ends.send(block(1, 20 * MIB), tag="large")
    assert gate.reached.wait(WAIT)
    ends.send(block(2, size), tag="urgent")
    assert ends.recv(tag="urgent").result(WAIT).min() == 2 and not large.done()
    gate.opened.set()
    assert ends.recv(tag="large").result(WAIT).min() == 1


@pytest.mark.parametrize("side", ["send", "recv"])
def test_cancelling_one_in_the_line_spares_those_before_and_behind_it(ends, side, caplog):
    gate = Gate()
    receives = [ends.recv(tag=tag, into=block(0)) for tag in range(3)]
    on_its_loop(ends.b, lambda: None)  # A message that precedes its receive outlasts a cancel.
    sends = []
    for tag in range(3):  # One at a time, since pulls may pass each other while a channel opens.
        sends.append(ends.send(block(1 + tag), tag=tag))
        until(lambda: gate.reached.is_set() and asked_for(ends) == len(sends) - 1)
    assert {"send": sends, "recv": receives}[side][1].cancel()
    assert receives[2].result(WAIT).min() == 3
    if side == "recv":
        assert ends.recv(tag=1).result(WAIT).min() == 2
    # Once the gate is open, the sender may answer the abandoned pulls until their channel closes.
    assert gate.sent == {"send": 2, "recv": 3}[side] and not receives[0].done()
    gate.opened.set()
    assert receives[0].result(WAIT).min() == 1 and "dropped" not in caplog.text
    assert side == "recv" or gate.sent == 2


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize("seed", range(2))
def test_random_cancellations_keep_the_rest_whole_and_in_order(ends, transport, seed):
    chance, sends = random.Random(seed), []
    for number in range(120):
        value = block(number, chance.choice([10, 100_000, MIB, 9 * MIB]))
        sends.append((ends.send(value, transport=transport), value))
        if chance.random() < 0.3:
            sending, value = chance.choice(sends[-6:])
            if sending.cancel():
                value[:] = 255
        if chance.random() < 0.1:
            sends[-1][0].cancelled() or sends[-1][0].result(WAIT)
    ends.send(None)
    got = []
    while (value := ends.recv().result(WAIT)) is not None:
        assert value.min() == value.max()
        got.append(int(value[0]))
    kept = {number for number, (sending, _) in enumerate(sends) if not sending.cancelled()}
    assert got == sorted(set(got)) and kept <= set(got) <= set(range(120))


def rings_of(ends):
    (server,) = ends.a._outbox._servers.values()
    ring = ends.a.peer(ends.b.local.address, dial=False).outgoing_ring
    return ring and ring.mapped and (ring.size, sum(map(len, server.channel._slots)))


def test_a_pairs_rings_are_as_large_as_its_messages_need(ends):
    def exchange(size):
        assert ends.pass_on(block(1, size)).all()
        ends.b.send(None, ends.a.local.address)
        ends.a.recv(ends.b.local.address).result(WAIT)

    until(lambda: exchange(70_000) or rings_of(ends))
    for _ in range(100):
        exchange(70_000)
    assert sum(rings_of(ends)) < 400_000
    until(lambda: exchange(3 * MIB) or rings_of(ends) == (8 * MIB, 4 * MIB))


@pytest.mark.parametrize("size", [16 * mmap.PAGESIZE, 2 * CREDIT])
def test_a_push_never_overwrites_what_may_be_unread(size):
    descriptor = reserve(size)
    ring = push_ring.PushRing(descriptor, "")
    os.close(descriptor)
    chance, unread, taken = numpy.random.default_rng(0), deque(), 0
    for nbytes in (size / 2 * chance.random(20_000) ** 3 + 1).astype(int):
        while unread and chance.random() < 0.5:
            unread.popleft()
        outstanding = sum(end - start for start, end in unread)
        start = ring.room_for(nbytes, outstanding)
        if start is None:
            assert outstanding + nbytes > size // 2
            continue
        assert start + nbytes <= size
        assert all(end <= start or start + nbytes <= begin for begin, end in unread)
        ring.keep(start, nbytes, outstanding)
        unread.append((start, start + nbytes))
        taken += 1
    assert taken > 15_000
