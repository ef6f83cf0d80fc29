"""Keeps credentials out of errors and logs that quote a user's settings or a library's message."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote

_HIDDEN = "***"
# A password may hold slashes, as AWS's secret keys do.
_USER = re.compile(r"(?<=://)(?:[^\s/:]*:\S*|[^\s/]*)@")
_QUERY = re.compile(r"(://[^\s?]*\?)[^\s'\"]+")
_KEY_PAIR = re.compile(r"://([^/:]*):(.*)@", re.DOTALL)
_OPTION = re.compile(r"[?&](?!region=|scheme=|endpoint_override=)[\w.-]+=([^&]*)")
_SHORTEST_IN_A_URI = 6
_SHORTEST_SECRET = 8
"""A shorter value, such as "1", would match all over a message."""


def without_secrets(text: str, runtime_env: Mapping[str, Any] | None = None) -> str:
    """Hides each URI's user, password and query, and the values of `runtime_env`'s variables."""
    variables = runtime_env.get("env_vars") if isinstance(runtime_env, Mapping) else None
    values = map(str, variables.values() if isinstance(variables, Mapping) else ())
    for value in sorted(values, key=len, reverse=True):
        if len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, _HIDDEN)
    return _QUERY.sub(rf"\1{_HIDDEN}", _USER.sub(f"{_HIDDEN}@", text))


def without_secrets_of(uri: str, text: str) -> str:
    """Also hides the secrets of `uri` where a library quotes them on their own, in any spelling."""
    pair = _KEY_PAIR.search(uri)
    spellings = {
        spelling
        for secret in (*(pair.groups() if pair else ()), *_OPTION.findall(uri))
        if len(secret) >= _SHORTEST_IN_A_URI
        for spelling in (secret, unquote(secret), quote(secret))
    }
    for spelling in sorted(spellings, key=len, reverse=True):
        text = text.replace(spelling, _HIDDEN)
    return without_secrets(text)
