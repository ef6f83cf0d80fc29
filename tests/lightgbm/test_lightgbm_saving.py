"""`save`, `load`, and predicting where the rows are."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import ray.data
from lightgbm_helpers import STORED, SoloMesh, labelled, split

from raymesh import ConfigError
from raymesh.lightgbm import load

FRAME = labelled("multiclass", 300).assign(y=lambda frame: frame["y"].map("äbc".__getitem__))
SAMPLE = STORED / "lightgbm-model-1.json"


@pytest.fixture(scope="module")
def result():
    params = {"objective": "multiclass", "num_leaves": 3, "early_stopping_round": 1}
    return SoloMesh().train(params, FRAME, 1, num_boost_round=3, valid_sets={"held": FRAME[:50]})


def test_a_saved_result_comes_back_whole(result, tmp_path):
    result.save(path := tmp_path / "model")
    loaded = load(path)
    np.testing.assert_array_equal(loaded.predict(FRAME), result.predict(FRAME))
    assert (loaded.classes, loaded.evals) == (["b", "c", "ä"], result.evals)
    assert repr(loaded) == repr(result) and loaded.booster.best_iteration == 3


def test_the_stored_sample_of_version_1_still_predicts_the_same():
    loaded = load(SAMPLE)
    row = {"a": [1.5], "b": [0.5], "c": [2], "d": [0], "e": [0], "city": ["city 2"], "rare": [1]}
    np.testing.assert_allclose(
        loaded.predict(row), [[0.22138637, 0.56603747, 0.21257616]], rtol=1e-6
    )
    assert (loaded.classes, loaded.num_rows, loaded.best_iteration) == (["b", "c", "ä"], 300, 3)
    assert len(loaded.evals["held"]["multi_logloss"]) == 3


def test_a_damaged_newer_or_foreign_file_is_named(result, tmp_path):
    text, path = SAMPLE.read_text(), tmp_path / "model"
    for content, message in [
        (text[:-100], "damaged"),
        (text.replace("num_leaves=3", "num_leaves=2", 1), "doesn't match its checksum"),
        (json.dumps(json.loads(text) | {"version": 3}), "upgrade raymesh"),
        (result.booster.model_to_string(), r"lightgbm\.Booster"),
        ("[]", "isn't from TrainResult"),
    ]:
        path.write_text(content)
        with pytest.raises(ConfigError, match=message):
            load(path)
    path.write_text(json.dumps(json.loads(text), indent=1), "utf-8-sig", newline="\r\n")
    assert load(path).num_rows == 300


def test_a_failed_save_leaves_the_old_file(result, tmp_path, monkeypatch):
    def fail(_descriptor):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "model").write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(ConfigError, match="No space left"):
        result.save(path)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_a_ray_dataset_gives_one_and_is_not_read_here(mesh, result):
    parts = split(FRAME.assign(id=range(300), city=FRAME["city"].mask(FRAME.index < 9, "new")), 9)
    dataset = ray.data.from_pandas(parts)
    predicted = result.predict(dataset, keep=["id"])
    assert isinstance(predicted, ray.data.Dataset)
    assert predicted.context.execution_options.preserve_order
    assert not dataset.context.execution_options.preserve_order
    rows = predicted.take_all()
    assert list(rows[0]) == ["id", "prediction"]
    np.testing.assert_array_equal([row["prediction"] for row in rows], result.predict(parts))
    with pytest.raises(ConfigError, match="keep is for a Ray Dataset"):
        result.predict(FRAME, keep=["a"])


# Takes away what macOS or Windows lacks, once the libraries that have builds for them are loaded.
WITHOUT_LINUX = """
import ctypes, os, pickle, signal, sys
import lightgbm, numpy, pandas, pyarrow.csv, pyarrow.parquet, sklearn.utils.class_weight, structlog

del signal.SIGRTMIN, signal.SIGRTMAX, os.register_at_fork, os.memfd_create, ctypes.CDLL.__init__
sys.modules.update(fcntl=None, resource=None, ray=None, torch=None)
sys.modules.update({"raymesh._libc": None, "raymesh.transport": None})
import raymesh.lightgbm

new_model, model, estimator, rows = sys.argv[1:]
raymesh.lightgbm.Classifier()
print(*raymesh.lightgbm.load(new_model).predict(numpy.zeros((2, 7))).shape)
print(raymesh.lightgbm.load(model).predict(rows).sum().round())
print(len(pickle.load(open(estimator, "rb")).predict(pandas.read_csv(rows))))
"""


def test_loading_and_predicting_need_neither_ray_nor_linux(result, tmp_path):
    result.save(tmp_path / "model")
    FRAME.to_csv(tmp_path / "rows.csv", index=False)
    files = (
        tmp_path / "model",
        SAMPLE,
        STORED / "pickles-0.2/estimator.pickle",
        tmp_path / "rows.csv",
    )
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_LINUX, *files], text=True)
    assert printed.split() == ["2", "3", "300.0", "300"]
