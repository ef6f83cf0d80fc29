"""Every example and the README's program, run as a user would run them."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.cluster

ROOT = Path(__file__).parent.parent
TEST_SOURCES = "".join(path.read_text() for path in ROOT.glob("tests/**/*.py"))
# An example that a test names is that test's to run.
UNCLAIMED = sorted(
    path.name for path in ROOT.glob("examples/*.py") if path.name not in TEST_SOURCES
)


def output_of(script, folder, *options):
    done = subprocess.run(
        [sys.executable, script, *options], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("name", UNCLAIMED)
def test_an_example_runs_and_shows_a_result(name, tmp_path):
    assert output_of(ROOT / "examples" / name, tmp_path).strip()


def test_the_readmes_program_makes_two_checksums_agree(tmp_path):
    program = re.search(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.M | re.S)
    assert program, "the README has no Python block"
    assert "raymesh.start" in program[1]
    example = ROOT / "examples/first_mesh.py"
    docstring, code = example.read_text().split("\n\n", 1)
    assert code == program[1] and docstring.endswith('"""')
    shown = dict(re.findall(r"^(before|after): +(.*)", output_of(example, tmp_path), re.M))
    before, after = json.loads(shown["before"]), json.loads(shown["after"])
    assert before[0] != before[1]
    assert after == [before[0], before[0]]


def test_rollouts_improve_with_the_published_weights(tmp_path):
    output = output_of(ROOT / "examples/weight_sync.py", tmp_path)
    last_scores = re.findall(r"rollout \d, version 8: (\d+)%", output)
    assert len(last_scores) == 2, output
    assert min(map(int, last_scores)) > 80, output  # an untrained policy gets 3%


def test_grpo_goes_on_with_fresh_rollouts_after_a_member_is_killed(tmp_path, model_folder):
    """With distilgpt2's tokenizer and a far smaller model, which steps in a tenth of the time."""
    from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

    small = AutoModelForCausalLM.from_config(GPT2Config(n_layer=1, n_head=2, n_embd=16))
    for part in (small, AutoTokenizer.from_pretrained(model_folder)):
        part.save_pretrained(tmp_path / "model")
    options = f"--model={tmp_path / 'model'}", "--steps=3", "--kill-at=1"
    output = output_of(ROOT / "examples/grpo.py", tmp_path, *options)
    steps = re.findall(r"^step \d: reward (\S+), versions \((\d), (\d)\), (\d)", output, re.M)
    assert len(steps) == 3 and steps[0][1:] == ("1", "1", "1"), output
    assert all(0 < float(step[0]) <= 1 for step in steps) and min(steps[2][1:3]) >= "2", output


def test_tuning_prunes_some_trials_and_finds_a_good_model(tmp_path):
    output = output_of(ROOT / "examples/lightgbm_optuna.py", tmp_path)
    assert 0 < int(re.search(r"(\d+) of 12 trials were pruned", output)[1]) < 12, output
    assert min(map(float, re.search(r"AUC (\S+) held out, (\S+)", output).groups())) > 0.85, output


def test_elastic_training_ends_with_the_weights_of_an_undisturbed_run(tmp_path):
    output = output_of(ROOT / "examples/elastic_training.py", tmp_path)
    assert re.findall(r"ran on (\d) members", output)[-3:] == ["3", "2", "3"], output
    assert float(re.search(r"final loss: (\S+)", output)[1]) < 0.5, output  # it starts at 1.4
    assert float(re.search(r"undisturbed weights: (\S+)", output)[1]) < 1e-9, output
