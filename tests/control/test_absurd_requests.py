"""Random requests from a guest, with the right types and any values, harm nobody else."""

import copy
import dataclasses
import functools
import gc
import types
import typing

import pytest
from simulator.guests import Guests
from simulator.queues import Queues
from simulator.uniform_cluster import start_uniform_cluster
from simulator.world import World

from raymesh import Scale
from raymesh._control.core import events, instructions
from raymesh._control.core.report import status_of
from raymesh._messages import Traffic
from raymesh._messages.guests import GuestLeft
from raymesh._messages.screening import conforms
from raymesh._publishing import requests
from raymesh._publishing.protocol import Holding
from raymesh._queues.protocol import Enqueue, ToMatcher
from raymesh._values.documents import Document
from raymesh.transport._net.address import Address

KINDS = [*requests.Request.__subclasses__(), *typing.get_args(ToMatcher), Traffic]
KINDS += [requests.BeginCopy, requests.EndCopy, requests.Locate, requests.EndRead] * 2
KINDS += [requests.Announce] * 3
KEPT = "kept"
"""The key and the queue on which the offender does nothing that the public API would allow."""
LAYOUT, SHARE, SELECTION, LATER = map(Document.of, ("layout", "share", "selection", "later"))
NAMES_OF_CLIENTS = ("readers", "slow", "unreachable", "producer", "producers", "routes")
NUMBERS = (0, 1, 1, 1, 2, 2, 3)
ABSURD_NUMBERS = (-1, -7, 99, 2**63, -(2**200), 2**200)
hints_of = functools.cache(typing.get_type_hints)


def holding_of(client, snapshot, layout=LAYOUT):
    return Holding(client.address, client.address.host, snapshot, None, layout.digest)


class Scene:
    """Two members and two guests have versions, copies, reads and puts. A third guest waits."""

    def __init__(self, seed):
        world = self.world = World(seed)
        self.state = world.state
        _, driver, _ = start_uniform_cluster(world, 1)
        group = driver.spawn(Scale(2), 1.0)
        self.guests = Guests(world, Queues(world), lambda *_: None)
        self.guests.join_all = lambda _: None
        for name, size in (("friends", 2), ("late", 2), ("offenders", 2)):
            self.guests.invite(driver, name, size)
        world.run(3)
        friends, late, self.offenders = self.guests.groups.values()
        self.members = group.ranks
        self.honest = [*self.members, *self.join(friends, 2), *self.join(late, 1), driver]
        self.holdings = []
        for key in (KEPT, "open"):
            self._use(key)

    def join(self, group, count):
        guests = [self.guests.join(group, rank, timeout=3600) for rank in range(count)]
        self.world.run(0.02)
        return guests

    def ask(self, client, question):
        """Gives the answer, if the same step has one."""
        ticket = self.world.links.ticket_for(client.id, question, None)
        for each in self.world.step(events.Received(client.id, question, ticket)):
            if type(each) is instructions.Respond and each.ticket == ticket:
                return each.outcome
        return None

    def begin_copy(self, client, key, number, snapshot):
        origin = self.state.directory._keys[key].versions[number].parts[0].holding
        selections = (requests.Selection(SELECTION, origin, 8, 8),)
        holding = holding_of(client, snapshot, SHARE)
        begin = requests.BeginCopy(key, number, holding, SHARE, selections, 0, frozenset())
        return holding, self.ask(client, begin)

    def _use(self, key):
        keeper, friend = self.honest[1:3]
        host = keeper.address.host
        viewpoints = (requests.Viewpoint(host, frozenset()),)
        for number in (1, 2):
            holdings = [holding_of(each, f"{key} {number} of {each.id}") for each in self.members]
            parts = tuple(requests.Part(each, "skeleton", 1, 8) for each in holdings)
            owners = frozenset((0, 1))
            self.ask(keeper, requests.Announce(key, parts, (LAYOUT,) * 2, True, 8, owners, False))
            self.ask(friend, requests.Locate(key, number, (friend.id,), viewpoints, 1, 0))
            self.holdings += holdings
        self.ask(keeper, requests.AddShares(key, 2, host, 0, keeper.address, (SHARE,), ()))
        self.holdings.append(self.begin_copy(keeper, key, 2, f"{key} copy")[0])
        self.ask(keeper, requests.Locate(key, 1, (keeper.id,), viewpoints, 2**62, 0))
        for client in (keeper, friend):
            self.ask(client, Enqueue(key, len(self.holdings), is_put=True))

    def kept(self):
        """What the others would notice of the key, the queue and themselves."""
        state = self.state
        key = state.directory._keys[KEPT]
        versions = [
            (each.parts, each.lost, each.reads, each.holdings(), each.describe("node1", ()))
            for each in key.versions.values()
        ]
        copies = [(c.complete, c.relays) for v in key.versions.values() for c in v.copies.values()]
        status = status_of(state, 0, 0, ())
        return copy.deepcopy(
            {
                "versions": (versions, copies, key.loss, key.announced),
                "reads": ([*key.reads], len(key.waiting)),
                "key": [each for each in status.published if each.key == KEPT],
                "queue": [each for each in status.queues if each.name == KEPT],
                "links": [each.id for each in self.honest if each.id in self.world.links.open],
            }
        )


