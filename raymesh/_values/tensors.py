"""Describes and rebuilds single tensors and arrays. Loads torch only when one is a tensor."""

import math
import sys
from typing import Any, NamedTuple

from raymesh._memory.addresses import bare_view, start_of_leaf
from raymesh._memory.buffers import POOLED_FROM, Pool
from raymesh._memory.devices import check_device, own_device
from raymesh._memory.pins import check_storage
from raymesh._memory.protection import is_writable_array
from raymesh._values.staging import Item, Staged
from raymesh.errors import ConfigError

_tensor_types: tuple[type, ...] = ()


class Spec(NamedTuple):
    nbytes: int
    kind: str
    """`array`, `tensor` or `parameter`."""
    dtype: Any
    """A NumPy dtype, or the name of a torch one."""
    shape: tuple[int, ...]
    order: tuple[int, ...] | None
    """The axes from slowest to fastest, where the bytes don't travel in row-major order."""
    device: str
    requires_grad: bool

    def __str__(self) -> str:
        return f"{self.dtype} {'array' if self.kind == 'array' else 'tensor'} {list(self.shape)}"


def plain_tensor_types() -> tuple[type, ...]:
    global _tensor_types
    if not _tensor_types:
        # Another thread may be halfway through importing torch, and then no tensor exists yet.
        parameter = getattr(sys.modules.get("torch.nn.parameter"), "Parameter", None)
        if parameter is not None:
            _tensor_types = (sys.modules["torch"].Tensor, parameter)
    return _tensor_types


def array_types() -> tuple[type[Any], ...]:
    """NumPy's array class, if NumPy is loaded."""
    ndarray = getattr(sys.modules.get("numpy"), "ndarray", None)
    return () if ndarray is None else (ndarray,)


def is_plain_array(value: Any) -> bool:
    ndarray = getattr(sys.modules.get("numpy"), "ndarray", None)
    return type(value) is ndarray and not value.dtype.hasobject and value.itemsize > 0


def describe(value: Any) -> tuple[Spec, Item, Any]:
    """A leaf's spec, its bytes, and its place. Leaves of one place and size are tied."""
    shape = tuple(value.shape)
    nbytes = math.prod(shape) * value.itemsize
    array = is_plain_array(value)
    if not array:
        if not value.is_cpu:
            check_device(value.device)
        check_storage(value)
    strides = value.strides if array else value.stride()
    order: tuple[int, ...] | None = None
    if not _in_order(value):
        order = tuple(sorted(range(len(shape)), key=lambda axis: -strides[axis]))
    dense = _in_order(arranged(value, order))
    if not dense:
        order = None
    if array:
        spec = Spec(nbytes, "array", value.dtype, shape, order, "cpu", False)
    else:
        kind = "parameter" if type(value) is plain_tensor_types()[1] else "tensor"
        dtype = sys.intern(str(value.dtype).removeprefix("torch."))
        spec = Spec(nbytes, kind, dtype, shape, order, value.device.type, value.requires_grad)
    start = start_of_leaf(value)
    place: Any = start if dense else (start, shape, strides, spec.dtype)
    if array or not value.is_cpu or _is_lazy(value):
        place = (place,) if array else (place, value.device, value.is_conj(), value.is_neg())
    return spec, item_of(value, order), place


def item_of(value: Any, order: tuple[int, ...] | None = None) -> Item:
    """The leaf's bytes, with its axes in the given order."""
    value = arranged(value, order)
    if is_plain_array(value):
        if not value.flags.c_contiguous:
            return Staged(value)
    elif not (value.is_cpu and value.is_contiguous()) or _is_lazy(value):
        return Staged(value.detach())
    return bare_view(start_of_leaf(value), value.nbytes)


def byte_strides(leaf: Any) -> tuple[int, ...]:
    if is_plain_array(leaf):
        return tuple(leaf.strides)
    return tuple([stride * leaf.itemsize for stride in leaf.stride()])


def is_plain_memory(leaf: Any) -> bool:
    """Whether its elements are the bytes at its address in this process."""
    return is_plain_array(leaf) or (leaf.is_cpu and not _is_lazy(leaf))


def check_fillable(value: Any) -> None:
    if is_plain_array(value) and not is_writable_array(value):
        raise ConfigError("`into` holds a read-only array. Give a copy of it")
    if _in_order(value):
        return
    reach = value.itemsize
    for stride, size in sorted(zip(map(abs, byte_strides(value)), value.shape, strict=True)):
        if size > 1 and stride < reach:
            raise ConfigError(
                "`into` holds an expanded or unfolded tensor, whose elements share memory"
            )
        reach += (size - 1) * stride


def empty(spec: Spec, device_type: str, pool: Pool | None) -> Any:
    """Memory for a leaf, with its axes in travelling order. Outside a pool it can be resized."""
    shape = travelling_shape(spec)
    if spec.kind == "array":
        import numpy

        if pool is None or spec.nbytes < POOLED_FROM:
            return numpy.empty(shape, spec.dtype)
        return numpy.ndarray(shape, spec.dtype, pool.take(spec.nbytes))
    import torch

    dtype = getattr(torch, spec.dtype)
    device = own_device(spec.device if spec.device == device_type else "cpu")
    if pool is None or device.type != "cpu" or spec.nbytes < POOLED_FROM:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.frombuffer(pool.take(spec.nbytes), dtype=dtype).view(shape).detach()


def over(memory: Any, offset: int, spec: Spec) -> Any:
    """The same in a buffer, which it keeps alive."""
    shape = travelling_shape(spec)
    if spec.kind == "array":
        import numpy

        return numpy.ndarray(shape, spec.dtype, memory, offset)
    import torch

    dtype, count = getattr(torch, spec.dtype), math.prod(shape)
    return torch.frombuffer(memory, dtype=dtype, count=count, offset=offset).view(shape).detach()


def restore_view(memory: Any, spec: Spec, *, shared: bool) -> Any:
    """The leaf as it was sent, over its own memory or over that of the leaf it is tied to."""
    array = spec.kind == "array"
    if shared:
        dtype = spec.dtype if array else getattr(sys.modules["torch"], spec.dtype)
        memory = memory.reshape(-1).view(dtype).reshape(travelling_shape(spec))
    if spec.order is not None:
        memory = arranged(memory, tuple(map(spec.order.index, range(len(spec.order)))))
    if spec.kind == "parameter":
        return sys.modules["torch"].nn.Parameter(memory, spec.requires_grad)
    return memory.detach().requires_grad_() if spec.requires_grad else memory


def travelling_shape(spec: Spec) -> tuple[int, ...]:
    return spec.shape if spec.order is None else tuple(spec.shape[axis] for axis in spec.order)


def arranged(value: Any, order: tuple[int, ...] | None) -> Any:
    if order is None:
        return value
    return value.transpose(order) if is_plain_array(value) else value.permute(order)


def _in_order(value: Any) -> bool:
    return bool(value.flags.c_contiguous if is_plain_array(value) else value.is_contiguous())


def _is_lazy(tensor: Any) -> bool:
    """Whether the tensor's values differ from its bytes."""
    return bool(tensor.is_conj() or tensor.is_neg())
