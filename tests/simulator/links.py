"""The clients' links, which behave as `_link.py` does, also when the coordinator dies.

A client has an `id`, takes posts in `on_post`, and says whether it `is_running`, whether it
`has_ended`, and whether its port then `refuses`.
"""

from raymesh._control.core import events, instructions
from raymesh._messages import DriverArrival, Returned
from raymesh._queues.protocol import Ending, Relist
from raymesh.transport._messaging.protocol import Ping

_REDIAL_SECONDS = 0.5


class _Link:
    def __init__(self, client, life):
        self.client = client
        self.life = life
        """The one that it is connected to."""
        self.sent_until = self.posted_until = 0.0
        """When the last message in that direction arrives. None overtakes another."""
        self.cut_at = {}
        """By life, the time from which its posts no longer arrive."""
        self.questions = {}
        self.unacknowledged, self.read = [], 0
        """Of the notices that may have to be repeated, and how many of those the core has had."""
        self.acknowledged = 0
        self.declared = {}
        self.backlog = []


class Links:
    def __init__(self, world):
        self.world = world
        self.open = {}
        """In the order of their opening."""
        self.hearing_all = {}
        """The processes that act on what is posted to all. The others would only cost time."""
        self.unanswered = {}
        """Maps each ticket that this life owes an answer to its sender and its question."""
        self.reporters = []
        """Each gives messages for a client and its unacknowledged notices."""
        self.is_moot = lambda _question: False
        self._links = {}
        world.on_death.append(self._cut)
        world.on_return.append(self._dial_all)
        world.handlers |= {
            instructions.Respond: self._answer,
            instructions.OpenLink: self._open,
            instructions.CloseLink: lambda close: self.open.pop(close.recipient, None),
            instructions.Post: lambda post: self._post(post.recipient, post.event),
            instructions.PostToAll: self._post_to_all,
        }

    def add(self, client):
        self._links[client.id] = _Link(client, self.world.life - self.world.is_down)

    def send(self, sender, message, ticket=None):
        link, world = self._links[sender], self.world
        is_kept = isinstance(message, Ending | Relist)
        if is_kept:
            link.unacknowledged.append(message)
        if link.life == world.life:
            link.sent_until = max(link.sent_until, world.now + world.latency())
            event = events.Received(sender, message, ticket)
            world.at(link.sent_until, self._arrive, link, link.life, event, is_kept)

    def declare(self, sender, message):
        self._links[sender].declared[type(message)] = message
        self.send(sender, message)

    def ask(self, sender, question, then=None):
        self.send(sender, question, self.ticket_for(sender, question, then))

    def ticket_for(self, sender, question, then):
        ticket, link = next(self.world.numbers), self._links[sender]
        link.questions[ticket] = question, then
        if link.life == self.world.life:
            self.unanswered[ticket] = sender, question
        return ticket

    def once_caught_up(self, sender, function):
        """Call it once the core has had all that this process has sent."""
        self.ask(sender, Ping(), lambda _: function())

    def pause(self, client, until):
        link = self._links[client]
        link.posted_until = max(link.posted_until, until)

    def is_given_up(self, client):
        return self._links[client].life == self.world.life and client not in self.open

    def break_link(self, sender):
        """What the process has sent still arrives first."""
        link, world = self._links[sender], self.world
        link.sent_until = max(link.sent_until, world.now + world.latency())
        world.at(link.sent_until, world.step, events.LinkBroken(sender, "it ended"))

    def _arrive(self, link, life, event, is_kept):
        if life != self.world.life:
            return
        link.read += is_kept
        if type(event.message) is Ping:
            self._answer(instructions.Respond(event.ticket, None))
        else:
            self.world.step(event)

    def _answer(self, answer):
        assert answer.ticket in self.unanswered, "a question was answered twice"
        sender, _ = self.unanswered.pop(answer.ticket)
        self._deliver_later(self._links[sender], self._take_answer, answer)

    def _take_answer(self, link, answer):
        question, then = link.questions.pop(answer.ticket)
        link.client.on_answer(question, answer.outcome)
        if then is not None:
            then(answer.outcome)

    def _open(self, opening):
        assert self.world.life or opening.recipient not in self.open, "a link is opened twice"
        self.open[opening.recipient] = None

    def _post(self, recipient, event):
        if recipient in self.open:
            self._deliver_later(self._links[recipient], _take_post, event)

    def _post_to_all(self, post):
        for recipient in self.hearing_all:
            self._post(recipient, post.event)

    def _deliver_later(self, link, take, message):
        world = self.world
        if link.life != world.life:
            return link.backlog.append((take, message))
        link.posted_until = max(link.posted_until, world.now + world.latency())
        world.at(link.posted_until, self._deliver, link, link.life, link.read, take, message)

    def _deliver(self, link, life, read, take, message):
        if life == link.life and self.world.now <= link.cut_at.get(life, self.world.now):
            del link.unacknowledged[: read - link.acknowledged]
            link.acknowledged = read
            take(link, message)

    def _cut(self):
        world = self.world
        self.unanswered.clear()
        for link in self._links.values():
            link.backlog = []
            share = world.chance.choice((0, world.chance.random(), 1))
            arrives_until = world.now + share * max(link.posted_until - world.now, 0)
            link.cut_at.setdefault(link.life, arrives_until)

    def _dial_all(self):
        self.open.clear()
        for link in self._links.values():
            self.world.after(self.world.latency(), self.world.in_this_life(self._reconnect), link)

    def _reconnect(self, link):
        world, client = self.world, link.client
        if client.has_ended:
            if client.refuses and client.id in self.open:
                self.break_link(client.id)
            return
        if not client.is_running or world.now <= link.cut_at.get(link.life, -1):
            return world.after(_REDIAL_SECONDS, world.in_this_life(self._reconnect), link)
        unacknowledged, link.unacknowledged = link.unacknowledged, []
        link.life, link.read, link.acknowledged = world.life, 0, 0
        link.sent_until = link.posted_until = 0.0
        questions, link.questions = link.questions, {}
        reports = [each for report in self.reporters for each in report(client, unacknowledged)]
        returned = Returned(client.address.rank, any(type(each) is Relist for each in reports))
        for message in (*reports, *client.report(), *link.declared.values(), returned):
            self.send(client.id, message)
        for question, then in questions.values():
            if not (self.is_moot(question) or type(question) is DriverArrival):
                self.ask(client.id, question, then)
        for take, message in link.backlog:
            self._deliver_later(link, take, message)
        link.backlog = []


class Client:
    refuses = True

    def on_answer(self, question, outcome):
        pass

    def report(self):
        return ()


def _take_post(link, event):
    link.client.on_post(event)
