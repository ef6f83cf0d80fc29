"""Publishing members and their directory in this process, each on its own loop, without Ray."""

import asyncio
import concurrent.futures
import itertools
import pickle
import secrets
import time

import pytest
from waiting import WAIT

from raymesh import Published, RaymeshError
from raymesh._event_loop import on_loop
from raymesh._publishing.directory import Directory
from raymesh._publishing.service import PublishingService, Together
from raymesh._values.split import splitter
from raymesh.transport._harness import start_endpoint, stop_endpoint


def sent(value):
    return pickle.loads(pickle.dumps(value))


class LocalMesh:
    def __init__(self, device="cpu"):
        self.endpoint = start_endpoint(device)
        self.members = {}
        self.skipped = 0.0
        self.directory = Directory(self)
        self.answers, self.tickets = {}, itertools.count()
        self.endpoint.tasks.start(self._keep_ticking())

    def group(self, *hosts):
        """A member for each, where those of one name count as sharing a host."""
        name = secrets.token_hex(4)
        ranks = [LocalMember(self, name, r, len(hosts), host) for r, host in enumerate(hosts)]
        self.run(lambda: self.directory.on_generation(name, 0, [each.address for each in ranks]))
        return ranks

    def run(self, function):
        async def step():
            return function()

        return self.endpoint.tasks.launch(step()).result(WAIT)

    def settle(self):
        """Until every member has dealt with what the directory has posted."""
        self.run(lambda: None)
        results(me.endpoint.tasks.launch(asyncio.sleep(0)) for me in self.members.values())

    def tick(self, seconds):
        self.skipped += seconds
        self.run(self.directory.tick)

    def lose(self, member, *, shrinking=False):
        member.stop()
        self.run(lambda: self.directory.on_lost(member.address, "killed", shrinking=shrinking))

    def close(self):
        for member in list(self.members.values()):
            member.stop()
        stop_endpoint(self.endpoint)

    def ask(self, act):
        """`act` is given a ticket. As with Ray, it goes on if its caller is cancelled."""
        ticket, answer = next(self.tickets), concurrent.futures.Future()
        answer.set_running_or_notify_cancel()
        self.answers[ticket] = answer
        on_loop(self.endpoint.loop, act, ticket)
        return answer

    # What the directory asks of its owner

    @property
    def now(self):
        return time.monotonic() + self.skipped

    def post(self, member, event):
        if found := self.members.get(member):
            on_loop(found.endpoint.loop, found.service.on_event, sent(event))

    def answer(self, ticket, outcome, after=()):
        async def deliver(outcome):
            for found in filter(None, map(self.members.get, after)):
                await found.endpoint.tasks.launch(asyncio.sleep(0))
            answer = self.answers.pop(ticket)
            failed = isinstance(outcome, RaymeshError)
            (answer.set_exception if failed else answer.set_result)(outcome)

        self.endpoint.tasks.start(deliver(sent(outcome)))

    def staying(self, group):
        return [key for key, each in self.members.items() if each.address.group == group]

    async def _keep_ticking(self):
        while True:
            await asyncio.sleep(0.1)
            if self.directory.needs_tick:
                self.directory.tick()


class LocalMember:
    def __init__(self, mesh, group, rank, size, host):
        self._mesh, self._size, self._counts = mesh, size, {}
        self.id = secrets.token_hex(8)
        like = mesh.endpoint.local
        starting = PublishingService.start(like, splitter(numbered=True), self)
        self.service = starting.result(WAIT)
        self.service.state.host, self.endpoint = host, self.service.endpoint
        local = self.endpoint.local
        self.address = local.address = local.address._replace(id=self.id, group=group, rank=rank)
        mesh.members[self.id] = self

    def publish(self, key, value, *, together=False, **options):
        return self.service.publish(key, value, self._together(together), **options)

    def fetch(self, key, *, together=False, **options):
        ranks = self._together(together)
        return self.service.fetch(key, Published, lambda _: None, together=ranks, **options)

    def received(self, source=None):
        """In bytes, from one member or from all."""
        traffic = self.endpoint.traffic()
        return sum(nbytes for peer, _, nbytes in traffic if not source or peer.id == source.id)

    def segments(self):
        return set(self.service.state.store._segments)

    def stop(self):
        if self._mesh.members.pop(self.id, None):
            stop_endpoint(self.endpoint)

    async def ask(self, request):
        return await asyncio.wrap_future(self._submit(request))

    def tell(self, request):
        self._submit(request)

    def _submit(self, request):
        if self.id not in self._mesh.members:
            return concurrent.futures.Future()
        request = sent(request)
        return self._mesh.ask(lambda ticket: self._mesh.directory.handle(ticket, self.id, request))

    def _together(self, together):
        return Together(0, self._size, 1, "", self._counts) if together else None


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
