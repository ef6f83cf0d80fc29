"""The simulated clock, and the shell: it steps the core, and passes its instructions on."""

import functools
import heapq
import itertools
import math
import random
import time
from collections import defaultdict

from simulator.links import Links

from raymesh._control.core import events, instructions
from raymesh._control.core.state import CoordinatorState
from raymesh._control.core.step import last_words, step
from raymesh._messages import Settings

_SETTINGS = Settings("mesh", node_timeout=10, agent_idle_timeout=12)
_BOOKKEEPING = instructions.Note, instructions.OpenLink, instructions.CloseLink


class World:
    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.now = 0.0
        self.state = CoordinatorState(_SETTINGS)
        self.life = 0
        """It rises at the coordinator's death."""
        self.is_down = False
        self.steps_left = math.inf
        """The coordinator dies within that step."""
        self.downtime = 1.0
        self.survives_exceptions = False
        self.notes = defaultdict(dict)
        self.step = self.in_this_life(self._step)
        self.handlers = {
            instructions.Note: self._note,
            instructions.Record: lambda _: None,
            instructions.WakeAt: self._wake_at,
            instructions.Exit: self._exit,
        }
        """By the type of instruction. The models add theirs."""
        self.observers = []
        """Each is called with an event and its instructions, before those are carried out."""
        self.on_death, self.on_return = [], []
        self.lateness = 0.0
        """The share of messages that are very late, and so overtaken."""
        self.step_seconds = 0.0
        self.has_exited = False
        self.numbers = itertools.count(1)
        self._queue = []
        self._wake = math.inf
        self.links = Links(self)
        self.send, self.ask = self.links.send, self.links.ask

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

    def in_this_life(self, function):
        """For what the coordinator's own process would do, or hear."""
        return functools.partial(self._call_if_alive, self.life, function)

    def kill_coordinator(self):
        self.steps_left = math.inf
        if not (self.is_down or self.has_exited):
            self.is_down, self._wake = True, math.inf
            self.life += 1
            for function in self.on_death:
                function()
            self.after(self.downtime, self._return)

    def run(self, seconds):
        end, queue = self.now + seconds, self._queue
        while queue and queue[0][0] <= end:
            self.now, _, function, args = heapq.heappop(queue)
            function(*args)
        self.now = end

    def _call_if_alive(self, life, function, *args):
        return function(*args) if life == self.life else None

    def _return(self):
        self.is_down = False
        self.state = CoordinatorState(_SETTINGS, life=self.life)
        self.step = self.in_this_life(self._step)
        for function in self.on_return:
            function()
        self.step(events.NotesRead(self.notes))

    def _step(self, event):
        began = time.perf_counter()
        try:
            instructed = step(self.state, event, self.now)
        except Exception as error:
            if not self.survives_exceptions:
                raise
            for instruction in last_words(self.state, error):
                self.handlers[type(instruction)](instruction)
            return self.kill_coordinator()
        self.step_seconds = time.perf_counter() - began
        for observer in self.observers:
            observer(event, instructed)
        self.steps_left = math.inf if self.has_exited else self.steps_left - 1
        reached = self.chance.randint(0, len(instructed)) if self.steps_left <= 0 else math.inf
        for index, instruction in enumerate(instructed):
            if index < reached or isinstance(instruction, _BOOKKEEPING):
                self.handlers[type(instruction)](instruction)
        if self.steps_left <= 0:
            self.has_exited &= instructions.Exit not in map(type, instructed)
            self.kill_coordinator()
        return instructed

    def _note(self, note):
        for (table, name), value in note.changes.items():
            if value is None:
                self.notes[table].pop(name, None)
            else:
                self.notes[table][name] = value

    def _wake_at(self, wake):
        self._wake = wake.time
        self.after(max(wake.time - self.now, 0) + 0.0002, self._pass, wake.time)

    def _pass(self, time):
        if time == self._wake:
            self._wake = math.inf
            self.step(events.Pass())

    def _exit(self, _):
        self.has_exited = True
