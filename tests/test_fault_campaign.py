"""A short run of the fault campaign. `benchmarks/fault_campaign` runs the whole."""

import subprocess
import sys
from pathlib import Path

import pytest

CAMPAIGN = Path(__file__).parent.parent / "benchmarks" / "fault_campaign"


@pytest.mark.hosts
def test_a_short_campaign_finds_no_violation():
    kinds = "kill-member,kill-agent,kill-node"
    options = "--faults=5", "--seed=0", "--workloads=sends,fetches,training", f"--kinds={kinds}"
    done = subprocess.run([sys.executable, CAMPAIGN, *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "5 faults survived, 0 violations" in done.stdout
