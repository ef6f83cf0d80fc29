"""What holds above the back ends: flow control, cancellation, generations and fallback."""

import asyncio
import enum
import gc
import os
import threading
import tracemalloc
from pathlib import Path

import numpy
import pytest
import torch
from two_ends import MIB, block, on_its_loop, scripted, tick
from waiting import WAIT, until

from raymesh import ConfigError, TransportError
from raymesh._future import has_failed
from raymesh._tasks import defer_cancellation
from raymesh._values.packed import PackedValue
from raymesh.transport._backends import shm
from raymesh.transport._harness import Remote, start_endpoint, stop_endpoint
from raymesh.transport._messaging import flow_control, inbox, outbox, puller


def test_the_value_may_change_once_send_completes(ends):
    for size in (10, 40 * MIB):
        value = block(1, size)
        ends.send(value).result(WAIT)
        value[:] = 2
        assert ends.recv().result(WAIT).max() == 1


@pytest.mark.parametrize("transport", [None, "tcp"], ids=["pushed", "offered"])
def test_a_small_value_may_change_as_soon_as_send_returns(ends, transport):
    def send_three():
        value = block(0, 64 * 1024)
        for fill in range(3):
            value[:] = fill
            ends.send(value, transport=transport)
        value[:] = 9

    send_three()
    on_its_loop(ends.a, send_three)
    assert [ends.recv().result(WAIT).max() for _ in range(6)] == [0, 1, 2] * 2


def test_a_full_inbox_slows_the_sender_but_blocks_no_other_tag(ends, monkeypatch):
    monkeypatch.setattr(inbox, "CAPACITY", 4 * MIB)
    ends.send(block(0, 5 * MIB)).result(WAIT)  # An empty inbox takes any size.
    held_up = [ends.send(block(fill, 5 * MIB)) for fill in range(1, 5)]
    wanted = ends.recv(tag="urgent")
    ends.send(block(9), tag="urgent").result(WAIT)
    assert wanted.result(WAIT)[0] == 9
    assert not any(send.done() for send in held_up)
    assert [ends.recv().result(WAIT)[0] for _ in range(5)] == [0, 1, 2, 3, 4]
    assert [send.result(WAIT) for send in held_up] == [None] * 4


def test_small_messages_are_bounded_too_and_stay_in_order(ends, monkeypatch):
    monkeypatch.setattr(inbox, "CAPACITY", MIB)
    ends.route()  # Or the first grant of credit could come late, and go to the last sends.
    sends = [ends.send((number, block(0, 32 * 1024))) for number in range(400)]
    ends.route()  # Its answer follows every offer.
    assert not sends[-1].done()
    assert [ends.recv().result(WAIT)[0] for _ in sends] == list(range(400))


def test_a_cancelled_recv_or_send_consumes_nothing(ends, monkeypatch):
    assert ends.recv().cancel()
    monkeypatch.setattr(inbox, "CAPACITY", 1)
    ends.send(block(1, 3 * MIB)).result(WAIT)
    assert ends.send(block(2, 3 * MIB)).cancel()  # It is waiting for room.
    ends.send(block(3))
    assert [ends.recv().result(WAIT)[0] for _ in range(2)] == [1, 3]


@pytest.mark.parametrize("filling", [False, True])
async def test_a_result_that_a_cancelled_task_never_saw_is_put_back(ends, filling, monkeypatch):
    into = block(0) if filling else None
    receiving = ends.recv(into=into)
    task = asyncio.ensure_future(receiving)
    ends.send(block(1))
    until(receiving.done)  # Without yielding, so the task can't take the result.
    with monkeypatch.context() as patch:
        patch.setattr(ends.b.local, "pool", None)  # Only the endpoint's own thread may use it.
        task.cancel()
        await asyncio.wait([task])
    assert task.cancelled()
    if filling:
        into[:] = 7
    ends.send(block(2))
    assert [(await ends.recv()).max() for _ in range(2)] == [1, 2]


def test_a_recv_cancelled_in_mid_transfer_leaves_the_message_whole(ends):
    stalled = []

    async def stall_once(sending, call):
        if sending and call == 2 and not stalled:
            stalled.append(True)
            await asyncio.Event().wait()

    scripted(stall_once)
    value = numpy.arange(5 * MIB)
    receiving = ends.recv(into=numpy.zeros_like(value))
    sending = ends.send(value)
    until(lambda: stalled)
    assert receiving.cancel()
    assert numpy.array_equal(ends.recv().result(WAIT), value)
    sending.result(WAIT)
    assert ends.route().transport == "scripted"


