"""Results and errors of `train` that release 0.1.0 pickled still load."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from lightgbm_helpers import STORED

from raymesh import ConfigError, MemberError
from raymesh.lightgbm import TrainResult
from raymesh.lightgbm._engine.c_api import NativeError

FOLDER = STORED / "lightgbm-result-0.1"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
FIELDS = ("best_iteration", "classes", "evals", "num_rows", "restarts")


def load(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def rows_of(name):
    rows = EXPECTED[name]["rows"]
    return pd.DataFrame(rows) if isinstance(rows, dict) else np.array(rows)


def assert_as_stored(name, fields, predictions):
    assert fields == {field: EXPECTED[name][field] for field in FIELDS}
    np.testing.assert_allclose(predictions, EXPECTED[name]["predictions"], rtol=1e-12)


@pytest.mark.parametrize("name", ["regressor", "multiclass"])
def test_a_result_has_its_fields_and_predictions(name):
    old = load(name)

    for result in (old, pickle.loads(pickle.dumps(old))):
        assert type(result) is TrainResult
        fields = {field: getattr(result, field) for field in FIELDS}
        assert_as_stored(name, fields, result.predict(rows_of(name)))


def test_the_errors_keep_their_types_and_causes():
    error = load("member-error")
    assert (type(error), type(error.cause), error.rank) == (MemberError, NativeError, 0)
    assert str(error.cause) == "Model file doesn't specify the label index"
    assert str(error.cause) in error.remote_traceback

    error = load("config-error")
    assert type(error) is ConfigError
    assert str(error).startswith("column 'x' of data[0] holds values of type Timestamp")


PROGRAM = """
import json, pathlib, pickle, sys

sys.modules["sklearn"] = None  # LightGBM would spend a second on importing it
load = lambda name: pickle.loads(pathlib.Path(f"{name}.pickle").read_bytes())
found = {"cause": type(load("member-error").cause).__name__}
for name, rows in pickle.load(sys.stdin.buffer).items():
    result = load(name)
    fields = {field: getattr(result, field) for field in sys.argv[1:]}
    found[name] = fields, result.predict(rows).tolist()
print(json.dumps(found))
"""


def test_they_load_in_a_process_that_has_not_imported_raymesh():
    rows = pickle.dumps({name: rows_of(name) for name in EXPECTED})

    printed = subprocess.check_output(
        [sys.executable, "-c", PROGRAM, *FIELDS], input=rows, cwd=FOLDER
    )

    found = json.loads(printed)
    assert found["cause"] == "NativeError"
    for name in EXPECTED:
        assert_as_stored(name, *found[name])
