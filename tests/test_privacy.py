"""A real cluster with Ray's TLS, a listener on one of its cables, and a stranger."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from certificates import tls_environment

import raymesh


@pytest.mark.hosts
def test_no_tensor_shows_on_the_wire_unless_a_plain_back_end_is_named(tmp_path):
    program = Path(__file__).with_name("on_a_private_cluster.py")
    alone = "unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"
    done = subprocess.run(
        [*alone, sys.executable, program, tmp_path], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    found = json.loads(done.stdout.splitlines()[-1])
    assert [name for name in found if found[name]] == [
        "a send that names gloo",
        "strangers are cut off",
    ]
    assert len(found) == 7


@pytest.mark.cluster
def test_a_test_cluster_names_the_address_that_its_certificate_lacks(tmp_path, monkeypatch):
    for name, value in tls_environment(tmp_path).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(raymesh.ConfigError, match=r"must also name IP:::ffff:127\.0\.0\.1"):
        raymesh.testing.Cluster()
