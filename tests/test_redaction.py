"""No error quotes a credential from a URI, an address or a runtime_env."""

import traceback
from pathlib import Path

import click
import pytest
import ray
from waiting import WAIT

import raymesh
from raymesh._connection import connected
from raymesh._redaction import without_secrets, without_secrets_of
from raymesh._uris import shown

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


@pytest.mark.parametrize("spelling", ["wJal%2FrXUt+nF", SECRET, "wJal%252FrXUt%2BnF"])
def test_a_uris_secrets_are_hidden_on_their_own_too(spelling):
    uri = "s3://AKIAKEYID:wJal%2FrXUt+nF@bucket/run?region=us-east-1&token=0123456"
    text = f"AKIAKEYID, {spelling} and 0123456 are wrong for bucket in us-east-1"
    assert without_secrets_of(uri, text) == "***, *** and *** are wrong for bucket in us-east-1"


@pytest.mark.parametrize(
    ("location", "expected"),
    [
        (Path(f"s3://id:{SECRET}@bucket/run"), "s3://***@bucket/run"),
        ("s3://id:two words@bucket/run?token=1", "s3://***@bucket/run?***"),
        ("runs/me@host?a=0123456", "runs/me@host?a=0123456"),
    ],
)
def test_a_location_is_shown_without_its_credentials(location, expected):
    assert shown(location) == expected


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
