"""Two endpoints in this process, and a back end that follows a script."""

import numpy
from waiting import WAIT

from raymesh.transport import Ability, Channel, Transport, register
from raymesh.transport._harness import start_endpoint

MIB = 1024 * 1024


class Ends:
    def __init__(self, device="cpu"):
        self.a, self.b = start_endpoint(device), start_endpoint(device)

    def send(self, value, **options):
        return self.a.send(value, self.b.local.address, **options)

    def recv(self, **options):
        return self.b.recv(self.a.local.address, **options)

    def route(self, device="cpu"):
        return self.a.route(self.b.local.address, device).result(WAIT)

    def pass_on(self, value, **options):
        received = self.recv(**options)
        self.send(value).result(WAIT)
        return received.result(WAIT)


def on_its_loop(endpoint, function):
    async def step():
        return function()

    return endpoint.tasks.launch(step()).result(WAIT)


def tick(endpoint):
    """Brings the endpoint's next tick forward to now. Call this on its loop."""
    endpoint._timer.cancel()
    endpoint._tick()


def block(fill, size=MIB):
    return numpy.full(size, fill, numpy.uint8)


def scripted(act):
    """Registers the preferred back end: TCP that first awaits `act(sending, call number)`."""

    class Scripted(Channel):
        def __init__(self, wire):
            self.wire, self.calls = wire, 0

        async def send(self, buffers):
            self.calls += 1
            await act(True, self.calls)
            await self.wire.write(buffers)

        async def recv(self, buffers):
            self.calls += 1
            await act(False, self.calls)
            await self.wire.read_into(buffers)

    @register
    class Backend(Transport):
        name = "scripted"

        @classmethod
        def probe(cls, host):
            return Ability(speed=1000)

        async def connect(self, wire, *, device, sending):
            return Scripted(wire)

    return Backend
