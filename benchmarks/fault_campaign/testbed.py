"""The campaign's cluster and driver, and what can be seen of both from outside."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import ray

import raymesh
from benchmarks.fault_campaign import workloads
from benchmarks.fault_campaign.journal import MESH, PRODUCERS
from raymesh._control.lives import SHORT_SECONDS
from raymesh._driver.directory import read_status

HANG = 90
"""Seconds after which a wait counts as a hang."""


class Violation(Exception):
    """raymesh broke a promise."""


class Testbed:
    def __init__(self, cluster, folder, seed):
        self.cluster, self.folder, self.seed = cluster, folder, seed
        self.disk = folder / "disk"
        self.nodes = {}
        self.workload = self.driver = None
        self.events, self._read_up_to = [], 0
        self._seen = set()
        self._recent_kills = 0
        self.mend()

    def begin(self, workload):
        self.workload = workload
        self.events, self._read_up_to = [], 0
        (self.folder / "stop").unlink(missing_ok=True)
        (self.folder / "events").write_text("")
        for entry in self.disk.iterdir():
            shutil.rmtree(entry)
        self.start_driver()

    def start_driver(self):
        arguments = self.workload, self.cluster.address, self.folder, str(self.seed)
        with open(self.folder / "driver.log", "a") as log:
            program = f"import sys, {workloads.__name__} as driver; driver.main(*sys.argv[1:])"
            command, root = [sys.executable, "-c", program, *arguments], Path(__file__).parents[2]
            streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
            self.driver = subprocess.Popen(command, cwd=root, **streams)

    def kill_driver(self):
        if self.driver:
            self.driver.kill()
            self.driver.communicate()
            self.driver = None

    def end(self, ask):
        """Has the driver close its mesh, and looks for leftovers while it is still connected."""
        mark = self.mark()
        ask()
        (closed,) = self.until("the driver to close", lambda: self.since(mark, "closed"))
        if closed["ports"]:
            raise Violation(f"the driver still listens on {closed['ports']}")
        self.expect_nothing_left()
        driver, self.driver = self.driver, None
        try:
            driver.communicate(timeout=HANG)
        except subprocess.TimeoutExpired:
            self.driver = driver
            raise Violation("hang: the driver doesn't exit") from None

    def mend(self):
        """Keeps two worker nodes, replacing those that Ray has given up on."""
        for node in ray.nodes():
            if not node["Alive"] and node["NodeID"] in self.nodes:
                self.cluster.kill_node(self.nodes.pop(node["NodeID"]))
        while len(self.nodes) < 2:
            # Ray's own store would die of a full /dev/shm, so it lives elsewhere.
            node = self.cluster.add_node(
                num_cpus=2, resources={"worker": 1}, plasma_directory=str(self.folder)
            )
            self.nodes[node.node_id] = node

    def raylet(self, node):
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if f"--node_id={node.node_id}" in process.cmdline() and process.name() == "raylet":
                    return process
        raise Violation(f"the raylet of node {node.node_id[:8]} has died")

    def shm(self, node):
        path = Path(f"/proc/{self.raylet(node).pid}/root/dev/shm")
        assert path.stat().st_dev != os.stat("/dev/shm").st_dev, "not a test host's own"
        return path

    def status(self):
        try:
            status = read_status(MESH)
        except raymesh.RaymeshError:
            return None
        agents = [node.agent_pid for node in status.nodes if node.agent_pid]
        for pid in (status.coordinator_pid, *agents, *(member.pid for member in status.members)):
            with contextlib.suppress(psutil.Error):
                self._seen.add(psutil.Process(pid))
        return status

    def next_status(self):
        return self.until("the coordinator", self.status)

    def coordinator(self, kills):
        """Its process, once it can be killed that often without giving up."""
        status = self.next_status()
        process = psutil.Process(status.coordinator_pid)
        rest = status.decisions[0].time + SHORT_SECONDS + 0.5 - time.time()
        if rest > 0 and self._recent_kills + kills > 4:
            time.sleep(rest)
            rest = 0
        self._recent_kills = kills + self._recent_kills * (rest > 0)
        return process

    def members(self, states=("alive",), guests=False):
        status = self.status()
        groups = [g for g in status.groups if g.name != PRODUCERS] if status else []
        groups = [group for group in groups if group.guests == guests]
        return [member for group in groups for member in group.members if member.state in states]

    def mark(self):
        """Reads the driver's new events, and returns how many there are in all."""
        with open(self.folder / "events", "rb") as file:
            file.seek(self._read_up_to)
            lines = [line for line in file if line.endswith(b"\n")]
        self._read_up_to += sum(map(len, lines))
        self.events += map(json.loads, lines)
        return len(self.events)

    def since(self, mark, kind):
        self.mark()
        return [event for event in self.events[mark:] if event["kind"] == kind]

    def until(self, what, condition):
        deadline = time.monotonic() + HANG
        while not (result := condition()):
            if self.driver and self.driver.poll() is not None:
                raise Violation(f"the driver exited with {self.driver.returncode}")
            if time.monotonic() > deadline:
                raise Violation(f"hang: waited {HANG} s for {what}")
            time.sleep(0.1)
        return result

    def progress(self):
        mark = self.mark()
        for part in workloads.parts_of(self.workload):
            self.until(
                f"progress of {part}", lambda part=part: len(self.progress_of(part, mark)) > 1
            )

    def progress_of(self, part, mark):
        return [
            event["time"] for event in self.since(mark, "progress") if event["workload"] == part
        ]

    def expect_nothing_left(self):
        try:
            self.until("the clean-up", lambda: not self._leftovers())
        except Violation:
            raise Violation(f"left behind: {self._leftovers()}") from None

    def _leftovers(self):
        """Ports go with the processes; the driver reports its own."""
        self._seen = set(filter(is_running, self._seen))
        found = [f"actor {a['name']}" for a in ray.util.list_named_actors(all_namespaces=True)]
        groups = ray.util.placement_group_table().items()
        found += [f"placement group {key}" for key, group in groups if group["state"] != "REMOVED"]
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                title = "".join(process.cmdline())
                rays_own = title.startswith(("ray::IDLE", "ray::Dashboard", "ray::RuntimeEnv"))
                if process in self._seen or (title.startswith("ray::") and not rays_own):
                    found.append(f"process {process.pid} {title}")
        for node in self.nodes.values():
            shm = self.shm(node)
            if (used := shutil.disk_usage(shm).used) or os.listdir(shm):
                found.append(f"{used} bytes in /dev/shm of {node.address}: {os.listdir(shm)}")
        return found


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
