"""What the ranks of a simulated group ask of the coordinator: ports, and published versions."""

from collections import defaultdict

from raymesh import RaymeshError
from raymesh._control.core import events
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
        self._numbers = {}
        """By the first snapshot of each version."""
        self._reads, self._parts = defaultdict(dict), defaultdict(dict)
        """By client, what it believes that it has."""
        self._ended, self._freed = set(), set()
        world.links.reporters.append(self._report)
        world.links.is_moot = lambda asked: getattr(asked, "read", None) in self._ended

    def rendezvous(self, ranks):
        def check(ports):
            if not isinstance(ports, RaymeshError):
                assert len(set(ports)) == len(ranks), "two ranks share a port"
                for member, port in zip(ranks, ports, strict=True):
                    place = member.slot.node_id, port
                    assert place in self.processes.found_ports, "a port is from another node"

        for member in ranks:
            self.world.links.declare(member.id, EnteredRendezvous())
        self.world.ask(ranks[0].id, FindPorts([each.id for each in ranks]), check)

    def publish(self, ranks):
        parts = tuple(requests.Part(self._holding(each), "skeleton", 1, 8) for each in ranks)
        layouts = (_LAYOUT,) * len(ranks)
        owners = frozenset(range(len(ranks)))
        announce = requests.Announce(KEY, parts, layouts, True, 8, owners, False)

        def on_listed(answers):
            for rank, listed in enumerate(() if isinstance(answers, RaymeshError) else answers):
                snapshot = parts[rank].holding.snapshot
                # After a death, the other ranks may have reported already.
                if (not rank or self.world.life == life) and snapshot not in self._freed:
                    self._parts[ranks[rank].id][snapshot] = None
                self.on_post(ranks[rank], requests.Release(KEY, listed.released))

        life = self.world.life
        self.world.ask(ranks[0].id, announce, on_listed)
        if len(ranks) > 1 and self.world.chance.random() < 0.3:  # The last rank's call has failed.
            self.world.ask(ranks[-1].id, requests.Retract(KEY, parts[-1].holding.snapshot))

    def fetch(self, ranks):
        """The fetch ends after a while, whether or not a version has come."""
        world = self.world
        read = next(world.numbers)
        own = self._reads[ranks[0].id]

        def on_located(located):
            if read not in self._ended and not isinstance(located, RaymeshError):
                own[read] = requests.HeldRead(locate, located[0].version.number)

        def end():
            self._ended.add(read)
            number = own.pop(read).number if read in own else 0
            world.send(ranks[0].id, requests.EndRead(KEY, read, number))

        readers = tuple(each.id for each in ranks)
        viewpoints = tuple(requests.Viewpoint(each.address.host, frozenset()) for each in ranks)
        locate = requests.Locate(KEY, read, readers, viewpoints, 1, 0)
        world.ask(ranks[0].id, locate, on_located)
        world.after(_PATIENCE * world.chance.random(), end)

    def unpublish(self, client):
        self.world.ask(client.id, requests.Unpublish(KEY, f"unpublish{next(self.world.numbers)}"))

    def observe(self, event, instructed):
        unanswered = self.world.links.unanswered
        if type(event) is events.Received and type(event.message) is requests.EndRead:
            self._held.pop(event.message.read, None)
        for instruction in instructed:
            _, question = unanswered.get(getattr(instruction, "ticket", None), (None, None))
            if type(question) is requests.Retract and instruction.outcome is None:
                self.released.add(question.snapshot)
            match getattr(instruction, "outcome", None) or getattr(instruction, "event", None):
                case requests.Release(snapshots=snapshots):
                    self._release(snapshots)
                case [requests.Listed(number), *_] as answers:
                    self._on_listed(question, number)
                    self._release([name for each in answers for name in each.released])
                case [requests.Located(version), *_]:
                    self._hold(version, *unanswered[instruction.ticket])

    def check_settled(self):
        key = self.world.state.directory._keys.get(KEY)
        for client, parts in self._parts.items():
            for part in parts if client in self.world.links.open else ():
                assert key and key.has_part(client, part), "a snapshot is never released"

    def on_post(self, client, event):
        if isinstance(event, requests.Release):
            for snapshot in event.snapshots:
                self._parts[client.id].pop(snapshot, None)
                self._freed.add(snapshot)
        if isinstance(event, requests.TakeOver):
            holding = self._holding(client) if self.world.chance.random() < 0.8 else None
            end = requests.EndTakeover(KEY, event.number, event.rank, holding)
            self.world.after(self.world.chance.random(), self.world.ask, client.id, end)

    def _on_listed(self, announce, number):
        listed = [part.holding.snapshot for part in announce.parts]
        if listed[0] in self._numbers:
            assert self._numbers[listed[0]] == number, "one publish makes two versions"
            return
        assert number > self._last_number, "a version's number doesn't rise"
        assert self.released.isdisjoint(listed), "a retracted part is listed"
        self._last_number = self._numbers[listed[0]] = number

    def _report(self, client, _unacknowledged):
        parts, reads = self._parts[client.id], self._reads[client.id]
        for read in [read for read, (reader, _) in self._held.items() if reader == client.id]:
            if read not in reads:
                del self._held[read]
        if parts or reads:
            yield requests.KeyHoldings(KEY, tuple(parts), (), tuple(reads.values()), 0)

    def _hold(self, version, reader, locate):
        parts = [part for rank, part in enumerate(version.parts) if rank not in version.missing]
        for holding in [part.holding for part in parts]:
            is_there = holding.holder.id in self.world.links.open
            assert is_there and holding.snapshot not in self.released, "a reader is sent to nothing"
        self._held[locate.read] = reader, {part.holding.snapshot for part in parts}

    def _release(self, snapshots):
        self.released.update(snapshots)
        for read, (reader, held) in self._held.items():
            is_reading = self.world.state.is_live(reader) and read not in self._ended
            assert not (is_reading and held.intersection(snapshots)), "a part goes while it is read"

    def _holding(self, client):
        snapshot = str(next(self.world.numbers))
        return Holding(client.address, client.address.host, snapshot, None, _LAYOUT.digest)
