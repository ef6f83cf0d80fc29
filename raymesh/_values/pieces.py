"""DTensors: which region of its whole each one holds, and how it is rebuilt in another process."""

import copy
import functools
import math
import pickle
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from raymesh._public_names import prints_as_its_base
from raymesh._values.fsdp_models import is_cut_by_fsdp
from raymesh.errors import ConfigError

_Runs = list[tuple[int, int]]
"""Indices along one axis, as (start, stop) in the order in which the piece holds them."""


OUTSIDE = "outside its device mesh"


@prints_as_its_base
class RegionError(ConfigError):
    """A piece arrived where another region belongs."""


class Region(NamedTuple):
    """What a piece holds of a whole tensor. Equal regions hold the same elements."""

    shape: tuple[int, ...]
    runs: tuple[tuple[tuple[int, int], ...], ...]
    terms: tuple[str, ...]
    """The placements that aren't cuts, such as `Partial`, each with the piece's place in it."""

    @property
    def sizes(self) -> tuple[int, ...]:
        """The piece's own shape."""
        return tuple([sum(stop - start for start, stop in runs) for runs in self.runs])

    def __str__(self) -> str:
        axes = ["+".join(f"{start}:{stop}" for start, stop in runs) or "0:0" for runs in self.runs]
        return " ".join([f"the piece [{', '.join(axes)}] of {list(self.shape)}", *self.terms])


class _Cut(NamedTuple):
    """What one axis of a device mesh takes: one of equal parts, from each of the stripes."""

    part: int
    parts: int
    stripes: int


def is_dtensor(value: Any) -> bool:
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return kind is not None and isinstance(value, kind)


