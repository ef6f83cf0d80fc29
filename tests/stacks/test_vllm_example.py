"""The GRPO example, run as a user would run it."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from policies import SMALL, saved
from vllm_on_cpu.settings import OPTIONS

EXAMPLE = Path(__file__).parents[2] / "examples/grpo_vllm.py"


@pytest.mark.cluster
def test_each_steps_samples_come_from_that_steps_weights(tmp_path, smol_folder):
    """With SmolLM2's tokenizer and a far smaller model."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(smol_folder)
    tokenizer.save_pretrained(tmp_path)
    config = transformers.LlamaConfig(**SMALL | {"vocab_size": len(tokenizer)})
    options = ["--model", saved(config, tmp_path), "--engine-options", json.dumps(OPTIONS)]
    command = [sys.executable, EXAMPLE, "--steps", "4", *options]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    steps = re.findall(r"step (\d): version (\d), .* odds differ by (\S+)", done.stdout)
    assert [(step, version) for step, version, _ in steps] == [(n, n) for n in "1234"]
    assert max(float(gap) for _, _, gap in steps) < 1e-4
