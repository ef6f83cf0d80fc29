"""The workloads that call a spawned group."""

import asyncio
import contextlib
import itertools
import random
import secrets
import time

import numpy as np

import raymesh
from benchmarks.fault_campaign.journal import SIZES


class Peer:
    def __init__(self, journal):
        self.journal = journal
        journal.fork_on_request()
        self.weights = [np.zeros(size // 8, np.uint64) for size in SIZES]

    async def exchange(self, turn):
        """Everything starts before anything is awaited, so nobody waits on one who gave up."""
        me, payload = raymesh.context(), self.journal.payload
        parts = [(peer, size) for peer in range(me.size) if peer != me.rank for size in SIZES]
        arriving = [me.recv(peer, tag=turn) for peer, _ in parts]
        leaving = [me.send(payload(size, turn, me.rank), peer, tag=turn) for peer, size in parts]
        results = await asyncio.gather(*arriving, *leaving, return_exceptions=True)
        failed = set()
        for (peer, size), result in zip(parts, results, strict=False):
            if isinstance(result, BaseException):
                failed.add(peer)
            else:
                right = peer not in failed and np.array_equal(result, payload(size, turn, peer))
                self.journal.expect(right, f"turn {turn}: wrong {size} bytes from rank {peer}")
        return [result for result in results if isinstance(result, BaseException)]

    async def send_and_cancel(self, turn):
        """To the next rank. Overwrites each value at once, and ends with the uncancelled."""
        me, promised = raymesh.context(), []
        to, tag = (me.rank + 1) % me.size, f"cancelled-{turn}"
        for number, size in enumerate(3 * SIZES):
            value = self.journal.payload(size, turn, number)
            sending = me.send((number, value), to, tag=tag)
            await asyncio.sleep(random.random() * 0.02)
            if not sending.cancel():
                await sending
                promised.append(number)
            value[:] = 0
        await me.send((None, promised), to, tag=tag)

    async def recv_and_cancel(self, turn):
        me, got = raymesh.context(), []
        while True:
            try:
                async with asyncio.timeout(random.random() * 0.02):
                    number, value = await me.recv((me.rank - 1) % me.size, tag=f"cancelled-{turn}")
            except TimeoutError:
                continue
            if number is None:
                in_order = got == sorted(set(got)) and set(value) <= set(got)
                return self.journal.expect(in_order, f"turn {turn}: got {got}, promised {value}")
            sent = self.journal.payload((3 * SIZES)[number], turn, number)
            self.journal.expect(np.array_equal(value, sent), f"turn {turn}: {number} changed")
            got.append(number)

    async def cancel_fetches(self, turn, version):
        for _ in range(5):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(random.random() * 0.02):
                    await self.fetch(turn, version)

    async def publish(self, turn):
        value = [self.journal.payload(size, turn) for size in SIZES]
        for array in value:
            array[0] = turn
        return await raymesh.context().publish("weights", value)

    async def fetch(self, turn, version):
        into = self.weights if turn % 2 else None
        got = await raymesh.context().fetch("weights", into=into, min_version=version)
        value = into or got.value
        stamp = int(value[0][0])
        whole = all(
            array[0] == stamp and np.array_equal(array[1:], self.journal.payload(size, stamp)[1:])
            for size, array in zip(SIZES, value, strict=True)
        )
        self.journal.expect(whole, f"version {got.version} is not what turn {stamp} published")
        self.journal.expect(got.version >= version, f"asked for {version}, got {got.version}")

    async def reshard(self, turn):
        """Published by rows and fetched by columns, together."""
        me = raymesh.context()
        whole = self.journal.payload(SIZES[-1], turn)
        whole = whole[: len(whole) // 360 * 360].reshape(-1, 360)
        top, bottom = (len(whole) * rank // me.size for rank in (me.rank, me.rank + 1))
        rows = raymesh.Slice(whole[top:bottom], (top, 0), whole.shape)
        version = await me.publish("sharded", rows, together=True)
        columns = raymesh.Slice(np.zeros_like(whole[:, :60]), (0, 60 * me.rank), whole.shape)
        await me.fetch("sharded", into=columns, min_version=version, together=True)
        right = np.array_equal(columns.tensor, whole[:, 60 * me.rank :][:, :60])
        self.journal.expect(right, f"rank {me.rank} got wrong columns in turn {turn}")


def outcomes(futures, journal):
    """Waits for every member, so that one that hangs stops the progress. None for a failure."""
    results = []
    for future in futures:
        try:
            results.append(future.result())
        except raymesh.MemberError as error:
            journal.error(error.cause if isinstance(error.cause, raymesh.RaymeshError) else error)
            results.append(error)
        except raymesh.MemberLostError as error:
            journal.error(error)
            results.append(error)
    return results


def turns(mesh, journal, cls=Peer):
    group = mesh.spawn(cls, scale=journal.scale, args=(journal,), name=journal.workload).result()
    for turn in itertools.count():
        if journal.stopped():
            return
        yield turn, group
        time.sleep(0.05)
        group = group.refresh().result()


def sends(mesh, journal):
    for turn, group in turns(mesh, journal):
        if journal.is_ordered("cancelled"):
            both = (Peer.send_and_cancel, Peer.recv_and_cancel)
            outcomes([member.call(each, turn) for member in group for each in both], journal)
            journal.note("cancelled")
        results = outcomes([member.call(Peer.exchange, turn) for member in group], journal)
        for error in itertools.chain(*(result for result in results if isinstance(result, list))):
            journal.error(error)
        if all(result == [] for result in results):
            journal.note("progress")


def fetches(mesh, journal):
    """The members take turns to publish, while all fetch the version before. Then all reshard."""
    newest, readable = 0, False
    for turn, group in turns(mesh, journal):
        if readable and journal.is_ordered("cancelled"):
            outcomes([member.call(Peer.cancel_fetches, turn, newest) for member in group], journal)
            journal.note("cancelled")
        calls = [group[turn % len(group)].call(Peer.publish, turn)]
        calls += [member.call(Peer.fetch, turn, newest) for member in group if readable]
        version, *read = outcomes(calls, journal)
        if readable := isinstance(version, int):
            journal.expect(version > newest, f"version {version} follows {newest}")
            newest = version
        try:
            (results,) = outcomes([group.call(Peer.reshard, turn)], journal)
            read.append(isinstance(results, Exception))
        except raymesh.TransportError as error:
            journal.error(error)
        if len(read) > 1 and not any(read):
            journal.note("progress")


class Queuer:
    """Each member puts the items of a map, and takes one value at a time in the background."""

    def __init__(self, journal, ledger):
        self.journal, self.ledger = journal, ledger
        journal.fork_on_request()
        self.taking = asyncio.run_coroutine_threadsafe(self.take(), asyncio.get_event_loop())

    def put(self, number):
        token, size = secrets.token_hex(8), SIZES[number % len(SIZES)]
        value = self.journal.payload(size, number)
        put = raymesh.context().put("values", (token, number, value))
        value[:] = 0
        put.result()
        return number, token

    async def take(self):
        while True:
            cancelling = self.journal.is_ordered("cancelled")
            try:
                async with asyncio.timeout(random.random() * 0.03 if cancelling else None):
                    token, number, value = await raymesh.context().take("values")
            except TimeoutError:
                self.journal.note("cancelled")
            except raymesh.RaymeshError as error:
                self.journal.error(error)
                await asyncio.sleep(1)
            else:
                with open(self.ledger, "ab", buffering=0) as ledger:
                    ledger.write(f"{token}\n".encode())
                sent = self.journal.payload(SIZES[number % len(SIZES)], number)
                self.journal.expect(np.array_equal(value, sent), f"value {number} changed")


def queues(mesh, journal):
    """Only a taker that is lost may have had a value, one at most, that isn't in the ledger."""

    def check_ledger(age):
        taken = ledger.read_text().split()
        journal.expect(len(taken) == len(set(taken)), "a value was taken twice")
        missing = {token for token, at in put_at.items() if time.time() - at > age} - set(taken)
        lost = len(members) - len(group)
        journal.expect(len(missing) <= lost, f"{len(missing)} values went with {lost} members")

    (ledger := journal.folder / f"ledger-{time.time_ns()}").touch()
    group = mesh.spawn(Queuer, scale=journal.scale, args=(journal, ledger), name="queues").result()
    members, put_at = set(group), {}
    for expected, (number, token) in enumerate(group.map("put", itertools.count(), max_failures=9)):
        journal.expect(number == expected, f"result {number} came in the place of {expected}")
        put_at[token] = time.time()
        if not number % 10:
            members.update(group := group.refresh().result())
            check_ledger(age=20)
            journal.note("progress")
        if journal.stopped():
            time.sleep(1)
            return check_ledger(age=0)


class Stepper:
    """Passes values round a ring, by the same tags and queues in every step."""

    def __init__(self, journal):
        self.journal = journal
        journal.fork_on_request()

    def step(self, turn, failure=None, polling=False):
        """`failure` is the rank that raises, and the stage before which it does."""
        me, payload = raymesh.context(), self.journal.payload
        before, after = (me.rank - 1) % me.size, (me.rank + 1) % me.size

        def reach(stage):
            if failure == (me.rank, stage):
                raise ValueError("a bad batch")

        def ask(kind, size, into=None):
            if kind == "take":
                return me.take(f"{size} for {me.rank}", into=into)
            return me.recv(before, tag=size, into=into)

        def poll(kind, size):
            into = np.zeros(size // 8, np.uint64) if random.random() < 0.5 else None
            while True:
                with contextlib.suppress(TimeoutError):
                    return ask(kind, size, into).result(random.random() * 0.003)

        wanted = list(itertools.product(("recv", "take"), SIZES))
        early = [] if polling else [ask(*each) for each in wanted]
        reach(0)
        leaving = [me.send(payload(size, turn), after, tag=size) for size in SIZES]
        leaving += [me.put(f"{size} for {after}", payload(size, turn)) for size in SIZES]
        reach(1)
        gathered = me.all_gather(payload(SIZES[1], turn)).result()
        reach(2)
        got = [poll(*each) for each in wanted] if polling else [each.result() for each in early]
        for value, size in zip(
            got + gathered, [*SIZES, *SIZES] + [SIZES[1]] * me.size, strict=True
        ):
            right = np.array_equal(value, payload(size, turn))
            self.journal.expect(right, f"turn {turn}: {size} bytes of another turn")
        for each in leaving:
            each.result()
        reach(3)

    def produce(self, turn, to):
        """Returns with its sends completed, and with its puts pending."""
        for number, size in enumerate(SIZES):
            raymesh.context().put("bequests", self.journal.payload(size, turn, number))
        for number in range(50):
            raymesh.context().send(self.journal.payload(60_000, turn, number), to).result()

    def collect(self, turn, source):
        me, payload = raymesh.context(), self.journal.payload
        sent = [payload(60_000, turn, number) for number in range(50)]
        put = [payload(size, turn, number) for number, size in enumerate(SIZES)]
        got = [me.recv(source).result() for _ in sent] + [me.take("bequests").result() for _ in put]
        right = all(map(np.array_equal, got, sent + put))
        self.journal.expect(right, f"turn {turn}: wrong values from a closed group")


def steps(mesh, journal):
    """Each step must get its own values, whatever has become of the step before."""

    def fail_one(group, turn):
        if random.random() < 0.5:
            failure = random.randrange(len(group)), random.randrange(4)
            error = group.call("step", turn, failure).exception()
            journal.expect("a bad batch" in str(error), f"a call failed with {error!r}")
        else:
            call = group.call("step", turn)
            time.sleep(random.random() * 0.1)
            call.cancel()
        journal.note("failed")

    def close_one(group, turn):
        with mesh.spawn(Stepper, scale=raymesh.Scale(1, cpus=0), args=(journal,)).result() as brief:
            collector = random.choice(list(group))
            brief.call("produce", turn, collector).result()
        collector.call("collect", turn, brief[0]).result()
        journal.note("closed a group")

    for turn, group in turns(mesh, journal, Stepper):
        if journal.is_ordered("failed"):
            fail_one(group, 2 * turn)
        if journal.is_ordered("closed a group"):
            close_one(group, turn)
        polling = journal.is_ordered("timed out")
        (results,) = outcomes([group.call("step", 2 * turn + 1, None, polling)], journal)
        if isinstance(results, list):
            journal.note("progress")
            if polling:
                journal.note("timed out")
