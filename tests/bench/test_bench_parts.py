"""The parts of the benchmark that need no Ray, and the `raymesh` command around it."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import structlog
from click.testing import CliRunner

from raymesh import BenchResult, ConfigError
from raymesh._bench.limits import PlainSocket
from raymesh._bench.payloads import parse_payload
from raymesh._bench.timing import take_turns
from raymesh._cli import main

SAMPLE = Path(__file__).parents[1] / "stored" / "bench-v1.json"


@pytest.fixture(autouse=True)
def unconfigured_logging():
    yield
    structlog.reset_defaults()


@pytest.mark.parametrize(
    ("size", "tensors", "nbytes"),
    [
        (4096, 1, 4096),
        ("64MiB", 1, 2**26),
        ("2 mb", 1, 2_000_000),
        ("1000x4KiB", 1000, 4_096_000),
        ("gpt2", 148, 4 * 124_439_808),
    ],
)
def test_sizes(size, tensors, nbytes):
    payload = parse_payload(size)
    assert (len(payload.shapes), payload.nbytes) == (tensors, nbytes)


def test_paths_take_turns_until_each_has_had_its_time():
    order = []

    def path(name, seconds):
        return lambda rounds: order.append(name) or [seconds] * rounds

    fast, slow = take_turns([path("fast", 0.001), path("slow", 1.0)], seconds=0.19)
    assert (len(fast), len(slow)) == (200, 5)
    assert order[3:7] == ["fast", "slow", "slow", "fast"]  # After the warm-up.


def test_the_plain_socket_carries_every_byte():
    sent = [np.random.default_rng(0).random(n) for n in [3] * 1500 + [2**20]]
    arrived = [np.zeros_like(array) for array in sent]
    sender, receiver = PlainSocket("127.0.0.1"), PlainSocket("127.0.0.1")
    sender.connect(receiver.address)
    receiver.accept()
    with ThreadPoolExecutor() as pool:
        pool.submit(receiver.receive_rounds, arrived, 2)
        assert len(sender.send_rounds(sent, 2)) == 2
    assert all(map(np.array_equal, sent, arrived))


def test_a_stored_run_of_version_1_opens():
    result = BenchResult.from_json(SAMPLE.read_text())
    assert {row.kind for row in result.rows} == {"limit", "raymesh", "ray"}
    assert json.loads(result.to_json()) == json.loads(SAMPLE.read_text())
    table = str(result)
    assert all(word in table for word in ("median", "p99", "GB/s", "of limit", "vs Ray"))
    assert all(row.reason.split()[0] in table for row in result.rows)


@pytest.mark.parametrize(
    ("text", "cause"),
    [('{"version": 2}', "version 2"), ("[]", "isn't the JSON"), ("{", "isn't the JSON")],
)
def test_other_json_is_refused(text, cause):
    with pytest.raises(ConfigError, match=cause):
        BenchResult.from_json(text)


def test_the_plot_has_a_line_for_each_path(tmp_path):
    result = BenchResult.from_json(SAMPLE.read_text())
    result.plot(tmp_path / "bench.svg")
    picture = (tmp_path / "bench.svg").read_text()
    assert all(f"{row.path} -->" in picture for row in result.rows)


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