class Forger:
    """Fills in a request by its types. Most values are plausible, so that it gets far."""

    def __init__(self, scene, offender, sibling):
        self.chance = scene.world.chance
        self.offender = offender
        self.scene = scene
        self.clients = [*scene.honest, offender, sibling]
        self.snapshots = [f"{offender.id}'s {number}" for number in range(3)]
        self.strings = ["", "x" * 10_000, "\udc80", "node1", SHARE.digest, LATER.digest]
        self.strings += [each.id for each in scene.honest]
        self.strings += [each.snapshot for each in scene.holdings]
        self.absurdity = self.chance.choice((0.03, 0.1, 0.5))

    def request(self):
        request = self._record(self.chance.choice(KINDS))
        is_public = isinstance(request, requests.Announce | requests.Unpublish)
        if is_public and request.key == KEPT:
            return dataclasses.replace(request, key="own")
        if isinstance(request, Enqueue) and request.queue == KEPT:
            return request._replace(is_put=True)
        return request

    def _record(self, kind):
        hints = hints_of(kind)
        return kind(**{name: self._value(hint, name) for name, hint in hints.items()})

    def _value(self, hint, name):
        choose = self.chance.choice
        is_absurd = self.chance.random() < self.absurdity
        origin = typing.get_origin(hint)
        arguments = typing.get_args(hint)
        if origin in (types.UnionType, typing.Union):
            return self._value(choose(arguments), name)
        if origin is dict:
            return {self._value(arguments[0], name): self._value(arguments[1], name)}
        if origin is not None:
            count = choose((0, 2, 5)) if is_absurd else int(name != "unreachable")
            return origin(self._value(arguments[0], name) for _ in range(count))
        if hint is int:
            plausible = {"owners": (0,), "read": (1, 1, 2), "number": (2, 2, 2, 1, 3)}.get(
                name, NUMBERS
            )
            return choose((*ABSURD_NUMBERS, *NUMBERS) if is_absurd else plausible)
        if hint is str and name in NAMES_OF_CLIENTS:
            return choose((choose(self.clients), self.offender, self.offender)).id
        if hint is str:
            return choose(self.strings if is_absurd else self._plausible(name))
        if hint is Address and is_absurd:
            own = self.offender.address
            other = choose(self.clients).address
            return choose((other, own._replace(id=other.id), other._replace(id=own.id)))
        if hint is Holding and (is_absurd or name == "origin"):
            return choose(self.scene.holdings[:5])._replace(holder=self._value(Address, name))
        forged = Document(LATER.digest, b"not what it says")
        known = {
            bool: (False, True),
            types.NoneType: (None,),
            Address: (self.offender.address,),
            Document: (SELECTION,) if name == "document" else (LAYOUT, SHARE, forged),
        }
        return choose(known[hint]) if hint in known else self._record(hint)

    def _plausible(self, name):
        return {
            "key": (KEPT, KEPT, "open", "own"),
            "queue": (KEPT, "open", "own"),
            "host": (self.offender.address.host,) * 5 + ("node1",),
            "snapshot": (
                *self.snapshots,
                *self.snapshots,
                f"{KEPT} copy",
                self.scene.holdings[2].snapshot,
            ),
            "layout": (SHARE.digest,),
            "replaced": (SHARE.digest,),
        }.get(name, self.strings)


