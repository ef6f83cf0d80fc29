"""LightGBM's callbacks act as they do in one process, also through a loss."""

import copy
import os
import signal

import lightgbm
import numpy as np
import optuna
import pytest
from lightgbm_helpers import labelled, stock_dataset, stock_train, with_categories

from raymesh import ConfigError
from raymesh.lightgbm import StopTraining, prepare, train

FRAME, HELD = labelled("binary", 1500), labelled("binary", 300, 1)
PARAMS = {"objective": "binary", "learning_rate": 0.5, "num_leaves": 15}
OPTIONS = {"valid_sets": {"valid_0": HELD}, "num_boost_round": 30}


class SlowDown:
    """Halves the learning rate after a round that has made the loss worse."""

    def __init__(self):
        self.losses, self.rounds = [np.inf], []

    def __call__(self, env):
        self.rounds.append((env.iteration, env.model.current_iteration(), env.model.num_trees()))
        self.losses.append(env.evaluation_result_list[-1][2])
        if self.losses[-1] > self.losses[-2]:
            env.model.reset_parameter({"learning_rate": env.model.params["learning_rate"] / 2})


def callbacks(evals):
    return [
        lightgbm.early_stopping(6),
        lightgbm.log_evaluation(2),
        lightgbm.record_evaluation(evals),
        lightgbm.reset_parameter(num_leaves=lambda done: 15 - done // 3),
        SlowDown(),
    ]


def test_they_give_what_they_give_in_one_process(solo, capsys):
    ours, theirs = callbacks(our_evals := {}), callbacks(their_evals := {})
    stock = stock_train(PARAMS, FRAME, 30, valid_sets=[stock_dataset(HELD)], callbacks=theirs)
    printed = capsys.readouterr().out

    result = solo.train(PARAMS, FRAME, 1, callbacks=ours, **OPTIONS)

    assert 0 < result.best_iteration == stock.best_iteration == result.booster.num_trees() < 20
    assert ours[-1].rounds == theirs[-1].rounds and our_evals == result.evals
    np.testing.assert_allclose(ours[-1].losses, theirs[-1].losses, rtol=1e-4)
    assert result.booster.best_score["valid_0"] == pytest.approx(stock.best_score["valid_0"], 1e-4)
    assert our_evals.keys() == their_evals.keys()
    assert capsys.readouterr().out.count("\n") == printed.count("\n") > 3


def test_each_round_is_seen_once_although_rank_0_is_killed(mesh, warm):
    def kill(env):
        if env.iteration == 7:
            os.kill(mesh.status().result().groups[-1].members[0].pid, signal.SIGKILL)

    undisturbed, disturbed = callbacks({}), callbacks(evals := {})
    expected = warm.train(PARAMS, FRAME, 2, callbacks=undisturbed, **OPTIONS)

    options = {"label": "y", "scale": 2, "callbacks": [*disturbed, kill], **OPTIONS}
    result = train(mesh, PARAMS, FRAME, **options).result(60)

    assert result.restarts == 1 and evals == result.evals == expected.evals
    assert disturbed[-1].rounds == undisturbed[-1].rounds
    np.testing.assert_array_equal(result.predict(HELD), expected.predict(HELD))


def test_they_see_the_stored_rounds_of_a_checkpoint_again(solo):
    expected = solo.train(PARAMS, FRAME, 1, callbacks=callbacks({}), **OPTIONS)
    solo.train(PARAMS, FRAME, 1, callbacks=callbacks({}), **OPTIONS | {"num_boost_round": 9})

    resumed = solo.train(PARAMS, FRAME, 1, callbacks=callbacks(evals := {}), resume=True, **OPTIONS)

    assert evals == expected.evals and resumed.best_iteration == expected.best_iteration
    np.testing.assert_array_equal(resumed.predict(HELD), expected.predict(HELD))


def test_the_model_so_far_predicts_and_counts_from_init_model(solo):
    first, copies = solo.train(PARAMS, FRAME, 1, num_boost_round=2), {}

    def keep(env):
        copies[env.iteration] = copy.deepcopy(env.model)
        env.model.last_seen = env.iteration

    result = solo.train(PARAMS, FRAME, 1, num_boost_round=3, init_model=first, callbacks=[keep])

    assert list(copies) == [2, 3, 4] and result.booster.last_seen == 4
    expected = result.predict(HELD, num_iteration=4)
    np.testing.assert_array_equal(copies[3].predict(with_categories(HELD)), expected)


@pytest.mark.parametrize("boosting", ["gbdt", "dart"])
def test_a_stop_counts_after_a_resize(warm, boosting):
    def stop(env):
        if env.iteration == 5:
            raise StopTraining

    params = PARAMS | {"boosting": boosting, "drop_rate": 0.5, "skip_drop": 0}
    result = warm.train(params, FRAME, 2, script=[(3, 3), (2, 1)], callbacks=[stop])
    expected = warm.train(params, FRAME, 2, num_boost_round=6)
    np.testing.assert_array_equal(result.predict(HELD), expected.predict(HELD))


def test_pruning_leaves_the_members_usable(warm):
    def prune(env):
        if env.iteration == 2:
            raise optuna.TrialPruned

    with warm.standing_in():
        prepared = prepare(warm, FRAME, scale=2, label="y").result()
        with pytest.raises(optuna.TrialPruned):
            prepared.train(PARAMS, num_boost_round=10**6, callbacks=[prune]).result(60)
        assert prepared.train(PARAMS, num_boost_round=3).result(60).booster.num_trees() == 3


def go_back(env):
    env.model.rollback_one_iter()


def look(env):
    env.model.num_trees()


@pytest.mark.parametrize(
    ("params", "given", "message"),
    [
        ({}, [go_back], "the callback go_back can't use env.model.rollback_one_iter"),
        ({"boosting": "dart"}, [look], "look can't use env.model.num_trees: dart"),
        ({}, [lightgbm.reset_parameter(max_bin=lambda _: 9)], "ResetParameter.*max_bin can't"),
        ({}, [lightgbm.reset_parameter(subsample=lambda _: 0)], "bagging_fraction must be above"),
        ({}, [lightgbm.reset_parameter(num_leaves=lambda _: 1)], "refuses the parameters"),
        ({}, lightgbm.log_evaluation(), "takes a list"),
    ],
)
def test_what_cannot_work_is_refused_by_name(solo, params, given, message):
    with pytest.raises(ConfigError, match=message):
        solo.train(params, FRAME, 1, callbacks=given)
