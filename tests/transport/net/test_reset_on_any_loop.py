"""uvloop stops watching a socket at its first error, even if data is still unread."""

import asyncio
import select
import socket
import struct

import pytest
import uvloop

from raymesh.transport._net.control_socket import ControlSocket
from raymesh.transport._net.frames import frame


@pytest.mark.parametrize("sends", [False, True])
@pytest.mark.parametrize("new_loop", [asyncio.SelectorEventLoop, uvloop.new_event_loop])
def test_a_reset_behind_unread_data_closes_the_control_socket(new_loop, sends):
    async def receive():
        def on_frame(link, body):
            frames.append(body)
            if sends:
                asyncio.get_running_loop().call_soon(link.send, frame("answer"))

        frames, closed = [], asyncio.Event()
        ControlSocket(ours, on_frame, lambda link: (link.close(), closed.set()))
        await asyncio.wait_for(closed.wait(), 20)
        return frames

    with socket.create_server(("127.0.0.1", 0)) as listener:
        theirs, ours = socket.create_connection(listener.getsockname()), listener.accept()[0]
    ours.setblocking(False)
    theirs.sendall(frame("last words"))
    theirs.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    theirs.close()
    errors = select.poll()
    errors.register(ours, select.POLLERR)
    errors.poll()
    problems = []
    with asyncio.Runner(loop_factory=new_loop) as runner:
        runner.get_loop().set_exception_handler(lambda _, problem: problems.append(problem))
        assert len(runner.run(receive())) == 1
    assert problems == []
