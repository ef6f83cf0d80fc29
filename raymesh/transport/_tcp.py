"""The `tcp` back end: buffers go straight between the tensors and a socket."""

from collections.abc import Sequence

from raymesh.transport._interface import Ability, Channel, Host, Transport
from raymesh.transport._wire import Wire


class Tcp(Transport):
    name = "tcp"

    @classmethod
    def probe(cls, host: Host) -> Ability:
        return Ability(speed=50, note="a plain socket")

    async def connect(self, wire: Wire, *, device: str, sending: bool) -> Channel:
        return _TcpChannel(wire)


class _TcpChannel(Channel):
    def __init__(self, wire: Wire) -> None:
        self._wire = wire

    async def send(self, buffers: Sequence[memoryview]) -> None:
        await self._wire.write(buffers)

    async def recv(self, buffers: Sequence[memoryview]) -> None:
        await self._wire.read_into(buffers)
