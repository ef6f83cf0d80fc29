"""A short run of the fault campaign. `python -m benchmarks fault_campaign` runs the whole."""

import importlib
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.hosts
def test_a_short_campaign_finds_no_violation(tmp_path):
    kinds = "kill-member,kill-agent,fill-shm,kill-coordinator"
    options = "--faults=4", "--seed=0", "--workloads=fetches", f"--kinds={kinds}"
    output = tmp_path / "campaign.json"
    command = [sys.executable, "-m", "benchmarks", "fault_campaign", *options, "--json", output]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    figures = json.loads(output.read_text())["benchmarks"][0]["figures"]
    assert {"name": "survived", "value": 4, "unit": "faults"} in figures
    assert {"name": "found", "value": 0, "unit": "violations"} in figures


@pytest.mark.parametrize(
    ("event", "complaint"),
    [
        ({"kind": "wrong", "message": "a bit"}, "wrong data: a bit"),
        ({"kind": "error", "type": "TransportError", "message": "x"}, "unexpected TransportError"),
        ({"kind": "restored", "step": 6, "asked": 2.0}, "lost commits: step 6 restored after 7"),
        ({"kind": "restored", "step": 4, "asked": 2.0}, "lost commits: step 4 restored after 5"),
    ],
)
def test_the_campaign_notices_a_broken_promise(event, complaint, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    campaign = importlib.import_module("benchmarks.fault_campaign")
    events = [{"kind": "committed", "step": 7, "on_disk": 5, "time": 1.0}, event]
    testbed = SimpleNamespace(
        since=lambda _, kind: [each for each in events if each["kind"] == kind]
    )
    with pytest.raises(campaign.Violation, match=complaint):
        campaign.check_events(testbed, 0, "MemberLostError", from_disk=event.get("step") == 4)
