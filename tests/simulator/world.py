"""The simulated clock, and the shell: it steps the core, and passes its instructions on."""

import heapq
import itertools
import math
import random
import time
from collections import defaultdict

from raymesh._control.core import events, instructions
from raymesh._control.core.state import CoordinatorState
from raymesh._control.core.step import step
from raymesh._messages import Settings


class World:
    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.now = 0.0
        self.state = CoordinatorState(Settings("mesh", node_timeout=10, agent_idle_timeout=12))
        self.handlers = {
            instructions.Respond: self._answer,
            instructions.OpenLink: self._open_link,
            instructions.CloseLink: lambda close: self.links.pop(close.recipient, None),
            instructions.Post: lambda post: self._post(post.recipient, post.event),
            instructions.PostToAll: self._post_to_all,
            instructions.Record: lambda _: None,
            instructions.WakeAt: self._wake_at,
            instructions.Exit: self._exit,
        }
        """By the type of instruction. The models add theirs."""
        self.observers = []
        """Each is called with an event and its instructions, before those are carried out."""
        self.lateness = 0.0
        """The share of messages that are very late, and so overtaken."""
        self.unanswered = {}
        """Maps each open ticket to its sender, its question, and what to call with the answer."""
        self.links = {}
        """The open ones, in the order of their opening."""
        self.listeners = {}
        """Maps a process's id to the function that takes what is posted to it."""
        self.listeners_to_all = {}
        """The processes that act on what is posted to all. The others would only cost time."""
        self.sent_until = defaultdict(float)
        self.posted_until = defaultdict(float)
        """For each link and direction, when its last message arrives. None overtakes another."""
        self.step_seconds = 0.0
        self.has_exited = False
        self.numbers = itertools.count(1)
        self._queue = []
        self._wake = math.inf

    def at(self, time, function, *args):
        heapq.heappush(self._queue, (time, next(self.numbers), function, args))

    def after(self, delay, function, *args):
        heapq.heappush(self._queue, (self.now + delay, next(self.numbers), function, args))

    def latency(self):
        draw = self.chance.random()
        return 1.5 * draw / self.lateness if draw < self.lateness else 0.001 + 0.004 * draw

    def tell(self, event):
        """For news from Ray or from an agent, which keeps no order."""
        self.after(self.latency(), self.step, event)

    def send(self, sender, message, ticket=None):
        self._in_order(self.sent_until, sender, self.step, events.Received(sender, message, ticket))

    def ask(self, sender, question, then=None):
        self.send(sender, question, self.ticket_for(sender, question, then))

    def ticket_for(self, sender, question, then):
        ticket = next(self.numbers)
        self.unanswered[ticket] = sender, question, then
        return ticket

    def once_caught_up(self, sender, function):
        """Call it once the core has had all that this process has sent."""
        self.at(max(self.sent_until[sender], self.now) + self.latency(), function)

    def break_link(self, sender):
        """What the process has sent still arrives first."""
        self._in_order(self.sent_until, sender, self.step, events.LinkBroken(sender, "it ended"))

    def step(self, event):
        began = time.perf_counter()
        instructed = step(self.state, event, self.now)
        self.step_seconds = time.perf_counter() - began
        for observer in self.observers:
            observer(event, instructed)
        for instruction in instructed:
            self.handlers[type(instruction)](instruction)
        return instructed

    def run(self, seconds):
        end, queue = self.now + seconds, self._queue
        while queue and queue[0][0] <= end:
            self.now, _, function, args = heapq.heappop(queue)
            function(*args)
        self.now = end

    def _in_order(self, last_arrivals, link, function, argument):
        last_arrivals[link] = max(last_arrivals[link], self.now + self.latency())
        self.at(last_arrivals[link], function, argument)

    def _answer(self, answer):
        assert answer.ticket in self.unanswered, "a question was answered twice"
        sender, _, then = self.unanswered.pop(answer.ticket)
        if then is not None:
            self._in_order(self.posted_until, sender, then, answer.outcome)

    def _open_link(self, opening):
        assert opening.recipient not in self.links, "a link is opened twice"
        self.links[opening.recipient] = None

    def _post(self, recipient, event):
        if recipient in self.links:
            self._in_order(self.posted_until, recipient, self.listeners[recipient], event)

    def _post_to_all(self, post):
        for recipient in self.listeners_to_all:
            self._post(recipient, post.event)

    def _wake_at(self, wake):
        self._wake = wake.time
        self.after(max(wake.time - self.now, 0) + 0.0002, self._pass, wake.time)

    def _pass(self, time):
        if time == self._wake:
            self._wake = math.inf
            self.step(events.Pass())

    def _exit(self, _):
        self.has_exited = True
