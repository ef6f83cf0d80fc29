"""The committed state: what it resumes, and what it refuses."""

import json
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from lightgbm_helpers import STORED, ScriptedContext, labelled, split

from raymesh import ConfigError
from raymesh.lightgbm._training import loop
from raymesh.lightgbm._training.boosting import Boosting

FRAME = labelled("binary", 400)
PARAMS = {"objective": "binary", "learning_rate": 0.2}


def sample_training():
    """What the stored state was trained on for three rounds. No random numbers: they change."""
    number = np.arange(300)
    frame = pd.DataFrame({"x": number * 37 % 101 / 8, "word": [f"w{n % 7}" for n in number]})
    frame["y"] = np.where((frame["x"] > 6) ^ (number % 7 < 2), "yes", "no")
    params = {"objective": "binary", "num_leaves": 4, "min_data_per_group": 10}
    return params, frame, {"valid_sets": {"held": frame.head(50)}}


def test_a_stored_state_of_version_1_resumes(warm):
    params, frame, options = sample_training()
    expected = warm.train(params, frame, 2, num_boost_round=6, **options)
    warm.stored = json.loads((STORED / "lightgbm-state-1.json").read_text())
    rounds = []

    result = warm.train(
        params,
        frame,
        2,
        resume=True,
        num_boost_round=6,
        on_round=lambda done, _: rounds.append(done),
        **options,
    )

    assert rounds == [4, 5, 6]
    np.testing.assert_allclose(result.predict(frame), expected.predict(frame), atol=1e-6)
    assert len(result.evals["held"]["binary_logloss"]) == 6


@pytest.mark.parametrize("rounds", [5, 15, 20])
def test_the_model_has_exactly_the_rounds_asked_for(solo, rounds):
    expected = solo.train(PARAMS, FRAME, 1, num_boost_round=rounds)
    solo.train(PARAMS, FRAME, 1)
    respelled = {"application": "binary", "eta": "0.2", "n_jobs": 1, "n_estimators": rounds}

    result = solo.train(respelled, split(FRAME.iloc[::-1], 9), 1, resume=True)

    assert solo.stored["rounds"] >= 15
    assert result.booster.current_iteration() == rounds
    np.testing.assert_array_equal(result.predict(FRAME), expected.predict(FRAME))


@pytest.mark.parametrize(
    ("params", "data", "options", "message"),
    [
        ({"eta": 0.3}, FRAME, {}, "different parameters: learning_rate was 0.2 and is now 0.3"),
        ({"eta": 0.2, "num_leaves": 5}, FRAME, {}, "num_leaves was unset and is now 5"),
        (PARAMS, FRAME.head(399), {}, "different data: data was 400 rows .* now 399 rows"),
        (PARAMS, FRAME.assign(y=np.roll(FRAME["y"], 1)), {}, "different data: data was"),
        (PARAMS, FRAME.replace("city 9", "city 99"), {}, "different data: the set of columns"),
        (PARAMS, FRAME, {"valid_sets": {"v": FRAME}}, r"valid_sets\['v'\] was unset"),
    ],
)
def test_another_trainings_state_is_refused(solo, params, data, options, message):
    solo.train(PARAMS, FRAME, 1)
    with pytest.raises(ConfigError, match=message):
        solo.train({"objective": "binary", **params}, data, 1, resume=True, **options)


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"step": 7}, "isn't from raymesh.lightgbm.train"),
        ({"format": "raymesh.lightgbm", "version": 2}, "has version 2, .* reads version 1"),
    ],
)
def test_a_foreign_state_is_refused(solo, stored, message):
    solo.stored = stored
    with pytest.raises(ConfigError, match=message):
        solo.train(PARAMS, FRAME, 1, resume=True)


def test_slow_commits_take_about_a_fifth_of_the_time(solo, monkeypatch):
    """On a made-up clock, where a round takes a second and a commit two."""
    spent = Counter()

    def taking(seconds, owner, name):
        def slow(*arguments):
            spent[name] += seconds
            return original(*arguments)

        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, slow)

    taking(1, Boosting, "add_round")
    taking(2, ScriptedContext, "commit")
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=spent.total))
    solo.train(PARAMS, FRAME, 1, num_boost_round=100)
    assert 0.15 < spent["commit"] / spent.total() < 0.25
