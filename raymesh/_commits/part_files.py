"""One part of a commit as a file, which `torch.distributed.checkpoint` reads too.

The file is a row of items, each written by `torch.save`, and then an index. That is a pickle of
plain values: the state's skeleton, manifest and regions, and for each item its length, its digest,
and where in which leaf it belongs. Format 4 adds the part's ranks and its own leaves. Layouts are
made anew from those, so they are no stored format.
"""

import contextlib
import io
import pickle
from collections.abc import Callable, Iterable
from typing import Any, BinaryIO, NamedTuple

from raymesh._checkpoints.folder import Folder
from raymesh._checkpoints.index import PartFile
from raymesh._commits import dcp_metadata
from raymesh._commits.dcp_metadata import Span
from raymesh._commits.orders import CommitPart, WritePart
from raymesh._commits.parts import PartLayout, describe_part
from raymesh._memory.addresses import bare_view, start_of, start_of_buffer
from raymesh._memory.segments import Segment
from raymesh._memory.strided import copy_view
from raymesh._values.documents import Document, digest_of
from raymesh._values.layout import Layout
from raymesh._values.moves import views_of
from raymesh._values.packed import PackedValue
from raymesh._values.pieces import Region
from raymesh._values.tensors import Spec
from raymesh._values.tiles import Tile, dense_strides

_SAMPLED = 512


class DamagedPart(Exception):
    pass


class StoredTile(NamedTuple):
    span: Span
    digest: str
    tile: Tile | None
    """Its place in the part's snapshot. `None` for a value, which only torch reads."""


class StoredPart(NamedTuple):
    """What a file's index says."""

    folder: Folder
    name: str
    part: CommitPart
    skeleton: bytes
    items: list[StoredTile]


def write_part(
    order: WritePart, use_snapshot: Callable[[], contextlib.AbstractContextManager[Segment]]
) -> tuple[PartFile, Document]:
    """The snapshot is used only until its bytes are copied, which may be long before the end."""
    dcp_metadata.import_dcp()
    part = order.part
    described: PartLayout = part.layout.read()
    layout = described.layout._replace(absent=part.absent)

    def fill(file: BinaryIO) -> tuple[PartFile, Document]:
        items = _ItemWriter(file)
        with use_snapshot() as segment:
            skeleton = bytes(bare_view(segment.start, part.skeleton_size))
            spans = _write_tiles(items, segment, layout, order)
            chunks = {
                leaf: [(tile.box, spans[tile]) for tile in tiles]
                for leaf, tiles in order.owned.items()
            }
            add_value = items.add if order.with_values else None
            entries = dcp_metadata.list_entries(part, described, segment, chunks, add_value)
        regions = [region and tuple(region) for region in described.regions]
        contents = skeleton, described.manifest, regions, items.index, part.ranks, dict(part.own)
        index = pickle.dumps(contents, 5)
        file.write(index)
        size = items.size + len(index)
        written = PartFile(order.name, size, items.size, digest_of(index), items.has_nans)
        return written, Document.of(entries)

    return order.folder.write(order.name, fill)


def read_index(folder: Folder, facts: PartFile) -> StoredPart:
    """Nothing is unpickled before its digest has been checked."""
    span = facts.index_offset, facts.size - facts.index_offset
    index = folder.read(facts.name, lambda file: _read(file, facts.name, span, facts.index_digest))
    skeleton, manifest, regions, items, *since_format_4 = pickle.loads(index)
    ranks, own = since_format_4 or ((), {})
    packed = PackedValue((skeleton, manifest), [], [], [])
    packed.regions = [region and Region(*region) for region in regions]
    part, (layout, *_) = describe_part(packed)
    absent = layout.all_but({place[0] for _, _, place in items if place is not None})
    offsets, size = layout._replace(absent=absent).offsets()
    stored = []
    position = 0
    for length, digest, place in items:
        tile = None
        if place is not None:
            leaf, box, offset, strides, itemsize = place
            tile = Tile(0, box, offsets[leaf] + offset, strides, itemsize)
        stored.append(StoredTile((position, length), digest, tile))
        position += length
    part = part._replace(size=size, absent=absent, ranks=ranks, own=own)
    return StoredPart(folder, facts.name, part, skeleton, stored)


