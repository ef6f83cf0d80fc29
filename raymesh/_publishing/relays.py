"""Chooses whom a host pulls a selection from. Pure."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from raymesh._publishing.protocol import Holding
from raymesh._publishing.requests import Selection

_ALTERNATIVES = 4


class Relay(NamedTuple):
    """A copy that has the selection, or is getting it."""

    holding: Holding
    base: int
    upstream: tuple[Holding, ...]
    """The nearest of the sources that it waits for. Empty once it is complete."""
    depth: int


def choose_sources(
    selection: Selection,
    origin: Holding | None,
    relays: Sequence[Relay],
    load: Mapping[str, int],
    slow: Collection[str],
    host: str,
    base: int,
) -> tuple[list[Holding], int]:
    """The best source and some to fall back on, and the depth that it gives the new copy.

    `load` has the bytes that each host is sending. A source costs what it must send first, and a
    chunk for each relay that the bytes pass. So large values go down a chain, in which each link
    carries them once, and small ones down a tree. Only a relay with the same `base` has deltas.
    """
    candidates = [*relays, *([Relay(origin, base, (), 0)] if origin else [])]

    def cost(relay: Relay) -> tuple[bool, bool, bool, int]:
        holding = relay.holding
        waiting = load.get(holding.host, 0) + relay.depth * selection.chunk_size
        lacks_deltas = bool(base) and relay.base != base
        return holding.host != host, holding.holder.id in slow, lacks_deltas, waiting

    if not candidates:
        return [], 0
    best, *others = sorted(candidates, key=cost)
    complete = [each.holding for each in others if not each.upstream]
    sources = [best.holding, *best.upstream[:_ALTERNATIVES], *complete[:_ALTERNATIVES]]
    return list(dict.fromkeys([*sources, *([origin] if origin else [])])), best.depth + 1
