"""The placement groups that a lease should have pending. They are all that the autoscaler sees."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from raymesh._scaling.nodes import NODE_ID, NodeResources, intact_slices, rule_values
from raymesh._scaling.scale import Scale, TpuSlice, bundle_of, head_resource, size_step

_PENDING_PER_LEASE, _PENDING_IN_ALL = 128, 512
_MOST_EXCLUDED = 32
"""With more unhealthy nodes, replacing every request would take longer than Ray needs to notice."""
_PLACEHOLDER = {"memory": 1.0}  # Ray refuses an empty bundle.


class PlacementRequest(NamedTuple):
    members: int
    bundle: tuple[tuple[str, float], ...]
    strategy: str
    selector: tuple[tuple[str, str], ...]
    signal_only: bool = False
    """It shows the autoscaler a demand, and is given back if Ray places it."""


class Shortfall(NamedTuple):
    held: int
    missing: int
    owed: int = 0
    """How many of the missing should fit now."""
    occupied: Collection[str] = ()
    """Under `strict_spread`, the nodes that it has a slot on."""
    as_one: bool = False
    """Under `strict_spread`, whether to show the extras as one request. The autoscaler keeps apart
    only the bundles of one, but starts no node for it unless it can start all."""
    limit: int = _PENDING_PER_LEASE


def pending_limit(leases: int) -> int:
    """How many requests each of these leases may have pending, unless more should fit.

    That is more than an autoscaler adds at once. All are withdrawn whenever one lease is owed.
    """
    return max(min(_PENDING_PER_LEASE, _PENDING_IN_ALL // max(leases, 1)), 1)


def requests(
    scale: Scale, shortfall: Shortfall, unhealthy: Collection[str]
) -> dict[PlacementRequest, int]:
    """How many of each request."""
    held, missing, owed, occupied, as_one, limit = shortfall
    if missing <= 0:
        return {}
    avoided = [*occupied, *(unhealthy if len(unhealthy) <= _MOST_EXCLUDED else ())]
    single = _request(scale, 1, _excluding(scale.labels or {}, avoided))
    if held < scale.min:  # Extras would compete with the minimum, which has to come in one piece.
        return {single._replace(members=scale.min - held): 1}
    if scale.placement != "strict_spread":
        return {single: min(missing, max(limit, min(owed, max(held, _PENDING_PER_LEASE))))}
    count = min(missing, max(limit, min(owed, _PENDING_PER_LEASE)))
    if as_one and not owed and count > 1:
        return {single._replace(members=count, signal_only=True): 1}
    return {single: count}


def slice_requests(
    scale: Scale,
    tpu: TpuSlice,
    shortfall: Shortfall,
    nodes: Sequence[NodeResources],
    unavailable: Collection[str],
) -> dict[PlacementRequest, int]:
    """The same for TPUs. `unavailable` nodes are unhealthy, or some lease holds their chips."""
    if shortfall.missing <= 0:
        return {}
    labels, step = scale.labels or {}, size_step(scale)
    idle = [
        _request(scale, step, {**labels, key: value})
        for (key, value), hosts in intact_slices(tpu, nodes).items()
        if not any(host.id in unavailable for host in hosts)
    ]
    # Every idle slice is asked for, since somebody else's actors may be on any of them.
    wanted = dict.fromkeys(idle[:_PENDING_PER_LEASE], 1)
    if shortfall.held + len(idle) * step < scale.min:
        wanted = {}
    if (lacking := min(shortfall.missing // step - len(idle), shortfall.limit)) > 0:
        # Only running nodes have the labels of slices, so a new one is asked for by its resource.
        head = head_resource(tpu)
        known = {*unavailable, *(node.id for node in nodes if head in node.resources)}
        selector = tuple(_excluding(labels, known).items())
        wanted[PlacementRequest(1, ((head, 1.0),), "PACK", selector, signal_only=True)] = lacking
    return wanted


def _request(scale: Scale, members: int, selector: Mapping[str, str]) -> PlacementRequest:
    bundle = bundle_of(scale) or _PLACEHOLDER
    strategy = "PACK" if scale.tpu else scale.placement.upper()
    return PlacementRequest(members, tuple(bundle.items()), strategy, tuple(selector.items()))


def _excluding(labels: Mapping[str, str], nodes: Collection[str]) -> Mapping[str, str]:
    if not nodes:
        return labels
    rule = labels.get(NODE_ID)
    if rule is None or rule.startswith("!"):
        barred = sorted({*nodes, *(rule_values(rule) if rule else ())})
        return {**labels, NODE_ID: f"!in({','.join(barred)})"}
    allowed = [value for value in rule_values(rule) if value not in nodes]
    return {**labels, NODE_ID: f"in({','.join(allowed) or 'none'})"}