@pytest.mark.parametrize("fault", ["start", "sender", "receiver", "stall"])
def test_a_failing_back_end_is_dropped_and_messages_arrive_once(ends, fault, caplog, monkeypatch):
    async def act(sending, call):
        if call == 2 and fault == "stall" and sending:
            await asyncio.Event().wait()
        if call == 2 and fault == ("sender" if sending else "receiver"):
            raise OSError("cable unplugged")

    backend = scripted(act)
    if fault == "start":
        backend.__init__ = lambda *_: 1 / 0
    if fault == "stall":
        monkeypatch.setattr(puller, "STALL_TICKS", 2)
    values = [numpy.arange(5 * MIB), "small", numpy.arange(MIB)]
    receives = [ends.recv(into=numpy.zeros_like(values[0])), ends.recv(), ends.recv()]
    sends = [ends.send(value) for value in values]
    for value, receive, send in zip(values, receives, sends, strict=True):
        assert numpy.array_equal(receive.result(WAIT), value)
        send.result(WAIT)
    assert ends.pass_on("next") == "next"
    reason = {"start": "ZeroDivision", "stall": "stalled"}.get(fault, "cable unplugged")
    for route in (ends.route(), ends.b.route(ends.a.local.address).result(WAIT)):
        assert route.transport == "shm" and reason in route.rejected["scripted"]
    assert "transport dropped" in caplog.text


def test_a_forced_transport_raises_instead(ends):
    async def fail(sending, call):
        raise OSError("cable unplugged")

    scripted(fail)
    receiving = ends.recv()
    with pytest.raises(TransportError, match=r"scripted failed.*cable unplugged"):
        ends.send(block(1), transport="scripted").result(WAIT)
    ends.send(block(2), transport="tcp").result(WAIT)
    assert receiving.result(WAIT)[0] == 2


def test_without_shared_memory_the_route_falls_back_to_tcp(ends, monkeypatch, caplog):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", full)
    assert ends.pass_on(block(5)).min() == 5
    assert ends.route().transport == "tcp"
    assert "No space left" in caplog.text


def test_shared_memory_is_private_and_has_no_name_to_outlive_a_kill(ends):
    before = set(shm.SHM_DIRECTORY.glob("raymesh-*"))
    child = Remote()
    ends.a.send(block(1), child.address, transport="shm").result(WAIT)
    opened = list(Path(f"/proc/{child.process.pid}/fd").iterdir())
    (ring,) = [path for path in opened if "memfd:raymesh" in os.readlink(path)]
    assert (ring.stat().st_mode & 0o777, ring.stat().st_nlink) == (0o600, 0)
    child.kill()
    assert set(shm.SHM_DIRECTORY.glob("raymesh-*")) <= before


def test_messages_to_a_rank_never_cross_generations(ends):
    ends.send("old", generation=0).result(WAIT)
    ends.send("to the member").result(WAIT)
    ends.send("early", tag=1, generation=1).result(WAIT)
    outdated = ends.recv(tag=1, generation=0)
    ends.route()
    on_its_loop(ends.b, lambda: ends.b.enter_generation(1))
    with pytest.raises(TransportError, match="generation 1"):
        outdated.result(WAIT)
    assert ends.recv(generation=1).result(WAIT) == "to the member"
    assert ends.recv(tag=1, generation=1).result(WAIT) == "early"
    for late in (ends.recv(generation=0), ends.b.send(0, ends.a.local.address, generation=0)):
        with pytest.raises(TransportError, match="generation 1"):
            late.result(WAIT)


def test_into_needs_bounded_memory_even_when_strided(ends):
    value, into = numpy.ones((4096, 8192))[:, ::2], numpy.zeros((4096, 8192))[:, 1::2]
    tracemalloc.start()
    ends.pass_on(value, into=into)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert into.all() and peak <= 64 * MIB < value.nbytes


def test_into_matches_modules_ties_and_other_key_orders(ends):
    def model(tied):
        layers = torch.nn.Sequential(*(torch.nn.Linear(200, 200) for _ in range(2)))
        layers[0].weight.note = "an attribute"
        if tied:
            layers[1].weight = layers[0].weight
        return layers

    sent = model(tied=True)
    for target in (model(True), model(False)):
        ends.pass_on(
            sent.state_dict(),
            into=dict(reversed(list(target.named_parameters(remove_duplicate=False)))),
        )
        torch.testing.assert_close(target.state_dict(), sent.state_dict())
    target = model(True)
    loss = target(torch.ones(200, requires_grad=True)).sum()
    assert ends.pass_on(sent, into=target)[0].weight.note == "an attribute"
    torch.testing.assert_close(target.state_dict(), sent.state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("into", "complaint"),
    [
        ({"v": torch.zeros(3)}, r"message has a tensor at value\['w'\]"),
        ({"w": torch.zeros(3), "x": torch.zeros(3)}, r"`into` has a tensor at value\['x'\]"),
        ({"w": torch.zeros(3, dtype=torch.int32)}, "float32 tensor .3. and `into` a int32"),
        ({"w": numpy.zeros(3, "f4")}, "array"),
        ({"w": torch.zeros(1).expand(3)}, "expanded"),
    ],
)
def test_a_mismatch_names_its_place(ends, into, complaint):
    ends.send({"w": torch.ones(3)}).result(WAIT)
    with pytest.raises(ConfigError, match=complaint):
        ends.recv(into=into).result(WAIT)
    assert ends.recv().result(WAIT)["w"].sum() == 3


