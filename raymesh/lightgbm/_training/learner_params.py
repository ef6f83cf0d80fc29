"""The parameters of the booster that grows the trees, as against those that the user gave."""

from raymesh.lightgbm._engine.model_text import used_features
from raymesh.lightgbm._engine.params import MAX_CATEGORIES_PER_SPLIT, TrainParams
from raymesh.lightgbm._training.objectives import Objective


def learner_params(given: TrainParams, workers: int, trees: list[str]) -> TrainParams:
    """`trees` are those of earlier generations. The rows come to that booster already sampled."""
    params = given.without("bagging_by_query", "data_sample_strategy", "early_stopping_round")
    params |= {"objective": "custom", "metric": "none", "num_machines": workers, "bagging_freq": 0}
    params["feature_pre_filter"] = False  # LightGBM would refuse to lower `min_data_in_leaf`.
    if not params.flag("force_col_wise"):
        params.setdefault("force_row_wise", True)
    if given["boosting"] == "rf":
        params |= {"boosting": "gbdt", "learning_rate": 1}
    if not given.numbers("monotone_constraints"):  # "advanced" alone crashes on a category
        params["monotone_constraints_method"] = "basic"
    if penalties := given.numbers("cegb_penalty_feature_coupled"):
        used = set().union(*map(used_features, trees))
        params["cegb_penalty_feature_coupled"] = [
            0 if feature in used else penalty for feature, penalty in enumerate(penalties)
        ]
    if workers > 1:
        asked = int(given.number("max_cat_threshold", 32))
        params["max_cat_threshold"] = min(asked, MAX_CATEGORIES_PER_SPLIT)
    return params


def leaf_limits(objective: Objective, workers: int, share: float) -> dict[str, float]:
    """The parameters that count rows, if only a `share` of the learner's rows are in the bag.

    The distributed learner only estimates a leaf's rows, from each bin's share of the hessian.
    It fails on an estimate of 0. And the bins' rounding errors all go to one side of a split, so
    that one row can pass for many. A lone small label has almost no hessian under gamma, and its
    leaf would take a huge step. Gamma's hessians average the weights, and a bin needs half of that
    for each row that it truly counts. Every rank calls this.
    """
    params = objective.params
    rows = max(int(workers > 1), int(params.number("min_data_in_leaf", 20)))
    limits = {
        "min_data_in_leaf": min(round(rows / share), 2**30),
        "min_data_per_group": min(round(params.number("min_data_per_group", 100) / share), 2**30),
        "path_smooth": params.number("path_smooth", 0) / share,
    }
    if params.objective == "gamma" and workers > 1:
        asked = params.number("min_sum_hessian_in_leaf", 1e-3)
        limits["min_sum_hessian_in_leaf"] = max(asked, rows / 2 * objective.mean_weight)
    return limits
