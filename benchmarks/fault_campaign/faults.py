"""The faults. Each injects itself, waits for the outcome that it should have, and undoes itself.

A fault gets the testbed, a seeded generator, and a member to aim at (or at whose node to aim).
"""

import contextlib
import ctypes
import errno
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil
import ray

import raymesh
from benchmarks.fault_campaign import workloads
from benchmarks.fault_campaign.journal import MESH
from benchmarks.fault_campaign.testbed import HANG, Violation, is_running

FAULTS = {}
LOSS = "MemberLostError"
ESTABLISHED, PIDFD_GETFD = "01", 438
SHORT, LONG = 3, 15  # seconds, on either side of the default node_timeout


@dataclass(frozen=True)
class Fault:
    inject: Callable
    errors: str | None
    """A pattern for "Type: message" of the errors that the workload may see."""
    spares: str | None
    """Whose processes must outlive it: "all", or those of the "others" than it returns."""
    workloads: tuple[str, ...]
    single: bool
    """It takes one node at most, which a safe commit survives without the disk."""


def fault(errors=None, spares=None, only=tuple(workloads.WORKLOADS), single=True):
    def register(inject):
        name = inject.__name__.replace("_", "-")
        FAULTS[name] = Fault(inject, errors, spares, only, single and spares is not None)
        return inject

    return register


def replaced(testbed, pids):
    def done():
        members = testbed.members()
        return members and not pids & {member.pid for member in members}

    testbed.until("the lost members to be replaced", done)
    testbed.progress()
    return pids


def neighbours(testbed, member):
    return {other.pid for other in testbed.members() if other.node_id == member.node_id}


def agent_of(testbed, member):
    (node,) = (node for node in testbed.next_status().nodes if node.node_id == member.node_id)
    return node.agent_pid


@contextlib.contextmanager
def frozen(pid):
    process = psutil.Process(pid)
    process.suspend()
    try:
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()


@contextlib.contextmanager
def filled(folder):
    assert shutil.disk_usage(folder).free < 256 << 20, "only for the campaign's small file systems"
    try:
        with open(folder / "filler", "wb", buffering=0) as filler:
            try:
                while True:
                    filler.write(bytes(1 << 20))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
        yield
    finally:
        (folder / "filler").unlink(missing_ok=True)


def child_of(testbed, pid):
    mark = testbed.mark()
    (testbed.folder / f"fork-{pid}").touch()
    (event,) = testbed.until("a fork", lambda: testbed.since(mark, "forked"))
    return psutil.Process(event["child"])


def connections_of(pid):
    """Descriptors by their two ends. psutil would only see this process's network namespace."""
    inodes = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            inodes[os.readlink(link)] = int(link.name)
    rows = [
        line.split()
        for table in ("tcp", "tcp6")
        for line in Path(f"/proc/{pid}/net/{table}").read_text().splitlines()[1:]
    ]
    return {
        (row[1][-13:], row[2][-13:]): inodes[name]  # An IPv4 address and port, also within IPv6.
        for row in rows
        if (name := f"socket:[{row[9]}]") in inodes and row[3] == ESTABLISHED
    }


def reset_connections(pid, others):
    """Sends a TCP reset on each connection between a process and the others. Returns how many."""
    libc = ctypes.CDLL(None)
    try:
        theirs = {ends[::-1] for other in others for ends in connections_of(other)}
        ours = [number for ends, number in connections_of(pid).items() if ends in theirs]
        process = os.pidfd_open(pid)
    except (FileNotFoundError, ProcessLookupError):
        raise psutil.NoSuchProcess(pid) from None
    count = 0
    for number in ours:
        if (descriptor := libc.syscall(PIDFD_GETFD, process, number, 0)) >= 0:
            count += not libc.connect(descriptor, bytes(16), 16)  # To no address: it disconnects.
            os.close(descriptor)
    os.close(process)
    return count


@fault(LOSS, spares="others")
def kill_member(testbed, rng, member):
    psutil.Process(member.pid).kill()
    return replaced(testbed, {member.pid})


@fault(LOSS, spares="others", single=False)
def kill_member_in_recovery(testbed, rng, member):
    """A second death meets the recovery from the first, in a survivor or in the replacement."""
    psutil.Process(member.pid).kill()
    time.sleep(rng.choice([0.01, 0.1, 1, 3]) * rng.random())
    others = [m.pid for m in testbed.members(("alive", "joining")) if m.pid != member.pid]
    victims = rng.sample(others, min(len(others), 1))
    for pid in victims:
        psutil.Process(pid).kill()
    return replaced(testbed, {member.pid, *victims})


