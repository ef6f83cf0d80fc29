"""Naming a URI, and reporting Arrow's errors about it, without its keys, tokens and signatures."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import quote, unquote

from raymesh._redaction import without_secrets
from raymesh.errors import ConfigError

# A `Path` made from a URI has only one slash after the scheme. One letter is a Windows drive.
_LOST_SLASH = re.compile(r"^([A-Za-z][\w+.-]+:)[/\\](?!/)")
_PASSWORD = re.compile(r"://[^/:]*:(\S*)@")
_OPTION = re.compile(r"[?&](?!region=|scheme=|endpoint_override=)[\w.-]+=([^&]*)")
_SHORTEST_SECRET = 6


def is_uri(location: str | os.PathLike[str]) -> bool:
    return "://" in shown(location)


def shown(location: str | os.PathLike[str]) -> str:
    """The location as a message may quote it."""
    return without_secrets(_LOST_SLASH.sub(r"\1//", os.fspath(location)))


@contextmanager
def as_config_error(problem: str, *, location: str = "", hint: str = "") -> Iterator[None]:
    """Reports an error of a file system or of Arrow, which may quote the URI `location`.

    The new error doesn't refer to the old one, so no tool that prints causes can reach that.
    """
    import pyarrow as pa

    try:
        yield
    except ConfigError:
        raise
    except (OSError, ImportError, ValueError, pa.ArrowException) as error:
        reason = str(error)
        for secret in _secrets_in(location):
            reason = reason.replace(secret, "***")
        refusal = ConfigError(f"{problem}: {without_secrets(reason)}{hint}")
        try:
            raise refusal from None
        finally:
            refusal.__context__ = None


def _secrets_in(location: str) -> list[str]:
    """Each secret as Arrow may spell it outside a URI, with the longest first."""
    spellings = {
        each
        for secret in (*_PASSWORD.findall(location), *_OPTION.findall(location))
        if len(secret) >= _SHORTEST_SECRET
        for each in (secret, unquote(secret), quote(secret))
    }
    return sorted(spellings, key=len, reverse=True)