def read_items(stored: StoredPart, items: Iterable[StoredTile], segment: Segment) -> None:
    """Checks some of a part's items, and puts them and its skeleton in their places."""
    items = list(items)

    def read(file: BinaryIO) -> None:
        for span, digest, tile in items:
            data = _read(file, stored.name, span, digest)
            if tile is not None:
                import torch

                tensor = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
                source, target = views_of(tile, [_dense(tile), tile])
                copy_view(segment.start, target, start_of(tensor), source)

    for step in segment.allocation_steps(stored.part.size):
        step()
    bare_view(segment.start, len(stored.skeleton))[:] = stored.skeleton
    if items:
        stored.folder.read(stored.name, read)


def _read(file: BinaryIO, name: str, span: Span, digest: str) -> bytes:
    file.seek(span[0])
    data = file.read(span[1])
    if digest_of(data) != digest:
        raise DamagedPart(f"a checksum in {name} is wrong")
    return data


def _write_tiles(
    items: "_ItemWriter", segment: Segment, layout: Layout, order: WritePart
) -> dict[Tile, Span]:
    offsets = layout.offsets()[0]
    spans: dict[Tile, Span] = {}
    for leaf, tiles in order.owned.items():
        spec = layout.specs[leaf]
        for tile in tiles:
            offset = tile.offset - offsets[leaf]
            # Tied leaves have the same tiles, and each piece of a `Slices` has those of all.
            if tile not in spans and 0 <= offset < spec.nbytes:
                place = leaf, tile.box, offset, tile.strides, tile.itemsize
                spans[tile] = items.add(_as_tensor(segment, tile, spec), place)
    return spans


class _ItemWriter:
    """The file that `torch.save` is given."""

    def __init__(self, file: BinaryIO) -> None:
        import xxhash

        self.index: list[tuple[int, str, Any]] = []
        self.size = 0
        self.has_nans = False
        self._file = file
        self._digest = xxhash.xxh3_128()
        self._error: OSError | None = None

    def add(self, item: Any, place: Any = None) -> Span:
        """A tensor, or what `torch.save` has made of a value."""
        import torch

        offset = self.size
        self._digest.reset()
        if isinstance(item, bytes):
            self.write(item)
        else:
            torch.save(item, self)  # type: ignore[arg-type]
            self.has_nans = self.has_nans or _has_nans(item)
        if self._error is not None:
            raise self._error
        self.index.append((self.size - offset, self._digest.hexdigest(), place))
        return offset, self.size - offset

    def write(self, data: Any) -> int:
        try:
            if self._error is None:
                self._file.write(data)
                self._digest.update(data)
                self.size += len(data)
        except OSError as error:  # torch would raise an error of its own over it.
            self._error = error
        return len(data)

    def flush(self) -> None:
        pass


def _has_nans(tensor: Any) -> bool:
    """By a sample, since NaNs spread. A scalar, such as a best loss, may rightly be one."""
    if not tensor.dim() or not tensor.is_floating_point() or tensor.itemsize < 2:
        return False
    return bool(tensor.view(-1)[:: (tensor.numel() // _SAMPLED) | 1].isnan().any())


def _dense(tile: Tile) -> Tile:
    return tile._replace(offset=0, strides=dense_strides(tile.shape, tile.itemsize))


def _as_tensor(segment: Segment, tile: Tile, spec: Spec) -> Any:
    """In row-major order, and in a storage of its own size, since torch saves all of that."""
    import torch

    source, target = views_of(tile, [tile, _dense(tile)])
    memory = bare_view(segment.start + tile.offset, tile.nbytes)
    if source.shape:
        memory = memoryview(bytearray(tile.nbytes))
        copy_view(start_of_buffer(memory), target, segment.start, source)
    if (dtype := dcp_metadata.torch_dtype(spec)) is None:
        return torch.frombuffer(memory, dtype=torch.uint8)
    return torch.frombuffer(memory, dtype=getattr(torch, dtype)).view(tile.shape)
