"""Runs every CUDA test and the CUDA benchmark, without Ray, and writes one report.

`make gpu-check [ARGS=REPORT]` runs this file. It exits with 1 if a step fails, or if torch
finds no GPU.
"""

import contextlib
import importlib.metadata
import os
import platform
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TESTS = ["tests/transport/backends/test_conformance.py", "tests/transport/devices/test_cuda.py"]
TESTS += ["tests/member/test_process_group.py"]
PYTHON = [sys.executable, "-u", "-X", "faulthandler"]
DESCRIBE = """
import torch
print("torch", torch.__version__, "for CUDA", torch.version.cuda, "and HIP", torch.version.hip)
if not torch.cuda.is_available():
    raise SystemExit(f"torch {torch.__version__} finds no GPU")
print("NCCL", torch.cuda.nccl.version())
for index in range(torch.cuda.device_count()):
    print(torch.cuda.get_device_properties(index))
"""
STEPS = {
    "GPUs": [*PYTHON, "-c", DESCRIBE],
    "Tests": [*PYTHON, "-m", "pytest", "-v", "--tb=short", "-m", "cuda", *TESTS],
    "Benchmark": [*PYTHON, "-m", "benchmarks", "cuda_transports"],
}
STEP_SECONDS = 1800


def run(command):
    """Its outcome and output. Its children end with it, as a hung one would keep its GPU."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env={"NCCL_DEBUG": "WARN", **os.environ, "PYTHONPATH": path},
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            outcome = "failed" if process.wait(STEP_SECONDS) else "passed"
        except subprocess.TimeoutExpired:
            outcome = f"failed: still running after {STEP_SECONDS} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        return outcome, output.read()


def versions():
    wanted = ("raymesh", "numpy", "nixl", "nvidia-nccl", "pytest")
    found = {(each.name or "", each.version) for each in importlib.metadata.distributions()}
    return sorted(f"{name} {version}" for name, version in found if name.startswith(wanted))


def main(report="gpu-report.txt"):
    outcomes = []
    with open(report, "w") as file:
        print(
            platform.platform(),
            f"Python {platform.python_version()}",
            *versions(),
            sep="\n",
            file=file,
        )
        for name, command in STEPS.items():
            print(f"{name}: ", end="", flush=True)
            outcome, output = run(command)
            outcomes.append(outcome)
            print(outcome, *output.strip().splitlines()[-1:], sep="\n  ")
            print(f"\n== {name}: {outcome} ==\n{output}", file=file, flush=True)
            if outcomes[0] != "passed":
                break
    print(f"The report is in {report}.")
    sys.exit(set(outcomes) != {"passed"})


if __name__ == "__main__":
    main(*sys.argv[1:])