@fault(
    LOSS,
    spares="others",
    only=("sends", "fetches", "queues", "steps", "training", "fsdp", "samples"),
)
def kill_forked_member(testbed, rng, member):
    child = child_of(testbed, member.pid)
    testbed.progress()
    lost = kill_member(testbed, rng, member)
    testbed.until("its child to end", lambda: not is_running(child))
    return lost


@fault(spares="all", only=tuple(workloads.WORKLOADS.keys() - {"guests", "mixed"}))
def reset_between_members(testbed, rng, member):
    """In a run it meets Gloo's or LightGBM's sockets too, and may leave members stuck in them."""
    in_a_run = workloads.has_a_run(testbed.workload)
    others = [other.pid for other in testbed.members() if other.pid != member.pid]
    for _ in range(1 if in_a_run else 5):
        testbed.until("a connection", lambda: reset_connections(member.pid, others))
        testbed.progress()
    return {member.pid} if in_a_run else None


@fault(spares="all")
def reset_at_coordinator(testbed, rng, member):
    others = [testbed.driver.pid, *(each.pid for each in testbed.members())]
    if not reset_connections(testbed.next_status().coordinator_pid, others):
        raise Violation("the coordinator has no connection to reset")
    time.sleep(SHORT)


def order(testbed, behaviour, times):
    """Has the workload disturb itself, until it has noted that so many times."""
    mark = testbed.mark()
    (testbed.folder / behaviour).touch()
    try:
        testbed.until(f"{behaviour!r}", lambda: len(testbed.since(mark, behaviour)) >= times)
    finally:
        (testbed.folder / behaviour).unlink()


@fault(spares="all", only=("sends", "fetches", "queues"))
def cancel_transfers(testbed, rng, member):
    order(testbed, "cancelled", 5)


@fault(spares="all", only=("steps",))
def fail_calls(testbed, rng, member):
    order(testbed, "failed", 20)


@fault(spares="all", only=("steps",))
def time_out(testbed, rng, member):
    order(testbed, "timed out", 10)


@fault(spares="all", only=("steps",))
def close_groups(testbed, rng, member):
    """Over slow links, so that completed sends are still on their way."""
    for node in testbed.nodes.values():
        testbed.cluster.limit_bandwidth(node, 400e6)
    try:
        order(testbed, "closed a group", 3)
    finally:
        for node in testbed.nodes.values():
            testbed.cluster.limit_bandwidth(node, None)


@fault(spares="all")
def cancel_spawns(testbed, rng, member):
    """Those of a second driver."""
    with raymesh.start(name=MESH) as mesh:
        for _ in range(10):
            spawning = mesh.spawn(object, scale=raymesh.Scale(1, 2, cpus=0))
            time.sleep(rng.choice([0, 0.001, 0.01, 0.1, 1]) * rng.random())
            if not spawning.cancel():
                spawning.result().close()
        testbed.until(
            "their leases to be freed",
            lambda: (
                not any(each.group.startswith("object") for each in testbed.next_status().leases)
            ),
        )


@fault(LOSS, spares="others")
def freeze_member(testbed, rng, member):
    with frozen(member.pid):
        if rng.random() < 0.5:
            return replaced(testbed, {member.pid})
        time.sleep(SHORT)
    return set()


@fault(spares="all")
def kill_agent(testbed, rng, member):
    old = testbed.until("an agent", lambda: agent_of(testbed, member))
    psutil.Process(old).kill()
    testbed.until("a new agent", lambda: agent_of(testbed, member) not in (None, old))


@fault(spares="all")
def freeze_agent(testbed, rng, member):
    with frozen(testbed.until("an agent", lambda: agent_of(testbed, member))):
        time.sleep(rng.choice([SHORT, LONG]))


@fault(LOSS, spares="others")
def kill_node(testbed, rng, member):
    pids = neighbours(testbed, member)
    testbed.cluster.kill_node(testbed.nodes.pop(member.node_id))
    return replaced(testbed, pids)


def outage(testbed, rng, member, begin, end):
    """Either a blip that costs nothing, or the node comes back after it has been replaced."""
    node, pids = testbed.nodes[member.node_id], neighbours(testbed, member)
    begin(node)
    try:
        if rng.random() < 0.75:
            return replaced(testbed, pids)
        time.sleep(SHORT)
        return set()
    finally:
        end(node)


