"""`raymesh bench`, and the command around it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import structlog
from click.testing import CliRunner
from samples import assert_has_the_fields_of

from raymesh import BenchResult
from raymesh._cli import main

INHERITED_PATH = [os.environ["PYTHONPATH"]] if "PYTHONPATH" in os.environ else []
COMMAND = [Path(sys.executable).with_name("raymesh"), "bench", "--seconds", "0.01"]


@pytest.fixture(autouse=True)
def unconfigured_logging():
    yield
    structlog.reset_defaults()


def test_a_plot_without_matplotlib_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.backend_bases", None)
    assert "raymesh[plot]" in CliRunner().invoke(main, ["bench", "--plot", "x.png"]).stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--sizes 4KiB,huge", "'huge' isn't a size"),
        ("--sizes 0", "4-byte floats"),
        ("--sizes 4097", "4-byte floats"),
        ("--sizes ,", "sizes is empty"),
        ("--transports shm,pigeon", "no transport 'pigeon'; choose from auto, shm"),
        ("--seconds 0", "positive"),
        ("--plot bench.txt", ".png"),
        ("--json no/such/directory.json", "directory is missing"),
        ("--hosts --address 127.0.0.1:9", "cluster of its own"),
    ],
)
def test_bad_arguments_get_a_clean_message(arguments, cause):
    result = CliRunner().invoke(main, ["bench", *arguments.split()])
    assert (result.exit_code, result.stdout) == (1, "")
    assert isinstance(result.exception, SystemExit)
    assert cause in result.stderr


def test_help_lists_the_commands():
    result = CliRunner().invoke(main, ["--help"])
    assert all(f"  {name} " in result.stdout for name in ("bench", "doctor", "status"))


@pytest.mark.hosts
def test_the_command_measures_between_hosts_and_says_how_to_get_nixl(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['nixl'] = None\n")
    done = subprocess.run(
        [*COMMAND, "--hosts", "--sizes", "128KiB", "--json"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *INHERITED_PATH])},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert_has_the_fields_of("bench-v1", json.loads(done.stdout))
    result = BenchResult.from_json(done.stdout)
    between = {row.path: row for row in result.rows if row.scope == "between nodes"}
    assert list(between) == ["socket", "auto", "tcp", "gloo"]
    assert between["auto"].reason.startswith("tcp: ")
    assert "No shm between nodes" in str(result)
    assert "pip install 'raymesh[nixl]'" in str(result)
    assert "between nodes: 128KiB" in done.stderr
