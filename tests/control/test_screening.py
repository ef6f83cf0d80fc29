"""The coordinator goes on, whatever a guest or a stranger with the secret sends on a real link."""

import asyncio
import copy
import pickle
import sys
import time

import pytest
from control.loopback import SECRET, Caller, local_state

from raymesh import MemberLostError, RaymeshError
from raymesh import _messages as messages
from raymesh._accelerators import Binding
from raymesh._control.core import events, instructions
from raymesh._control.core.report import status_of
from raymesh._control.core.state import CoordinatorState
from raymesh._control.core.step import step
from raymesh._control.links import Links
from raymesh._messages.guests import GuestArrival, GuestLeft, Invite
from raymesh._publishing import requests
from raymesh._publishing.protocol import Holding
from raymesh._queues.protocol import Enqueue, Inherit
from raymesh._values.documents import Document
from raymesh.transport._messaging.negotiation import Negotiation, negotiate
from raymesh.transport._messaging.protocol import ChannelRequest, Hello, Ping
from raymesh.transport._net import handshake
from raymesh.transport._net.address import Address
from raymesh.transport._net.frames import LENGTH

CALLED = []
UNIMPORTED = "raymesh.absent", "tabnanny"


class Coordinator:
    """The real links around the real core. A guest has published a key and put a value."""

    def __init__(self):
        self.state = CoordinatorState(messages.Settings("mesh", 3600, 3600))
        self.links = Links(local_state("coordinator"), self.step)
        self.callers = []

    async def start(self):
        self.step(events.Attach(-1, messages.DriverArrival("driver", "", None, is_first=True)))
        self.driver = self.caller("driver")
        self.friend = await self.guest("friend")
        layout = Document.of("layout")
        part = requests.Part(
            Holding(self.friend.address, "host", "s", None, layout.digest), "", 1, 8
        )
        announce = requests.Announce("key", (part,), (layout,), False, 8, frozenset([0]), False)
        self.friend.link.tell(Enqueue("queue", 1, is_put=True))
        await self.friend.link.request(announce)
        self.before = self._summary()

    def step(self, event):
        for instruction in step(self.state, event, time.monotonic()):
            if isinstance(instruction, instructions.Respond):
                self.links.respond(instruction.ticket, instruction.outcome)
            elif isinstance(instruction, instructions.LinkInstruction):
                self.links.carry_out(instruction)

    def caller(self, name, *place):
        self.callers.append(Caller(self.links, name, *place))
        return self.callers[-1]

    async def guest(self, name):
        terms = await self.driver.link.request(Invite(name, name, 1))
        guest = self.caller(name, name, 0)
        await guest.link.request(GuestArrival(terms.id, guest.address, 1, "host", 7))
        return guest

    async def check_unharmed(self):
        self.step(events.Pass())
        for caller in (self.driver, self.friend):
            await caller.link.request(Ping())
        assert self._summary() == self.before
        assert self.links._peers.keys() == self.links._open.keys() == {"driver", "friend"}
        assert not (CALLED or self.links._answers or set(UNIMPORTED) & sys.modules.keys())

    def _summary(self):
        status = status_of(self.state, 0, 0, ())
        assert status.published and status.queues
        return status.published, status.queues, status.leases, [*self.state.guests]


@pytest.fixture
async def coordinator():
    coordinator = Coordinator()
    await coordinator.start()
    yield coordinator
    coordinator.links.close()
    for caller in coordinator.callers:
        caller.switchboard.close()


def note_call():
    CALLED.append(True)


class Calling:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def notice(message):
    return pickle.dumps((0, "Notice", (message,)))


def ask(question):
    return pickle.dumps((0, "Ask", (0, question)))


def altered(record, **fields):
    """A field that is given as `...` is left out."""
    record = copy.copy(record)
    for name, value in fields.items():
        vars(record).pop(name) if value is ... else vars(record).update({name: value})
    return record


