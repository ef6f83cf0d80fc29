"""Guests, which behave as `_client/guest.py` does, and what the coordinator owes them."""

from simulator.links import Client

from raymesh import RaymeshError
from raymesh._control.core import events, instructions
from raymesh._messages import Loss
from raymesh._messages.guests import Admission, GuestArrival, GuestLeft, Invite, StillHere
from raymesh.transport._net.address import Address


class Guests:
    def __init__(self, world, queues, on_post):
        self.world = world
        self.queues = queues
        self.on_post = on_post
        self.groups = {}
        """By the id of the invitation. They stay after its end, as a ticket does."""
        self.guests = {}
        self._was_learning = False

    def invite(self, driver, name, size):
        def on_answer(terms):
            if not isinstance(terms, RaymeshError):
                group = self.groups.setdefault(terms.id, GuestGroup(terms, driver))
                assert (group.driver, terms.size) == (driver, size), "another's ticket is given"
                self.join_all(group)

        invitation = f"invitation{next(self.world.numbers)}"
        self.world.ask(driver.id, Invite(invitation, name, size), on_answer)

    def join_all(self, group):
        """The ranks come in any order, and now and then one stays away."""
        chance = self.world.chance
        for rank in range(group.terms.size):
            if chance.random() < 0.95:
                self.world.after(chance.choice((0.01, 1)) * chance.random(), self.join, group, rank)

    def join(self, group, rank, timeout=None):
        guest = SimulatedGuest(self, group, rank, timeout or self.world.chance.choice((0.3, 3, 6)))
        self.guests[guest.id] = guest
        return guest

    def running(self):
        return [each for each in self.guests.values() if each.is_running]

    def observe(self, event, instructed):
        if self.guests:
            self._judge(event, instructed)
        self._was_learning = not self.world.state.learning.is_over

    def _judge(self, event, instructed):
        closed = {each.recipient for each in instructed if type(each) is instructions.CloseLink}
        if self._was_learning:
            self._on_held_arrivals(instructed)
        elif type(event) is events.Received and type(event.message) is GuestArrival:
            guest = self.guests[event.sender]
            was_admitted = guest in guest.group.ranks or guest.id in self.world.notes["loss"]
            if not was_admitted:  # Otherwise the answer was lost.
                self._on_arrival(guest, event.ticket, instructed, closed)
        for guest in [self.guests[key] for key in closed if key in self.guests]:
            self._on_closed(guest, instructed, closed)
        for each in instructed:
            if type(each) in (instructions.KillProcess, instructions.KillMember):
                pid = getattr(each, "actor", each).pid
                assert all(guest.pid != pid for guest in self.guests.values()), "a guest is killed"

    def check_settled(self):
        running = {each.id for each in self.running()}
        assert self.world.state.guests.keys() == running, "a guest that is gone is kept"
        assert not self.world.state.departed, "a guest's departure is never told"

    def _linked(self, group):
        guests = self.guests.values()
        return [each for each in guests if each.group is group and each.id in self.world.links.open]

    def _on_arrival(self, guest, ticket, instructed, closed):
        group = guest.group
        size = group.terms.size
        linked = self._linked(group)
        admitted = [each for each in linked if each in group.ranks]
        waiting = [each for each in linked if each not in group.ranks]
        rivals = admitted if len(admitted) == size else waiting
        is_taken = any(each.address.rank == guest.address.rank for each in rivals)
        is_valid = group.driver.id in self.world.links.open and guest.address.rank < size
        answers = {e.ticket: e.outcome for e in instructed if type(e) is instructions.Respond}
        if isinstance(answers.get(ticket), RaymeshError):
            assert is_taken or not is_valid, "a guest is turned away for nothing"
            return
        assert is_valid, "a guest gets in without an invitation"
        assert not is_taken, "a rank is given twice"
        rosters = [each.roster for each in answers.values() if type(each) is Admission]
        ranks = sorted([*waiting, guest], key=lambda each: each.address.rank)
        if len(ranks) < size:
            assert not rosters, "a generation begins without every rank"
            return
        assert len(rosters) == size and len(set(rosters)) == 1, "a whole group isn't admitted"
        assert rosters[0].addresses == tuple(each.address for each in ranks), "a roster is wrong"
        assert rosters[0].generation == group.generation + 1, "a generation doesn't rise"
        assert closed >= {each.id for each in admitted}, "two generations live at once"
        group.generation += 1
        group.ranks = ranks
        for each in admitted:
            each.may_be_lost = True

    def _on_held_arrivals(self, instructed):
        """One step may deal with many."""
        outcomes = [each.outcome for each in instructed if type(each) is instructions.Respond]
        for roster in [each.roster for each in outcomes if type(each) is Admission]:
            ranks = [self.guests[each.id] for each in roster.addresses]
            group = ranks[0].group
            if ranks != group.ranks:
                assert roster.generation == group.generation + 1, "a generation doesn't rise"
                for each in group.ranks:
                    each.may_be_lost = True
                group.generation, group.ranks = roster.generation, ranks

    def _on_closed(self, guest, instructed, closed):
        if guest.id not in self.world.links.open:
            return
        assert guest.may_be_lost or guest.group.driver.id in closed, "a healthy guest is lost"
        if guest in guest.group.ranks:
            news = [each.event for each in instructed if type(each) is instructions.PostToAll]
            is_told = any(type(each) is Loss and guest.id in each.reasons for each in news)
            is_due = guest.id in self.world.state.departed
            assert is_told or is_due, "nobody hears of a guest's loss"