class Tagged(torch.Tensor):
    pass


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
def test_unusual_values_arrive_equal(ends):
    quantized = torch.quantize_per_tensor(torch.arange(4.0), 0.5, 0, torch.qint8)
    value = [torch.arange(9.0).as_subclass(Tagged), quantized, torch.empty(3, device="meta")]
    value += [os.urandom(6 * MIB), numpy.ma.masked_less(numpy.arange(4), 2), None]
    got = ends.pass_on(value)
    assert [type(each) for each in got] == [type(each) for each in value]
    assert torch.equal(got[0], value[0]) and torch.equal(got[1], quantized) and got[2].is_meta
    assert got[3] == value[3] and got[4].tolist() == [None, None, 2, 3]
    with pytest.raises(ConfigError, match="can't be pickled"):
        ends.send(lambda: 0)


def test_a_result_is_the_receivers_own_while_any_view_of_it_lives(ends):
    view = ends.pass_on(torch.ones(MIB))[5:]
    for fill in range(2, 5):
        assert ends.pass_on(torch.full((MIB,), float(fill))).min() == fill
    assert view.max() == 1


@pytest.mark.parametrize("seed", range(3))
def test_pushed_messages_of_any_size_survive_the_push_rings_wrapping(ends, seed):
    chance = numpy.random.default_rng(seed)
    for _ in range(2):
        ends.pass_on(block(0))
    ends.route()
    sizes = chance.integers(1, 2 * MIB, 150).tolist()
    receives = [ends.recv() for _ in sizes[:100]]
    for number, size in enumerate(sizes):
        ends.send(block(number, size)).result(WAIT)
    receives += [ends.recv() for _ in sizes[100:]]
    for number, (size, receive) in enumerate(zip(sizes, receives, strict=True)):
        assert numpy.array_equal(receive.result(WAIT), block(number, size))
    assert ends.a.peer(ends.b.local.address, dial=False).outgoing_ring.mapped


def test_a_remembered_structure_follows_every_change_to_its_tensors(ends):
    state = {"a": torch.rand(4, 4), "b": torch.rand(4, 4)}
    changes = [
        lambda: state["a"].add_(1),
        lambda: state.update(a=torch.rand(4, 4)),
        lambda: state["a"].t_(),
        lambda: state.update(a=state["b"].detach()),
        lambda: state.update(a=state["b"]),
        lambda: state.update(a=torch.rand(4, 4).view(torch.int32)),
        lambda: state["a"].resize_(2, 8),
        lambda: state.update(c=state.pop("a")),
        lambda: state["b"].requires_grad_(),
    ]
    for change in changes:
        change()
        for _ in range(2):
            got = ends.pass_on(state)
            torch.testing.assert_close(got, state, rtol=0, atol=0)
            for fact in (torch.Tensor.data_ptr, id, lambda tensor: tensor.requires_grad):
                assert len(set(map(fact, got.values()))) == len(set(map(fact, state.values())))


def test_a_send_cancelled_as_its_last_bytes_are_read_doesnt_arrive(ends):
    value, sends = block(0), []

    async def cancel_from_another_thread(sending, call):
        if sending and len(sends) == 1:
            thread = threading.Thread(target=sends.pop().cancel)
            thread.start()
            thread.join()
            value[-1] = 1

    scripted(cancel_from_another_thread)
    ends.route()
    receiving = ends.recv()
    on_its_loop(ends.a, lambda: sends.append(ends.send(value)))
    until(lambda: value[-1])
    ends.send("next")
    assert receiving.result(WAIT) == "next"


def test_a_small_send_cancelled_while_it_is_copied_doesnt_arrive(ends, monkeypatch):
    value, sends, real = block(0, 100), [], outbox.readable
    ends.route()

    def cancel_meanwhile(*arguments):
        until(lambda: sends)
        sends[0].cancel()
        value[:] = 1
        return real(*arguments)

    monkeypatch.setattr(outbox, "readable", cancel_meanwhile)
    sends.append(ends.send(value))
    assert ends.pass_on("next") == "next"


