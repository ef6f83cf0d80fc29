"""Each of LightGBM's parameters works on two members as in one process, warns, or is refused.

A trial is the parameters on trial, and those that they need beside them.
"""

import json

import lightgbm
import numpy as np
import pytest
from lightgbm_helpers import labelled, stock_dataset

from raymesh import ConfigError
from raymesh.lightgbm import train
from raymesh.lightgbm._engine.c_api import aliases
from raymesh.lightgbm._engine.params import read_params
from raymesh.lightgbm._training.param_warnings import warn_about_params

MONOTONE = {"monotone_constraints": [-1, 0, 1, 0, 0, 0, 0]}
DROP_ALL = {"uniform_drop": True, "boost_from_average": False}
DART = {"boosting": "dart", "drop_rate": 0.5, "learning_rate": 0.6}
BAGS = {"bagging_fraction": 0.7, "bagging_freq": 1}
GOSS = {"data_sample_strategy": "goss", "learning_rate": 0.4}
CATEGORIES = {"min_data_per_group": 20}
# Where hessians differ, only the root's rows are counted alike by both learners.
STUMPS = {"num_leaves": 2}
BINARY, RANKS = {"objective": "binary", **STUMPS}, {"objective": "lambdarank", **STUMPS}
CLASSES = {"objective": "multiclass", "num_class": 3, **STUMPS}
FILES = {
    "bins.json": [
        {"feature": 0, "bin_upper_bound": [0.3, 0.35, 0.4]},
        {"feature": 4, "bin_upper_bound": [-0.2, 0.1]},
    ],
    "splits.json": {"feature": 3, "threshold": 0.5, "left": {"feature": 0, "threshold": -1}},
}

