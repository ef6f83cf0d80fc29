"""Tests with real engines and trainers, in the environment that `make test-stacks` builds."""

import os
import subprocess
import sys

import pytest
from vllm_on_cpu.settings import ENVIRONMENT

os.environ.update(ENVIRONMENT)
os.environ.update(
    MLFLOW_ALLOW_FILE_STORE="true",
    MLFLOW_DISABLE_TELEMETRY="true",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
)


@pytest.fixture(scope="session")
def smol_folder():
    """It is fetched in a process of its own, since this one may not look up host names."""
    program = (
        "from huggingface_hub import snapshot_download as download;"
        "print(download('HuggingFaceTB/SmolLM2-135M-Instruct',"
        " allow_patterns=['*.json', 'model.safetensors']))"
    )
    offline = ("RES_OPTIONS", "HF_HUB_OFFLINE")
    env = {name: value for name, value in os.environ.items() if name not in offline}
    return subprocess.check_output([sys.executable, "-c", program], env=env, text=True).strip()
