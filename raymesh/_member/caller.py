"""A process's way to call the members of a mesh in which it has a client."""

from typing import Protocol
from weakref import WeakValueDictionary

from raymesh import _fork
from raymesh._member.call_protocol import CallAnswer
from raymesh._member.courier import Courier
from raymesh.errors import RaymeshError, TransportError
from raymesh.transport._messaging.peer import Peer
from raymesh.transport._messaging.switchboard import Service

callers: dict[str, "Caller"] = {}
"""By the mesh's name."""


class CallsToMember(Protocol):
    def on_answer(self, peer: Peer, answer: CallAnswer) -> None: ...
    def on_disconnected(self, peer: Peer) -> None: ...
    def give_up_all(self, error: RaymeshError) -> None: ...
    def start_afresh(self, error: RaymeshError) -> None: ...


class Caller(Service):
    """It passes each member's answers and news to that member's callee."""

    def __init__(self, mesh: str, courier: Courier) -> None:
        self.courier = courier
        self.callees: WeakValueDictionary[str, CallsToMember] = WeakValueDictionary()
        self.depth = _fork.depth
        self._mesh = mesh
        courier.on_unreachable = self.on_disconnected
        courier.endpoint.services.append(self)
        courier.endpoint.handle(CallAnswer, self._on_answer)
        callers[mesh] = self

    def close(self, error: RaymeshError) -> None:
        """Another driver's members may go on. Later calls reach those through Ray."""
        if callers.get(self._mesh) is self:
            del callers[self._mesh]
        while self.callees:
            self.callees.popitem()[1].start_afresh(error)

    def on_disconnected(self, peer: Peer) -> None:
        if callee := self.callees.get(peer.address.id):
            callee.on_disconnected(peer)

    def on_message_lost(self, peer: Peer, problem: str) -> None:
        if callee := self.callees.get(peer.address.id):
            callee.give_up_all(TransportError(problem))

    def _on_answer(self, peer: Peer, answer: CallAnswer) -> None:
        if callee := self.callees.get(peer.address.id):
            callee.on_answer(peer, answer)