SAME_MODEL = [
    ({"num_iterations": 5, "learning_rate": 0.3, "num_leaves": 5}, {}),
    ({"max_depth": 3, "lambda_l1": 50, "lambda_l2": 30, "max_delta_step": 8}, {}),
    ({"min_data_in_leaf": 70, "boost_from_average": False, "reg_sqrt": True}, {}),
    ({"min_sum_hessian_in_leaf": 50, "min_gain_to_split": 2000, "path_smooth": 20}, {}),
    ({"min_data_per_group": 20, "max_cat_threshold": 2, "cat_l2": 50, "cat_smooth": 30}, {}),
    ({"max_cat_to_onehot": 20, "feature_contri": [0.3, 1, 1, 1, 1, 1, 0.5]}, CATEGORIES),
    ({**MONOTONE, "monotone_penalty": 2.5}, {}),
    ({"cegb_tradeoff": 0.5, "cegb_penalty_split": 10}, {}),
    ({"max_bin": 15, "use_missing": False}, {}),
    ({"max_bin_by_feature": [4, 9, 5, 30, 3, 20, 2], "zero_as_missing": True}, {}),
    ({"min_data_in_bin": 40, "categorical_feature": [5, 6]}, {}),
    ({"forcedbins_filename": "bins.json"}, {"max_bin": 6}),
    ({"boosting": "dart", "drop_rate": 1, "skip_drop": 0, "xgboost_dart_mode": True}, DROP_ALL),
    ({"objective": "huber", "alpha": 5}, {}),
    ({"fair_c": 8}, {"objective": "fair", **STUMPS}),
    ({"poisson_max_delta_step": 0.3}, {"objective": "poisson", **STUMPS}),
    ({"tweedie_variance_power": 1.2}, {"objective": "tweedie", **STUMPS}),
    ({"sigmoid": 0.6, "scale_pos_weight": 2}, BINARY),
    ({"is_unbalance": True}, BINARY),
    ({"num_class": 4}, CLASSES),
    (
        {"lambdarank_norm": False, "lambdarank_truncation_level": 5, "label_gain": [0, 1, 5, 6]},
        RANKS,
    ),
]
SAME_MODEL_ON_ONE_MEMBER = [
    ({"interaction_constraints": [[0, 1], [1, 2, 5], [0, 6]]}, {}),
    ({"interaction_constraints": [[0, 1], [2, 5, 6]]}, RANKS | {"num_leaves": 4}),
    ({"forcedsplits_filename": "splits.json"}, {}),
    ({"cegb_penalty_feature_coupled": [0, 3000, 2000, 9000, 9000, 30_000, 0]}, {}),
]
SAME_METRICS = [
    ({"metric": "ndcg", "eval_at": [2, 7]}, RANKS),
    (
        {"multi_error_top_k": 2, "auc_mu_weights": [0, 1, 9, 2, 0, 1, 5, 1, 0]},
        CLASSES | {"metric": ["multi_error", "auc_mu"]},
    ),
    (
        {"early_stopping_round": 1, "early_stopping_min_delta": 0.1, "first_metric_only": True},
        BINARY | {"metric": ["binary_logloss", "auc"], "learning_rate": 0.6},
    ),
]
# The random numbers aren't one process's.
SIMILAR_MODEL = [
    ({"bagging_fraction": 0.7, "bagging_freq": 2, "bagging_seed": 9}, {}),
    ({"pos_bagging_fraction": 0.6, "neg_bagging_fraction": 0.7}, BINARY | {"bagging_freq": 1}),
    ({"bagging_by_query": True}, RANKS | BAGS),
    ({"data_sample_strategy": "goss", "top_rate": 0.4, "other_rate": 0.3}, GOSS),
    ({"feature_fraction": 0.85, "feature_fraction_bynode": 0.8, "feature_fraction_seed": 9}, {}),
    ({"extra_trees": True, "extra_seed": 9}, {}),
    ({"bin_construct_sample_cnt": 400, "data_random_seed": 9}, {}),
    ({"seed": 9}, BAGS),
    ({"max_drop": 2, "uniform_drop": True, "drop_seed": 9}, BINARY | DART),
    ({"objective_seed": 9}, {"objective": "rank_xendcg"}),
    ({"tree_learner": "voting", "top_k": 1}, {}),
]
# For speed, for `refit`, or for something that is refused or that train has no argument for.
NO_CHANGE = [
    {"num_threads": 2, "deterministic": True, "force_col_wise": True, "time_out": 5},
    {"force_row_wise": True, "is_enable_sparse": False, "feature_pre_filter": False},
    {"verbosity": 0, "refit_decay_rate": 0.5, "lambdarank_position_bias_regularization": 1},
    {"linear_lambda": 1, "num_grad_quant_bins": 8, "quant_train_renew_leaf": True},
    {"stochastic_rounding": False, "gpu_platform_id": 1, "gpu_device_id": 1, "gpu_use_dp": True},
    {"gpu_device_id_list": "0,1", "num_gpu": 2},
]
WARNS = {
    "monotone_constraints_method": "advanced",
    "histogram_pool_size": 10,
    "enable_bundle": True,
    "device_type": "gpu",
    "task": "predict",
    **dict.fromkeys(["config", "data", "valid", "output_model", "output_result"], "file"),
    **dict.fromkeys(["parser_config_file", "convert_model", "convert_model_language"], "file"),
    **dict.fromkeys(["snapshot_freq", "metric_freq", "saved_feature_importance_type"], 2),
    **dict.fromkeys(["start_iteration_predict", "num_iteration_predict"], 2),
    **dict.fromkeys(["pred_early_stop_freq", "pred_early_stop_margin"], 2),
    **dict.fromkeys(["save_binary", "is_provide_training_metric", "header", "two_round"], True),
    **dict.fromkeys(["pre_partition", "precise_float_parser", "pred_early_stop"], True),
    **dict.fromkeys(["predict_raw_score", "predict_leaf_index", "predict_contrib"], True),
    "predict_disable_shape_check": True,
}
REFUSED = {
    **dict.fromkeys(["linear_tree", "use_quantized_grad"], True),
    **dict.fromkeys(["machines", "machine_list_filename", "input_model"], "name"),
    **dict.fromkeys(["label_column", "weight_column", "group_column", "ignore_column"], 1),
    **dict.fromkeys(["num_machines", "local_listen_port", "cegb_penalty_feature_lazy"], 2),
}


def trials(cases):
    return pytest.mark.parametrize(
        ("tried", "beside"), cases, ids=[" ".join(tried) for tried, _ in cases]
    )


