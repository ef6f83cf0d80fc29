"""Connections between live endpoints break, and messages still arrive once and in order."""

import asyncio
import contextlib
import os
import random
import socket
import threading

import numpy
import psutil
import pytest
from two_ends import MIB, block, on_its_loop, scripted, tick
from waiting import WAIT, until

from raymesh import MemberLostError, TransportError
from raymesh.transport._harness import Remote, echo
from raymesh.transport._messaging import peer as peers
from raymesh.transport._messaging import puller
from raymesh.transport._messaging.pipeline import Pipeline
from raymesh.transport._messaging.protocol import Credit
from raymesh.transport._net import control_socket, tcp_state


def connections():
    found = psutil.Process().net_connections("tcp")
    return {(each.laddr, each.raddr): each.fd for each in found if each.status == "ESTABLISHED"}


def reset_new_connections(before):
    for key, descriptor in connections().items():
        if key not in before:
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as own:
                own.shutdown(socket.SHUT_RDWR)


def reset_links(endpoint):
    def reset():
        for peer in endpoint._peers.values():
            for link in peer._links:
                with contextlib.suppress(OSError):
                    link._socket.shutdown(socket.SHUT_RDWR)

    on_its_loop(endpoint, reset)


@pytest.mark.parametrize("seed", range(3))
def test_resets_lose_repeat_and_reorder_nothing(ends, seed):
    chance = random.Random(seed)
    sizes = [chance.choice([1, 1, 50_000, 50_000, MIB, 5 * MIB]) for _ in range(200)]
    receives = [ends.recv() for _ in sizes[:150]]
    sends = []
    for number, size in enumerate(sizes):
        sends.append(ends.send(block(number, size)))
        if chance.random() < 0.15:
            chance.choice(sends[-3:]).result(WAIT)
            reset_links(chance.choice([ends.a, ends.b]))
    receives += [ends.recv() for _ in sizes[150:]]
    for number, (size, receive) in enumerate(zip(sizes, receives, strict=True)):
        assert numpy.array_equal(receive.result(WAIT), block(number, size))
    assert [send.result(WAIT) for send in sends] == [None] * len(sends)
    assert ends.pass_on("the end") == "the end"
    until(lambda: len(ends.a.peer(ends.b.local.address, dial=False)._unacknowledged) < 10)


@pytest.mark.usefixtures("warm_children")
@pytest.mark.parametrize("transport", ["tcp", "gloo", "nixl"])
def test_a_back_end_works_again_after_its_connections_broke(ends, transport, monkeypatch, caplog):
    monkeypatch.setenv("UCX_TLS", "tcp")
    before, child = connections(), Remote()
    child.start(echo, ends.a.local.address, transport, 3)
    for fill in range(3):
        ends.a.send(block(fill, 5 * MIB), child.address, transport=transport).result(WAIT)
        assert ends.a.recv(child.address).result(WAIT).min() == fill
        if fill < 2:
            reset_new_connections(before)
    child.result()
    child.kill()
    assert "dropped" not in caplog.text


def test_after_an_outage_the_calls_in_flight_have_failed_and_later_ones_work(ends, monkeypatch):
    async def unreachable(*_):
        raise OSError(113, "No route to host")

    ends.send("before").result(WAIT)
    waiting = ends.recv(tag="other")
    ends.route()
    with monkeypatch.context() as outage:
        outage.setattr(peers, "dial", unreachable)
        reset_links(ends.a)
        with pytest.raises(MemberLostError, match="No route"):
            waiting.result(WAIT)
        for value in ("small", block(1, 3 * MIB)):
            with pytest.raises(MemberLostError):
                ends.send(value).result(WAIT)
    ends.send(block(2, 3 * MIB))
    assert ends.recv().result(WAIT) == "before"
    assert ends.recv().result(WAIT).min() == 2


def test_a_message_that_cant_be_handled_is_an_error_and_spares_the_rest_of_its_batch(ends, caplog):
    class Unloadable:
        def __reduce__(self):
            return int, ("not a number",)

    def post_batch():
        peer = ends.a.peer(ends.b.local.address)
        peer.post(Credit(Unloadable()))
        peer.post(Credit("not a number"))
        ends.send("behind them")

    waiting = ends.recv(tag="other")
    ends.route()
    on_its_loop(ends.a, post_batch)
    with pytest.raises(TransportError, match="not a number"):
        waiting.result(WAIT)
    until(lambda: caplog.text.count("a message was lost") == 2)
    assert ends.recv().result(WAIT) == "behind them"


