"""The JSON files of forced bins and forced splits, which only one node needs to have."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from operator import itemgetter
from pathlib import Path
from typing import Any

from raymesh._uris import is_uri, shown
from raymesh.errors import ConfigError
from raymesh.lightgbm._engine.params import TrainParams

BINS, SPLITS = "forcedbins_filename", "forcedsplits_filename"
_SHAPES = {
    BINS: "a list of objects with a feature's position and its bin_upper_bound",
    SPLITS: "an object with a feature's position and a threshold, and perhaps left and right",
}


def read_files(params: TrainParams, known: Mapping[str, Any]) -> dict[str, Any]:
    """`known`, and the contents of the other files if this node has them."""
    contents = dict(known)
    for name in _SHAPES.keys() - known.keys():
        given = str(params.get(name, ""))
        if is_uri(given):
            raise ConfigError(f"{name} takes a local path, not {shown(given)}")
        if (path := Path(given)).is_file():
            try:
                contents[name] = json.loads(path.read_bytes())
            except (OSError, ValueError) as error:
                raise ConfigError(f"can't read {name} {path} as JSON: {error}") from None
    return contents


def check_files(params: TrainParams, contents: Mapping[str, Any], width: int) -> None:
    """LightGBM would skip a missing file, and crash on a feature that isn't there."""
    for name, shape in _SHAPES.items():
        if not params.get(name):
            continue
        if name not in contents:
            raise ConfigError(f"{name} {params[name]} isn't on the driver's node or on rank 0's")
        try:
            features = (_binned_features if name == BINS else split_features)(contents[name])
        except (AttributeError, KeyError, TypeError):
            raise ConfigError(f"{name} {params[name]} must hold {shape}") from None
        if unknown := [feature for feature in features if feature not in range(width)]:
            raise ConfigError(
                f"{name} {params[name]} names the feature {unknown[0]!r}, but takes positions "
                f"from 0 to {width - 1}"
            )


def _binned_features(entries: Any) -> list[Any]:
    return [feature for feature, _ in map(itemgetter("feature", "bin_upper_bound"), entries)]


def split_features(node: Any) -> list[Any]:
    """Of a forced split and those under it. An empty object ends a branch."""
    if not node:
        return []
    return [node["feature"], *split_features(node.get("left")), *split_features(node.get("right"))]


@contextmanager
def as_file(content: Any) -> Iterator[str]:
    """A name for LightGBM to read, which unlike the user's or a temporary one has no spaces."""
    if not content:
        yield ""
        return
    with tempfile.TemporaryFile("w+") as file:
        json.dump(content, file)
        file.seek(0)
        yield f"/dev/fd/{file.fileno()}"
