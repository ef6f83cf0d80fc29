"""The simulated clock, and the shell: it steps the core, and passes its instructions on."""

import heapq
import itertools
import math
import random
import time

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
            instructions.WakeAt: self._wake_at,
            instructions.Exit: self._exit,
        }
        """By the type of instruction. The models add theirs."""
        self.observers = []
        """Each is called with an event and its instructions, before those are carried out."""
        self.lateness = 0.0
        """The share of messages that are very late, and so overtaken."""
        self.unanswered = {}
        self.step_seconds = 0.0
        self.has_exited = False
        self.numbers = itertools.count(1)
        self._queue = []
        self._wake = math.inf

    def after(self, delay, function, *args):
        heapq.heappush(self._queue, (self.now + delay, next(self.numbers), function, args))

    def latency(self):
        draw = self.chance.random()
        return 1.5 * draw / self.lateness if draw < self.lateness else 0.001 + 0.004 * draw

    def tell(self, event, repeatable=False):
        self.after(self.latency(), self.step, event)
        if repeatable and self.chance.random() < self.lateness:
            self.after(self.latency(), self.step, event)

    def ask(self, query, then=None, repeatable=False):
        if repeatable and self.chance.random() < self.lateness:
            self.ask(query)
        ticket = next(self.numbers)
        self.unanswered[ticket] = query, then
        self.tell(events.Queried(ticket, query))

    def step(self, event):
        began = time.perf_counter()
        instructed = step(self.state, event, self.now)
        self.step_seconds = time.perf_counter() - began
        for observer in self.observers:
            observer(event, instructed)
        for instruction in instructed:
            self.handlers[type(instruction)](instruction)

    def run(self, seconds):
        end, queue = self.now + seconds, self._queue
        while queue and queue[0][0] <= end:
            self.now, _, function, args = heapq.heappop(queue)
            function(*args)
        self.now = end

    def _answer(self, answer):
        assert answer.ticket in self.unanswered, "a query was answered twice"
        if then := self.unanswered.pop(answer.ticket)[1]:
            self.after(self.latency(), then, answer.outcome)

    def _wake_at(self, wake):
        self._wake = wake.time
        self.after(max(wake.time - self.now, 0) + 0.0002, self._pass, wake.time)

    def _pass(self, time):
        if time == self._wake:
            self._wake = math.inf
            self.step(events.Pass())

    def _exit(self, _):
        self.has_exited = True
