"""GPT-2 behind `vllm serve`. Its checkpoints hold weights transposed, and its heads fused."""

import json
import os
import signal
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import transformers
from policies import FED, LONG, PROMPT, assert_is, saved, spawn_policy, step_and_publish
from waiting import until

import raymesh
from raymesh import ConfigError, RaymeshError, TransportError

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def post(url, body=None):
    content = json.dumps(body or {}).encode()
    request = urllib.request.Request(url, content, {"Content-Type": "application/json"})
    with DIRECT.open(request, timeout=LONG) as response:
        return json.load(response)


def ask(url):
    body = {"prompt": PROMPT, "max_tokens": 1, "temperature": 0, "logprobs": 10}
    answer = post(f"{url}/v1/completions", body | {"return_tokens_as_token_ids": True})
    (likeliest,) = answer["choices"][0]["logprobs"]["top_logprobs"]
    return {int(name.removeprefix("token_id:")): each for name, each in likeliest.items()}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def serving(folder, port):
    command = [Path(sys.executable).with_name("vllm"), "serve", folder, "--host", "127.0.0.1"]
    for name, value in (FED | {"port": port, "load_format": "dummy"}).items():
        text = json.dumps(value) if isinstance(value, dict) else str(value)
        command += [f"--{name.replace('_', '-')}", *([] if value is True else [text])]
    server = subprocess.Popen(
        command, env=os.environ | {"VLLM_SERVER_DEV_MODE": "1"}, process_group=0
    )

    def is_up():
        assert server.poll() is None
        try:
            return DIRECT.open(f"http://127.0.0.1:{port}/health").status == 200
        except OSError:
            return False

    try:
        until(is_up, LONG)
        yield
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def test_a_server_is_fed_halted_repaired_and_restarted(mesh, smol_folder, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smol_folder)
    tokenizer.save_pretrained(tmp_path)
    config = transformers.GPT2Config(
        vocab_size=len(tokenizer), n_layer=2, n_head=2, n_embd=64, bos_token_id=1, eos_token_id=2
    )
    folder = saved(config, tmp_path)
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    ticket = mesh.invite("server")
    with spawn_policy(mesh, folder, rate=0.1) as policy:
        with serving(folder, port):
            engine = raymesh.vllm.connect(f"{url}/v1/", ticket)
            earlier = None
            for _ in range(3):
                version, expected = step_and_publish(policy, "gpt2")
                assert engine.update("gpt2", min_version=version).result(LONG) == version
                assert_is(ask(url), expected, earlier)
                earlier = expected

            _, expected = step_and_publish(policy, "gpt2")
            post(f"{url}/collective_rpc", {"method": "probe_fail_next_write", "args": ["0"]})
            with pytest.raises(RaymeshError, match="serves nothing"):
                engine.update("gpt2").result(LONG)
            with pytest.raises(urllib.error.HTTPError, match="503"):
                ask(url)
            engine.update("gpt2").result(LONG)
            assert_is(ask(url), expected, earlier)

            earlier = expected
            version, expected = step_and_publish(policy, "gpt2")
            post(f"{url}/pause?mode=keep&clear_cache=false")
            engine.update("gpt2").result(LONG)
            assert json.load(DIRECT.open(f"{url}/is_paused"))["is_paused"]
            post(f"{url}/resume")
            assert_is(ask(url), expected, earlier)
            with pytest.raises(ConfigError, match="VLLM_SERVER_DEV_MODE"):
                raymesh.vllm.connect(f"{url}/elsewhere", ticket)

        with pytest.raises(TransportError, match="can't be reached"):
            engine.update("gpt2").result(LONG)
        with serving(folder, port):
            assert engine.update("gpt2").result(LONG) == version
            assert_is(ask(url), expected, earlier)

            post(f"{url}/collective_rpc", {"method": "probe_fail_next_write", "args": ["0"]})
            with pytest.raises(RaymeshError, match="serves nothing"):
                engine.update("gpt2").result(LONG)
            post(f"{url}/resume")  # Against the error's word. The engine ends, and doesn't answer.
            with pytest.raises(OSError):
                ask(url)
        engine.close()


@pytest.mark.parametrize("url", ["localhost:8000", "http://", "http://host:port", "ftp://host"])
def test_what_is_no_url_is_refused(mesh, url):
    with pytest.raises(ConfigError, match="looks like http://host:8000"):
        raymesh.vllm.connect(url, mesh.invite("server"))
