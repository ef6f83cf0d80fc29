"""The last step of a fetch: copies into the reader's tensors, and builds the value around them."""

import functools
import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from raymesh._memory.addresses import start_of_buffer, start_of_leaf
from raymesh._memory.buffers import Pool
from raymesh._memory.devices import synchronize
from raymesh._memory.threads import run_in_threads
from raymesh._publishing.fetch_guard import FetchGuard
from raymesh._publishing.neighbours import Opened
from raymesh._values import tensors
from raymesh._values.catalog import Catalog
from raymesh._values.moves import Move, make_moves
from raymesh._values.packed import (
    PackedValue,
    allocate,
    join,
    parts_around,
    parts_around_own,
    read_manifest,
)
from raymesh._values.plan import ReadPlan
from raymesh._values.shared_targets import check_agreement, trial_tensor
from raymesh._values.wants import Wants

_DICTIONARIES = (dict, OrderedDict, defaultdict)
_ATOMS = (type(None), bool, int, float, str, bytes)


class Reading(NamedTuple):
    """A version whose regions are all on this host, and open."""

    version: int
    catalog: Catalog
    wants: Wants
    plan: ReadPlan
    opened: dict[int, Opened]
    skeletons: dict[int, int]
    """The size of each distinct one, by part."""
    threads: int


class Leaves(NamedTuple):
    """New tensors that have been filled, without the value around them."""

    by_path: dict[str, Any]
    skeletons: dict[int, bytes]


def check_ties(reading: Reading, into: PackedValue) -> None:
    """Raises if `into` ties tensors whose sources differ. Call it before `fill_into`."""
    specs, doubtful = into.manifest.specs, reading.wants.doubtful
    trials = [[trial_tensor(specs[each.leaf]) for each in tie] for tie in doubtful]
    buffers = list(itertools.chain(*trials))[::-1]  # They count down from -1.
    sources = {holder: opened.start for holder, opened in reading.opened.items()}
    places = sources, list(map(start_of_leaf, buffers)), buffers
    jobs = [functools.partial(make_moves, window, *places) for window in reading.plan.trials]
    run_in_threads(jobs, reading.threads)
    for tie, filled in zip(doubtful, trials, strict=True):
        check_agreement(tie, into.leaves, filled)


def write_into(reading: Reading, into: PackedValue, guard: FetchGuard) -> dict[int, bytes]:
    """Fills the tensors, and returns the skeletons."""
    into.stop_unless_intact()
    with guard.writing():  # Before and after, for a fetch that ends in between.
        into.mark_written()
    skeletons = _copy(reading, into, guard)
    with guard.writing():
        into.mark_written()
    into.stop_unless_intact()
    guard.settle(reading.version)
    return skeletons


def fill_into(reading: Reading, into: PackedValue, guard: FetchGuard) -> Any:
    skeletons = write_into(reading, into, guard)
    if into.value is not None and list(skeletons.values()) == [into.head[0]]:
        return into.value
    own = {path: into.outermost(into.leaves[leaf]) for path, leaf in reading.wants.leaves.items()}
    unwanted = reading.catalog.listings.keys() - own.keys()
    values = []
    for part, skeleton in skeletons.items():
        paths = reading.catalog.paths[part]
        leaves = [next((own[path] for path in each if path in own), None) for each in paths]
        values.append(join(skeleton, parts_around_own(leaves)))
        if unwanted:
            prune(values[-1], "value", unwanted, reading.catalog.key_steps[part])
    value = functools.reduce(merged, values)
    return into.value if into.value is not None and is_same(value, into.value) else value


def fill_new(reading: Reading, device_type: str, pool: Pool | None, guard: FetchGuard) -> Any:
    around = functools.partial(parts_around, foreign_pieces=False)
    return join_parts(reading.catalog, fill_leaves(reading, device_type, pool, guard), around)