class Both:
    """One set of rows, for stock LightGBM and for two members."""

    def __init__(self, warm, params, folder):
        self.warm, self.folder = warm, folder
        for name, content in FILES.items():
            (folder / name).write_text(json.dumps(content))
        objective = params.get("objective", "l2")
        self.rows, self.held = (self._rows(objective, seed) for seed in (0, 1))

    @staticmethod
    def _rows(objective, seed):
        """Distinct initial scores leave a ranking no ties for the rows' order to break."""
        frame = labelled(objective, seed=seed).replace(np.inf, 9.0)
        frame["rare"] += np.arange(len(frame)) % 3
        return frame.assign(start=np.random.default_rng(seed).normal(size=len(frame)) / 100)

    def _complete(self, params):
        files = {name: str(self.folder / params[name]) for name in params if "filename" in name}
        return {"num_iterations": 8, "num_leaves": 12, "verbosity": -1, **params, **files}

    def stock(self, params):
        """The raw predictions for the training rows, and the metrics of the held ones."""
        params, evals = {"num_threads": 1, **self._complete(params)}, {}
        columns = params.pop("categorical_feature", "auto")
        rows, held = (
            stock_dataset(
                frame.drop(columns="start"),
                init_score=frame["start"] if "query" in frame else None,
                categorical_feature=columns,
                free_raw_data=False,
            )
            for frame in (self.rows, self.held)
        )
        record = lightgbm.record_evaluation(evals)
        booster = lightgbm.train(params, rows, valid_sets=[held], callbacks=[record])
        return booster.predict(rows.data, raw_score=True), evals["valid_0"]

    def ours(self, params):
        result = self.warm.train(
            self._complete(params),
            self.rows,
            features=[*"abcde", "city", "rare"],
            valid_sets={"held": self.held},
            **({"group": "query", "init_score": "start"} if "query" in self.rows else {}),
        )
        return result.predict(self.rows, raw_score=True), result.evals["held"]


def without(params, name):
    return {key: value for key, value in params.items() if key != name}


def differ(first, second):
    return first.shape != second.shape or not np.allclose(first, second, atol=1e-3)


def test_every_parameter_is_tried():
    cases = SAME_MODEL + SAME_MODEL_ON_ONE_MEMBER + SAME_METRICS + SIMILAR_MODEL
    tried = set().union(*(tried for tried, _ in cases), *NO_CHANGE, WARNS, REFUSED)
    assert tried == aliases().keys()


def test_every_alias_means_its_parameter():
    values = {"objective": "huber", "boosting": "dart", "tree_learner": "voting"}
    for main in aliases().keys() - REFUSED.keys():
        for alias in aliases()[main]:
            value = values.get(main, 3)
            assert read_params({alias: value}, 1, 2) == read_params({main: value}, 1, 2)


@trials(SAME_MODEL + SAME_MODEL_ON_ONE_MEMBER)
def test_the_model_is_one_processes(warm, tmp_path, caplog, tried, beside):
    params = beside | tried
    both = Both(warm, params, tmp_path)
    expected = both.stock(params)[0]
    for name in tried:
        less = params | {name: 3} if name == "num_class" else without(params, name)
        assert differ(both.stock(less)[0], expected), f"{name} doesn't show in this trial"

    np.testing.assert_allclose(both.ours(params)[0], expected, atol=1e-4)

    assert ("trains alone" in caplog.text) == ((tried, beside) in SAME_MODEL_ON_ONE_MEMBER)


@trials(SAME_METRICS)
def test_the_metrics_are_one_processes(warm, tmp_path, tried, beside):
    both = Both(warm, beside, tmp_path)
    expected = both.stock(beside | tried)[1]
    assert expected != both.stock(beside)[1]

    evals = both.ours(beside | tried)[1]

    assert evals == {name: pytest.approx(values, rel=1e-4) for name, values in expected.items()}


@trials(SIMILAR_MODEL)
def test_sampling_takes_effect_at_one_processes_accuracy(warm, tmp_path, tried, beside):
    params = {"num_iterations": 15, **beside, **tried}
    both = Both(warm, params, tmp_path)

    predictions, evals = both.ours(params)

    metric, expected = both.stock(params)[1].popitem()
    assert evals[metric][-1] == pytest.approx(expected[-1], rel=0.15)
    for name in tried:
        assert differ(both.ours(without(params, name))[0], predictions), name


def test_some_parameters_change_no_model(warm, tmp_path):
    both = Both(warm, {}, tmp_path)
    expected = both.stock({})[0]
    idle = without(WARNS, "device_type") | {"saved_feature_importance_type": 1}
    for params in [*NO_CHANGE, idle]:
        np.testing.assert_allclose(both.ours(params)[0], expected, atol=1e-4, err_msg=str(params))


@pytest.mark.parametrize("name", WARNS)
def test_the_driver_warns(caplog, name):
    warn_about_params(read_params({name: WARNS[name]}, 1, 2), 2)
    assert name in caplog.text


@pytest.mark.parametrize("name", REFUSED)
def test_refused_under_every_alias(name):
    for alias in (name, *aliases()[name]):
        with pytest.raises(ConfigError, match=name):
            train(None, {alias: REFUSED[name]}, (np.eye(3), np.arange(3)), scale=2)
