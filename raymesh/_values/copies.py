"""Makes a value within this process, from bytes that need no transport."""

from typing import Any

from raymesh._memory.devices import synchronize
from raymesh._values.into import match_into
from raymesh._values.packed import Head, PackedValue, allocate, read_manifest
from raymesh._values.staging import Item, copy


def items_in(head: Head, data: bytes | memoryview) -> list[Item]:
    """Of the carried leaves, whose bytes lie one after another."""
    manifest, view, start = read_manifest(head[1]), memoryview(data), 0
    items: list[Item] = []
    for index in manifest.carried:
        end = start + manifest.specs[index].nbytes
        items.append(view[start:end])
        start = end
    return items


def value_of(head: Head, items: list[Item], device_type: str, into: PackedValue | None) -> Any:
    packed = allocate(head, device_type, None) if into is None else match_into(head, into)
    synchronize(packed.events)
    copy(items, packed.carried())
    return packed.open()


def copy_of(packed: PackedValue, device_type: str) -> Any:
    synchronize(packed.events)
    return value_of(packed.head, packed.carried(), device_type, None)
