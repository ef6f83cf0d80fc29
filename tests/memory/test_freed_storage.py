"""Tensors whose memory is freed or replaced, before a call or while it is pending."""

import threading

import pytest
import torch
from two_ends import MIB, scripted
from waiting import WAIT, until

from raymesh import ConfigError
from raymesh._memory import pins
from raymesh.transport._messaging import inbox as _inbox


class Tagged(torch.Tensor):
    pass


def free(tensor, size=0):
    tensor.untyped_storage().resize_(size)


@pytest.mark.parametrize("left", [0, 40])
@pytest.mark.parametrize(
    "view",
    [
        lambda t: t,
        lambda t: [t],
        lambda t: {"a": t[50:], "b": 1},
        lambda t: t[::2],
        lambda t: t.as_subclass(Tagged),
    ],
)
def test_a_freed_or_shrunk_storage_is_refused_also_in_a_known_structure(ends, view, left):
    tensor = torch.ones(100)
    value = view(tensor)
    for _ in range(2):
        ends.pass_on(value, into=view(torch.zeros(100)))
    free(tensor, left)
    for call in (lambda: ends.send(value), lambda: ends.recv(into=value)):
        with pytest.raises(ConfigError, match="memory was freed"):
            call()


def replace_data(tensor):
    tensor.data = torch.zeros_like(tensor)


CHANGES = [free, replace_data, torch.Tensor.share_memory_, lambda t: t.resize_(2 * len(t))]


@pytest.mark.parametrize("size", [100, MIB])
@pytest.mark.parametrize("change", CHANGES)
def test_a_waiting_recv_fails_and_consumes_nothing(ends, change, size):
    into = torch.zeros(size)
    receiving = ends.recv(into=into)
    ends.route()
    change(into)
    ends.send(torch.ones(size))
    with pytest.raises(ConfigError, match="freed or replaced"):
        receiving.result(WAIT)
    assert ends.recv().result(WAIT).min() == 1


def test_a_subclass_that_gets_other_memory_is_noticed_too(ends):
    into = torch.zeros(3).as_subclass(Tagged)
    receiving = ends.recv(into=into)
    replace_data(into)
    ends.send(torch.ones(3))
    with pytest.raises(ConfigError, match="freed or replaced"):
        receiving.result(WAIT)


@pytest.mark.parametrize("change", CHANGES)
def test_a_waiting_send_arrives_as_it_was_or_fails(ends, change, monkeypatch):
    monkeypatch.setattr(_inbox, "CAPACITY", 1)
    ends.send(torch.ones(MIB), tag="filler").result(WAIT)
    value = torch.ones(MIB)
    sending = ends.send(value)
    ends.route()
    change(value)
    ends.send(torch.full((1,), 2.0))
    if change is replace_data:
        assert ends.recv().result(WAIT).min() == 1
    else:
        assert ends.recv().result(WAIT).min() == 2
        with pytest.raises(ConfigError, match="freed or replaced"):
            sending.result(WAIT)


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("at_sender", [False, True])
def test_memory_freed_in_the_middle_of_a_copy_isnt_touched(ends, at_sender, step):
    value, into = (torch.full((10 * MIB * step,), fill)[::step] for fill in (1.0, 0.0))
    done = []

    async def free_from_another_thread(sending, call):
        if sending == at_sender and not done:
            thread = threading.Thread(target=free, args=(value if sending else into,))
            thread.start()
            thread.join()
            done.append(True)

    scripted(free_from_another_thread)
    receiving, sending = ends.recv(into=into), ends.send(value)
    with pytest.raises(ConfigError, match="freed or replaced"):
        (sending if at_sender else receiving).result(WAIT)
    if at_sender:
        ends.send(torch.full_like(into, 2.0))
        assert receiving.result(WAIT).min() == 2
    else:
        assert ends.recv().result(WAIT).min() == 1
    assert ends.route().transport == "scripted"


def test_resizing_keeps_its_meaning_and_frees_the_memory_after_a_call(ends):
    into = torch.arange(4.0)
    receiving = ends.recv(into=into)
    free(into, 32)
    assert into.tolist() == [0, 1, 2, 3] and into.untyped_storage().nbytes() == 32
    with pytest.raises(ConfigError):
        receiving.result(WAIT)
    value, into = torch.ones(MIB), torch.zeros(MIB)
    calls = [ends.recv(into=into, tag=1), ends.send(value, tag=1)]
    for call in calls:
        call.result(WAIT)
    held = [pin for pin in list(pins._pins) if getattr(pin(), "_outcome", list)() in calls]
    until(lambda: not any(pin() for pin in held))
