"""LightGBM's parameters under their main names, less those that would be silently wrong."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from raymesh._log import Log
from raymesh.errors import ConfigError
from raymesh.lightgbm._engine.c_api import aliases, format_param

NETWORK = ("machines", "num_machines", "local_listen_port", "machine_list_filename")
RANKING = ("lambdarank", "rank_xendcg")
MULTICLASS = ("multiclass", "multiclassova")
QUANTILES = ("regression_l1", "quantile", "mape")
PER_FEATURE = (
    *("monotone_constraints", "feature_contri"),
    *("max_bin_by_feature", "cegb_penalty_feature_coupled"),
)
# The distributed learners crash on the first, refuse the second, and grow different trees on
# different ranks with the third.
_SERIAL_ONLY = ("interaction_constraints", "forcedsplits_filename", "cegb_penalty_feature_coupled")
BY_POSITION = tuple(dict.fromkeys((*PER_FEATURE, *_SERIAL_ONLY, "forcedbins_filename")))
# With more, a split's message reaches 4 KiB, which two ranks exchange in place, and garble.
MAX_CATEGORIES_PER_SPLIT = 488

_CHANGEABLE = (
    *("learning_rate", "num_leaves", "max_depth", "min_data_in_leaf", "min_sum_hessian_in_leaf"),
    *("lambda_l1", "lambda_l2", "min_gain_to_split", "max_delta_step", "path_smooth"),
    *("feature_fraction", "feature_fraction_bynode", "extra_trees", "monotone_penalty"),
    *("bagging_fraction", "bagging_freq", "pos_bagging_fraction", "neg_bagging_fraction"),
    *("top_rate", "other_rate", "drop_rate", "skip_drop", "max_drop"),
    *("cat_smooth", "cat_l2", "min_data_per_group", "max_cat_to_onehot"),
)

# Each value's main name comes first.
_CHOICES = {
    "objective": (
        "regression regression_l2 l2 mean_squared_error mse l2_root root_mean_squared_error rmse",
        "regression_l1 l1 mean_absolute_error mae",
        "mape mean_absolute_percentage_error",
        "multiclass softmax",
        "multiclassova multiclass_ova ova ovr",
        "cross_entropy xentropy",
        "cross_entropy_lambda xentlambda",
        "rank_xendcg xendcg xe_ndcg xe_ndcg_mart xendcg_mart",
        *("binary", "huber", "fair", "poisson", "quantile", "gamma", "tweedie", "lambdarank"),
    ),
    "boosting": ("gbdt gbrt", "rf random_forest", "dart", "goss"),
    "tree_learner": ("data data_parallel", "voting voting_parallel", "serial"),
}


class TrainParams(dict[str, Any]):
    """Values may be strings, as in a LightGBM configuration file."""

    def numbers(self, name: str) -> list[float]:
        try:
            return [float(item) for item in format_param(self.get(name, "")).split(",") if item]
        except ValueError:
            raise ConfigError(f"the parameter {name} isn't numeric: {self[name]!r}") from None

    def number(self, name: str, default: float) -> float:
        return (self.numbers(name) or [default])[0]

    def flag(self, name: str, default: bool = False) -> bool:
        word = str(self.get(name, default)).lower()
        if word not in ("true", "+", "false", "-"):
            raise ConfigError(f"the parameter {name} must be True or False, not {self[name]!r}")
        return word in ("true", "+")

    def only(self, *names: str) -> "TrainParams":
        return TrainParams({name: self[name] for name in names if name in self})

    def without(self, *names: str) -> "TrainParams":
        return self.only(*(name for name in self if name not in names))

    @property
    def objective(self) -> str:
        return "custom" if callable(self["objective"]) else str(self["objective"])

    @property
    def stock(self) -> dict[str, Any]:
        """As LightGBM's library takes them."""
        return self | {"objective": self.objective}

    @property
    def classes(self) -> int:
        return int(self.number("num_class", 1))

    @property
    def rounds(self) -> int:
        return int(self["num_iterations"])

    @property
    def serial_only(self) -> list[str]:
        """The parameters for whose sake one member has to train alone."""
        return [name for name in _SERIAL_ONLY if format_param(self.get(name, ""))]

    @property
    def uses_goss(self) -> bool:
        return str(self.get("data_sample_strategy")).lower() == "goss"

    @property
    def uses_sqrt_labels(self) -> bool:
        return self.flag("reg_sqrt") and self.objective in ("regression", "fair", *QUANTILES)

    @property
    def threads(self) -> int:
        asked = int(self.number("num_threads", 0))
        return asked if asked > 0 else int(os.environ.get("OMP_NUM_THREADS", "1").split(",")[0])


