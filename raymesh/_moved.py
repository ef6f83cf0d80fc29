"""Where released pickles look for classes that have since moved.

A pickle names a class by the module that defined it. Each old module is stood in for by one that
loads the class from its present place, when it is asked for.
"""

import functools
import pkgutil
import sys
import types

_MOVED: dict[str, dict[str, str]] = {
    "_cli.bench.result": {"BenchResult": "_bench.result:BenchResult", "Row": "_bench.row:Row"},
    "_member.calls": {
        "_MemberConfigError": "_member.failure:_MemberConfigError",
        "_MemberTransportError": "_member.failure:_MemberTransportError",
    },
    "_member.weights": {"Published": "_publishing.service:Published"},
    "lightgbm._native": {"NativeError": "lightgbm._engine.c_api:NativeError"},
    "lightgbm._schema": {"Schema": "lightgbm._data.schema:FeatureSchema"},
    "transport._negotiate": {"Route": "transport._messaging.negotiation:Route"},
    "transport._values.packed": {"load_class": "_values.packed:load_class"},
    "transport._values.pieces": {"RegionError": "_values.pieces:RegionError"},
    "transport._values.slices": {"Slice": "_values.slices:Slice"},
}
"""By old module and old name, where each class is now."""


def stand_in_for_old_modules() -> None:
    for old_name, classes in _MOVED.items():
        module = types.ModuleType(f"raymesh.{old_name}")
        vars(module)["__getattr__"] = functools.partial(_load, classes)
        sys.modules[module.__name__] = module


def _load(classes: dict[str, str], name: str) -> object:
    if name not in classes:
        raise AttributeError(name)
    return pkgutil.resolve_name(f"raymesh.{classes[name]}")
