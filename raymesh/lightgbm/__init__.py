"""Distributed, elastic LightGBM. docs/lightgbm.md is the manual."""

import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raymesh.lightgbm._estimators import Classifier, Ranker, Regressor
    from raymesh.lightgbm._own_loop import get_network_params, network
    from raymesh.lightgbm._prepared import Prepared, prepare, train
    from raymesh.lightgbm._progress import StopTraining
    from raymesh.lightgbm._result import TrainResult, load

__all__ = [
    "Classifier",
    "Prepared",
    "Ranker",
    "Regressor",
    "StopTraining",
    "TrainResult",
    "get_network_params",
    "load",
    "network",
    "prepare",
    "train",
]

# Names load on first use, so that predicting needs no Ray, and training no scikit-learn.
_HOMES = {
    "_estimators": ("Classifier", "Ranker", "Regressor"),
    "_own_loop": ("get_network_params", "network"),
    "_prepared": ("Prepared", "prepare", "train"),
    "_progress": ("StopTraining",),
    "_result": ("TrainResult", "load"),
}

if not TYPE_CHECKING:
    if importlib.util.find_spec("sklearn") is None:  # Or `import *` would need it.
        __all__ = [name for name in __all__ if name not in _HOMES["_estimators"]]

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{home}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
