"""One part of a sharded commit as a file, which `torch.distributed.checkpoint` reads too.

The file is a row of items, each written by `torch.save`, and then an index. That is a pickle of
plain values: the state's skeleton, manifest and regions, and for each item its length, its digest,
and where in which leaf it belongs. Layouts are made anew from those, so they are no stored format.
"""

import io
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from raymesh._commits import dcp_metadata
from raymesh._commits.dcp_metadata import Span
from raymesh._commits.orders import CommitPart, PartFile, WritePart
from raymesh._commits.parts import PartLayout, describe_part
from raymesh._memory.addresses import bare_view, start_of, start_of_buffer
from raymesh._memory.segments import Segment
from raymesh._memory.strided import copy_view
from raymesh._values.documents import Document, digest_of
from raymesh._values.moves import views_of
from raymesh._values.packed import PackedValue
from raymesh._values.pieces import Region
from raymesh._values.tensors import Spec
from raymesh._values.tiles import Tile, dense_strides


class DamagedPart(Exception):
    pass


def write_part(
    order: WritePart, segment: Segment, on_copied: Callable[[], object]
) -> tuple[PartFile, Document]:
    """`on_copied` is called once the segment isn't needed, which may be long before the end."""
    described: PartLayout = order.part.layout.read()
    skeleton = bytes(bare_view(segment.start, order.part.skeleton_size))
    offsets, specs = described.layout.offsets()[0], described.layout.specs
    with open(order.path, "xb") as file:
        items, spans = _ItemWriter(file), dict[Tile, Span]()
        for leaf, tiles in order.owned.items():
            for tile in tiles:
                # Tied leaves have the same tiles, and each piece of a `Slices` has those of all.
                if tile not in spans and 0 <= tile.offset - offsets[leaf] < specs[leaf].nbytes:
                    place = (
                        leaf,
                        tile.box,
                        tile.offset - offsets[leaf],
                        tile.strides,
                        tile.itemsize,
                    )
                    spans[tile] = items.add(_as_tensor(segment, tile, specs[leaf]), place)
        chunks = {
            leaf: [(tile.box, spans[tile]) for tile in tiles] for leaf, tiles in order.owned.items()
        }
        entries = dcp_metadata.list_entries(
            skeleton, described, segment, chunks, items.add if order.with_values else None
        )
        on_copied()
        regions = [region and tuple(region) for region in described.regions]
        index, offset = (
            pickle.dumps((skeleton, described.manifest, regions, items.index), 5),
            file.tell(),
        )
        file.write(index)
        file.flush()
        os.fsync(file.fileno())
    written = PartFile(Path(order.path).name, offset + len(index), offset, digest_of(index))
    return written, Document.of(entries)


def read_part(directory: str, facts: PartFile, allocate: Callable[[int], Segment]) -> CommitPart:
    """Nothing is unpickled before its digest has been checked."""
    import torch

    with open(Path(directory, facts.name), "rb") as file:

        def read(length: int, digest: str) -> bytes:
            if digest_of(data := file.read(length)) != digest:
                raise DamagedPart(f"a checksum in {facts.name} is wrong")
            return data

        file.seek(facts.index_offset)
        skeleton, manifest, regions, items = pickle.loads(read(-1, facts.index_digest))
        packed = PackedValue((skeleton, manifest), [], [], [])
        packed.regions = [region and Region(*region) for region in regions]
        part, layout = describe_part(packed)
        segment, offsets = allocate(part.size), layout.offsets()[0]
        for step in segment.allocation_steps(part.size):
            step()
        bare_view(segment.start, len(skeleton))[:] = skeleton
        file.seek(0)
        for length, digest, place in items:
            data = read(length, digest)
            if place is not None:
                leaf, box, offset, strides, itemsize = place
                tile = Tile(0, box, offsets[leaf] + offset, strides, itemsize)
                tensor = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
                source, target = views_of(tile, [_dense(tile), tile])
                copy_view(segment.start, target, start_of(tensor), source)
    stored = {offsets[place[0]] for _, _, place in items if place is not None}
    stored.update(offsets[place.leaf] for place in layout.outline.places.values() if place.whole)
    return part._replace(
        absent=frozenset(leaf for leaf, at in enumerate(offsets) if at not in stored)
    )


class _ItemWriter:
    """The file that `torch.save` is given."""

    def __init__(self, file: BinaryIO) -> None:
        import xxhash

        self.index: list[tuple[int, str, Any]] = []
        self._file = file
        self._digest = xxhash.xxh3_128()
        self._error: OSError | None = None

    def add(self, item: Any, place: Any = None) -> Span:
        """A tensor, or what `torch.save` has made of a value."""
        import torch

        offset = self._file.tell()
        self._digest.reset()
        if isinstance(item, bytes):
            self.write(item)
        else:
            torch.save(item, self)  # type: ignore[arg-type]
        if self._error is not None:
            raise self._error
        self.index.append((self._file.tell() - offset, self._digest.hexdigest(), place))
        return offset, self.index[-1][0]

    def write(self, data: Any) -> int:
        try:
            if self._error is None:
                self._file.write(data)
                self._digest.update(data)
        except OSError as error:  # torch would raise an error of its own over it.
            self._error = error
        return len(data)

    def flush(self) -> None:
        pass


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
