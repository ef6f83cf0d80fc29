"""Puts and takes as `_queues/` makes them, and a slow ledger that judges the matcher.

A client is a member, a guest or a driver. It has an `id`, and says whether it `is_running`.
"""

import itertools
from collections import Counter
from dataclasses import dataclass

from raymesh._control.core import events, instructions
from raymesh._queues import matcher
from raymesh._queues.protocol import (
    Avoid,
    Contested,
    Dequeue,
    Enqueue,
    Inherit,
    Matched,
    Relist,
    Rematch,
    ToMatcher,
    WaitingCall,
    endings_in,
)

_RETRY_SECONDS = 1.0


class Queues:
    def __init__(self, world):
        self.world = world
        self._clients = {}
        self._puts = {}
        self._takes = {}
        """Both map a client's id and its number for the call to what it would list again."""
        self._moving = set()
        """The puts that an heir is getting."""
        self._claiming, self._relisted = set(), set()
        world.links.reporters.append(self._report)

    def put(self, client, queue, order=0):
        self.world.send(client.id, self._begin(self._puts, client, queue, True, order))

    def take(self, client, queue):
        is_polling = self.world.chance.random() < 0.3
        self.world.send(client.id, self._begin(self._takes, client, queue, False, 0, is_polling))

    def cancel_any(self):
        pending = [key for key in (*self._puts, *self._takes) if self._is_present(key[0])]
        if pending:
            self._cancel(self.world.chance.choice(pending))

    def bequeath(self, leaver, heir, then=lambda: None):
        """Each step waits until the coordinator has had the one before."""
        world = self.world
        moved = []

        def inherit():
            for put, call in list(self._puts.items()):
                if put[0] == leaver.id and put not in self._moving and heir.is_running:
                    moved.append(put)
                    self._moving.add(put)
                    queue, _, _, order, *_ = call.entry
                    number = self._begin(self._puts, heir, queue, True, order).number
                    world.send(heir.id, Inherit(queue, number, *put))
            world.links.once_caught_up(heir.id, forget)

        def forget():
            for put in moved:
                self._cancel(put)
            then()

        world.links.once_caught_up(leaver.id, inherit)

    def on_post(self, client, event):
        if isinstance(event, Matched):
            assert (client.id, event.take) not in self._claiming, "a take is matched twice"
            self._claiming.add((client.id, event.take))
            delay = self.world.chance.choice((0.001, 0.5)) * self.world.chance.random()
            self.world.after(delay, self._claim, client, event)

    def check_settled(self):
        puts, takes = (
            {call.entry.queue for (client, _), call in calls.items() if self._is_present(client)}
            for calls in (self._puts, self._takes)
        )
        assert not puts & takes, "a value never reaches the take that waits for it"

    def _begin(self, calls, client, queue, *details):
        entry = Enqueue(queue, next(self.world.numbers), *details)
        self._clients[client.id] = client
        calls[client.id, entry.number] = WaitingCall(entry, entry.number, False)
        return entry

    def _report(self, client, unacknowledged):
        if client.id in self._clients:
            own = [each for each in (self._puts | self._takes).items() if each[0][0] == client.id]
            own = [(key, call) for key, call in own if key not in self._moving]
            self._relisted.update(key for key, _ in own)
            calls = tuple(call._replace(is_spoken_for=key in self._claiming) for key, call in own)
            yield Relist(client.address.rank, calls, endings_in(unacknowledged))

    def _is_present(self, client):
        return not self.world.links.is_given_up(client) and self._clients[client].is_running

    def _cancel(self, call):
        if self._puts.pop(call, None) or self._takes.pop(call, None):
            self.world.send(call[0], Dequeue(call[1], False))

    def _claim(self, taker, matched):
        world = self.world
        producer = matched.producer.id
        put = producer, matched.put
        if (taker.id, matched.take) not in self._takes or taker.has_ended:
            return
        if not taker.is_running or (put in self._moving and put in self._puts):
            return world.after(_RETRY_SECONDS, self._claim, taker, matched)
        self._claiming.remove((taker.id, matched.take))
        if not self._is_present(producer) or world.chance.random() < world.lateness:
            world.send(taker.id, Avoid(matched.take, frozenset([producer])))
            world.send(taker.id, Rematch(matched.take, *put, has_ended=False))
            world.after(_RETRY_SECONDS, world.send, taker.id, Avoid(matched.take, frozenset()))
        elif put not in self._puts:
            world.send(taker.id, Rematch(matched.take, *put, has_ended=True))
        else:
            del self._puts[put], self._takes[taker.id, matched.take]
            world.send(taker.id, Dequeue(matched.take, True))
            if put in self._relisted:
                world.send(producer, Dequeue(matched.put, False))
            if world.chance.random() < 0.2:  # Its take was cancelled just too late.
                self.put(taker, matched.queue, matched.order)


