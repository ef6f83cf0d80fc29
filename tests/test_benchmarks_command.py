"""`python -m benchmarks`, on made-up benchmarks. `make quick-benchmarks` runs the real ones."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MADE_UP = {
    "adding": """
QUICK = {"sizes": (1,), "sides": ("ours",)}
CHOICES = {"sides": ("ours", "broken")}
def run(*, sizes=(10, 20), scale=1.0, sides=("ours", "broken")):
    report("the sum", scale * sum(sizes), "ms")
    is_installed("a peer", "no_such_peer")
""",
    "broken": "QUICK = {}\ndef run(): assert False, 'wrong bytes'",
    "long": "QUICK = 'it takes a day'\ndef run(): report('a day', 24, 'h')",
    "silent": "QUICK = {}\ndef run(): pass",
    "without_root": """
import os
from benchmarks._processes import mesh_of_hosts
QUICK = {}
def run():
    os.geteuid = lambda: 1000
    with mesh_of_hosts(2):
        pass
""",
    "environment": """
import json, os, pathlib
QUICK = {}
def run():
    assert pathlib.Path.home().joinpath("ray_bootstrap_config.yaml").exists()
    pathlib.Path("environment.json").write_text(json.dumps(dict(os.environ)))
    report("variables", len(os.environ), "")
""",
}


@pytest.fixture
def folder(tmp_path):
    """The command's own files, with made-up benchmarks beside them and no Ray to import."""
    package = tmp_path / "benchmarks"
    package.mkdir()
    for file in (ROOT / "benchmarks").glob("_*.py"):
        shutil.copy(file, package)
    for name, source in MADE_UP.items():
        head = f'"""About {name}.\n\nMore."""\nfrom benchmarks._figures import *\n'
        (package / f"{name}.py").write_text(head + source)
    (tmp_path / "ray.py").write_text("raise ModuleNotFoundError('ray')")
    return tmp_path


def command(folder, line, env=os.environ):
    words = [sys.executable, "-m", "benchmarks", *line.split()]
    env = {**env, "PYTHONPATH": str(ROOT)}
    return subprocess.run(words, cwd=folder, env=env, capture_output=True, text=True)


def test_the_list_has_a_line_for_every_real_benchmark():
    lines = command(ROOT, "").stdout.partition("\nbenchmarks:\n")[2].splitlines()
    listed = dict(line.split(maxsplit=1) for line in lines)
    assert listed.keys() == {path.stem for path in (ROOT / "benchmarks").glob("[a-z]*")}
    assert all(summary.endswith(".") for summary in listed.values())


def test_each_benchmark_gets_the_options_after_its_name(folder):
    done = command(folder, "adding --sizes 1,2 --sides broken long --json out adding --scale 0.5")
    assert done.returncode == 0, done.stderr
    written = json.loads((folder / "out").read_text())
    assert (written["version"], written["quick"]) == (1, False)
    assert written["machine"]["cores"] == len(os.sched_getaffinity(0))
    first, second, third = written["benchmarks"]
    assert first["options"] == {"sizes": [1, 2], "scale": 1.0, "sides": ["broken"]}
    assert first["figures"] == [{"name": "the sum", "value": 3, "unit": "ms"}]
    assert (second["name"], second["status"]) == ("long", "passed")
    assert third["figures"][0]["value"] == 15


def test_a_quick_run_goes_through_all_and_fails_if_one_does(folder):
    assert command(folder, "--quick --json out").returncode == 1
    entries = {
        each["name"]: each for each in json.loads((folder / "out").read_text())["benchmarks"]
    }
    assert {name: (each["status"], each["reason"]) for name, each in entries.items()} == {
        "adding": ("passed", None),
        "broken": ("failed", "AssertionError: wrong bytes"),
        "environment": ("passed", None),
        "long": ("skipped", "it takes a day"),
        "silent": ("failed", "RuntimeError: the benchmark reported no figure"),
        "without_root": ("skipped", "test hosts are network namespaces, which need root"),
    }
    assert entries["adding"]["figures"][0]["value"] == 1
    assert [part["name"] for part in entries["adding"]["skipped"]] == ["broken", "a peer"]


def test_it_sets_the_offline_switches_of_the_test_suite(folder):
    done = command(folder, "environment", env={"RAY_ADDRESS": "auto", "HOME": str(folder)})
    assert done.returncode == 0, done.stderr
    seen = json.loads((folder / "environment.json").read_text())
    assert "RAY_ADDRESS" not in seen
    assert seen["RAY_TMPDIR"] == seen["HOME"] != str(folder)
    switches = ["RAY_USAGE_STATS_ENABLED", "RAY_USAGE_STATS_REPORT_URL", "RES_OPTIONS"]
    for name in [*switches, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]:
        assert seen[name] == os.environ[name]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("adding nothing", "'nothing' isn't a benchmark. There are: adding, broken"),
        ("adding --sizes 1,0", "0 isn't a positive number"),
        ("adding --sides theirs", "'theirs' isn't one of ours, broken"),
        ("adding --json missing/out", "--json needs a file that can be written"),
    ],
)
def test_a_bad_command_is_refused_before_anything_runs(folder, line, complaint):
    done = command(folder, line)
    assert (done.returncode, done.stdout) == (2, "")
    assert complaint in done.stderr
