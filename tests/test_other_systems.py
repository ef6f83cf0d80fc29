"""On macOS and Windows raymesh can be imported, and says that a mesh needs Linux."""

import sys

import pytest
from click.testing import CliRunner

import raymesh
from raymesh._cli import main


@pytest.mark.parametrize("system", ["darwin", "win32"])
@pytest.mark.parametrize("name", ["start", "bench", "Cluster"])
def test_what_would_start_a_mesh_says_that_it_needs_linux(name, system, monkeypatch):
    start = getattr(raymesh.testing if name == "Cluster" else raymesh, name)
    monkeypatch.setattr(sys, "platform", system)
    with pytest.raises(raymesh.ConfigError, match=f"needs Linux.* is {system}"):
        start()


@pytest.mark.parametrize("command", ["bench", "doctor", "status"])
def test_the_commands_say_that_they_need_linux(command, monkeypatch):
    for name in ("start", "bench"):
        getattr(raymesh, name)  # Ray must be imported on the real system.
    monkeypatch.setattr("structlog.configure", lambda **_: None)
    monkeypatch.setattr(sys, "platform", "darwin")
    result = CliRunner().invoke(main, [command])
    assert result.exit_code == 1 and "needs Linux" in result.output
