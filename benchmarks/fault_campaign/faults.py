"""The faults. Each injects itself, waits for the outcome that it should have, and undoes itself.

A fault gets the stage, a seeded generator, and a member to aim at (or at whose node to aim).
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
import workloads
from stage import HANG, Violation, is_running

import raymesh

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


def fault(errors=None, spares=None, only=tuple(workloads.WORKLOADS)):
    def register(inject):
        FAULTS[inject.__name__.replace("_", "-")] = Fault(inject, errors, spares, only)
        return inject

    return register


def replaced(stage, pids):
    def done():
        members = stage.members()
        return members and not pids & {member.pid for member in members}

    stage.until("the lost members to be replaced", done)
    stage.progress()
    return pids


def neighbours(stage, member):
    return {other.pid for other in stage.members() if other.node_id == member.node_id}


def agent_of(stage, member):
    (node,) = (node for node in stage.status().nodes if node.node_id == member.node_id)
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


def child_of(stage, pid):
    mark = stage.mark()
    (stage.folder / f"fork-{pid}").touch()
    (event,) = stage.until("a fork", lambda: stage.since(mark, "forked"))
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
def kill_member(stage, rng, member):
    psutil.Process(member.pid).kill()
    return replaced(stage, {member.pid})


@fault(LOSS, spares="others")
def kill_member_in_recovery(stage, rng, member):
    """A second death meets the recovery from the first, in a survivor or in the replacement."""
    psutil.Process(member.pid).kill()
    time.sleep(rng.choice([0.01, 0.1, 1, 3]) * rng.random())
    status = stage.status()
    others = [m.pid for m in status.members if m.pid != member.pid and m.state != "lost"]
    victims = rng.sample(others, min(len(others), 1))
    for pid in victims:
        psutil.Process(pid).kill()
    return replaced(stage, {member.pid, *victims})


@fault(LOSS, spares="others", only=("sends", "fetches", "training"))
def kill_forked_member(stage, rng, member):
    child = child_of(stage, member.pid)
    stage.progress()
    lost = kill_member(stage, rng, member)
    stage.until("its child to end", lambda: not is_running(child))
    return lost


@fault(spares="all")
def reset_between_members(stage, rng, member):
    """In a run it meets Gloo's or LightGBM's sockets too, and may leave members stuck in them."""
    in_a_run = stage.workload in ("training", "lightgbm")
    others = [other.pid for other in stage.members() if other.pid != member.pid]
    for _ in range(1 if in_a_run else 5):
        stage.until("a connection", lambda: reset_connections(member.pid, others))
        stage.progress()
    return {member.pid} if in_a_run else None


@fault(spares="all")
def reset_at_coordinator(stage, rng, member):
    others = [stage.driver.pid, *(each.pid for each in stage.members())]
    if not reset_connections(stage.status().coordinator_pid, others):
        raise Violation("the coordinator has no connection to reset")
    time.sleep(SHORT)


@fault(spares="all", only=("sends", "fetches"))
def cancel_transfers(stage, rng, member):
    mark = stage.mark()
    (stage.folder / "cancel").touch()
    try:
        stage.until("the cancellations", lambda: len(stage.since(mark, "cancelled")) >= 5)
    finally:
        (stage.folder / "cancel").unlink()


@fault(spares="all")
def cancel_spawns(stage, rng, member):
    """Those of a second driver."""
    with raymesh.start(name=workloads.MESH) as mesh:
        for _ in range(10):
            spawning = mesh.spawn(object, scale=raymesh.Scale(1, 2, cpus=0))
            time.sleep(rng.choice([0, 0.001, 0.01, 0.1, 1]) * rng.random())
            if not spawning.cancel():
                spawning.result().close()
        stage.until(
            "their leases to be freed",
            lambda: not any(each.group.startswith("object") for each in stage.status().leases),
        )


@fault(LOSS, spares="others")
def freeze_member(stage, rng, member):
    with frozen(member.pid):
        if rng.random() < 0.5:
            return replaced(stage, {member.pid})
        time.sleep(SHORT)
    return set()


@fault(spares="all")
def kill_agent(stage, rng, member):
    old = stage.until("an agent", lambda: agent_of(stage, member))
    psutil.Process(old).kill()
    stage.until("a new agent", lambda: agent_of(stage, member) not in (None, old))


@fault(spares="all")
def freeze_agent(stage, rng, member):
    with frozen(stage.until("an agent", lambda: agent_of(stage, member))):
        time.sleep(rng.choice([SHORT, LONG]))


@fault(LOSS, spares="others")
def kill_node(stage, rng, member):
    pids = neighbours(stage, member)
    stage.cluster.kill_node(stage.nodes.pop(member.node_id))
    return replaced(stage, pids)


def outage(stage, rng, member, begin, end):
    """Either a blip that costs nothing, or the node comes back after it has been replaced."""
    node, pids = stage.nodes[member.node_id], neighbours(stage, member)
    begin(node)
    try:
        if rng.random() < 0.75:
            return replaced(stage, pids)
        time.sleep(SHORT)
        return set()
    finally:
        end(node)


@fault(LOSS, spares="others")
def freeze_node(stage, rng, member):
    return outage(stage, rng, member, stage.cluster.freeze_node, stage.cluster.thaw_node)


@fault(LOSS, spares="others")
def cut_link(stage, rng, member):
    return outage(stage, rng, member, stage.cluster.cut_node, stage.cluster.reconnect_node)


@fault("coordinator")
def kill_coordinator(stage, rng, member):
    mark = stage.mark()
    psutil.Process(stage.status().coordinator_pid).kill()
    stage.until("the driver to hear of it", lambda: stage.since(mark, "restarted"))


@fault(spares="all")
def freeze_coordinator(stage, rng, member):
    with frozen(stage.status().coordinator_pid):
        time.sleep(rng.choice([SHORT, LONG]))


@fault()
def kill_driver(stage, rng, member):
    stage.kill_driver()
    stage.expect_nothing_left()
    stage.start_driver()


@fault()
def kill_forked_driver(stage, rng, member):
    """The child lives until the next driver has taken the checkpoints over."""
    child = child_of(stage, stage.driver.pid)
    try:
        kill_driver(stage, rng, member)
        stage.progress()
    finally:
        child.kill()


@fault()
def kill_starting_driver(stage, rng, member):
    kill_driver(stage, rng, member)
    stage.until("its coordinator", lambda: ray.util.list_named_actors(all_namespaces=True))
    time.sleep(rng.uniform(0, 6))
    kill_driver(stage, rng, member)


@fault()
def kill_one_of_two_drivers(stage, rng, member):
    theirs = [psutil.Process(other.pid) for other in stage.members()]
    with raymesh.start(name=workloads.MESH) as mesh:
        ours = mesh.spawn(object, scale=raymesh.Scale(1, cpus=0), name="bystander").result(HANG)
        stage.kill_driver()
        stage.until("its members to die", lambda: not any(map(is_running, theirs)))
        stage.until("its lease to be freed", lambda: len(stage.status().leases) == 1)
        if ours.call(lambda _: raymesh.context().generation).result(HANG) != [ours.generation]:
            raise Violation("the other driver's group has changed")
    stage.expect_nothing_left()
    stage.start_driver()


@fault()
def interrupt_driver(stage, rng, member):
    stage.end(lambda: stage.driver.send_signal(signal.SIGINT))
    stage.start_driver()


@fault(spares="all")
def freeze_driver(stage, rng, member):
    with frozen(stage.driver.pid):
        time.sleep(rng.choice([SHORT, 45]))


@fault(LOSS, spares="others")
def fill_shm(stage, rng, member):
    """Also kills a member, because its replacement needs shared memory that is new."""

    def resize(node, size):
        enter = ["nsenter", "--mount", "--target", str(stage.raylet(node).pid)]
        subprocess.run([*enter, "mount", "-o", f"remount,size={size}", "/dev/shm"], check=True)

    with contextlib.ExitStack() as undo:
        for node in stage.nodes.values():
            shm = stage.shm(node)
            resize(node, shutil.disk_usage(shm).used + (64 << 20))
            undo.callback(resize, node, "50%")
            undo.enter_context(filled(shm))
        stage.progress()
        lost = kill_member(stage, rng, member)
        stage.until("the group to grow", lambda: len(stage.members()) == workloads.SCALE.max)
        stage.progress()
    return lost


@fault(spares="all", only=("training", "lightgbm"))
def fill_disk(stage, rng, member):
    with filled(stage.disk):
        time.sleep(2 * SHORT)
