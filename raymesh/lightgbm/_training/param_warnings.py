"""Warnings, in the driver, of parameters that don't act as they do in one process, or at all."""

from collections.abc import Iterator

from raymesh._log import Log
from raymesh.lightgbm._engine.c_api import format_param
from raymesh.lightgbm._engine.params import MAX_CATEGORIES_PER_SPLIT, QUANTILES, TrainParams

# For LightGBM's command line, its text files, or `predict` and `save_model`.
_NOT_FOR_TRAINING = (
    *("task", "config", "data", "valid", "output_model", "snapshot_freq", "save_binary"),
    *("metric_freq", "is_provide_training_metric", "saved_feature_importance_type"),
    *("header", "two_round", "pre_partition", "precise_float_parser", "parser_config_file"),
    *("convert_model", "convert_model_language", "output_result", "predict_disable_shape_check"),
    *("start_iteration_predict", "num_iteration_predict", "predict_raw_score", "predict_contrib"),
    *("predict_leaf_index", "pred_early_stop", "pred_early_stop_freq", "pred_early_stop_margin"),
)
_NEUTRAL_VALUES = {"task": "train", "metric_freq": "1"}


def warn_about_params(params: TrainParams, max_members: int) -> None:
    for warning in _warnings(params, max_members):
        Log().warning(warning)
    if ignored := [name for name in _NOT_FOR_TRAINING if _is_set(params, name)]:
        Log().warning("these parameters have no effect on train", ignored=ignored)


def _is_set(params: TrainParams, name: str) -> bool:
    return format_param(params.get(name, "")).lower() not in (
        "",
        "false",
        "0",
        _NEUTRAL_VALUES.get(name),
    )


def _warnings(params: TrainParams, max_members: int) -> Iterator[str]:
    is_distributed = max_members > 1 and not params.serial_only
    if max_members > 1 and params.serial_only:
        yield (
            f"LightGBM can't distribute {' or '.join(params.serial_only)}, so one member holds "
            "all the rows and trains alone"
        )
    if reason := _why_basic(params, is_distributed):
        method = params["monotone_constraints_method"]
        yield f"monotone_constraints_method={method!r} {reason}, so 'basic' is used"
    if params["tree_learner"] == "voting":
        yield "with tree_learner='voting', shards that differ give a worse model"
    elif is_distributed and params.number("histogram_pool_size", -1) > 0:
        yield "histogram_pool_size has no effect on several members, which keep every histogram"
    if is_distributed and params.number("min_data_in_leaf", 20) == 0:
        yield "several members estimate the rows in a leaf, so min_data_in_leaf=0 counts as 1"
    if is_distributed and params.number("max_cat_threshold", 32) > MAX_CATEGORIES_PER_SPLIT:
        yield f"on several members, max_cat_threshold counts as {MAX_CATEGORIES_PER_SPLIT} at most"
    if is_distributed and str(params.get("device_type", "cpu")).lower() != "cpu":
        yield "device_type adds gradients up inexactly, so the model depends on the sharding"
    if params.flag("enable_bundle"):
        yield "enable_bundle has no effect; give one-hot data as categorical columns for speed"
    if params.uses_goss and params.objective in QUANTILES:
        yield f"goss has no effect with {params.objective}, which trains on all rows"
    if params.uses_goss and params.flag("bagging_by_query"):
        yield "bagging_by_query has no effect with goss"
    if params.flag("reg_sqrt") and not params.uses_sqrt_labels:
        yield f"reg_sqrt has no effect with {params.objective}"


def _why_basic(params: TrainParams, is_distributed: bool) -> str | None:
    method = params.get("monotone_constraints_method", "basic")
    if method == "basic":
        return None
    if method not in ("intermediate", "advanced"):
        return "is unknown to LightGBM"
    if params.number("feature_fraction_bynode", 1) < 1:
        return "doesn't go with feature_fraction_bynode"
    return "works on one member only" if is_distributed else None
