"""The file of `TrainResult.save`: JSON, with a version and a checksum of its `content`."""

import hashlib
import json
import os
import secrets
import shutil
from pathlib import Path
from typing import Any

from raymesh._uris import is_uri, shown
from raymesh.errors import ConfigError

_FORMAT = "raymesh.lightgbm.model"
_VERSION = 2
"""Version 1 had no `times` or `dialect` among its columns, and no `best_score`."""


def write_model(path: str | os.PathLike[str], content: dict[str, Any]) -> None:
    whole = {"format": _FORMAT, "version": _VERSION, "sha256": _checksum(content)}
    target = _as_path(path).resolve()
    partial = target.with_name(f".raymesh-{secrets.token_hex(8)}.partial")
    try:
        try:
            with open(partial, "x", encoding="ascii") as file:
                json.dump(whole | {"content": content}, file)
                file.flush()
                os.fsync(file.fileno())
            if target.is_file():
                shutil.copymode(target, partial)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise ConfigError(f"can't save the model as {path}: {error.strerror or error}") from error


def read_model(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        data = _as_path(path).read_bytes()
    except OSError as error:
        raise ConfigError(f"can't load {path}: {error.strerror or error}") from error
    if data.startswith(b"tree"):
        raise ConfigError(f"{path} is LightGBM's own model text: open it with lightgbm.Booster")
    try:
        whole = json.loads(data)
    except ValueError as error:
        raise ConfigError(f"{path} is damaged, or isn't from TrainResult.save: {error}") from None
    if not isinstance(whole, dict) or whole.get("format") != _FORMAT:
        raise ConfigError(f"{path} is damaged, or isn't from TrainResult.save")
    if isinstance(version := whole.get("version"), int) and version > _VERSION:
        raise ConfigError(
            f"{path} has version {version}, which is newer than this raymesh reads "
            f"({_VERSION}); upgrade raymesh"
        )
    if version not in (1, _VERSION) or whole.get("sha256") != _checksum(whole.get("content")):
        raise ConfigError(f"{path} is damaged: its content doesn't match its checksum")
    content: dict[str, Any] = whole["content"]
    return content


def _checksum(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def _as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"a model's file is named by a path, not by a {type(path).__name__}")
    if is_uri(path):
        raise ConfigError(f"a model's file is named by a local path, not {shown(path)}")
    return Path(path).expanduser()
