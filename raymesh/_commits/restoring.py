"""`restore`: plans as a fetch does, gets all that it wants onto this host, and only then writes."""

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, Protocol

from raymesh._collector import collector_paused
from raymesh._commits.rank_view import RankView, Source, path_of
from raymesh._publishing import filling
from raymesh._publishing.fetch_guard import FetchGuard
from raymesh._publishing.neighbours import Opened
from raymesh._state.state import State, restore_state
from raymesh._state.stored import Keys, StoredTensor
from raymesh._values.documents import digest_of
from raymesh._values.layout import Layout, layout_of
from raymesh._values.packed import PackedValue, join, parts_around, parts_around_own
from raymesh._values.plan import PrivatePlan, plan_private_read
from raymesh._values.wants import Wants, irregular_leaves, want_into, want_listed
from raymesh.errors import ConfigError

_AROUND_ONE_LEAF = ("piece", "_subclassed", "_array_subclassed", "_set_attributes")


class Parts(Protocol):
    """Where the bytes of a commit's parts are."""

    @property
    def near(self) -> frozenset[int]:
        """The parts that can be read where they lie."""

    def open(self, plan: PrivatePlan, until: contextlib.ExitStack) -> dict[int, Opened]:
        """Blocks until each holder that the plan takes from can be read."""


def check_partial(into: Any, partial: bool) -> None:
    if partial and into is None:
        raise ConfigError("partial=True needs `into`, which says what to restore")


class CommitReader:
    def __init__(
        self,
        view: RankView,
        parts: Parts,
        split: Callable[..., PackedValue],
        device_type: str = "cpu",
        threads: int = 1,
    ) -> None:
        self._view = view
        self._parts = parts
        self._split = split
        self._device_type = device_type
        self._threads = threads

    def restore(self, into: Any, partial: bool) -> Any:
        if isinstance(into, State):
            if not partial:
                self._view.check_size(None)
            restore_state(into, self, partial=partial)
            return into
        return self._read(into, self._view.catalog.listings if into is None else (), partial)

    @property
    def tensors(self) -> Mapping[Keys, StoredTensor]:
        return self._view.tensors

    @property
    def has_grown(self) -> bool:
        return self._view.has_grown

    def is_on_every_rank(self, keys: Keys) -> bool:
        return self._view.is_on_every_rank(path_of(keys))

    def read(self, into: Any, whole: Collection[Keys]) -> Any:
        starts = tuple(map(path_of, whole))
        paths = [path for path in self._view.catalog.listings if path.startswith(starts)]
        return self._read(into, paths, partial=True)

    def _read(self, into: Any, whole: Collection[str], partial: bool) -> Any:
        """The listings in `whole` become new tensors, unless `into` has them."""
        view, catalog = self._view, self._view.catalog
        skeletons = {each.number: view.parts[each.number].skeleton_size for each in view.sources}
        with collector_paused():
            target = None if into is None else self._split(into, filling=True)
            layout = None if target is None else self._layout_of(target)
            filled = layout.outline.by_whole().keys() if layout else set()
            wanted = view.always_read.union(whole) - filled
            view.check_size(wanted | filled if partial else None)
            listings = {path: each for path, each in catalog.listings.items() if path in wanted}
            wants = [want_listed(catalog, listings, tuple(skeletons), self._device_type)]
            if target is not None and layout is not None:
                wants.append(self._want_into(target, layout, partial))
            plans = [plan_private_read(catalog, each, self._parts.near) for each in wants]
        own = {}
        with contextlib.ExitStack() as until:
            first, *rest = [
                filling.Reading(
                    1, catalog, each, plan.read, self._parts.open(plan, until), {}, self._threads
                )
                for each, plan in zip(wants, plans, strict=True)
            ]
            first = first._replace(skeletons=skeletons)
            new = filling.fill_leaves(first, self._device_type, None, FetchGuard())
            if target is not None:
                (reading,) = rest
                filling.check_ties(reading, target)
                filling.write_into(reading, target, FetchGuard())
                for path, leaf in reading.wants.leaves.items():
                    own[path] = target.outermost(target.leaves[leaf])
        values = [self._join(source, new, own) for source in view.sources]
        value = functools.reduce(filling.merged, values)
        is_into = target is not None and target.value is not None and filling.is_same(value, into)
        return into if is_into else value

    def _layout_of(self, into: PackedValue) -> Layout:
        """A tensor in a `PerRank` is filled only if this rank's in the commit is like it."""
        layout = layout_of(into, digest_of(into.head[0]))
        listings = self._view.catalog.listings
        for path, place in list(layout.outline.places.items()):
            is_per_rank = place.is_per_rank or self._view.is_per_rank(path)
            stored = listings.get(path)
            if is_per_rank and (not stored or str(stored.spec) != str(layout.specs[place.leaf])):
                del layout.outline.places[path]
        return layout

    def _want_into(self, into: PackedValue, layout: Layout, partial: bool) -> Wants:
        return want_into(
            self._view.catalog,
            (),
            layout,
            irregular_leaves(into),
            into.overlaps,
            partial=partial,
            cast=False,
            optional=self._view.on_some_ranks,
        )

    def _join(self, source: Source, new: filling.Leaves, own: dict[str, Any]) -> Any:
        found = new.by_path | own
        leaves = [next((found[p] for p in paths if p in found), None) for paths in source.paths]
        parts = _parts_around(leaves, new.by_path.values())
        is_own = source.number == self._view.own
        parts["PerRank"] = lambda value: value if is_own else None
        value = join(new.skeletons[source.number], parts)
        if unwanted := self._view.catalog.listings.keys() - found.keys():
            filling.prune(value, "value", unwanted, source.outline.key_steps)
        return value


def _parts_around(leaves: list[Any], new: Collection[Any]) -> dict[str, Callable[..., Any]]:
    """A new leaf gets the class and the attributes that it had. One of `into` stays as it is."""
    for_own = parts_around_own(leaves)
    for_new = parts_around(leaves, foreign_pieces=False)
    made = {id(each): each for each in new}

    def rebuild(name: str, *arguments: Any) -> Any:
        if made.keys().isdisjoint(map(id, arguments)):
            return for_own[name](*arguments)
        if (result := for_new[name](*arguments)) is not None:
            made[id(result)] = result
        return result

    return for_own | {name: functools.partial(rebuild, name) for name in _AROUND_ONE_LEAF}
