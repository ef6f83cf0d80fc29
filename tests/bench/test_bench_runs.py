"""The benchmark on a real Ray. Its figures are checked for sense, never for speed."""

import json

import numpy
import pytest
from samples import assert_has_the_fields_of
from waiting import WAIT

import raymesh
from raymesh._bench import members, peers, run


def paths(result, scope):
    return {row.path: row for row in result.rows if row.scope == scope}


def test_every_path_gets_a_row_and_a_failing_peer_a_note(mesh, monkeypatch):
    class FailsOnLists(peers.PEERS["ray-numpy"]):
        """Needs nothing of Ray but actor calls."""

        def touch_store(self, receiver, nbytes):
            pass

        def load(self, payload, sender):
            self.arrays = [numpy.full(9, sender) for _ in payload.shapes]

        def take(self, arrays):
            if len(arrays) > 1:
                raise RuntimeError("not on this cluster")
            super().take(arrays)

    monkeypatch.setitem(peers.PEERS, "ray-store", FailsOnLists)
    monkeypatch.setattr(peers, "_TIMEOUT", WAIT)  # A peer that hangs gets its note in time.
    sizes = ["4KiB", "3x64KiB"]
    result = raymesh.bench(sizes=sizes, peers=True, seconds=0.01)

    def failed_by(size, peer):
        starts = [f"With {each} within a node, {peer} failed: " for each in sizes]
        so_far = tuple(starts[: sizes.index(size) + 1])
        return [note for note in result.notes if note.startswith(so_far)]

    ours = ["memcpy", "auto", "shm", "tcp", "nixl", "gloo"]
    theirs = ["ray-store", "ray-zero-copy", "ray-numpy", "ray-gloo", "ray-nixl"]
    expected = [
        (size, path)
        for size in sizes
        for path in (*ours, *(peer for peer in theirs if not failed_by(size, peer)))
    ]
    assert [(row.payload, row.path) for row in result.rows] == expected, result.notes
    assert ("4KiB", "ray-store") in expected
    (note,) = failed_by("3x64KiB", "ray-store")
    assert "not on this cluster" in note
    assert_has_the_fields_of("bench-v1", json.loads(result.to_json()))
    within = {row.path: row for row in result.rows if row.payload == "3x64KiB"}
    assert {row.scope for row in within.values()} == {"within a node"}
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
