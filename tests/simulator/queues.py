"""Puts and takes as `_queues/` makes them, and a slow ledger that judges the matcher.

A client is a member, a guest or a driver. It has an `id`, and says whether it `is_running`.
"""

import itertools
from collections import Counter
from dataclasses import dataclass

from raymesh._control.core import events, instructions
from raymesh._queues.protocol import (
    Avoid,
    Contested,
    Dequeue,
    Enqueue,
    Inherit,
    Matched,
    Rematch,
    ToMatcher,
)

_RETRY_SECONDS = 1.0


class Queues:
    def __init__(self, world):
        self.world = world
        self._clients = {}
        self._puts = {}
        self._takes = {}
        """Both map a client's id and its number for the call to the queue."""
        self._moving = set()
        """The puts that an heir is getting."""

    def put(self, client, queue, order=0):
        number = self._begin(self._puts, client, queue)
        self.world.send(client.id, Enqueue(queue, number, True, order))

    def take(self, client, queue):
        number = self._begin(self._takes, client, queue)
        is_polling = self.world.chance.random() < 0.3
        self.world.send(client.id, Enqueue(queue, number, False, is_polling=is_polling))

    def cancel_any(self):
        pending = [key for key in (*self._puts, *self._takes) if self._is_present(key[0])]
        if pending:
            self._cancel(self.world.chance.choice(pending))

    def bequeath(self, leaver, heir, then=lambda: None):
        """Each step waits until the coordinator has had the one before."""
        world = self.world
        moved = []

        def inherit():
            for put, queue in list(self._puts.items()):
                if put[0] == leaver.id and put not in self._moving and heir.is_running:
                    moved.append(put)
                    self._moving.add(put)
                    number = self._begin(self._puts, heir, queue)
                    world.send(heir.id, Inherit(queue, number, *put))
            world.once_caught_up(heir.id, forget)

        def forget():
            for put in moved:
                self._cancel(put)
            then()

        world.once_caught_up(leaver.id, inherit)

    def on_post(self, client, event):
        if isinstance(event, Matched):
            delay = self.world.chance.choice((0.001, 0.5)) * self.world.chance.random()
            self.world.after(delay, self._claim, client, event)

    def check_settled(self):
        puts, takes = (
            {queue for (client, _), queue in calls.items() if self._is_present(client)}
            for calls in (self._puts, self._takes)
        )
        assert not puts & takes, "a value never reaches the take that waits for it"

    def _begin(self, calls, client, queue):
        number = next(self.world.numbers)
        self._clients[client.id] = client
        calls[client.id, number] = queue
        return number

    def _is_present(self, client):
        return client in self.world.links and self._clients[client].is_running

    def _cancel(self, call):
        if self._puts.pop(call, None) or self._takes.pop(call, None):
            self.world.send(call[0], Dequeue(call[1], False))

    def _claim(self, taker, matched):
        world = self.world
        producer = matched.producer.id
        put = producer, matched.put
        if (taker.id, matched.take) not in self._takes or taker.id not in world.links:
            return
        if not taker.is_running or (put in self._moving and put in self._puts):
            world.after(_RETRY_SECONDS, self._claim, taker, matched)
        elif not self._is_present(producer) or world.chance.random() < world.lateness:
            world.send(taker.id, Avoid(matched.take, frozenset([producer])))
            world.send(taker.id, Rematch(matched.take, *put, has_ended=False))
            world.after(_RETRY_SECONDS, world.send, taker.id, Avoid(matched.take, frozenset()))
        elif put not in self._puts:
            world.send(taker.id, Rematch(matched.take, *put, has_ended=True))
        else:
            del self._puts[put], self._takes[taker.id, matched.take]
            world.send(taker.id, Dequeue(matched.take, True))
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

    def observe(self, event, instructed):
        is_told = type(event) is events.Received and isinstance(event.message, ToMatcher)
        if is_told and event.sender in self.world.links:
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
        if is_told or closed:
            self._check()

    def _note(self, sender, message):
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