def fill_leaves(reading: Reading, device_type: str, pool: Pool | None, guard: FetchGuard) -> Leaves:
    specs = read_manifest(reading.wants.manifest).specs
    given = {
        leaf: tensors.over(reading.opened[holder].memory, offset, specs[leaf])
        for leaf, (holder, offset) in reading.plan.in_place.items()
    }
    target = allocate((b"", reading.wants.manifest), device_type, pool, given)
    skeletons = _copy(reading, target, guard)
    by_path = {path: target.leaves[leaf] for path, leaf in reading.wants.leaves.items()}
    return Leaves(by_path, skeletons)


def join_parts(catalog: Catalog, leaves: Leaves, around: Callable[[list[Any]], Any]) -> Any:
    """The ranks' values as one. `around` gives what the names in a skeleton stand for."""
    values = [
        join(skeleton, around([leaves.by_path[paths[0]] for paths in catalog.paths[part]]))
        for part, skeleton in leaves.skeletons.items()
    ]
    return functools.reduce(merged, values)


def _copy(reading: Reading, target: PackedValue, guard: FetchGuard) -> dict[int, bytes]:
    """Returns the skeletons."""
    synchronize(target.events)
    rooms = {part: bytearray(reading.catalog.wholes[part].shape[0]) for part in reading.skeletons}
    starts = target.starts or list(map(start_of_leaf, target.leaves))
    starts = [*starts, *map(start_of_buffer, rooms.values())]
    sources = {holder: opened.start for holder, opened in reading.opened.items()}

    def write(window: list[Move]) -> None:
        with guard.writing():
            make_moves(window, sources, starts, target.leaves)

    jobs = [functools.partial(write, window) for window in reading.plan.windows]
    run_in_threads(jobs, 1 if target.events else reading.threads)
    return {part: bytes(memoryview(rooms[part])[:size]) for part, size in reading.skeletons.items()}


def merged(lower: Any, higher: Any) -> Any:
    """Two ranks' values as one. The first gives what both have, unless it has `None`."""
    if type(lower) in _DICTIONARIES and type(higher) in _DICTIONARIES:
        for key, value in higher.items():
            if type(key) is str and key == "param_groups":
                _add_param_groups(lower.get(key), value)
            lower[key] = merged(lower[key], value) if key in lower else value
    return higher if lower is None else lower


def _add_param_groups(lower: Any, higher: Any) -> None:
    """An optimizer's groups are in a list, so those of a pipeline's later stages would be lost."""
    if _are_named_groups(lower) and _are_named_groups(higher):
        known = {name for group in lower for name in group["params"]}
        for group in higher:
            if names := [name for name in group["params"] if name not in known]:
                lower.append(group | {"params": names})


def _are_named_groups(groups: Any) -> bool:
    return type(groups) is list and all(
        type(group) is dict
        and type(group.get("params")) is list
        and all(type(name) is str for name in group["params"])
        for group in groups
    )


def prune(value: Any, path: str, unwanted: set[str], key_steps: dict[str, list[str]]) -> None:
    """Takes what `partial` has left out of its dictionary. Anywhere else it is `None`."""
    if type(value) in _DICTIONARIES:
        steps = key_steps.get(path) or [f"[{key!r}]" for key in value]
        if len(steps) != len(value):  # Its keys were tensors, and are all `None` now.
            return
        for key, step in zip(list(value), steps, strict=True):
            if path + step in unwanted:
                del value[key]
            elif path.count("[") < 32:  # A dictionary may hold itself.
                prune(value[key], path + step, unwanted, key_steps)


def is_same(value: Any, into: Any, depth: int = 32) -> bool:
    if value is into or not depth:
        return value is into
    if type(value) in _DICTIONARIES and type(into) in _DICTIONARIES:
        same_keys = value.keys() == into.keys()
        return same_keys and all(is_same(value[key], into[key], depth - 1) for key in value)
    if type(value) is not type(into):
        return False
    if type(value) in (list, tuple):
        pairs = zip(value, into, strict=False)
        return len(value) == len(into) and all(is_same(*pair, depth - 1) for pair in pairs)
    return type(value) in _ATOMS and bool(value == into)
