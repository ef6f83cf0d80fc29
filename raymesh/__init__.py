"""Elastic worker groups, fast tensor transports and distributed LightGBM on Ray."""

import importlib
from typing import TYPE_CHECKING, Any

from raymesh._moved import stand_in_for_old_modules as _stand_in_for_old_modules
from raymesh.errors import (
    CapacityError,
    ConfigError,
    MemberError,
    MemberLostError,
    RaymeshError,
    TransportError,
)

if TYPE_CHECKING:
    from raymesh import lightgbm as lightgbm
    from raymesh import lightning as lightning
    from raymesh import testing as testing
    from raymesh import transformers as transformers
    from raymesh import transport as transport
    from raymesh import vllm as vllm
    from raymesh._as_completed import as_completed
    from raymesh._bench.result import BenchResult
    from raymesh._bench.run import bench
    from raymesh._client.guest import Guest, join
    from raymesh._client.version import Version
    from raymesh._commits.loading import load
    from raymesh._driver.group import Group
    from raymesh._driver.mesh import Mesh, start
    from raymesh._future import Future
    from raymesh._member.context import Context, context
    from raymesh._member.each import each
    from raymesh._member.handle import Member
    from raymesh._publishing.service import Published
    from raymesh._scaling.scale import Scale, TpuSlice
    from raymesh._state.state import State
    from raymesh._status import Status
    from raymesh._training.batches import Batches
    from raymesh._values.per_rank import PerRank
    from raymesh._values.slices import Slice, Slices
    from raymesh.transport import Route

__all__ = [
    "Batches",
    "BenchResult",
    "CapacityError",
    "ConfigError",
    "Context",
    "Future",
    "Group",
    "Guest",
    "Member",
    "MemberError",
    "MemberLostError",
    "Mesh",
    "PerRank",
    "Published",
    "RaymeshError",
    "Route",
    "Scale",
    "Slice",
    "Slices",
    "State",
    "Status",
    "TpuSlice",
    "TransportError",
    "Version",
    "as_completed",
    "bench",
    "context",
    "each",
    "join",
    "load",
    "start",
]

_stand_in_for_old_modules()

# Names load on first use, so that importing raymesh loads none of Ray, torch and LightGBM.
_HOMES = {
    "Batches": "_training.batches",
    "Context": "_member.context",
    "Future": "_future",
    "Group": "_driver.group",
    "Guest": "_client.guest",
    "Member": "_member.handle",
    "Mesh": "_driver.mesh",
    "Published": "_publishing.service",
    "Route": "transport",
    "Scale": "_scaling.scale",
    "Slice": "_values.slices",
    "Slices": "_values.slices",
    "Version": "_client.version",
    "PerRank": "_values.per_rank",
    "State": "_state.state",
    "Status": "_status",
    "TpuSlice": "_scaling.scale",
    "BenchResult": "_bench.result",
    "as_completed": "_as_completed",
    "each": "_member.each",
    "bench": "_bench.run",
    "context": "_member.context",
    "join": "_client.guest",
    "load": "_commits.loading",
    "start": "_driver.mesh",
}
_PACKAGES = ("lightgbm", "lightning", "testing", "transformers", "transport", "vllm")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _PACKAGES:
            return importlib.import_module(f"raymesh.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'raymesh' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"raymesh.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, *_PACKAGES]
