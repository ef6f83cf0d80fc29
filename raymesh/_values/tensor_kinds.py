"""Reduces every kind of tensor and array to plain leaves, and rebuilds it around them."""

import sys
from collections.abc import Callable
from typing import Any

from raymesh._memory.pins import check_storage, span_of
from raymesh._values.contents import contents
from raymesh._values.pieces import is_dtensor
from raymesh._values.tensors import is_plain_array, plain_tensor_types
from raymesh.errors import ConfigError

Wrappers = dict[int, Any]
"""The object in `into` that each plain view was taken from, by the view's id."""


def reduce_tensor(
    tensor: Any,
    add_leaf: Callable[[Any], tuple[Any, ...]],
    reduce_dtensor: Callable[[Any, Any], tuple[Any, ...]],
    wrappers: Wrappers | None,
) -> Any:
    """How to pickle a tensor so that its bytes end up in leaves. `wrappers` is for `into`."""
    import torch

    kind = type(tensor)
    plain = kind in plain_tensor_types()
    if is_dtensor(tensor):
        local = awaited(tensor._local_tensor).detach()
        return _with_attributes(reduce_dtensor(tensor, local), tensor, local, wrappers)
    if (result := awaited(tensor)) is not tensor:
        inner = result.detach()
        reduced = (_subclassed, (torch.Tensor, inner, tensor.requires_grad))
        return _with_attributes(reduced, tensor, inner, wrappers)
    if not plain and (
        kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        or all(kind.__reduce_ex__ is not base.__reduce_ex__ for base in plain_tensor_types())
    ):
        return NotImplemented  # Wrappers pickle as the plain tensors inside them.
    sparse_parts = _SPARSE_PARTS.get(str(tensor.layout))
    if sparse_parts:
        parts = [getattr(tensor.detach(), name)() for name in sparse_parts]
        coalesced = tensor.is_sparse and tensor.is_coalesced()
        flags = (coalesced, tensor.requires_grad, isinstance(tensor, torch.nn.Parameter))
        return _sparse, (parts, str(tensor.layout), tuple(tensor.shape), *flags)
    if tensor.is_quantized or tensor.is_nested or tensor.is_meta or tensor.layout != torch.strided:
        if wrappers is not None:
            raise ConfigError("`into` can't fill quantized, nested, meta or MKL-DNN tensors")
        return NotImplemented
    if plain:
        return _with_attributes(add_leaf(tensor), tensor, tensor, wrappers)
    with torch._C.DisableTorchFunctionSubclass():
        check_storage(tensor)
        inner = tensor.detach().as_subclass(torch.Tensor)
    reduced = (_subclassed, (kind, inner, tensor.requires_grad))
    return _with_attributes(reduced, tensor, inner, wrappers)


def reduce_array_subclass(array: Any, wrappers: Wrappers | None) -> Any:
    """The same for a subclass of `ndarray`, unless it has its own way to be pickled."""
    ndarray = sys.modules["numpy"].ndarray
    kind, inner = type(array), ndarray.view(array, ndarray)
    hooks = ("__reduce_ex__", "__reduce__", "__setstate__")
    if not is_plain_array(inner) or any(getattr(kind, h) is not getattr(ndarray, h) for h in hooks):
        return NotImplemented
    if wrappers is not None:
        wrappers[id(inner)] = array
    return _array_subclassed, (kind, inner)


def reduce_overlapping(value: Any) -> tuple[Any, ...] | None:
    """An expanded or unfolded tensor as the memory under it, which may be far less."""
    if type(value) not in plain_tensor_types()[:1] or str(value.layout) != "torch.strided":
        return None
    if value.is_nested or value.is_quantized or value.is_meta or span_of(value) >= value.numel():
        return None
    check_storage(value)
    memory = value.detach().as_strided((span_of(value),), (1,))
    reduced = (_overlapping, (memory, tuple(value.shape), value.stride(), value.requires_grad))
    return _with_attributes(reduced, value, value, None)


def awaited(tensor: Any) -> Any:
    """The result of a functional collective, whose bytes may still be on their way."""
    return tensor.wait() if type(tensor).__name__ == "AsyncCollectiveTensor" else tensor


def _with_attributes(
    reduced: tuple[Any, ...], tensor: Any, inner: Any, wrappers: Wrappers | None
) -> tuple[Any, ...]:
    attributes = vars(tensor)
    if wrappers is not None:
        if inner is not tensor:
            wrappers[id(inner)] = tensor
        # `into` keeps its attributes, so only the tensors among them matter, such as a scale.
        attributes = {
            name: value
            for name, value in attributes.items()
            if any(contents(value, through_callables=False))
        }
    return (*reduced, attributes, None, None, _set_attributes) if attributes else reduced


_SPARSE_PARTS = {
    "torch.sparse_coo": ("_indices", "_values"),
    "torch.sparse_csr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_bsr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_csc": ("ccol_indices", "row_indices", "values"),
    "torch.sparse_bsc": ("ccol_indices", "row_indices", "values"),
}


def _sparse(
    parts: list[Any],
    layout: str,
    shape: tuple[int, ...],
    coalesced: bool,
    requires_grad: bool,
    parameter: bool,
) -> Any:
    import torch

    options: dict[str, Any] = {"size": shape, "check_invariants": False}
    if layout == "torch.sparse_coo":
        tensor = torch.sparse_coo_tensor(*parts, is_coalesced=coalesced, **options)
    else:
        options["layout"] = getattr(torch, layout.removeprefix("torch."))
        tensor = torch.sparse_compressed_tensor(*parts, **options)
    if parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


def _overlapping(memory: Any, shape: Any, strides: Any, requires_grad: bool) -> Any:
    return memory.as_strided(shape, strides).detach().requires_grad_(requires_grad)


def _subclassed(kind: type, tensor: Any, requires_grad: bool) -> Any:
    return tensor._make_subclass(kind, tensor, requires_grad)


def _array_subclassed(kind: type, array: Any) -> Any:
    return array.view(kind)


def _set_attributes(tensor: Any, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


REBUILDERS: list[Callable[..., Any]] = [
    _sparse,
    _overlapping,
    _subclassed,
    _array_subclassed,
    _set_attributes,
]
"""Checkpoints name these functions, so their names are a stored format."""
