"""What the ranks of a simulated group ask of the coordinator: ports, and published versions."""

from raymesh import RaymeshError
from raymesh._control.core import events, instructions
from raymesh._messages import EnteredRendezvous, FindPorts
from raymesh._publishing import requests
from raymesh._publishing.protocol import Holding
from raymesh._values.documents import Document

KEY = "weights"
_LAYOUT = Document.of("layout")
_PATIENCE = 3.0


class Calls:
    """Ranks that call together have met already, so only the first of them asks."""

    def __init__(self, world, processes):
        self.world = world
        self.processes = processes
        self.released = set()
        self._last_number = 0
        self._held = {}
        """Maps each open read to its reader and to the snapshots that it was sent to."""

    def rendezvous(self, ranks):
        def check(ports):
            if not isinstance(ports, RaymeshError):
                assert len(set(ports)) == len(ranks), "two ranks share a port"
                for member, port in zip(ranks, ports, strict=True):
                    place = member.slot.node_id, port
                    assert place in self.processes.found_ports, "a port is from another node"

        for member in ranks:
            self.world.send(member.id, EnteredRendezvous())
        self.world.ask(ranks[0].id, FindPorts([each.id for each in ranks]), check)

    def publish(self, ranks):
        parts = tuple(requests.Part(self._holding(each), "skeleton", 1, 8) for each in ranks)
        layouts = (_LAYOUT,) * len(ranks)
        owners = frozenset(range(len(ranks)))
        announce = requests.Announce(KEY, parts, layouts, True, 8, owners, False)
        self.world.ask(ranks[0].id, announce)
        if len(ranks) > 1 and self.world.chance.random() < 0.3:  # The last rank's call has failed.
            self.world.ask(ranks[-1].id, requests.Retract(KEY, parts[-1].holding.snapshot))

    def fetch(self, ranks):
        """The fetch ends after a while, whether or not a version has come."""
        world = self.world
        read = next(world.numbers)
        located = []

        def end():
            is_read = located and not isinstance(located[0], RaymeshError)
            number = located[0][0].version.number if is_read else 0
            world.send(ranks[0].id, requests.EndRead(KEY, read, number))

        readers = tuple(each.id for each in ranks)
        viewpoints = tuple(requests.Viewpoint(each.address.host, frozenset()) for each in ranks)
        world.ask(
            ranks[0].id, requests.Locate(KEY, read, readers, viewpoints, 1, 0), located.append
        )
        world.after(_PATIENCE * world.chance.random(), end)

    def unpublish(self, client):
        self.world.ask(client.id, requests.Unpublish(KEY))

    def observe(self, event, instructed):
        match event:
            case events.Received(message=requests.EndRead(read=read)):
                self._held.pop(read, None)
            case events.Received(message=requests.Retract(snapshot=snapshot), ticket=ticket):
                if instructions.Respond(ticket, None) in instructed:
                    self.released.add(snapshot)
        for instruction in instructed:
            match getattr(instruction, "outcome", None) or getattr(instruction, "event", None):
                case requests.Release(snapshots=snapshots):
                    self._release(snapshots)
                case [requests.Listed(number), *_] as answers:
                    assert number > self._last_number, "a version's number doesn't rise"
                    self._last_number = number
                    listed = {part.holding.snapshot for part in event.message.parts}
                    assert self.released.isdisjoint(listed), "a retracted part is listed"
                    self._release([name for each in answers for name in each.released])
                case [requests.Located(version), *_]:
                    self._hold(version, *self.world.unanswered[instruction.ticket][:2])

    def on_post(self, client, event):
        if isinstance(event, requests.TakeOver):
            holding = self._holding(client) if self.world.chance.random() < 0.8 else None
            end = requests.EndTakeover(KEY, event.number, event.rank, holding)
            self.world.after(self.world.chance.random(), self.world.ask, client.id, end)

    def _hold(self, version, reader, locate):
        parts = [part for rank, part in enumerate(version.parts) if rank not in version.missing]
        for holding in [part.holding for part in parts]:
            is_there = self.world.state.is_live(holding.holder.id)
            assert is_there and holding.snapshot not in self.released, "a reader is sent to nothing"
        self._held[locate.read] = reader, {part.holding.snapshot for part in parts}

    def _release(self, snapshots):
        self.released.update(snapshots)
        for reader, held in self._held.values():
            is_reading = self.world.state.is_live(reader)
            assert not (is_reading and held.intersection(snapshots)), "a part goes while it is read"

    def _holding(self, client):
        snapshot = str(next(self.world.numbers))
        return Holding(client.address, client.address.host, snapshot, None, _LAYOUT.digest)
