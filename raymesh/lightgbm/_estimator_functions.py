"""scikit-learn's objectives and metrics as `train` calls them."""

import inspect
from collections.abc import Callable
from typing import Any

from raymesh.lightgbm._engine.arrays import Array

_ROLES_BY_NAME = {
    **dict.fromkeys(("w", "weight", "weights", "sample_weight", "sample_weights"), "weight"),
    **dict.fromkeys(("group", "groups"), "group"),
}


class DatasetFunction:
    """An objective or a metric of `(y_true, y_pred[, weight[, group]])`, for `train` to call."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.__qualname__ = getattr(function, "__qualname__", type(function).__name__)

    def __call__(self, predictions: Array, dataset: Any) -> Any:
        signature = inspect.signature(self._function)
        call = signature.bind_partial(dataset.get_label(), predictions)
        call.apply_defaults()
        values = {"weight": dataset.get_weight(), "group": dataset.get_group()}
        for position, parameter in list(enumerate(signature.parameters.values()))[2:]:
            role = _role_of(parameter, position)
            if role is None:
                continue
            if parameter.kind is parameter.VAR_POSITIONAL:
                call.arguments[parameter.name] = (values[role],)
            elif values[role] is not None or parameter.default is parameter.empty:
                call.arguments[parameter.name] = values[role]
        return self._function(*call.args, **call.kwargs)


def _role_of(parameter: inspect.Parameter, position: int) -> str | None:
    """Whether a parameter takes the weights or the groups. One such as `gamma=2` takes neither."""
    by_name = _ROLES_BY_NAME.get(parameter.name)
    is_unset = parameter.default is None or parameter.default is parameter.empty
    if parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD):
        return by_name if is_unset else None  # `functools.partial` may have set it.
    return by_name or ({2: "weight", 3: "group"}.get(position) if is_unset else None)