@pytest.mark.parametrize("bits", [47, 48, 52])
def test_nixl_covers_every_address_that_a_process_can_have(ends, bits):
    ends.send(block(1), transport="nixl").result(WAIT)
    nixl = ends.a.tasks.launch(ends.a.local.transport("nixl")).result(WAIT)
    if nixl.has_rdma:
        pytest.skip("on RDMA hardware only the arenas are registered")
    top = nixl.api.nixlXferDList(nixl.api.DRAM_SEG, [(2**bits - MIB, 4096, 0)])
    nixl.agent.releasedDlistH(prepared := nixl.agent.prepXferDlist(top, nixl.backends))
    assert prepared


def test_closing_an_endpoint_ends_its_tasks_and_the_calls_that_wait_on_them(ends):
    reached = threading.Event()

    async def stall(sending, _call):
        reached.set()
        await asyncio.Event().wait()

    scripted(stall)
    calls = [ends.send(block(1, 3 * MIB)), ends.recv()]
    assert reached.wait(WAIT)
    for endpoint in (ends.a, ends.b):
        assert asyncio.all_tasks(endpoint.loop)
        endpoint.loop.call_soon_threadsafe(endpoint.close)
    for call in calls:
        with pytest.raises(MemberLostError):
            call.result(WAIT)
    until(lambda: not asyncio.all_tasks(ends.a.loop) | asyncio.all_tasks(ends.b.loop))


def test_an_error_in_a_peers_task_fails_the_calls_that_wait_on_the_pair(ends, caplog):
    async def faulty():
        raise KeyError("a fault")

    waiting = ends.recv()
    ends.route()
    on_its_loop(ends.a, lambda: ends.a.peer(ends.b.local.address).tasks.start(faulty()))
    with pytest.raises(TransportError, match="a fault"):
        waiting.result(WAIT)
    assert "in faulty" in caplog.text


@pytest.mark.parametrize("size", [8, 5 * MIB], ids=["pushed", "offered"])
def test_a_send_to_a_member_known_to_be_dead_fails_at_once(ends, size):
    on_its_loop(ends.a, lambda: ends.a.declare_dead(ends.b.local.address.id, "it was killed"))
    for sending in (
        ends.send(block(1, size)),
        on_its_loop(ends.a, lambda: ends.send(block(1, size))),
    ):
        with pytest.raises(MemberLostError, match="it was killed"):
            sending.result(WAIT)


def test_a_transfer_that_moves_any_bytes_has_not_stalled(ends, monkeypatch, caplog):
    async def trickle(self, buffers):
        data = memoryview(b"".join(buffers))
        for part in range(6):  # Each part waits for the next check of progress.
            await self.wire.write([data[part * len(data) // 6 : (part + 1) * len(data) // 6]])
            before = len(checks)
            ends.b.loop.call_soon_threadsafe(tick, ends.b)
            while len(checks) == before and part < 5:
                await asyncio.sleep(0.01)

    def note_check(line):
        checks.append(is_stuck(line))
        return checks[-1]

    checks, is_stuck = [], Pipeline.is_stuck
    monkeypatch.setattr(Pipeline, "is_stuck", note_check)
    monkeypatch.setattr(puller, "STALL_TICKS", 3)
    backend = scripted(lambda *_: asyncio.sleep(0))
    channel = asyncio.run(backend(None).connect(None, device="cpu", sending=True))
    type(channel).send = trickle
    assert ends.pass_on(block(1, 100_000)).min() == 1
    assert "stalled" not in caplog.text and ends.route().transport == "scripted"


@pytest.mark.usefixtures("warm_children")
@pytest.mark.parametrize("transport", ["gloo", "nixl"])
def test_the_bytes_on_a_librarys_own_sockets_count_as_progress(ends, transport, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    child = Remote()
    child.start(echo, ends.a.local.address, transport)
    ends.a.send(block(1, 5 * MIB), child.address, transport=transport).result(WAIT)
    assert ends.a.recv(child.address).result(WAIT).min() == 1
    sockets = ends.a.local.sockets[transport]
    assert tcp_state.bytes_received_from(child.address.host, sockets) >= 5 * MIB
    assert not tcp_state.bytes_received_from("127.0.0.2", sockets)
    child.kill()


def test_a_connection_that_takes_no_bytes_is_dialled_again_and_loses_nothing(ends, monkeypatch):
    assert ends.pass_on(1) == 1
    ends.route()
    monkeypatch.setattr(control_socket, "SILENCE_SECONDS", 0.1)
    peer, resume = ends.a.peer(ends.b.local.address, dial=False), threading.Event()
    link = peer.writing
    ends.b.loop.call_soon_threadsafe(resume.wait, WAIT)  # It reads nothing meanwhile.
    for number in range(60):
        ends.send(block(number, 60_000))
    until(lambda: peer.writing is not link)
    is_undelivered = peer.has_undelivered()
    monkeypatch.setattr(control_socket, "SILENCE_SECONDS", 20)
    resume.set()
    assert is_undelivered
    assert [ends.recv().result(WAIT).max() for _ in range(60)] == list(range(60))
    until(lambda: not peer.has_undelivered())
