"""Turns vLLM's plan of where each tensor goes into an `into`, and writes a version by it."""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.distributed.weight_transfer.base import ParamMeta
from vllm.model_executor.model_loader.reload import plan_loads
from vllm.model_executor.model_loader.reload.direct import mark_loaded

from raymesh._client.version import Version, described, items_named, prefetch_named
from raymesh._future import Future, all_of
from raymesh._values.slices import Slice, Slices
from raymesh.vllm._fit import Manifest, is_plain_float


@dataclass
class WritePlan:
    into: dict[str, Slices]
    """The regions that go straight into the live weights."""
    parameters: set[str]
    """The names of those weights."""
    whole: list[str]
    """The tensors that the model's own loader must be given."""
    _described: object = None

    def prefetch(self, version: Version) -> Future[None]:
        regions = version.prefetch(self._target(version), partial=True)
        return all_of([regions, prefetch_named(version, self.whole)]) if self.whole else regions

    def write(self, version: Version, model: Any) -> None:
        """Call this between the start and the finish of a reload."""
        version.read(self._target(version), partial=True, cast=True).result()
        for name in self.parameters:
            mark_loaded(model, name)
        if self.whole:
            with torch.no_grad():
                model.load_weights(items_named(version, self.whole))

    def _target(self, version: Version) -> object:
        self._described = self._described or described(version, self.into)
        return self._described


def plan_write(model: Any, manifest: Manifest) -> WritePlan:
    """Call this during a reload, or the rehearsal of one."""
    metadata = [ParamMeta(name, meta.dtype, tuple(meta.shape)) for name, meta in manifest.items()]
    try:
        loads = plan_loads(model, metadata)
    except RuntimeError:  # vLLM has no plan for a layerwise reload, nor for some loaders.
        return WritePlan({}, set(), list(manifest))
    plan = WritePlan({}, set(), [])
    for name, meta in manifest.items():
        slices = _slices(loads.get_dest(name), meta)
        if slices is None:
            plan.whole.append(name)
        elif slices:
            plan.into[name] = Slices(slices)
            writes = loads.entries[name].writes
            plan.parameters.update(f"{each.module}.{each.tensor}".lstrip(".") for each in writes)
    return plan


def _slices(
    targets: list[tuple[Any, torch.Tensor]] | None, meta: torch.Tensor
) -> list[Slice] | None:
    """`None` unless a read can do just what the loader would."""
    if targets is None or len({target.dtype for _, target in targets}) > 1:
        return None
    slices = []
    for box, target in targets:
        if target.dtype != meta.dtype and not (is_plain_float(target) and is_plain_float(meta)):
            return None
        try:
            view = target.view([stop - start for start, stop in box])
        except RuntimeError:  # The loader interleaves the box's rows with others.
            return None
        slices.append(Slice(view, [start for start, _ in box], meta.shape))
    return slices
