"""Unpickles a state that is only looked at, and leaves this process's classes as they are.

cloudpickle would give a script's class new methods, which have copies of their globals.
"""

import io
from collections.abc import Callable
from typing import Any

from raymesh._values.packed import Joiner


def join_as_bystander(skeleton: bytes, parts: dict[str, Callable[..., Any]]) -> Any:
    joiner = _Bystander(io.BytesIO(skeleton))
    joiner.parts = parts | {"load_class": lambda pickled: join_as_bystander(pickled, {})}
    return joiner.load()


class _Bystander(Joiner):
    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if "cloudpickle" not in module or name != "_class_setstate":
            return found

        def fill_if_new(kind: type, state: tuple[dict[str, Any], Any]) -> None:
            if not state[0].keys() - {"_abc_impl"} <= vars(kind).keys():
                found(kind, state)

        return fill_if_new
