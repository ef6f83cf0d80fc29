"""What one read wants of a version, and what it has learnt while trying to get that."""

import enum
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from raymesh._publishing.fetch_guard import FetchGuard
from raymesh._publishing.plan_cache import KeyCache
from raymesh._values.catalog import Catalog, Listing
from raymesh._values.documents import Document, digest_of
from raymesh._values.layout import Layout, layout_of
from raymesh._values.packed import PackedValue
from raymesh._values.wants import Irregular, Wants, irregular_leaves, want_into, want_listed


class Portion(enum.Enum):
    """How much a read without `into` wants."""

    STRUCTURE = enum.auto()
    """The value without its tensors."""
    VALUE = enum.auto()
    ALL_COPIES = enum.auto()
    """The value, and also the exact copies of the small tensors that `dtype=` has rounded."""


@dataclass
class Target:
    """An `into`, described on the caller's thread while it is as it was given."""

    packed: PackedValue
    name: Hashable
    """The same for every `into` of one layout."""
    layout: Layout
    irregular: Irregular
    wants_value: bool = True

    @staticmethod
    def of(into: PackedValue, cache: KeyCache) -> "Target":
        skeleton = digest_of(into.head[0])

        def describe() -> tuple[str, Layout]:
            layout = layout_of(into, skeleton)
            return Document.of(layout).digest, layout

        name = (skeleton, digest_of(into.head[1]), tuple(into.regions))
        digest, layout = cache.targets.compute(name, describe)
        irregular = irregular_leaves(into)
        return Target(into, (digest, irregular, into.overlaps), layout, irregular)


@dataclass
class VersionRead:
    wanted: Target | Portion | tuple[str, ...]
    """A tuple has the paths of tensors, which are wanted whole and exact."""
    threads: int = 1
    device_type: str = "cpu"
    partial: bool = False
    cast: bool = False
    copy: bool = True
    is_private: bool = False
    """Whether what comes from other hosts is for this read alone, and is dropped after it."""
    guard: FetchGuard = field(default_factory=FetchGuard)
    unreachable: set[str] = field(default_factory=set)
    incomplete: int = 0
    """A version of which this read has found a region missing."""
    attempts: Counter[int] = field(default_factory=Counter)
    """By version."""

    @property
    def into(self) -> PackedValue | None:
        return self.wanted.packed if isinstance(self.wanted, Target) else None

    @property
    def name(self) -> Hashable:
        """The same for reads that want the same."""
        wanted = self.wanted.name if isinstance(self.wanted, Target) else self.wanted
        return wanted, self.device_type, self.partial, self.cast, self.copy

    def wants(self, catalog: Catalog, skeletons: tuple[int, ...]) -> Wants:
        wanted = self.wanted
        if not isinstance(wanted, Target):
            return want_listed(catalog, _listings(catalog, wanted), skeletons, self.device_type)
        return want_into(
            catalog,
            skeletons,
            wanted.layout,
            wanted.irregular,
            wanted.packed.overlaps,
            partial=self.partial,
            cast=self.cast,
        )


def exact_listing(catalog: Catalog, path: str) -> Listing:
    return catalog.whole_listing(catalog.exact.get(path) or catalog.listings[path])


def _listings(catalog: Catalog, wanted: Portion | tuple[str, ...]) -> dict[str, Listing]:
    if wanted is Portion.STRUCTURE:
        return {}
    if wanted is Portion.VALUE:
        return catalog.listings
    if wanted is Portion.ALL_COPIES:
        exact = {
            f"{path}, exact": each._replace(tied_to=None) for path, each in catalog.exact.items()
        }
        return catalog.listings | exact
    return {path: exact_listing(catalog, path) for path in wanted}
