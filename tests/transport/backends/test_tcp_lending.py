"""`tcp` lends large buffers to the kernel, which reads them late or may refuse them."""

import asyncio
import os
import socket

import numpy
import pytest

from raymesh.transport._backends import tcp
from raymesh.transport._net.stream import Stream


@pytest.fixture
async def streams():
    with socket.create_server(("127.0.0.1", 0)) as server:
        ends = Stream(socket.create_connection(server.getsockname())), Stream(server.accept()[0])
    yield ends
    for stream in ends:
        stream.close()


async def test_bytes_that_changed_after_a_cancelled_send_are_refused(streams, monkeypatch):
    monkeypatch.setattr(tcp, "_LENT_FROM", 1)
    monkeypatch.setattr(tcp, "_LENT_MEAN", 1)
    sender, receiver = map(tcp._TcpChannel, streams)
    value = bytearray(4096)
    sending = asyncio.create_task(sender.send([memoryview(value)]))
    await asyncio.sleep(0)  # The socket now holds all of it.
    assert sending.cancel()
    streams[0].close()
    value[-1] = 1
    with pytest.raises(ConnectionError):
        await receiver.recv([memoryview(bytearray(4096))])


@pytest.mark.parametrize("refused", ["vmsplice", "splice"])
async def test_what_the_kernel_refuses_midway_is_copied(streams, refused, monkeypatch):
    owner, name = (tcp, "lend_to_pipe") if refused == "vmsplice" else (os, "splice")
    real, calls = getattr(owner, name), []

    def twice(*arguments):
        calls.append(None)
        if len(calls) <= 2:
            return real(*arguments)
        return -1 if refused == "vmsplice" else real(-1, -1, 1)

    monkeypatch.setattr(owner, name, twice)
    sender, receiver = map(tcp._TcpChannel, streams)
    value = numpy.arange(2**20).view(numpy.uint8)
    into = numpy.zeros_like(value)
    await asyncio.gather(sender.send([value.data]), receiver.recv([into.data]))
    assert len(calls) == 3
    assert numpy.array_equal(into, value)
