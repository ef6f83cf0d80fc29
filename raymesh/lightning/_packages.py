"""Chooses between `lightning` and `pytorch_lightning`, whose classes can't be mixed."""

import importlib
import importlib.util
import sys
from collections.abc import Iterable
from typing import Any

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def package_of(values: Iterable[Any]) -> Any:
    """The package whose class one of the values has, or `None`."""
    for value in values:
        for each in value if isinstance(value, list | tuple) else [value]:
            for kind in type(each).__mro__:
                for name in _PACKAGES:
                    if kind.__module__.startswith(f"{name}."):
                        return sys.modules[name]
    return None


def likely_package() -> Any:
    """One that is imported, or else one that is installed."""
    imported = [name for name in _PACKAGES if name in sys.modules]
    installed = [name for name in _PACKAGES if importlib.util.find_spec(name.split(".")[0])]
    if not installed:
        raise ImportError(
            "raymesh.lightning needs pytorch-lightning or lightning. Install raymesh with its "
            "'lightning' extra"
        )
    return importlib.import_module((imported or installed)[0])
