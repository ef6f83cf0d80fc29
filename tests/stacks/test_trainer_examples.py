"""The trainers' examples, run as a user would run them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import transformers


@pytest.mark.cluster
@pytest.mark.parametrize("name", ["elastic_transformers.py", "elastic_lightning.py"])
def test_training_ends_after_the_kill(name, tmp_path, model_folder):
    """With distilgpt2's tokenizer and a far smaller model."""
    config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=128)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(model_folder).save_pretrained(tmp_path)
    command = [sys.executable, Path(__file__).parents[2] / "examples" / name, tmp_path]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("killing rank 0") == 1
    assert "restarting from the last commit" in done.stderr
    assert re.search(r"step 12: loss \d+\.\d\d", done.stdout)