@dataclass(eq=False)
class _Entry:
    client: str
    number: int
    queue: str
    is_put: bool
    order: int
    may_keep: bool = False
    """Whether it polls, and hasn't been told that its value is contested."""
    is_polling: bool = False
    avoids: frozenset = frozenset()
    partner: "_Entry | None" = None


class Ledger:
    """Follows what the matcher is told and what it says, without any of its indexes."""

    def __init__(self, world):
        self.world = world
        self._entries = {}
        self._orders = itertools.count(1)
        world.on_return.append(self._start_over)

    def _start_over(self):
        self._entries = {}
        self._first_order = 2 * matcher._TIMES * self.world.life
        self._orders = itertools.count(self._first_order + matcher._TIMES)

    def observe(self, event, instructed):
        is_told = type(event) is events.Received and isinstance(event.message, ToMatcher)
        if is_told and event.sender in self.world.links.open:
            self._note(event.sender, event.message)
        if not (self._entries or is_told):
            return
        closed = {each.recipient for each in instructed if type(each) is instructions.CloseLink}
        for entry in [each for each in self._entries.values() if each.client in closed]:
            self._end(entry)
        for post in instructed:
            if type(post) is not instructions.Post or post.recipient in closed:
                continue
            if type(post.event) is Matched:
                self._on_matched(self._entries[post.recipient, post.event.take], post.event, closed)
            elif type(post.event) is Contested:
                self._entries[post.recipient, post.event.take].may_keep = False
        if (is_told or closed) and not self.world.state.queues.is_paused:
            self._check()

    def _on_relist(self, sender, relist):
        for ending in relist.repeated:
            is_inherited = type(ending) is Inherit and ending[2:4] in self._entries
            if is_inherited or type(ending) is Dequeue:
                self._note(sender, ending)
        for entry, since, has_claimed, _ in relist.calls:
            if (sender, entry.number) not in self._entries:
                self._note(sender, entry._replace(order=entry.order or self._first_order + since))
                own = self._entries[sender, entry.number]
                own.partner = _Entry("", 0, entry.queue, True, 0) if has_claimed else None
                own.may_keep = has_claimed and own.is_polling

    def _note(self, sender, message):
        if type(message) is Relist:
            return self._on_relist(sender, message)
        entry = self._entries.get((sender, message.number))
        match message:
            case Enqueue(queue, number, is_put, order, is_polling):
                entry = _Entry(sender, number, queue, is_put, order or next(self._orders))
                entry.is_polling = is_polling
                self._entries[sender, number] = entry
            case Inherit(queue, number, producer, put):
                entry = self._entries.pop((producer, put), None)
                entry = entry or _Entry(sender, number, queue, True, next(self._orders))
                entry.client = sender
                entry.number = number
                self._entries[sender, number] = entry
            case Avoid() if entry:
                entry.avoids = message.producers
            case Dequeue() if entry:
                put = entry.partner
                self._end(entry)
                if message.consumed:
                    self._end(put)
            case Rematch(_, producer, number, has_ended) if entry:
                put = entry.partner
                entry.partner = put.partner = None
                if has_ended and (put.client, put.number) == (producer, number):
                    self._end(put)

    def _end(self, entry):
        """The take of a put that ends stays matched, until it has heard of that."""
        self._entries.pop((entry.client, entry.number), None)
        if entry.partner and not entry.is_put:
            entry.partner.partner = None

    def _pairs(self, queue):
        free = [each for each in self._entries.values() if each.queue == queue and not each.partner]
        free.sort(key=lambda each: each.order)
        return [
            (put, take)
            for take in free
            for put in free
            if put.is_put and not take.is_put and put.client not in take.avoids
        ]

    def _on_matched(self, take, matched, closed):
        """Where several are lost in one step, the matcher hears of them one at a time."""
        if matched.producer.id in closed:
            put = _Entry(matched.producer.id, matched.put, matched.queue, True, matched.order)
        else:
            put = self._entries.get((matched.producer.id, matched.put))
        assert put is not None, "a put is matched after its end"
        assert put.partner is None, "a put is matched with two takes"
        assert take.partner is None, "a take is matched with two puts"
        assert put.client not in take.avoids, "a take is sent where it can't go"
        assert put.order == matched.order, "a put has lost its place"
        is_oldest = len(closed) > 1 or self._pairs(take.queue)[0] == (put, take)
        assert is_oldest, "the oldest doesn't go first"
        put.partner = take
        take.partner = put
        take.may_keep = take.is_polling

    def _check(self):
        entries = self._entries.values()
        counts = Counter((each.queue, each.is_put) for each in entries)
        queues = sorted({each.queue for each in entries})
        expected = [(queue, counts[queue, True], counts[queue, False]) for queue in queues]
        assert list(self.world.state.queues.report()) == expected, "a queue is miscounted"
        assert not any(map(self._pairs, queues)), "a put and a take wait for each other"
        kept = {each.queue for each in entries if each.partner and each.may_keep}
        for each in entries:
            is_urgent = not (each.is_put or each.partner or each.is_polling)
            assert not (is_urgent and each.queue in kept), "a polling take isn't contested"
