"""Telling a URI from a path, taking one apart, and naming one without its credentials."""

import os
import re
from typing import NamedTuple

from raymesh._redaction import without_secrets_of
from raymesh.errors import ConfigError

# A `?` begins the query only before `option=`. Any other may be a glob's.
_URI = re.compile(r"(.*?://[^/?]*)(.*?)(\?[A-Za-z_][\w-]*=.*)?", re.DOTALL)
# A `Path` made from a URI has only one slash after the scheme. One letter is a Windows drive.
_LOST_SLASH = re.compile(r"^((?:\w+::)*[A-Za-z][\w+.-]+:)[/\\](?!/)")
# Arrow would take a secret key's start for a port, and its end for a path. Only HDFS has ports.
_SPLIT_SECRET = re.compile(r"(?!hdfs|viewfs)[^/]*://[^/@?]*:[^/@?]*[/?][^@]*@")


class UriParts(NamedTuple):
    origin: str
    """The URI up to its path. Like the query, it may hold credentials."""
    path: str
    query: str
    """It begins with its `?`, unless it is empty."""


def is_uri(location: str | os.PathLike[str]) -> bool:
    return "://" in _with_both_slashes(location)


def shown(location: str | os.PathLike[str]) -> str:
    """The location as a message may quote it."""
    text = _with_both_slashes(location)
    return without_secrets_of(text, text) if "://" in text else text


def split_uri(uri: str) -> UriParts:
    """Call this with what `is_uri` accepts."""
    parts = _URI.fullmatch(uri)
    if parts is None:
        raise ConfigError(f"{shown(uri)} lacks a slash; pass a URI as a str")
    if _SPLIT_SECRET.match(uri):
        raise ConfigError(f"percent-encode the credentials in {shown(uri)}, with %2F for /")
    return UriParts(*parts.groups(""))


def _with_both_slashes(location: str | os.PathLike[str]) -> str:
    return _LOST_SLASH.sub(r"\1//", os.fspath(location))
