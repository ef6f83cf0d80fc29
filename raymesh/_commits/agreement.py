"""Works out where the ranks' states agree, and so what each rank must add to a commit. Pure."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from raymesh._commits.orders import CommitPart
from raymesh._commits.parts import SMALL, PartLayout, divide_ownership, read_layouts
from raymesh._values.catalog import has_elements
from raymesh._values.layout import UNNAMED, Layout
from raymesh._values.outline import Place
from raymesh._values.pieces import Region
from raymesh._values.samples import DIGEST_SIZE, may_differ
from raymesh.errors import ConfigError

_MOST_FROM_OTHER_RANKS = 256 << 20
"""The driver holds no state to which the ranks after the first add more bytes than this."""


class Contribution(NamedTuple):
    """What one rank's part is like, for as long as the same tensors differ."""

    size: int
    absent: frozenset[int]
    own: dict[int, int]
    has_tensors: bool
    """Whether it has any that no lower rank has."""


class Allotment(NamedTuple):
    contributions: list[Contribution]
    is_sharded: bool
    size_bound: str | None
    """The path of a tensor that differs so that no other size of the group can be right."""

    def parts(self, described: Sequence[CommitPart]) -> list[CommitPart]:
        """A rank that adds nothing joins the lowest one with its skeleton."""
        ranks: dict[int, list[int]] = {}
        lowest: dict[str, int] = {}
        for rank, part in enumerate(described):
            first = lowest.setdefault(part.skeleton, rank)
            giver = rank if self.contributions[rank].has_tensors else first
            ranks.setdefault(giver, []).append(rank)
        parts = []
        for rank, alike in ranks.items():
            size, absent, own, _ = self.contributions[rank]
            part = described[rank]
            parts.append(part._replace(size=size, absent=absent, own=own, ranks=tuple(alike)))
        return parts


class _Holders(NamedTuple):
    """The ranks of one layout, and their places under one name."""

    ranks: list[int]
    layout: Layout
    places: list[Place]

    @property
    def specs(self) -> list[str]:
        return [str(self.layout.specs[place.leaf]) for place in self.places]

    @property
    def is_empty_piece(self) -> bool:
        specs = self.layout.specs
        return not any(
            place.region is None or has_elements(place, specs[place.leaf]) for place in self.places
        )


_Regions = tuple[Region | None, ...]


