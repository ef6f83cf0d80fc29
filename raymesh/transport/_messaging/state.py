"""What the parts of one process's endpoint share."""

import functools
import pickle
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Any

from raymesh._future import Future, shield
from raymesh._log import Log
from raymesh._memory.buffers import Pool
from raymesh._memory.devices import device_uuid
from raymesh._memory.private_maps import PrivateMaps
from raymesh._tasks import in_thread
from raymesh._values.packed import PackedValue
from raymesh._values.split import splitter
from raymesh.transport import _registry
from raymesh.transport._interface import Channel, Host, OptInAbility, Transport, WireTransport
from raymesh.transport._messaging.frozen import Freezer
from raymesh.transport._messaging.negotiation import Abilities, Negotiation, Route, negotiate
from raymesh.transport._net.address import Address
from raymesh.transport._net.busy_poll import BusyPoll
from raymesh.transport._net.handshake import Credentials
from raymesh.transport._net.stream import Stream
from raymesh.transport._net.tcp_state import open_sockets
from raymesh.transport._net.wire import Wire


async def _negotiate_here(case: Negotiation) -> Route:
    return negotiate(case)


@dataclass
class LocalState:
    address: Address
    host: Host
    secret: bytes = field(repr=False)
    log: Log = field(default_factory=Log)
    split: Callable[..., PackedValue] = field(default_factory=splitter)
    negotiator: Callable[[Negotiation], Awaitable[Route]] = _negotiate_here
    on_transfer: Callable[[str, float], None] = lambda _transport, _seconds: None
    pool: Pool = field(default_factory=Pool)
    busy_poll: BusyPoll = field(default_factory=BusyPoll)
    explanation_seconds: float = 0.0
    """How long a refused dial waits for the coordinator to say why that peer has died."""
    uses_tls: bool = False
    life: int = 0
    """Only the coordinator has more than one. It rises each time that Ray starts it again."""
    received: Counter[str] = field(default_factory=Counter, init=False)
    """Bytes, by transport."""
    loads: Callable[[bytes], Any] = pickle.loads
    """Unpickles what a new peer sends."""
    sockets: dict[str, set[tuple[int, str]]] = field(default_factory=dict, init=False)
    """By back end, the sockets that its library has opened, whose bytes show its progress."""
    _named: set[str | None] = field(default_factory=set, init=False)
    """The back ends that a `send` has asked for."""
    _transports: dict[str, Future[Transport]] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self.freezer = Freezer(self.pool)
        self.maps = PrivateMaps()

    @property
    def credentials(self) -> Credentials:
        return Credentials(self.secret, self.uses_tls)

    async def abilities(self, device: str, named: str | None = None) -> Abilities:
        self._named.add(named)
        if device == self.host.device_type != "cpu":
            uuid = await in_thread(lambda: device_uuid(device))
            self.host = replace(self.host, gpu=uuid or self.host.gpu)
        transports = _registry.probe_all(self.host, private=self.uses_tls)
        devices = {name: frozenset(_registry.lookup(name).devices) for name in transports}
        return Abilities(self.host, transports, devices)

    async def transport(self, name: str) -> Transport:
        if name not in self._transports:
            # An executor would refuse this at the interpreter's exit, when a guest hands over.
            create = functools.partial(_registry.lookup(name), self.host)
            self._transports[name] = in_thread(create)
        return await shield(self._transports[name])

    async def connect(
        self, transport: Transport, stream: Stream, device: str, *, sending: bool
    ) -> Channel:
        if isinstance(transport, WireTransport):
            return await transport.connect(Wire(stream), device=device, sending=sending)
        ability = transport.probe(self.host)  # Its start may have shown what the route didn't know.
        if isinstance(ability, OptInAbility) and transport.name not in self._named:
            raise ConnectionError(ability.note)
        before = open_sockets()
        channel = await transport.connect(Wire(stream), device=device, sending=sending)
        after = open_sockets()
        self.sockets[transport.name] = (
            after & self.sockets.get(transport.name, set()) | after - before
        )
        return channel
