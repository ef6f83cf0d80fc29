"""The parts of the benchmark that need no Ray."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from samples import STORED

from raymesh import BenchResult, ConfigError
from raymesh._bench.limits import PlainSocket
from raymesh._bench.payloads import parse_payload
from raymesh._bench.timing import take_turns

SAMPLE = STORED / "bench-v1.json"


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