class GuestGroup:
    def __init__(self, terms, driver):
        self.terms = terms
        self.driver = driver
        self.generation = -1
        self.ranks = []
        """Those of the last generation."""


class SimulatedGuest(Client):
    def __init__(self, models, group, rank, timeout):
        world = self.world = models.world
        self.models = models
        self.group = group
        self.pid = next(world.numbers)
        self.id = f"guest{self.pid}"
        self.address = Address(self.id, "elsewhere", 1, group.terms.group, rank)
        self.is_admitted = self.may_be_lost = False
        self.has_ended = self._is_leaving = False
        self._frozen_until = 0.0
        world.links.add(self)
        arrival = GuestArrival(group.terms.id, self.address, 1, self.address.host, self.pid)
        world.ask(self.id, arrival, self._on_answer)
        world.after(timeout, self._time_out)
        world.after(group.terms.heartbeat_seconds, self._beat)

    @property
    def is_running(self):
        return not self.has_ended and self.world.now >= self._frozen_until

    def on_post(self, event):
        self.models.on_post(self, event)

    def leave(self):
        def say_farewell():
            self.may_be_lost = True
            self.world.ask(self.id, GuestLeft(), lambda _: self.end())

        if not self._is_leaving:
            self._is_leaving = True
            self.models.queues.bequeath(self, self.group.driver, say_farewell)

    def end(self, *, is_noticed=True):
        """A host that has vanished refuses no connection."""
        if not self.has_ended:
            self.has_ended = self.may_be_lost = True
            self.refuses = is_noticed
            if is_noticed:
                self.world.links.break_link(self.id)

    def freeze(self, seconds):
        self._frozen_until = self.world.now + seconds
        self.may_be_lost |= seconds > self.world.state.settings.node_timeout / 2

    def _on_answer(self, outcome):
        if isinstance(outcome, RaymeshError):
            self.end()
        else:
            self.is_admitted = True

    def _time_out(self):
        if not (self.is_admitted or self.has_ended):
            self.world.at(max(self.world.now, self._frozen_until), self.leave)

    def _beat(self):
        if self.is_admitted and self.world.links.is_given_up(self.id):
            self.end()  # Its link says that it was given up.
        if self.has_ended:
            return
        if self.is_running:
            self.world.send(self.id, StillHere())
        next_beat = self.world.now + self.group.terms.heartbeat_seconds
        self.world.at(next_beat if self.is_running else self._frozen_until, self._beat)
