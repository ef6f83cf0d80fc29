"""The `.metadata` by which `torch.distributed.checkpoint` finds each key in the parts' files.

Keys are made as torch makes them. An entry that it couldn't load is left out: a piece inside an
object or a tuple, a value that plain pickle can't store, and a key that two entries would share.
Where ranks differ, torch gets the lowest one's value. A tensor for which that would be wrong has
a key for each variant instead, which ends in `rank<number>`.
"""

import contextlib
import io
import pickle
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from raymesh._checkpoints.index import METADATA
from raymesh._commits.bystander import join_as_bystander
from raymesh._commits.orders import CommitPart, WriteMetadata
from raymesh._commits.parts import PartLayout
from raymesh._memory.addresses import bare_view
from raymesh._memory.segments import Segment
from raymesh._values import tensors
from raymesh._values.documents import digest_of
from raymesh._values.outline import is_table
from raymesh._values.packed import parts_around_own
from raymesh._values.recipes import join_without_objects
from raymesh._values.samples import may_differ
from raymesh._values.tensors import Spec
from raymesh._values.tiles import Box

Span = tuple[int, int]
"""An item's offset and length in its file."""
_Keys = tuple[str | int, ...]

_DCP_VERSION = "1.0.0"
_MAX_DEPTH = 64
"""A dictionary may hold itself."""
_importing = threading.Lock()


class DcpEntry(NamedTuple):
    keys: _Keys
    exact: str
    """Tells apart the keys that torch doesn't, such as 1 and "1"."""
    dtype: str | None
    """`None` for a value, which has one chunk."""
    shape: tuple[int, ...]
    chunks: list[tuple[Box, Span]]
    is_none: bool = False
    """Such a value gives way to any other rank's."""
    variant: int | None = None


class _PieceStandIn:
    """Also stands for a leaf that the part leaves out."""

    def __reduce__(self) -> Any:
        raise pickle.PicklingError("a piece is no value of its own")


def import_dcp() -> None:
    """Call this while the user's thread imports nothing: torch breaks if two threads do."""
    with _importing:
        import torch.distributed.checkpoint  # noqa: F401


def torch_dtype(spec: Spec) -> str | None:
    if spec.kind != "array":
        return str(spec.dtype)
    import numpy
    import torch

    with contextlib.suppress(TypeError, ValueError):
        return str(torch.from_numpy(numpy.empty(0, spec.dtype)).dtype).removeprefix("torch.")
    return None


def list_entries(
    part: CommitPart,
    described: PartLayout,
    segment: Segment,
    chunks: dict[int, list[tuple[Box, Span]]],
    add_value: Callable[[bytes], Span] | None,
) -> list[DcpEntry]:
    """`chunks` are by leaf, and `add_value` writes a saved value."""
    import torch

    specs, places = described.layout.specs, described.layout.outline.places
    leaves = _leaves(part, described, segment)
    shapes = {place.leaf: place.region.shape for place in places.values() if place.region}
    numbers = {
        id(leaf): number
        for number, leaf in enumerate(leaves)
        if isinstance(leaf, _PieceStandIn | torch.Tensor)
    }
    bound = {
        place.leaf
        for path, place in places.items()
        if place.leaf in part.own and not may_differ(path, specs[place.leaf].shape)
    }
    skeleton = bytes(bare_view(segment.start, part.skeleton_size))
    stand_ins = parts_around_own(leaves)
    stand_ins["PerRank"] = lambda value: value if 0 in part.ranks else None
    try:
        state = join_as_bystander(skeleton, stand_ins)
    except Exception:  # An object needs its pieces, or a module that the driver lacks.
        state = join_without_objects(skeleton, stand_ins)
    entries = []
    for path, value in _flatten((), state if isinstance(state, Mapping) else {"state": state}):
        keys = tuple([key if in_list else str(key) for key, in_list in path])
        if (number := numbers.get(id(value))) is not None:
            if dtype := torch_dtype(specs[number]):
                shape = shapes.get(number, specs[number].shape)
                variant = part.own.get(number)
                keys += (f"rank{variant}",) * (number in bound)
                found = chunks.get(number, [])
                entries.append(DcpEntry(keys, repr(path), dtype, shape, found, variant=variant))
        elif add_value is not None and (saved := _saved(value)) is not None:
            chunk = (), add_value(saved)
            entries.append(DcpEntry(keys, repr(path), None, (), [chunk], is_none=value is None))
    return entries