def read_params(given: Mapping[str, Any], rounds: int, max_members: int) -> TrainParams:
    if not isinstance(given, Mapping):
        raise ConfigError(f"params must be a dict, not {type(given).__name__}")
    defaults = {"objective": "regression", "boosting": "gbdt", "tree_learner": "data"}
    params = TrainParams(
        {**defaults, "num_iterations": rounds, "verbosity": -1, **_main_names(given)}
    )
    for name, choices in _CHOICES.items():
        if not callable(params[name]):
            params[name] = _choose(name, params[name], choices)
    if params["boosting"] == "goss":
        params.update(boosting="gbdt", data_sample_strategy="goss")
    count = params["num_iterations"]
    if isinstance(count, bool) or not str(count).isdecimal() or int(count) < 1:
        raise ConfigError(f"num_boost_round must be a whole number from 1 up, not {count!r}")
    _refuse_unsupported(params, max_members)
    if params["boosting"] == "dart" and params.pop("early_stopping_round", 0):
        Log().warning("dart keeps changing earlier trees, so it can't stop early")
    return params


def read_changes(given: Mapping[str, Any], first: TrainParams) -> TrainParams:
    """Checks the parameters that a callback sets for later rounds."""
    changes = TrainParams({name: format_param(new) for name, new in _main_names(given).items()})
    for name in changes.keys() - set(_CHANGEABLE):
        if changes.pop(name) != format_param(first.get(name)):
            raise ConfigError(f"{name} can't change during a fit; {', '.join(_CHANGEABLE)} can")
    for name in changes:
        if name.endswith(("_fraction", "top_rate", "other_rate")) and not (
            0 < changes.number(name, 1) <= 1
        ):
            raise ConfigError(f"{name} must be above 0 and at most 1, not {changes[name]!r}")
    fewest = first.number("min_data_in_leaf", 20)
    if changes.number("min_data_in_leaf", fewest) < fewest and first.flag(
        "feature_pre_filter", True
    ):
        raise ConfigError("min_data_in_leaf can only be lowered with feature_pre_filter=False")
    return changes


def _main_names(given: Mapping[str, Any]) -> dict[str, Any]:
    left = {name: _plain(value) for name, value in given.items() if value is not None}
    params = {}
    for main, others in aliases().items():
        if found := {name: left.pop(name) for name in (main, *others) if name in left}:
            params[main] = next(iter(found.values()))
            if len({format_param(value) for value in found.values()}) > 1:
                Log().warning("aliases of one parameter disagree, and the first counts", **found)
    if left:
        Log().warning("LightGBM has no such parameters", ignored=list(left))
    return params


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list | tuple):  # a group of interaction_constraints may be a set
        return [sorted(item) if isinstance(item, set | range) else item for item in value]
    return sorted(value) if isinstance(value, set) else value


def _choose(name: str, value: Any, choices: tuple[str, ...]) -> str:
    spellings = [choice.split() for choice in choices]
    for words in spellings:
        if str(value).lower() in words:
            return words[0]
    known = ", ".join(sorted(words[0] for words in spellings))
    raise ConfigError(f"{name}={value!r} isn't supported; choose from {known}")


def _refuse_unsupported(params: TrainParams, max_members: int) -> None:
    if params.flag("linear_tree"):
        raise ConfigError(
            "linear_tree forces LightGBM's serial learner, so each member would train on its "
            "own rows only; remove it"
        )
    if params.flag("use_quantized_grad"):
        raise ConfigError(
            "use_quantized_grad gives wrong models in distributed LightGBM; remove it"
        )
    if params["tree_learner"] == "serial" and max_members > 1:
        raise ConfigError(
            "with tree_learner='serial' each member would train on its own rows only; "
            "remove it, or use scale=1"
        )
    if params.numbers("cegb_penalty_feature_lazy"):
        raise ConfigError("cegb_penalty_feature_lazy would count one member's rows only; remove it")
    if params["boosting"] == "dart" and params.objective in QUANTILES:
        raise ConfigError(
            f"dart would set the leaves of {params.objective} from one member's rows; use gbdt"
        )
    if network := params.only(*NETWORK):
        raise ConfigError(f"raymesh sets up LightGBM's network; remove {', '.join(network)}")
    columns = ("label_column", "weight_column", "group_column", "ignore_column", "input_model")
    if misplaced := params.only(*columns):
        raise ConfigError(
            f"{', '.join(misplaced)} is for LightGBM's command line; pass label=, weight=, "
            "group=, features= or init_model= to train"
        )
