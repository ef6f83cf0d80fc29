"""Runs vLLM's loaders on a model that is serving, and leaves no trace in it.

vLLM says where a tensor goes only in the middle of a reload, when the model can't serve. But the
download must come before that, and so must the refusal of a version that doesn't fit.

This module has all of the private names of vLLM's reloading that raymesh uses.
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm.model_executor.model_loader.reload import direct, layerwise, lifecycle


class Observer:
    """Hears what the loaders do in a rehearsal."""

    def on_copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """This copy is left out."""

    def on_computed(self, results: list[Any], operands: list[Any]) -> None:
        """Both are lists of storages."""


_TABLES = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")


@contextlib.contextmanager
def rehearsal(model: Any, observer: Observer | None = None) -> Iterator[None]:
    """A reload in which nothing is written, and after which the model is as it was."""
    with _restoring(model), torch.no_grad(), _WithoutWrites(observer or Observer()):
        try:
            if direct.reloads_directly(model):
                direct.begin_direct_reload(model)
            else:
                layerwise.initialize_layerwise_reload(model, defer_processing=True)
            lifecycle._weight_update_active = True
            yield
        finally:
            abandon_reload(model)


def abandon_reload(model: Any) -> None:
    """A layer keeps what it was given in an unfinished reload, and would mix it into the next."""
    lifecycle._weight_update_active = False
    for layer in model.modules():
        info = layerwise.LAYERWISE_INFO.get(layer)
        if info is not None and info.can_load() and info.kernel_tensors is not None:
            layerwise._place_kernel_tensors(layer, info)
            info.reset()
    layerwise.LOADING_LAYERS.clear()


@contextlib.contextmanager
def keeping_parameters(model: Any) -> Iterator[None]:
    """Some loaders register a parameter anew, after which vLLM refuses every direct reload."""
    modules = model.modules() if direct.reloads_directly(model) else ()
    before = [(each._parameters, *item) for each in modules for item in each._parameters.items()]
    try:
        yield
    finally:
        for table, name, old in before:
            new = table.get(name)
            if (
                new is not old
                and hasattr(old, "_ckpt")
                and getattr(new, "shape", None) == old.shape
            ):
                old.data.copy_(new.data)
                table[name] = old


def have_experts_repacked(model: Any) -> None:
    """On a CPU, vLLM 0.36 packs experts only as it builds their kernel, and so not in a reload."""
    for layer in model.modules():
        method = getattr(layer, "quant_method", None)
        if type(method).__name__ == "UnquantizedFusedMoEMethod":
            vars(method)["moe_kernel"] = None


def loaded_at_start(model: Any) -> set[str]:
    """The parameters that vLLM expects of each update. It may not know, as after a dummy start."""
    return set(vars(model).get("_required_params") or ())


def is_from_checkpoint(model: Any, parameter: torch.Tensor) -> bool:
    """False for one that vLLM derives from others, or that belongs to another model."""
    return not direct.reloads_directly(model) or bool(direct._owned(model, parameter))


@contextlib.contextmanager
def _restoring(model: Any) -> Iterator[None]:
    modules = [(module, dict(vars(module))) for module in model.modules()]
    tables = [(state[name], state[name].copy()) for _, state in modules for name in _TABLES]
    tensors = [
        (each, each.data, dict(vars(each))) for each in (*model.parameters(), *model.buffers())
    ]
    try:
        yield
    finally:
        for tensor, data, _ in tensors:
            tensor.data = data
        states = [(vars(owner), state) for owner, *_, state in (*modules, *tensors)]
        for table, content in (*states, *tables):
            table.clear()
            table.update(content)


class _WithoutWrites(TorchDispatchMode):
    """Leaves out each write to memory that is older than this mode."""

    def __init__(self, observer: Observer) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._observer = observer
        self._new: weakref.WeakSet[Any] = weakref.WeakSet()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(kind.__name__ == "TraceTensor" for kind in types):  # vLLM's, which write nothing.
            return func(*args, **kwargs)
        written = [
            args[index] if index < len(args) else kwargs.get(argument.name)
            for index, argument in enumerate(func._schema.arguments)
            if argument.alias_info is not None and argument.alias_info.is_write
        ]
        if not all(storage in self._new for storage in _storages(written)):
            if func is torch.ops.aten.copy_.default:
                self._observer.on_copy(args[0], args[1])
            return written[0] if func._schema.returns else None
        result = func(*args, **kwargs)
        if not (written or func.is_view) or func is torch.ops.aten.lift_fresh.default:
            self._new.update(_storages(result))
            self._observer.on_computed(_storages(result), _storages(args))
        return result


def _storages(value: Any) -> list[Any]:
    return [each.untyped_storage() for each in tree_leaves(value) if isinstance(each, torch.Tensor)]
