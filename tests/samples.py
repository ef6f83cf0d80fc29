"""The files in stored/, which released versions wrote."""

import json
import pickle
from pathlib import Path

STORED = Path(__file__).parent / "stored"
PICKLES = STORED / "pickles-0.1"


def unpickled(name):
    return pickle.loads((PICKLES / f"{name}.pickle").read_bytes())


def stored_json(name):
    return json.loads((STORED / f"{name}.json").read_text())


def assert_has_the_fields_of(name, output):
    sample = stored_json(name)
    assert output["version"] == sample["version"]
    assert not set(_fields(sample)) - set(_fields(output))


def _fields(value, path=""):
    """Every field's path, and its type where it isn't null."""
    yield path, None
    if value is not None:
        yield path, type(value).__name__
    if isinstance(value, list):
        for item in value:
            yield from _fields(item, f"{path}[]")
    # The keys of these are the cluster's, not the format's.
    elif isinstance(value, dict) and not path.endswith((".resources", ".labels", ".rejected")):
        for key, item in value.items():
            yield from _fields(item, f"{path}.{key}")