def strings_in(*roots, outside):
    """All that can be reached from the roots without passing through `outside`."""
    seen = {id(outside)}
    left = list(roots)
    while left:
        each = left.pop()
        if id(each) not in seen and not callable(each):
            seen.add(id(each))
            if isinstance(each, str):
                yield each
            left += [*each, *each.values()] if isinstance(each, dict) else gc.get_referents(each)


def offend(scene, offender, forger):
    """Sends requests until the offender is lost, or has sent enough."""
    world = scene.world
    host = offender.address.host
    for key in (KEPT, "open"):  # It may copy only a share that its host has.
        revision = scene.ask(offender, requests.Describe(key, 2, host, frozenset())).revision
        scene.ask(
            offender, requests.AddShares(key, 2, host, revision, offender.address, (SHARE,), ())
        )
    for _ in range(60):
        request = forger.request()
        assert conforms(request, type(request))
        if world.chance.random() < 0.02:
            world.step(events.Received(offender.id, request))
        else:
            scene.ask(offender, request)
        world.run(0.01)
        status_of(scene.state, world.now, 0, ())
        if isinstance(request, requests.BeginCopy):
            check_sources(scene, offender)
        if isinstance(request, requests.Announce | requests.AddShares):
            check_documents(scene)
        if offender.id not in world.links.open:
            return


def check_sources(scene, offender):
    """A copy that begins now is sent only to snapshots as their holders listed them."""
    listed = scene.holdings[2:5]  # Those of version 2.
    names = [each.snapshot for each in listed]
    for client in (scene.members[0], scene.honest[2]):
        _, answer = scene.begin_copy(client, KEPT, 2, "trial")
        if answer is None:  # The share of the offender's host has gone with it.
            assert client.address.host == offender.address.host
            continue
        (sources,) = answer
        assert listed[0] in sources
        for source in sources:
            is_offered = source.holder == offender.address and source.snapshot not in names
            assert is_offered or source in listed
        scene.ask(client, requests.EndCopy(KEPT, 2, "trial", False, False, None, ()))


def check_documents(scene):
    member = scene.members[0]
    part = requests.Part(holding_of(member, "later", LATER), "skeleton", 1, 8)
    scene.ask(
        member,
        requests.Announce("later", (part,), (copy.copy(LATER),), False, 8, frozenset([0]), False),
    )
    assert scene.ask(member, requests.GetDocuments("later", (LATER.digest,))) == [LATER]
    scene.ask(member, requests.Unpublish("later", "id"))


@pytest.mark.parametrize("seed", range(6))
def test_absurd_requests_leave_the_others_alone_and_nothing_behind(seed):
    scene = Scene(seed)
    world = scene.world
    before = scene.kept()
    assert len(before["versions"][0]) == 2 and before["queue"][0].puts == 2
    for _ in range(100):
        offender, sibling = scene.join(scene.offenders, 2)
        offenders = {offender.id, sibling.id}
        offend(scene, offender, Forger(scene, offender, sibling))
        scene.ask(sibling, GuestLeft())
        offender.end()
        world.run(0.8)  # The directory needs two ticks.
        assert scene.kept() == before
        assert offenders.isdisjoint([*world.links.open, *scene.state.guests])
        left = strings_in(scene.state.directory, scene.state.queues, outside=scene.state)
        assert offenders.isdisjoint(left)
        for sender, question in world.links.unanswered.values():
            # That one waits for the others' reads to end.
            assert sender not in offenders or isinstance(question, requests.Unpublish)


def test_a_guest_cant_publish_in_anothers_name():
    scene = Scene(seed=0)
    for other in scene.honest:
        offender, _ = scene.join(scene.offenders, 2)
        holding = holding_of(offender, "s")._replace(holder=offender.address._replace(id=other.id))
        parts = (requests.Part(holding, "skeleton", 1, 8),)
        announce = requests.Announce("own", parts, (LAYOUT,), False, 8, frozenset([0]), False)
        assert "claims what isn't its own" in str(scene.ask(offender, announce))
        assert offender.id not in scene.state.guests