def is_device_mesh(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.device_mesh")
    return type(value) is getattr(module, "DeviceMesh", None)


def region_of(tensor: Any) -> Region | None:
    """`None` for a DTensor that this process holds whole."""
    shape, mesh = tuple(tensor.shape), tensor.device_mesh
    whole: list[_Runs] = [[(0, size)] if size else [] for size in shape]
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return Region(shape, ((),) * len(shape), (OUTSIDE,))
    cuts: list[list[_Cut]] = [[] for _ in shape]
    terms = []
    for axis in _cutting_order(tensor):
        placement, count, index = tensor.placements[axis], mesh.size(axis), coordinate[axis]
        if count == 1 or placement.is_replicate():
            continue
        if type(placement).__name__ in ("Shard", "_StridedShard"):
            stripes = int(getattr(placement, "split_factor", 1))
            cuts[placement.dim].append(_Cut(index, count, stripes))
        else:
            terms.append(f"{placement!r}, {index} of {count}")
    runs = [_held(tensor, axis, whole[axis], cuts[axis]) for axis in range(len(shape))]
    if runs == whole and not terms and tensor._local_tensor.shape == shape:
        return None
    return Region(shape, tuple(map(tuple, runs)), tuple(terms))


def cut_of(tensor: Any) -> tuple[Any, ...]:
    """Equal for DTensors of one region, while their meshes live. Far quicker than `region_of`."""
    spec = tensor._spec
    order = getattr(spec, "shard_order", None)
    return id(spec.mesh), spec.placements, order, spec.tensor_meta.shape, tensor._local_tensor.shape


def with_local(tensor: Any, replace: Callable[[Any], Any]) -> Any:
    """A DTensor of the same region, around what `replace` makes of the local tensor."""
    from torch.distributed.tensor import DTensor

    local = replace(tensor._local_tensor).detach()
    return DTensor(local, tensor._spec, requires_grad=tensor.requires_grad)


def reduce_dtensor(tensor: Any, local: Any) -> tuple[Any, ...]:
    region = region_of(tensor)
    plain = None if region is None else tuple(region)
    return _dtensor, (local, plain, tensor._spec, tensor.requires_grad)


def reduce_device_mesh(mesh: Any) -> tuple[Any, ...]:
    """Apart from the value, since the table of ranks in it is no tensor to fill."""
    return _device_mesh, (pickle.dumps(mesh),)


def _dtensor(local: Any, _region: Any, spec: Any, requires_grad: bool) -> Any:
    from torch.distributed.tensor import DTensor

    spec._hash = None  # Hashes differ between processes.
    return DTensor(local, spec, requires_grad=requires_grad)


as_sent = _dtensor
"""Checkpoints name that function, so its name is a stored format."""


def own_dtensor(local: Any, region: Any, spec: Any, requires_grad: bool) -> Any:
    """In a message or a commit, where a piece must be the one that belongs here."""
    tensor, held = _dtensor(local, region, spec, requires_grad), region and Region(*region)
    if not adopt(tensor, held):
        raise RegionError(
            f"a DTensor holds {held or 'all of its tensor'}, which isn't this member's part of "
            "it. Nothing was consumed. Give `into` with that region, or pass on the DTensor's "
            "full_tensor() or to_local()."
        )
    return tensor


def any_dtensor(local: Any, region: Any, spec: Any, requires_grad: bool) -> Any:
    """In a call, which may carry every rank's piece. Another's can be read, but not mixed in."""
    import torch.distributed as dist

    tensor = _dtensor(local, region, spec, requires_grad)
    if not adopt(tensor, region and Region(*region)) and dist.is_initialized():
        tensor._spec = _with_own_mesh(spec)
        disown(tensor.device_mesh, "this DTensor is another rank's piece; use its to_local()")
    return tensor


def adopt(tensor: Any, region: Region | None) -> bool:
    """Make another process's DTensor this one's, if it holds the region that belongs here."""
    import torch.distributed as dist

    theirs, tensor._spec = tensor._spec, _with_own_mesh(tensor._spec)
    placed = dist.is_initialized() and _place(tensor.device_mesh, dist.get_rank())
    if (region_of(tensor) if placed else None) == region:
        return True
    tensor._spec = theirs
    return False


def disown(mesh: Any, reason: str | None) -> None:
    """Have torch refuse to mix the mesh with this rank's, and with a `reason` its collectives too.

    Meshes are equal whatever their ranks, but not across threads.
    """
    mesh._thread_id = -1 - getattr(mesh, "_rank", 0)
    if reason is not None:
        mesh._dim_group_names = [f"(none: {reason})"] * mesh.ndim


def _with_own_mesh(spec: Any) -> Any:
    """Other tensors share the mesh, and not all of them may belong here."""
    mesh = object.__new__(type(spec.mesh))
    vars(mesh).update(vars(spec.mesh))
    spec = copy.copy(spec)
    spec.mesh = mesh
    return spec


def _device_mesh(pickled: bytes) -> Any:
    mesh = pickle.loads(pickled)
    mesh._hash = None
    return mesh


def _place(mesh: Any, rank: int) -> bool:
    """A pickled mesh has its sender's coordinate, by which torch would cut rows here."""
    try:
        found = (mesh.mesh == rank).nonzero()
    except RuntimeError:  # A slice of a mesh that doesn't have this rank.
        return False
    if not len(found):
        return False
    mesh._rank, mesh._coordinate_on_dim = rank, tuple(found[0].tolist())
    if (root := getattr(mesh, "_root_mesh", None)) is not None:
        _place(root, rank)
    return True


def _cutting_order(tensor: Any) -> list[int]:
    """The mesh's axes, in the order in which they cut the tensor."""
    entries = getattr(tensor._spec, "shard_order", None) or ()
    stated = [axis for entry in entries for axis in entry.mesh_dims]
    return list(dict.fromkeys([*stated, *range(len(tensor.placements))]))


def _held(tensor: Any, axis: int, whole: _Runs, cuts: list[_Cut]) -> _Runs:
    """What the DTensor holds along one of its axes.

    Torch has two meanings for `_StridedShard`. `distribute_tensor` takes a part of each stripe,
    and then goes on cutting. FSDP2 says with it that the later axes of the mesh have cut first.
    They differ if the parts are uneven, and then the shard's own length nearly always decides.
    """
    first, last = [], []
    for position, cut in enumerate(cuts):
        if 1 < cut.stripes == math.prod(later.parts for later in cuts[position + 1 :]):
            last.append(cut._replace(stripes=1))
        else:
            first.append(cut)
    as_stated = functools.reduce(_apply, cuts, whole)
    as_fsdp = functools.reduce(_apply, first + last[::-1], whole) if last else as_stated
    if as_fsdp == as_stated:
        return as_stated
    length = tensor._local_tensor.shape[axis : axis + 1]
    fitting = [each for each in (as_stated, as_fsdp) if (_length(each),) == length]
    if len(fitting) == 1:
        return fitting[0]
    return as_fsdp if is_cut_by_fsdp(tensor._spec) else as_stated


def _apply(runs: _Runs, cut: _Cut) -> _Runs:
    stripes = (_chunk(runs, stripe, cut.stripes) for stripe in range(cut.stripes))
    return _joined([run for stripe in stripes for run in _chunk(stripe, cut.part, cut.parts)])


def _length(runs: _Runs) -> int:
    return sum(stop - start for start, stop in runs)


def _chunk(runs: _Runs, index: int, count: int) -> _Runs:
    """One of `count` parts, sized as by `torch.chunk`: the last ones may be short or empty."""
    size = -(-_length(runs) // count)
    low, high = index * size, (index + 1) * size
    part = []
    for start, stop in runs:
        first, last = max(low, 0), min(high, stop - start)
        if first < last:
            part.append((start + first, start + last))
        low, high = low - (stop - start), high - (stop - start)
    return part


def _joined(runs: _Runs) -> _Runs:
    joined: _Runs = []
    for start, stop in runs:
        if joined and joined[-1][1] == start:
            start = joined.pop()[0]
        joined.append((start, stop))
    return joined


REBUILDERS = [_device_mesh]
"""Checkpoints name it too."""
