"""The environment that keeps a test node's Ray from contacting anything outside."""

import os
import secrets
import site
from collections.abc import Mapping
from pathlib import Path

_OFFLINE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",  # Ray also reports that reports are off.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Else it looks up the route to a public server.
    "RES_OPTIONS": "attempts:0",  # No DNS query is sent; torch makes one for each Gloo peer.
}

# Ray asks Google's metadata address for each of these that a TPU node lacks.
_SIMULATED_TPU = {
    "TPU_NAME": "simulated",
    "TPU_WORKER_ID": "0",
    "TPU_ACCELERATOR_TYPE": "v6e-4",
    "TPU_TOPOLOGY": "2x2",
}


def node_environment(directory: Path, env: Mapping[str, str], *, tpu: bool) -> dict[str, str]:
    environment = {**os.environ, **_OFFLINE, **_token(), "RAY_TMPDIR": str(directory), **env}
    environment.pop("RAY_ADDRESS", None)
    if tpu:
        environment |= {key: environment.get(key) or fake for key, fake in _SIMULATED_TPU.items()}
    return environment


def head_environment(directory: Path) -> dict[str, str]:
    """A head asks the clouds' metadata addresses who it is, unless its home holds this file."""
    (directory / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {"HOME": str(directory), "PYTHONUSERBASE": site.getuserbase()}


def _token() -> dict[str, str]:
    """Give the nodes the token that Ray uses in this process, where it is read only once."""
    if os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH"):
        return {}
    if (path := Path.home() / ".ray" / "auth_token").exists():
        return {"RAY_AUTH_TOKEN_PATH": str(path)}
    token = os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    return {"RAY_AUTH_TOKEN": token}
