"""What `status` shows of a commit's metrics: a few numbers and short texts."""

import itertools
import math
import numbers
from collections.abc import Mapping
from typing import Any

from raymesh._values.tensors import array_types, plain_tensor_types

_MOST_ITEMS = 16
_LONGEST_TEXT = 80


def summarize_metrics(metrics: Any) -> dict[str, float | str]:
    named = metrics if isinstance(metrics, Mapping) else {"metrics": metrics}
    return {
        str(name)[:_LONGEST_TEXT]: shown
        for name, value in itertools.islice(named.items(), _MOST_ITEMS)
        if (shown := _shown(value)) is not None
    }


def _shown(value: Any) -> float | str | None:
    if type(value) in (*plain_tensor_types(), *array_types()) and math.prod(value.shape) == 1:
        value = value.item()
    if isinstance(value, str | bool):
        return str(value)[:_LONGEST_TEXT]
    if isinstance(value, numbers.Integral):
        return int(value) if abs(int(value)) < 2**63 else None
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else str(float(value))  # JSON has no NaN.
    return None
