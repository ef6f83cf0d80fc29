"""examples/elastic_fsdp.py as a user runs it, through all that can happen to it."""

import os
import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed.checkpoint as dcp
from waiting import WAIT, until

import raymesh

EXAMPLE = Path(__file__).parents[1] / "examples/elastic_fsdp.py"


class Driver:
    def __init__(self, cluster, folder, steps):
        self.log = folder / f"log-{steps}"
        options = f"--steps={steps}", f"--checkpoint-dir={folder}/saved", f"--output={folder}/out"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, EXAMPLE, *options],
                env=os.environ | {"RAY_ADDRESS": cluster.address},
                stdout=log,
                stderr=log,
            )

    def commits(self):
        found = re.findall(r"step (\d+) is safe, on (\d) members", self.log.read_text())
        return [(int(step), int(size)) for step, size in found]

    def until_commits_on(self, size):
        """Two, since one may have become safe before whatever has just happened."""
        known = len(self.commits())

        def reached():
            assert self.process.poll() is None, self.log.read_text()
            return [each for _, each in self.commits()[known:]][-2:] == [size, size]

        until(reached)


def is_idle(pid):
    """The example's ranks compute all the time, unless they wait for the driver."""
    return psutil.Process(pid).cpu_percent(0.5) < 10


def is_being_written(directory):
    parts = directory.glob("commit-*.ckpt/__0_0.distcp")
    newest = max(parts, default=None)
    return newest is not None and not (newest.parent / "index").exists()


def undisturbed(steps):
    example = runpy.run_path(str(EXAMPLE))
    model = example["new_model"]()
    optimizer, scheduler = example["new_optimizer"](model)
    for step in range(steps):
        example["take_step"](model, optimizer, scheduler, step)
    return model.state_dict()


@pytest.mark.cluster
@pytest.mark.timeout(480)
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_it_ends_with_the_weights_of_an_undisturbed_run(tmp_path):
    with raymesh.testing.Cluster(num_cpus=0) as cluster:
        nodes = {node.node_id: node for node in (cluster.add_node() for _ in range(3))}
        driver = Driver(cluster, tmp_path, 1_000_000)
        try:
            driver.until_commits_on(3)
            with raymesh.start(cluster.address, name="elastic-fsdp") as mesh:

                def ranks():
                    return mesh.status().result(WAIT).members

                # Rank 0 and its node. The others move up, and stay there when the size returns.
                first = ranks()
                cluster.kill_node(nodes[first[0].node_id])
                driver.until_commits_on(2)
                cluster.add_node()
                driver.until_commits_on(3)
                assert [each.pid for each in ranks()[:2]] == [each.pid for each in first[1:]]

                # A planned shrink, which repeats no step and counts as no failure.
                with mesh.spawn(object, scale=1).result(WAIT):
                    driver.until_commits_on(2)
                    assert driver.log.read_text().count("restarting from the last commit") == 1

                    # A member, in a commit that can't become safe while the driver stands still.
                    victim = ranks()[0].pid
                    driver.process.send_signal(signal.SIGSTOP)
                    until(lambda: is_idle(victim))
                    os.kill(victim, signal.SIGKILL)
                    driver.process.send_signal(signal.SIGCONT)
                    until(lambda: driver.log.read_text().count("restarting from the last") == 2)
                    driver.until_commits_on(2)

                    # A member, while its files of a commit are being written.
                    victim = ranks()[1].pid
                    while True:
                        os.kill(victim, signal.SIGSTOP)
                        if is_being_written(tmp_path / "saved"):
                            break
                        os.kill(victim, signal.SIGCONT)
                        until(lambda: is_being_written(tmp_path / "saved"))
                    os.kill(victim, signal.SIGKILL)
                    until(lambda: driver.log.read_text().count("restarting from the last") == 3)
                    driver.until_commits_on(2)
                    driver.process.kill()
                    driver.process.wait()
                steps = [step for step, _ in driver.commits()]
                assert steps == sorted(set(steps))
                assert "going back to a checkpoint" not in driver.log.read_text()

                last = steps[-1] // 5 * 5 + 15
                driver = Driver(cluster, tmp_path, last)
                assert driver.process.wait(2 * WAIT) == 0, driver.log.read_text()
                assert driver.commits()[0][0] > steps[0]
        finally:
            driver.process.kill()
    expected, on_disk = undisturbed(last), {"model": undisturbed(0), "step": 0}
    torch.testing.assert_close(torch.load(tmp_path / "out"), expected, rtol=0, atol=1e-9)
    dcp.load(on_disk, checkpoint_id=max(tmp_path.glob("saved/commit-*.ckpt")))
    torch.testing.assert_close(on_disk, {"model": expected, "step": last}, rtol=0, atol=1e-9)