@fault(LOSS, spares="others")
def freeze_node(testbed, rng, member):
    return outage(testbed, rng, member, testbed.cluster.freeze_node, testbed.cluster.thaw_node)


@fault(LOSS, spares="others")
def cut_link(testbed, rng, member):
    return outage(testbed, rng, member, testbed.cluster.cut_node, testbed.cluster.reconnect_node)


@fault(spares="all")
def kill_coordinator(testbed, rng, member):
    old = testbed.next_status().coordinator_pid
    psutil.Process(old).kill()
    testbed.until(
        "a new coordinator", lambda: getattr(testbed.status(), "coordinator_pid", old) != old
    )


@fault(LOSS, spares="all", only=("guests", "mixed"))
def kill_guest(testbed, rng, member):
    pid = rng.choice(testbed.until("a guest", lambda: testbed.members(guests=True))).pid
    psutil.Process(pid).kill()
    testbed.until(
        "its loss", lambda: pid not in [each.pid for each in testbed.members(guests=True)]
    )


@fault(spares="all", only=("guests", "mixed"))
def freeze_guest(testbed, rng, member):
    with frozen(rng.choice(testbed.until("a guest", lambda: testbed.members(guests=True))).pid):
        time.sleep(SHORT)


@fault(spares="all")
def freeze_coordinator(testbed, rng, member):
    with frozen(testbed.next_status().coordinator_pid):
        time.sleep(rng.choice([SHORT, LONG]))


@fault()
def kill_driver(testbed, rng, member):
    testbed.kill_driver()
    testbed.expect_nothing_left()
    testbed.start_driver()


@fault()
def kill_forked_driver(testbed, rng, member):
    """The child lives until the next driver has taken the checkpoints over."""
    child = child_of(testbed, testbed.driver.pid)
    try:
        kill_driver(testbed, rng, member)
        testbed.progress()
    finally:
        child.kill()


@fault()
def kill_starting_driver(testbed, rng, member):
    kill_driver(testbed, rng, member)
    testbed.until("its coordinator", lambda: ray.util.list_named_actors(all_namespaces=True))
    time.sleep(rng.uniform(0, 6))
    kill_driver(testbed, rng, member)


@fault()
def kill_one_of_two_drivers(testbed, rng, member):
    theirs = [psutil.Process(other.pid) for other in testbed.members()]
    with raymesh.start(name=MESH) as mesh:
        ours = mesh.spawn(object, scale=raymesh.Scale(1, cpus=0), name="bystander").result(HANG)
        testbed.kill_driver()
        testbed.until("its members to die", lambda: not any(map(is_running, theirs)))
        testbed.until("its lease to be freed", lambda: len(testbed.next_status().leases) == 1)
        if ours.call(lambda _: raymesh.context().generation).result(HANG) != [ours.generation]:
            raise Violation("the other driver's group has changed")
    testbed.expect_nothing_left()
    testbed.start_driver()


@fault()
def interrupt_driver(testbed, rng, member):
    testbed.end(lambda: testbed.driver.send_signal(signal.SIGINT))
    testbed.start_driver()


@fault(spares="all")
def freeze_driver(testbed, rng, member):
    with frozen(testbed.driver.pid):
        time.sleep(rng.choice([SHORT, 45]))


@fault(LOSS, spares="others")
def fill_shm(testbed, rng, member):
    """Also kills a member, because its replacement needs shared memory that is new."""

    def resize(node, size):
        enter = ["nsenter", "--mount", "--target", str(testbed.raylet(node).pid)]
        subprocess.run([*enter, "mount", "-o", f"remount,size={size}", "/dev/shm"], check=True)

    with contextlib.ExitStack() as undo:
        for node in testbed.nodes.values():
            shm = testbed.shm(node)
            resize(node, shutil.disk_usage(shm).used + (64 << 20))
            undo.callback(resize, node, "50%")
            undo.enter_context(filled(shm))
        testbed.progress()
        lost = kill_member(testbed, rng, member)
        size = workloads.full_size(testbed.workload)
        testbed.until("the group to grow", lambda: len(testbed.members()) == size)
        testbed.progress()
    return lost


@fault(spares="all", only=workloads.RUNS)
def fill_disk(testbed, rng, member):
    with filled(testbed.disk):
        time.sleep(2 * SHORT)
