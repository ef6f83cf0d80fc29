"""Keeps credentials out of errors and logs that quote a user's settings or a library's message."""

import re
from collections.abc import Mapping
from typing import Any

_HIDDEN = "***"
# A password may hold slashes, as AWS's secret keys do.
_USER = re.compile(r"(?<=://)(?:[^\s/:]*:\S*|[^\s/]*)@")
_QUERY = re.compile(r"(://[^\s?]*\?)[^\s'\"]+")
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
