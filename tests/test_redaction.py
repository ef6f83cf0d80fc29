"""No error quotes a credential from a URI, an address or a runtime_env."""

import traceback
from pathlib import Path

import click
import pytest
import ray
from raymesh._driver.checkpoints import Checkpoints
from waiting import WAIT

import raymesh
from raymesh._connection import connected
from raymesh._log import Log
from raymesh._redaction import without_secrets

SECRET = "wJal/rXUt+nF"


def printed(caught):
    return "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"no s3://id:{SECRET}@bucket/a.zip here", "no s3://***@bucket/a.zip here"),
        ("git+https://token@host/repo", "git+https://***@host/repo"),
        (f"'https://host/a.zip?sig={SECRET}&b=1' failed", "'https://host/a.zip?***' failed"),
        ("git+https://host/repo@main, or me@host?", "git+https://host/repo@main, or me@host?"),
    ],
)
def test_a_uri_loses_its_credentials_and_keeps_its_place(text, expected):
    assert without_secrets(text) == expected


def test_the_values_of_variables_are_hidden_but_for_short_ones():
    runtime_env = {"env_vars": {"TOKEN": SECRET, "DEBUG": 1}}
    assert without_secrets(f"1: TOKEN={SECRET}", runtime_env) == "1: TOKEN=***"


@pytest.mark.parametrize("kind", [str, Path])
@pytest.mark.parametrize("scheme", ["s3", "git+ssh", "simplecache::s3"])
def test_a_uri_as_checkpoint_dir_is_refused_and_makes_no_folder(
    scheme, kind, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    uri = kind(f"{scheme}://id:{SECRET}@bucket/run")
    with pytest.raises(raymesh.ConfigError, match="a path on the driver, not a URI") as caught:
        Checkpoints(uri, Log())
    assert "rXUt" not in printed(caught) and not list(tmp_path.iterdir())


@pytest.mark.parametrize("address", [f"me:{SECRET}@127.0.0.1:1", f"ray://127.0.0.1:1?t={SECRET}"])
def test_an_address_with_a_credential_is_refused_and_not_quoted(address):
    with pytest.raises(raymesh.ConfigError) as started:
        raymesh.start(address)
    with pytest.raises(click.ClickException, match="HOST:PORT") as joined, connected(address):
        pass
    assert SECRET not in printed(started) + printed(joined)


def test_rays_complaint_about_a_runtime_env_loses_its_secrets(monkeypatch):
    monkeypatch.setattr(
        ray, "init", lambda _address, runtime_env: ray.runtime_env.RuntimeEnv(**runtime_env)
    )
    with pytest.raises(raymesh.ConfigError, match=r"didn't start.*\*@127.0.0.1/a.zip") as caught:
        raymesh.start(runtime_env={"working_dir": f"nope://id:{SECRET}@127.0.0.1/a.zip"})
    assert SECRET not in printed(caught)


def test_a_groups_refused_runtime_env_loses_its_secrets(mesh):
    runtime_env = {"py_modules": [f"nope://id:{SECRET}@127.0.0.1/a.zip"]}
    with pytest.raises(raymesh.ConfigError, match=r"\*@127.0.0.1/a.zip") as caught:
        mesh.spawn(dict, scale=1, runtime_env=runtime_env).result(WAIT)
    assert SECRET not in printed(caught)