END_READ = requests.EndRead("key", 1, 1)
UNREADABLE = {
    "no pickle": b"GET / HTTP/1.1",
    "half a pickle": notice(END_READ)[:-9],
    "a call": notice(Calling(note_call, ())),
    "a call of raymesh's": notice(Calling(negotiate, (None,))),
    "a class that isn't a record": notice(Calling(CoordinatorState, (None,))),
    "a dotted name": b"\x80\x04craymesh._link\nasyncio.sleep\n.",
    **{f"an import of {name}": b"c%b\nname\n." % name.encode() for name in UNIMPORTED},
    "no frame": pickle.dumps("hello"),
    "an unknown kind of frame": pickle.dumps((0, "Push", ())),
    "an ack of what was never sent": pickle.dumps((99, "Acknowledge", ())),
    "a frame without its fields": pickle.dumps((0, "Notice", ())),
    "news of a lost message": pickle.dumps((0, "MessageLost", (None,))),
    "a wrong type": notice(Enqueue("queue", "two", True)),
    "a wrong type deep down": ask(requests.Locate("key", 1, (), ((None, None),), 1, 0)),
    "an unhashable key": ask(altered(END_READ, key=[])),
    "a missing field": ask(altered(END_READ, number=...)),
    "a field too many": ask(altered(END_READ, extra=1)),
    "a number that can't be printed": ask(altered(END_READ, number=10**5000)),
    "a list": notice([END_READ]),
}
ADDRESS = Address("offender", "127.0.0.1", 1)
FACTS = messages.MemberFacts("mesh", ADDRESS, "node", 1, Binding())
NOT_A_GUESTS = [
    messages.Detach(),
    messages.CancelLease("lease"),
    messages.Loss({"friend": "it was said to be"}),
    messages.HandOver(["friend"]),
    messages.DriverListening(ADDRESS),
    messages.GetActivity("friend"),
    Invite("mine", "mine", 1),
    messages.Renewal({}),
    messages.MemberArrival("lease", ("block", 0, "node"), FACTS, b""),
    messages.MemberReady(),
    messages.FindPorts(["friend"]),
    Inherit("queue", 2, "friend", 1),
    GuestArrival("friend", ADDRESS._replace(id="friend", group="friend", rank=0), 1, "host", 1),
    requests.Release("key", ("s",)),
    None,
]


@pytest.mark.parametrize("is_guest", [True, False], ids=["guest", "stranger"])
async def test_what_cant_be_read_ends_only_its_senders_link(coordinator, is_guest):
    for name, body in UNREADABLE.items():
        offender = await coordinator.guest(name) if is_guest else coordinator.caller(name)
        await offender.link.request(Ping())
        offender.link.writing.send(LENGTH.pack(len(body)) + body)
        with pytest.raises(MemberLostError, match="it sent what the coordinator can't read"):
            await offender.link.ended
        await coordinator.check_unharmed()


@pytest.mark.parametrize("message", NOT_A_GUESTS, ids=lambda each: type(each).__name__)
async def test_a_message_of_another_role_ends_a_guests_stay_and_is_refused_to_a_stranger(
    coordinator, message
):
    guest = await coordinator.guest("guest")
    guest.link.tell(message)
    with pytest.raises(MemberLostError, match=f"it sent a {type(message).__name__} that makes no"):
        await guest.link.ended
    stranger = coordinator.caller("offender")
    if message is not None:
        with pytest.raises(RaymeshError, match=r"has left the mesh|was closed"):
            await stranger.link.request(message)
    stranger.switchboard.close()
    while coordinator.links.find("offender"):
        await asyncio.sleep(0.001)
    await coordinator.check_unharmed()


async def test_a_wrong_greeting_is_refused_and_takes_over_no_link(coordinator, monkeypatch):
    def greet(greeting):
        credentials = handshake.Credentials(SECRET, uses_tls=False)
        return handshake.dial(own.host, own.port, credentials, greeting, pickle.loads)

    own = coordinator.links.local.address
    greetings = [
        "hello",
        tuple(Hello(ADDRESS, own.id, None)),
        Hello(ADDRESS._replace(id=[]), own.id, None),
        Hello(ADDRESS, "another", None),
        Hello(ADDRESS, own.id, ChannelRequest("c", "tcp", "cpu")),
        Hello(ADDRESS._replace(id="driver"), own.id, None),
        Hello(ADDRESS._replace(id="friend"), own.id, None),
    ]
    for greeting in greetings:
        stream, answer = await greet(greeting)
        assert isinstance(answer, str)
        stream.close()
    for body in (UNREADABLE["no pickle"], UNREADABLE["a call"]):
        with monkeypatch.context() as patch:
            patch.setattr(handshake, "frame", lambda body: LENGTH.pack(len(body)) + body)
            with pytest.raises(ConnectionError):
                await greet(body)
    await coordinator.check_unharmed()


async def test_a_guests_honest_negotiation_and_farewell_pass(coordinator):
    guest = await coordinator.guest("guest")
    abilities = await guest.switchboard.local.abilities("cpu")
    case = Negotiation(abilities, abilities, "cpu")
    assert await guest.link.request(messages.Negotiate(case)) == negotiate(case)
    assert await guest.link.request(GuestLeft()) == []
    with pytest.raises(MemberLostError, match="it has left"):
        await guest.link.ended
    await coordinator.check_unharmed()
