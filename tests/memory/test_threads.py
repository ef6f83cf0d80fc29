import os

import pytest

from raymesh._memory import threads


@pytest.mark.parametrize(
    ("allowed", "files", "expected"),
    [
        (3, {}, 3),
        (64, {"cpu.max": "max 100000\n"}, 8),
        (64, {"cpu.max": "150000 100000\n"}, 2),
        (2, {"cpu.max": "600000 100000\n"}, 2),
        (64, {"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        (6, {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 6),
    ],
)
def test_threads_follow_the_affinity_and_the_quota(allowed, files, expected, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(threads, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(allowed)))
    assert threads.copying_threads() == expected
    assert threads.copying_threads(processes=100) == 1
