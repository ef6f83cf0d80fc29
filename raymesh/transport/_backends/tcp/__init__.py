"""The `tcp` back end: buffers go straight between the tensors and sockets.

One connection moves its buffer once in a round trip, and clouds cap each one's rate. So a channel
is a stream of numbered pieces over as many connections, or *flows*, as its sender finds to pay.
"""

from raymesh.transport._backends.tcp.receiver import TcpReceiver
from raymesh.transport._backends.tcp.sender import TcpSender
from raymesh.transport._interface import Ability, Channel, Host, WireTransport
from raymesh.transport._net.wire import Wire, stream_of


class Tcp(WireTransport):
    name = "tcp"

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._widths: dict[str, int] = {}
        """By host, how many flows have paid. A channel that opens again starts with those."""

    @classmethod
    def probe(cls, host: Host) -> Ability:
        return Ability(speed=50, note="TCP sockets")

    async def connect(self, wire: Wire, *, device: str, sending: bool) -> Channel:
        stream = stream_of(wire)
        return TcpSender(stream, self._widths) if sending else TcpReceiver(stream)