def test_a_recv_waits_out_the_late_writes_of_a_withdrawn_message(ends):
    writing, written = threading.Event(), []

    async def finish_writing():
        await asyncio.sleep(0.2)
        into[:] = 1
        written.append(True)

    async def write_late(sending, call):
        if not sending and not writing.is_set():
            writing.set()
            try:
                await asyncio.Event().wait()
            finally:
                await defer_cancellation(finish_writing)

    scripted(write_late)
    into = block(0, 100)
    receiving = ends.recv(into=into)
    first = ends.send(block(1, 100), transport="scripted")
    assert writing.wait(WAIT) and first.cancel()
    ends.send(block(2, 100))
    receiving.result(WAIT)
    until(lambda: written)
    assert into.min() == 2


def test_the_messages_of_closed_senders_are_kept_and_count(ends, monkeypatch):
    monkeypatch.setattr(inbox, "CAPACITY", 12 * MIB)
    taken = {}
    for size in (5 * MIB, 5 * MIB, 60_000, 60_000, 60_000):
        sender = start_endpoint()
        sender.route(ends.b.local.address).result(WAIT)
        sends = [sender.send(block(n, size), ends.b.local.address) for n in range(60)]
        for _ in range(8):  # Each answer follows a pull that was under way.
            sender.route(ends.b.local.address).result(WAIT)
        stop_endpoint(sender)
        address = sender.local.address
        on_its_loop(ends.b, lambda address=address: ends.b.declare_dead(address.id, "closed"))
        taken[address] = (size, sum(not has_failed(send) for send in sends))
    held = sum(size * count for size, count in taken.values())
    assert 10 * MIB <= held <= 12 * MIB + 3 * flow_control.FIRST_CREDIT
    for address, (_, count) in taken.items():
        assert [ends.b.recv(address).result(WAIT)[0] for _ in range(count)] == [*range(count)]
    ends.send(block(1, 5 * MIB)).result(WAIT)  # There is room again.


def test_an_idle_pair_gives_its_shared_memory_back(ends):
    def mapped():
        return Path("/proc/self/maps").read_text().count("memfd:raymesh")

    def mapped_after_a_tick():
        for each in (ends.a, ends.b):
            on_its_loop(each, lambda each=each: tick(each))
        return mapped()

    gc.collect()
    before = mapped()
    for _ in range(2):
        for fill in range(4):
            assert ends.pass_on(block(fill)).min() == fill
        assert mapped() > before
        until(lambda: mapped_after_a_tick() <= before)


def test_a_tag_counts_by_its_value_whatever_its_class(ends):
    number, word = enum.IntEnum("Number", ["ONE"]), enum.Enum("Word", {"A": "a"}, type=str)
    ends.send(1, tag=number.ONE), ends.send(2, tag=word.A)
    assert [ends.recv(tag=tag).result(WAIT) for tag in (numpy.int8(1), "a")] == [1, 2]


def test_nothing_waits_for_a_rank_that_has_returned(ends, monkeypatch):
    monkeypatch.setattr(inbox, "CAPACITY", 1)
    waiting = ends.recv(tag=1)
    ends.send("last words")
    on_its_loop(ends.a, lambda: ends.a.announce_return(0))
    assert ends.recv().result(WAIT) == "last words"
    ends.b.send(block(1, 3 * MIB), ends.a.local.address).result(WAIT)
    for doomed in (waiting, ends.recv(), ends.b.send(block(2, 3 * MIB), ends.a.local.address)):
        with pytest.raises(ConfigError, match="has returned"):
            doomed.result(WAIT)
    for end in (ends.a, ends.b):
        on_its_loop(end, lambda end=end: end.enter_generation(1))
    assert ends.pass_on("again") == "again"


@pytest.mark.parametrize("size", [8, 5 * MIB], ids=["pushed", "pulled"])
def test_a_recv_cancelled_at_the_last_moment_leaves_the_message_as_it_was(ends, size, monkeypatch):
    into, mark_written = block(0, size), PackedValue.mark_written

    def cancel_and_reuse(packed):
        """What another thread may do between the copy and the delivery."""
        if receiving.cancel():
            into[:] = 2
        mark_written(packed)

    monkeypatch.setattr(PackedValue, "mark_written", cancel_and_reuse)
    receiving = ends.recv(into=into)
    ends.send(block(1, size)).result(WAIT)
    until(receiving.done)
    assert (ends.recv().result(WAIT) == 1).all()
