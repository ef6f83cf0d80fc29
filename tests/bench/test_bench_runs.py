"""The benchmark on a real Ray. Its figures are checked for sense, never for speed."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import raymesh
from raymesh import BenchResult
from raymesh._bench import members, peers, run

COMMAND = [Path(sys.executable).with_name("raymesh"), "bench", "--seconds", "0.01"]


def paths(result, scope):
    return {row.path: row for row in result.rows if row.scope == scope}


@pytest.mark.hosts
def test_the_command_measures_between_hosts_and_says_how_to_get_nixl(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['nixl'] = None\n")
    done = subprocess.run(
        [*COMMAND, "--hosts", "--sizes", "128KiB", "--json"],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    result = BenchResult.from_json(done.stdout)
    between = paths(result, "between nodes")
    assert list(between) == ["socket", "auto", "tcp", "gloo"]
    assert between["auto"].reason.startswith("tcp: ")
    assert "No shm between nodes" in str(result)
    assert "pip install 'raymesh[nixl]'" in str(result)
    assert "between nodes: 128KiB" in done.stderr


def test_every_path_gets_a_row_and_a_failing_peer_a_note(mesh, monkeypatch):
    class Broken(peers.PEERS["ray-store"]):
        def take(self, tensors):
            raise RuntimeError("not on this cluster")

    monkeypatch.setitem(peers.PEERS, "ray-store", Broken)
    result = raymesh.bench(sizes=["4KiB", "3x64KiB"], peers=True, seconds=0.01)

    ours = ["memcpy", "auto", "shm", "tcp", "nixl", "gloo"]
    theirs = ["ray-zero-copy", "ray-numpy", "ray-gloo", "ray-nixl"]
    assert [row.path for row in result.rows] == 2 * [*ours, *theirs], result.notes
    assert any("ray-store failed" in note and "not on this" in note for note in result.notes)
    within = paths(result, "within a node")
    assert within["auto"].reason.startswith("shm: ")
    for row in within.values():
        assert row.rounds >= 5
        assert 0 < row.median_seconds <= row.p99_seconds
        assert row.throughput == pytest.approx(3 * 65536 / row.median_seconds)
        assert row.share == pytest.approx(row.throughput / within["memcpy"].throughput)
    assert not mesh.status().result().groups


def test_wrong_bytes_fail_the_run(mesh, monkeypatch):
    class Corrupting(members.BenchMember):
        async def transfer(self, transport, rounds):
            times = await super().transfer(transport, rounds)
            self.arrays[0][-1] = raymesh.context().rank
            return times

    monkeypatch.setattr(members, "BenchMember", Corrupting)
    monkeypatch.setattr(run, "BenchMember", Corrupting)
    with pytest.raises(raymesh.TransportError, match="tcp changed the bytes of 4KiB"):
        raymesh.bench(sizes="4KiB", transports="tcp", seconds=0.01)
