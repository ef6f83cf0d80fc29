"""`raymesh status`, and `raymesh doctor` on a cluster that falls short."""

import asyncio
import ctypes
import json
import signal
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import ray
from click.testing import CliRunner
from samples import assert_has_the_fields_of
from waiting import WAIT, until

import raymesh
from raymesh._cli.doctor import doctor
from raymesh._cli.stacks import stacks
from raymesh._cli.status import status

COMMAND = Path(sys.executable).with_name("raymesh")


def invoke(command, *arguments):
    return CliRunner().invoke(command, arguments, catch_exceptions=False)


@pytest.mark.parametrize("command", [status, stacks, doctor])
def test_an_address_without_a_cluster_is_refused_at_once(command):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        result = invoke(command, "--address", f"127.0.0.1:{deaf.getsockname()[1]}")
    assert (result.exit_code, "no Ray cluster answers" in result.output) == (1, True)
    assert "as HOST:PORT" in invoke(command, "--address", "local").output
    assert not ray.is_initialized()


class Talker:
    async def talk(self):
        me = raymesh.context()
        if me.rank == 0:
            await me.send(np.zeros(1 << 20, np.uint8), to=1)
        else:
            await me.recv(source=0)


class TestOnACluster:
    @pytest.fixture(scope="class")
    @staticmethod
    def mesh():
        unmasked = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
        with (
            raymesh.testing.Cluster(num_cpus=2, num_gpus=1, env=unmasked) as cluster,
            raymesh.start(cluster.address, name="[red]lab") as mesh,
        ):
            group = mesh.spawn(Talker, scale=(2, 3), name="[b]talkers").result()
            group.call(Talker.talk).result()
            yield mesh

    def test_status_shows_a_live_mesh(self, mesh):
        text = invoke(status).stdout
        assert "Mesh [red]lab" in text
        assert text.count("[b]talkers") >= 3
        assert "2 to 3" in text

    def test_a_wrong_name_lists_the_meshes_and_creates_none(self, mesh):
        result = invoke(status, "--name", "lab")
        assert (result.exit_code, "[red]lab" in result.output) == (1, True)
        meshes = json.loads(invoke(status, "--json").stdout)["meshes"]
        assert [found["name"] for found in meshes] == ["[red]lab"]

    def test_watching_from_another_process_prints_readings_until_ctrl_c(self, mesh):
        address = ray.get_runtime_context().gcs_address
        command = [
            COMMAND,
            "status",
            "--address",
            address,
            "--name",
            mesh.name,
            "--json",
            "--watch",
        ]
        # A shell's background jobs pass an ignored SIGINT on to their children.
        as_in_a_terminal = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, preexec_fn=as_in_a_terminal
        ) as watcher:
            try:
                readings = [json.loads(watcher.stdout.readline()) for _ in range(2)]
            finally:
                watcher.send_signal(signal.SIGINT)
        assert watcher.returncode == 0
        assert [reading["version"] for reading in readings] == [1, 1]
        assert_has_the_fields_of("status-v1", readings[1])
        (shown,) = readings[1]["meshes"]
        assert [member["rank"] for member in shown["groups"][0]["members"]] == [0, 1]
        assert max(route["bytes_moved"] for route in shown["routes"]) >= 1 << 20
        assert shown["decisions"][0]["reason"]

    def test_stacks_groups_ranks_and_names_the_one_that_cannot_answer(self, mesh):
        def doze(_):
            if raymesh.context().rank == 1:
                ctypes.PyDLL(None).sleep(3600)
            time.sleep(3600)

        async def dream(_):
            await asyncio.sleep(3600)

        def shown():
            text = invoke(stacks, "--name", mesh.name).stdout
            return text if all(each in text for each in ("ranks 0, 2:", "GIL", "dream")) else ""

        scale = raymesh.Scale(3, cpus=0)
        with mesh.spawn(object, scale=scale, name="\x1b[2J").result(WAIT) as group:
            calls = [group.call(doze), group[0].call(dream), group[2].call(dream)]
            text = until(shown)
            for call in calls:
                call.cancel()
            silent = f"Group \\x1b[2J, rank 1 (pid {group[1].pid} on 127.0.0.1): doesn't answer"
        assert silent in text and text.replace("\n", "").isprintable()
        assert text.count("in doze\n      time.sleep(3600)") == 1
        assert "Group [b]talkers, ranks 0-1: runs none of your code" in text
        assert "[red]lab" in invoke(stacks, "--name", "lab").stderr

    def test_status_shows_a_runs_metrics_and_the_rank_that_is_waited_for(self, mesh):
        def train():
            me = raymesh.context()
            me.commit(0, {"loss": float("nan"), "step": 3})
            time.sleep(3600 * me.rank)
            me.commit(1)

        def shown():
            (listed,) = json.loads(invoke(status, "--json").stdout)["meshes"]
            runs = [group for group in listed["groups"] if group["metrics"] and group["commit"]]
            return [run for run in runs if (run["waited_for"] or {}).get("rank") == 1]

        running = mesh.run(train, scale=raymesh.Scale(2, cpus=0), name="run")
        try:
            (run,) = until(shown)
        finally:
            running.cancel()
        assert run["metrics"] == {"loss": "nan", "step": 3} and run["waited_for"]["seconds"] > 0

    def test_doctor_fails_a_wrong_binding_and_skips_what_is_missing(self, mesh):
        result = invoke(doctor)
        assert result.exit_code == 1
        lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
        assert lines[1].startswith("failed one-gpu: rank 0 on node")
        assert "Unset RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES" in lines[1]
        assert "skipped distinct-gpus: needs 2 GPUs, found 1" in lines
        assert "skipped gpu-spread: needs 2 GPU nodes, found 1" in lines
        assert "skipped transport-tcp: needs 2 nodes, found 1" in lines
        assert "skipped transport-nccl: needs 2 GPUs, found 1" in lines
        assert lines[-1] == "2 passed, 7 skipped, 1 failed"
