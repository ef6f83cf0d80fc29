"""An estimator's `booster_`, which SHAP calls with the user's own table."""

import operator
from typing import Any

import lightgbm

from raymesh._public_names import public_in
from raymesh.lightgbm._data.columns import library_of
from raymesh.lightgbm._result import TrainResult


@public_in("lightgbm.basic")  # MLflow goes by this name when it loads a model.
class Booster(lightgbm.Booster):
    """A view of a result's stock booster that also predicts for text and dates."""

    __slots__ = ("_result",)

    def __init__(self, result: TrainResult) -> None:
        self.__dict__ = vars(result.booster)
        self._result = result

    def predict(self, data: Any, *arguments: Any, **options: Any) -> Any:
        if library_of(data) == "pandas" and not all(map(_suits_stock, data.dtypes)):
            names = ("start_iteration", "num_iteration", "raw_score", "pred_leaf", "pred_contrib")
            return self._result.predict(
                data, **dict(zip(names, arguments, strict=False)), **options
            )
        return super().predict(data, *arguments, **options)

    def __reduce_ex__(self, _protocol: Any) -> tuple[Any, ...]:
        """It pickles as the stock booster, which needs no raymesh."""
        return operator.getitem, ([self._result.booster], 0)

    def __del__(self) -> None:
        """The stock booster frees the model."""


def _suits_stock(dtype: Any) -> bool:
    return bool(dtype.kind in "biuf" or dtype.name == "category")
