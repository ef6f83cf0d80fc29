"""What the ranks of a simulated group ask of the coordinator: rendezvous, publish and fetch."""

from raymesh import RaymeshError, TransportError
from raymesh._control.core import events
from raymesh._messages import RendezvousArrival
from raymesh._publishing import requests
from raymesh._publishing.requests import Release
from raymesh.transport._messaging.protocol import Holding

KEY = "weights"


class Calls:
    def __init__(self, world, processes):
        self.world, self.processes = world, processes
        self.released = set()

    def rendezvous(self, group):
        ranks, purpose, answers = group.ranks, f"rendezvous {next(self.world.numbers)}", []
        wants_port = self.world.chance.random() < 0.7

        def leave():
            for ticket in tickets:
                self.world.tell(events.RendezvousLeft(ticket))

        def check(values):
            if isinstance(values, TransportError) and "agent" in str(values):
                leave()  # One rank's own failure ends its group's call.
            elif not isinstance(values, RaymeshError):
                answers.append(values)
                assert values == answers[0] and len(values) == len(ranks), "ranks disagree"
                for member, (host, port) in zip(ranks, values, strict=True):
                    assert host == member.address.host, "a rendezvous has the wrong order"
                    holder = self.processes.ports.get(port)
                    is_held = holder and holder.alive and not holder.node.was_disturbed
                    assert not is_held or holder not in self.processes.agents.values(), "port held"

        tickets = [f"{purpose}, {member.id}" for member in ranks]
        for rank, (member, ticket) in enumerate(zip(ranks, tickets, strict=True)):
            place, value = (group.generation, rank, len(ranks)), (member.address.host, None)
            arrival = RendezvousArrival(member.id, ticket, purpose, *place, value, wants_port)
            self.world.ask(arrival, check)
        if self.world.chance.random() < 0.1:
            self.world.tell(events.MemberReturned(ranks[-1].id, group.generation))
        if self.world.chance.random() < 0.2:
            self.world.after(self.world.latency(), leave)

    def publish(self, group):
        layout, name = requests.Document("layout", b""), str(next(self.world.numbers))
        summary = requests.Summary(8, frozenset(range(len(group.ranks))))
        for rank, member in enumerate(group.ranks):
            call = requests.Round(
                group.id, group.generation, name, "publish", KEY, 0, rank, len(group.ranks)
            )
            part = requests.Part(self._holding(member), "skeleton", 1, 8)
            announce = requests.Announce(KEY, call, part, summary, None)
            self._in_turn(member, call, requests.Propose(KEY, call, layout), announce)

    def fetch(self, member):
        """Of the newest version, if there is one."""
        call = requests.Round(member.id, 0, "", "fetch", KEY, next(self.world.numbers), 0, 1)
        if next(self.world.state.directory.report(), None):
            locate = requests.Locate(KEY, call, 0, member.address.host, 1, 0, frozenset())
            self._in_turn(member, call, locate, requests.Leave(KEY, call, 1))

    def observe(self, _event, instructed):
        for instruction in instructed:
            match getattr(instruction, "outcome", None) or getattr(instruction, "event", None):
                case Release(snapshots=snapshots) | (int(), tuple() as snapshots):
                    self.released.update(snapshots)
                case requests.Located(version):
                    for rank, part in enumerate(version.parts):
                        is_there = part.holding.holder.id in self.world.state.members
                        is_there &= part.holding.snapshot not in self.released
                        assert is_there or rank in version.missing, "a reader is sent to nothing"

    def _holding(self, member):
        return Holding(
            member.address, member.address.host, str(next(self.world.numbers)), None, "layout"
        )

    def _in_turn(self, member, call, request, *following):
        def then(outcome):
            if following and not isinstance(outcome, RaymeshError):
                self._in_turn(member, call, *following)

        self.world.ask(events.DirectoryRequest(member.id, request), then)

    def on_post(self, member, event):
        if isinstance(event, requests.TakeOver):
            holding = self._holding(member) if self.world.chance.random() < 0.8 else None
            end = requests.EndTakeover(KEY, event.number, event.rank, holding)
            asked = events.DirectoryRequest(member.id, end)
            self.world.after(self.world.chance.random(), self.world.ask, asked, None, True)