class Agreement:
    """It serves every commit in which the ranks have these layouts."""

    def __init__(self, parts: Sequence[CommitPart]) -> None:
        self.compares_pieces = False
        self._parts = [part._replace(ranks=(rank,)) for rank, part in enumerate(parts)]
        self._layouts = read_layouts(parts)
        self._alike: defaultdict[str, list[int]] = defaultdict(list)
        """The ranks, by their layout's digest."""
        for rank, part in enumerate(parts):
            self._alike[part.layout.digest].append(rank)
        self._held: defaultdict[str, defaultdict[_Regions, list[_Holders]]]
        self._held = defaultdict(lambda: defaultdict(list))
        for ranks in self._alike.values():
            self._add_holders(ranks)
        self._unlike = self._find_unlike_structures()
        """The names that differ whatever their elements are."""
        self._pair_samples()

    def differing(self, samples: Sequence[bytes]) -> frozenset[str]:
        """`samples` has each rank's digests."""
        import numpy

        if not self._compared:
            return frozenset(self._unlike)
        digests = numpy.frombuffer(b"".join(samples), f"u{DIGEST_SIZE}")
        ours, theirs, names = self._pairs
        found = numpy.unique(names[digests[ours] != digests[theirs]])
        return frozenset(self._unlike.union(self._compared[number] for number in found))

    def _add_holders(self, ranks: list[int]) -> None:
        layout = self._layouts[ranks[0]].layout
        for name, paths in layout.outline.by_whole().items():
            places = [layout.outline.places[path] for path in paths]
            if not places[0].is_per_rank:
                regions = tuple([place.region for place in places])
                self._held[name][regions].append(_Holders(ranks, layout, places))

    def _find_unlike_structures(self) -> set[str]:
        """Only dictionaries are merged. Any other value must have its tensors on every rank."""
        having: Counter[str] = Counter()
        keyed: Counter[str] = Counter()
        marked: Counter[str] = Counter()
        for ranks in self._alike.values():
            outline = self._layouts[ranks[0]].layout.outline
            for entry, is_keyed in outline.entries.items():
                having[entry] += len(ranks)
                keyed[entry] += len(ranks) * is_keyed
            marked.update(dict.fromkeys(outline.entries.keys() & outline.per_rank, len(ranks)))
        for entry, count in marked.items():
            if count < having[entry]:
                raise ConfigError(f"{entry} is a PerRank on some ranks, and not on others")
        mixed = tuple([entry for entry, count in keyed.items() if 0 < count < having[entry]])
        unlike = set()
        for name, groups in self._held.items():
            holders = [each for group in groups.values() for each in group]
            place = holders[0].places[0]
            if not place.in_attribute and not name.startswith(UNNAMED):
                is_missing = sum(len(each.ranks) for each in holders) < having[place.entry]
                if is_missing or name.startswith(mixed):
                    unlike.add(name)
            if any(each.specs != group[0].specs for group in groups.values() for each in group[1:]):
                unlike.add(name)
        return unlike

    def _pair_samples(self) -> None:
        """Pairs the digests of ranks that hold the same region, by their places in all samples."""
        import numpy

        starts = [0]
        for each in self._layouts:
            starts.append(starts[-1] + len(each.layout.specs))
        self._compared: list[str] = []
        pairs = []
        for name, groups in self._held.items():
            for regions, group in groups.items():
                first = group[0]
                is_alone = len(group) == 1 and len(first.ranks) == 1
                if is_alone or name in self._unlike or first.is_empty_piece:
                    continue
                self.compares_pieces |= any(regions)
                for holders in group:
                    for ours, theirs in zip(first.places, holders.places, strict=True):
                        lowest, number = starts[first.ranks[0]] + ours.leaf, len(self._compared)
                        pairs += [(lowest, starts[r] + theirs.leaf, number) for r in holders.ranks]
                self._compared.append(name)
        self._pairs = numpy.array(pairs, numpy.int64).T

    def divide(self, differing: frozenset[str]) -> Allotment:
        """Raises unless the ranks hold all of every tensor."""
        differing = self._with_tied(differing)
        own: list[dict[int, int]] = [{} for _ in self._parts]
        for name in differing:
            self._number_variants(name, own)
        # Of the ranks with one layout, the later ones can only add what is their own.
        firsts = {ranks[0] for ranks in self._alike.values()}
        adding = [
            rank
            for rank, each in enumerate(self._layouts)
            if rank in firsts or own[rank] or each.layout.outline.per_rank
        ]
        parts = [self._parts[rank]._replace(own=own[rank]) for rank in adding]
        owned = divide_ownership(parts, [self._layouts[rank] for rank in adding])
        by_rank = dict(zip(adding, owned, strict=True))
        contributions = [
            _contribution(part, each.layout, set(by_rank.get(rank, ())), own[rank])
            for rank, (part, each) in enumerate(zip(self._parts, self._layouts, strict=True))
        ]
        added = sum(each.size for each in contributions[1:] if each.has_tensors)
        is_sharded = added > _MOST_FROM_OTHER_RANKS or _has_other_pieces(self._layouts)
        bound = (name for name in sorted(differing) if not self._may_differ(name))
        return Allotment(contributions, is_sharded, next(bound, None))

    def _with_tied(self, differing: frozenset[str]) -> frozenset[str]:
        """A leaf is its rank's own under all of its names, or under none."""
        while True:
            found = set(differing)
            for ranks in self._alike.values():
                places = self._layouts[ranks[0]].layout.outline.places
                named = [
                    (p.whole or path, p.leaf) for path, p in places.items() if not p.is_per_rank
                ]
                leaves = {leaf for name, leaf in named if name in differing}
                found.update(name for name, leaf in named if leaf in leaves)
            if found == differing:
                return differing
            differing = frozenset(found)

    def _number_variants(self, name: str, own: list[dict[int, int]]) -> None:
        """The first holders of all regions make one whole, the second ones another, and so on."""
        groups = list(self._held[name].values())
        in_order = [sorted(rank for each in group for rank in each.ranks) for group in groups]
        full = [r for r, group in zip(in_order, groups, strict=True) if not group[0].is_empty_piece]
        if len(set(map(len, full))) > 1:
            raise ConfigError(
                f"ranks hold different values in the same piece of {name}, and the other pieces "
                "don't make a whole for each. Give each whole a key of its own"
            )
        variants = [min(ranks) for ranks in zip(*(full or in_order), strict=False)]
        for ranks, group in zip(in_order, groups, strict=True):
            variant_of = {rank: variants[turn % len(variants)] for turn, rank in enumerate(ranks)}
            for holders in group:
                for rank in holders.ranks:
                    own[rank].update({place.leaf: variant_of[rank] for place in holders.places})

    def _may_differ(self, name: str) -> bool:
        return all(
            may_differ(name, each.layout.specs[each.places[0].leaf].shape)
            for group in self._held[name].values()
            for each in group
        )


def _contribution(
    part: CommitPart, layout: Layout, owned: set[int], own: dict[int, int]
) -> Contribution:
    has_tensors = bool(owned or own)
    if part.size <= SMALL:
        return Contribution(part.size, frozenset(), own, has_tensors)
    absent = layout.all_but(owned)
    return Contribution(layout._replace(absent=absent).offsets()[1], absent, own, has_tensors)


def _has_other_pieces(layouts: Sequence[PartLayout]) -> bool:
    """Whether some rank has a piece that rank 0 doesn't hold whole."""
    whole = {path for path, place in layouts[0].layout.outline.places.items() if not place.region}
    return not all(whole.issuperset(each.pieces) for each in layouts)
