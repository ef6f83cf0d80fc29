"""What `train` refuses at the call, before it needs a mesh, and what it warns of."""

import numpy as np
import pytest
from lightgbm_helpers import labelled

from raymesh import ConfigError
from raymesh.lightgbm import train
from raymesh.lightgbm._engine.params import read_params
from raymesh.lightgbm._training.param_warnings import warn_about_params

DATA = np.eye(3), np.arange(3)


@pytest.mark.parametrize(
    ("params", "options", "message"),
    [
        ({"linear_trees": "true"}, {}, "linear_tree forces"),
        ({"use_quantized_grad": True}, {}, "use_quantized_grad gives wrong models"),
        ({"tree": "Serial"}, {}, "each member would train on its own rows"),
        ({"tree_learner": "serial"}, {"scale": (1, 2)}, "or use scale=1"),
        ({"tree_learner": "feature"}, {}, "isn't supported; choose from data"),
        ({"cegb_penalty_feature_lazy": [1, 1, 1]}, {}, "one member's rows only"),
        ({"boost": "dart", "loss": "mae"}, {}, "dart would set the leaves"),
        ({"workers": "127.0.0.1:1", "port": 1}, {}, "remove machines, local_listen_port"),
        ({"weight": "name:w"}, {}, "weight_column is for LightGBM's command line"),
        ({"objective": "binery"}, {}, "objective='binery' isn't supported"),
        ({"objective": "lambdarank"}, {}, "ranking needs group="),
        ({"early_stopping": 3}, {}, "early stopping needs valid_sets"),
        ({"early_stopping": 3}, {"valid_sets": {"train": DATA}}, "isn't trained on"),
        ({"early_stopping": "soon"}, {}, "early_stopping_round isn't numeric"),
        ({"boosting": "rf"}, {"init_score": "s"}, "rf averages its trees"),
        ({"n_estimators": 0}, {}, "whole number from 1 up"),
        ([], {}, "params must be a dict"),
        ({}, {"num_boost_round": 1.5}, "whole number from 1 up"),
        ({}, {"weight": np.ones(3)}, "weight takes the names of columns"),
        ({}, {"features": "a"}, "features takes a list"),
        ({}, {"features": ["a", "y"], "label": "y"}, "'y' can't be a feature"),
        ({}, {"categorical_feature": "a"}, "takes a list or 'auto'"),
        ({}, {"valid_sets": [DATA]}, "valid_sets maps names to data"),
        ({}, {"on_round": 1}, "take functions"),
        ({}, {"init_model": "/no/such/model"}, "can't read init_model"),
        ({}, {"init_model": __file__}, "isn't a whole LightGBM model"),
    ],
)
def test_refused_at_the_call(params, options, message):
    with pytest.raises(ConfigError, match=message):
        train(None, params, DATA, **{"scale": 2, **options})


def test_aliases_become_main_names(caplog):
    given = {"application": "MAE", "n_estimators": 7, "eta": 1, "learning_rate": 0.5, "leafs": 3}

    params = read_params(given | {"tree_type": "serial", "max_depth": None}, 100, max_members=1)

    assert (params.objective, params.rounds, params["learning_rate"]) == ("regression_l1", 7, 0.5)
    assert not {"eta", "leafs", "max_depth"} & params.keys()
    assert "aliases of one parameter disagree" in caplog.text
    assert "no such parameters ignored=['leafs']" in caplog.text


def test_a_misspelt_metric_is_named_in_the_driver(warm, caplog):
    params, data = {"objective": "binary", "metric": "auc, acu, None"}, labelled("binary", 200)

    result = warm.train(params, data, script=[(2, 3)], valid_sets={"held": data})

    assert list(result.evals["held"]) == ["auc"]
    assert caplog.messages == ["raymesh: LightGBM has no such metric, and ignores 'acu'"]


@pytest.mark.parametrize(
    ("params", "members", "message"),
    [
        ({"mc_method": "advanced"}, 2, "'advanced' works on one member only, so 'basic' is used"),
        ({"mc_method": "intermediate", "colsample_bynode": 0.5}, 1, "doesn't go with feature_"),
        ({"mc_method": "advnced"}, 1, "'advnced' is unknown to LightGBM"),
        ({"min_child_samples": 0}, 2, "min_data_in_leaf=0 counts as 1"),
        ({"boosting": "goss", "objective": "l1"}, 1, "goss has no effect with regression_l1"),
        ({"boosting": "goss", "bagging_by_query": True}, 1, "bagging_by_query has no effect"),
        ({"objective": "poisson", "reg_sqrt": True}, 1, "reg_sqrt has no effect with poisson"),
    ],
)
def test_a_fallback_is_announced(caplog, params, members, message):
    warn_about_params(read_params(params, 1, members), members)
    assert message in caplog.text


@pytest.mark.parametrize(
    ("params", "members"),
    [
        ({"mc_method": "advanced", "min_data_in_leaf": 0, "histogram_pool_size": 9}, 1),
        ({"interaction_constraints": [[0]]}, 1),
        ({"interaction_constraints": [], "task": "train", "header": False, "metric_freq": 1}, 2),
    ],
)
def test_what_works_gets_no_warning(caplog, params, members):
    warn_about_params(read_params(params, 1, members), members)
    assert not caplog.records
