"""Real clients and the coordinator's real core in this process, without Ray."""

import asyncio
import contextlib
import pickle
import random
import secrets
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from waiting import WAIT

from raymesh import RaymeshError
from raymesh._client.client import Client
from raymesh._client.operations import Operations
from raymesh._client.ticket import Ticket
from raymesh._control.core import events, instructions, learning
from raymesh._control.core.records import DriverRecord
from raymesh._control.core.report import status_of
from raymesh._control.core.state import CoordinatorState
from raymesh._control.core.step import step
from raymesh._control.links import Links
from raymesh._control.lives import begin_life
from raymesh._driver.lease_ledger import LeaseLedger
from raymesh._event_loop import start_loop, stop_when_idle
from raymesh._future import FINISHED
from raymesh._group.roster import Roster
from raymesh._link import Access
from raymesh._messages import DriverListening, Loss, PresenceLost, Settings
from raymesh._messages.guests import Invite
from raymesh.transport._interface import Host
from raymesh.transport._messaging.protocol import Ping
from raymesh.transport._messaging.state import LocalState
from raymesh.transport._net.address import Address
from raymesh.transport._net.busy_poll import BusyPoll

LOOPBACK = "127.0.0.1"


def run_on(loop, function):
    async def call():
        return function()

    return asyncio.run_coroutine_threadsafe(call(), loop).result(WAIT)


class State(CoordinatorState):
    def staying(self, group):
        return [key for key, each in self.members.items() if each.address.group == group]


class LocalMesh:
    """Its members need no lease or node. Guests join it as they join any mesh."""

    def __init__(self, device="cpu", node_timeout=3600.0, uses_tls=False):
        self.uses_tls, self._secret = uses_tls, secrets.token_bytes(32)
        self.device, self.members, self.skipped, self.driver = device, {}, 0.0, None
        self.state = State(Settings("local", node_timeout, 60.0))
        self.notes, self.life = defaultdict(dict), None
        self._stopped = threading.Event()
        self.loop = start_loop("local coordinator", self._stopped.set)
        self.links = self.run(self._listen)
        self.access = Access("local", self.links.local.address, self._secret, uses_tls)

    @property
    def directory(self):
        return self.state.directory

    def kill(self, unheard=0.0, unread=0.0):
        """Before its death, the coordinator's words are lost for a while, and then also the words
        that are sent to it."""

        def mute():
            self.links._listener.close()
            self.links.tasks.close()
            for peer in self.links.peers():
                peer.post = peer.post_when_connected = lambda _message: FINISHED

        def deafen():
            self.links._report = lambda _event: None

        for change, seconds in ((mute, unheard), (deafen, unread), (self.links.close, 0)):
            run_on(self.loop, change)
            time.sleep(seconds)

    def revive(self):
        def begin():
            members = self.state.members
            self.links = self._listen()
            state = self.state = State(self.state.settings, life=self.life.number)
            state.members, state.now = members, self._now()
            learning.begin(state, self.notes)
            for key in members:  # They have no lease, so no note has them.
                state.learning.absent[key] = None
                me = self.members.get(key)
                state.emit(instructions.OpenLink(key, address=me and me.endpoint.local.address))
            self._step(events.BlocksFound([]))
            self._step(events.NodesRead(state.now, [], [], {}, {}))

        run_on(self.loop, begin)

    def restart(self, unheard=0.0, unread=0.0):
        self.kill(unheard, unread)
        self.revive()

    def group(self, *hosts, name=None):
        """A member for each, where those of one name count as sharing a host."""
        name = name or secrets.token_hex(4)
        ranks = [LocalMember(self, name, rank, host) for rank, host in enumerate(hosts)]
        for me in ranks:
            record = SimpleNamespace(address=me.address, routes={}, label=str(me.address))
            record.arrival = SimpleNamespace(lease=name)
            record.node = SimpleNamespace(facts=SimpleNamespace(id=""))
            self.run(lambda me=me, record=record: self._admit(me, self.state.members, record))
        results(me.client.link.request(Ping()) for me in ranks)
        self.enter_generation(ranks, 0)
        return ranks

    def enter_generation(self, ranks, generation, entering=None):
        addresses = tuple(me.address._replace(rank=rank) for rank, me in enumerate(ranks))
        ports = tuple(me.endpoint.local.address.port for me in ranks)
        roster = Roster(generation, addresses, ports, tuple(me.service.state.host for me in ranks))
        for me in entering or ranks:
            run_on(me.main.loop, lambda me=me: me.client.enter_generation(roster))
        self.run(lambda: self.directory.on_generation(addresses[0].group, addresses))

    def invite(self, name="guests", size=1):
        if self.driver is None:
            driver = self.driver = LocalMember(self, "", -1, "driver")
            record = DriverRecord(driver.id, "the test")
            self.run(lambda: self._admit(driver, self.state.drivers, record))
            port = driver.endpoint.local.address.port
            driver.client.link.ledgers.append(LeaseLedger())
            driver.client.link.listen(PresenceLost, lambda _: None)
            driver.client.link.request(DriverListening(driver.address, port)).result(WAIT)
        terms = self.driver.client.link.request(Invite(secrets.token_hex(8), name, size))
        return Ticket(self.access._replace(inviter=self.driver.address), terms.result(WAIT)).write()

    def run(self, function):
        """On the coordinator's loop, and with whatever it makes the core instruct."""

        def act():
            self.state.now = self._now()
            outcome = function()
            self._step(events.Pass())
            return outcome

        return run_on(self.loop, act)

    def status(self):
        return self.run(lambda: status_of(self.state, self.state.now, 0, ()))

    def settle(self):
        """Until every member has dealt with what the directory and its own threads have posted."""
        self.links.tasks.launch(self.links.until_taken(list(self.members))).result(WAIT)
        for me in list(self.members.values()):  # A loop may read a socket before its own queue.
            run_on(me.endpoint.loop, lambda: None)

    def tick(self, seconds):
        self.skipped += seconds
        self.run(self.directory.tick)

    def lose(self, member, *, shrinking=False):
        def tell():
            state = self.state
            del state.members[member.id]
            state.note_loss(member.id, "killed", planned=False)
            state.emit(instructions.CloseLink(member.id, "killed"))
            state.emit(instructions.PostToAll(Loss({member.id: "killed"})))
            state.queues.on_lost(member.id)
            state.directory.on_lost(member.address, "killed", shrinking=shrinking)

        member.stop()
        self.run(tell)

    def hand_over(self, *leavers):
        def evacuate(ticket):
            self.directory.evacuate([each.id for each in leavers], ticket)
            return events.Pass()

        self.run(lambda: self.links.ask_core(evacuate)).result(WAIT)

    def close(self):
        for member in list(self.members.values()):
            member.stop()
        if not self._stopped.is_set():
            run_on(self.loop, lambda: (self.links.close(), stop_when_idle(self.loop)))
            assert self._stopped.wait(WAIT)

    def _listen(self):
        def listen(life):
            address = Address(life.id, life.host, life.port)
            local = LocalState(address, Host(LOOPBACK), self._secret, life=life.number)
            local.busy_poll, local.uses_tls = BusyPoll(0.0), self.uses_tls
            return Links(local, self._step)

        last = self.life and self.life._replace(short_lives=0)
        self.life, links = begin_life(last, LOOPBACK, listen)
        return links

    def _admit(self, me, records, record):
        records[me.id] = record
        self.state.emit(instructions.OpenLink(me.id))

    def _now(self):
        return time.monotonic() + self.skipped

    def _step(self, event):
        for instruction in step(self.state, event, self._now()):
            match instruction:
                case instructions.Note(changes):
                    for (table, name), value in pickle.loads(pickle.dumps(changes)).items():
                        self.notes[table][name] = value
                        if value is None:
                            del self.notes[table][name]
                case instructions.Respond(ticket, outcome, ()):
                    self.links.respond(ticket, outcome)
                case instructions.Respond():
                    self.links.tasks.start(self._respond_later(instruction))
                case instructions.WakeAt(due):
                    self.loop.call_later(due - self._now(), self._step, events.Pass())
                case _ if isinstance(instruction, instructions.LinkInstruction):
                    self.links.carry_out(instruction)

    async def _respond_later(self, respond):
        await self.links.until_taken(respond.after)
        self.links.respond(respond.ticket, respond.outcome)