def write_metadata(order: WriteMetadata) -> str:
    import torch
    from torch.distributed.checkpoint import metadata as dcp
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    by_key: dict[str, list[tuple[str, DcpEntry]]] = {}
    for name, document in order.entries.items():
        for entry in document.read():
            by_key.setdefault(".".join(map(str, entry.keys)), []).append((name, entry))
    metadata = dcp.Metadata({}, {}, {}, dcp.StorageMeta(), _DCP_VERSION)
    for key, found in by_key.items():
        name, first = min(found, key=lambda each: each[1].is_none)
        if any(entry.exact != first.exact for _, entry in found):
            continue
        metadata.planner_data[key] = first.keys
        if first.dtype is None:
            metadata.state_dict_metadata[key] = dcp.BytesStorageMetadata()
            metadata.storage_data[dcp.MetadataIndex(key)] = _StorageInfo(name, *first.chunks[0][1])
            continue
        properties = dcp.TensorProperties(getattr(torch, first.dtype))
        tensor = dcp.TensorStorageMetadata(properties, torch.Size(first.shape), [])
        metadata.state_dict_metadata[key] = tensor
        for name, entry in found:
            for box, span in entry.chunks if entry.dtype and entry.variant == first.variant else ():
                offsets = torch.Size([start for start, _ in box])
                sizes = torch.Size([stop - start for start, stop in box])
                index = dcp.MetadataIndex(key, offsets, len(tensor.chunks))
                tensor.chunks.append(dcp.ChunkStorageMetadata(offsets, sizes))
                metadata.storage_data[index] = _StorageInfo(name, *span)
    pickled = pickle.dumps(metadata)
    order.folder.write(METADATA, lambda file: file.write(pickled))
    return digest_of(pickled)


def _leaves(part: CommitPart, described: PartLayout, segment: Segment) -> list[Any]:
    """Those that the user's classes may see while they are unpickled get copies."""
    layout = described.layout._replace(absent=part.absent)
    places = layout.outline.places
    pieces = part.absent.union(places[path].leaf for path in described.pieces)
    exposed = {place.leaf for place in places.values() if place.in_object}
    leaves: list[Any] = []
    for leaf, (spec, offset) in enumerate(zip(layout.specs, layout.offsets()[0], strict=True)):
        if leaf in pieces:
            leaves.append(_PieceStandIn())
            continue
        memory: Any = bare_view(segment.start + offset, spec.nbytes)
        memory = bytearray(memory) if leaf in exposed else memory
        flat = tensors.over(memory, 0, spec) if spec.nbytes else tensors.empty(spec, "cpu", None)
        leaves.append(tensors.restore_view(flat, spec, shared=False))
    return leaves


def _flatten(path: tuple[tuple[Any, bool], ...], value: Any) -> Iterator[tuple[Any, Any]]:
    if len(path) < _MAX_DEPTH and _is_entered(value):
        in_list = isinstance(value, list)
        for key, inner in enumerate(value) if in_list else value.items():
            yield from _flatten((*path, (key, in_list)), inner)
    else:
        yield path, value


def _is_entered(value: Any, depth: int = _MAX_DEPTH) -> bool:
    """Every mapping but a table is, and a list that has a mapping or a tensor in it."""
    if isinstance(value, list) and depth:
        kinds = (_PieceStandIn, *tensors.plain_tensor_types())
        return any(isinstance(each, kinds) or _is_entered(each, depth - 1) for each in value)
    return isinstance(value, Mapping) and not is_table(value)


def _saved(value: Any) -> bytes | None:
    import torch

    file = io.BytesIO()
    try:
        torch.save(value, file)
    except (pickle.PicklingError, AttributeError, TypeError):
        return None
    return file.getvalue()