@contextlib.contextmanager
def restarting(mesh, seed):
    """Meanwhile the coordinator dies again and again, each time with words on their way."""
    chance, is_over = random.Random(seed), threading.Event()

    def restart():
        while not is_over.wait(0.02 * chance.random()):
            mesh.restart(*(chance.choice((0, 0.005)) * chance.random() for _ in range(2)))
            is_patient = chance.random() < 0.8  # Or it may die while it learns.
            while is_patient and not (mesh.state.learning.is_over or is_over.wait(0.002)):
                pass

    with ThreadPoolExecutor(1) as pool:
        restarts = pool.submit(restart)
        try:
            yield
        finally:
            is_over.set()
            restarts.result(WAIT)


class LocalMember(Operations):
    """`main` is its main endpoint, and `endpoint` the one that published values go through."""

    def __init__(self, mesh, group, rank, host):
        self._mesh, self.id, self._stopped = mesh, secrets.token_hex(8), threading.Event()
        address = Address(self.id, LOOPBACK, 0, group, rank)
        gpu = None if mesh.device == "cpu" else "0"
        opening = Client.open(mesh.access, address, Host(LOOPBACK, mesh.device, gpu))
        loop = start_loop("local member", self._stopped.set)
        client = self.client = asyncio.run_coroutine_threadsafe(opening, loop).result(WAIT)
        super().__init__(client, lambda: None)
        self.address, self.main = client.address, client.endpoint
        self.service, self.endpoint = client.publishing, client.service_endpoint
        self.service.state.host = host
        self.main.local.explanation_seconds = self.endpoint.local.explanation_seconds = 0.0
        mesh.members[self.id] = self

    def received(self, source=None):
        """In bytes, from one member or from all."""
        traffic = self.endpoint.traffic()
        return sum(
            moved.total() for peer, _, moved in traffic if not source or peer.id == source.id
        )

    def segments(self):
        return set(self.service.state.store._segments)

    def stop(self):
        def close():
            self.client.queues.cancel_puts()
            self.client.close(RaymeshError("the member was stopped"))
            stop_when_idle(self.main.loop)

        if self._mesh.members.pop(self.id, None):
            self.main.loop.call_soon_threadsafe(close)
            assert self._stopped.wait(WAIT) and self.client.closed.wait(WAIT)


def results(futures):
    return [future.result(WAIT) for future in list(futures)]


def publish_together(ranks, key, values, **options):
    calls = zip(ranks, values, strict=True)
    (version,) = set(
        results(me.publish(key, value, together=True, **options) for me, value in calls)
    )
    return version


def failures(calls):
    """Makes every call, and gives what each raises, at once or from its future."""
    outcomes = []
    for call in calls:
        try:
            outcomes.append(call())
        except RaymeshError as error:
            outcomes.append(error)
    for index, outcome in enumerate(outcomes):
        if not isinstance(outcome, RaymeshError):
            with pytest.raises(RaymeshError) as caught:
                outcome.result(WAIT)
            outcomes[index] = caught.value
    return outcomes
