"""The placement groups that a lease should have pending."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from raymesh._scaling.nodes import (
    NODE_ID,
    SLICE_NAME,
    TOPOLOGY,
    NodeResources,
    intact_slices,
    rule_values,
)
from raymesh._scaling.scale import Scale, size_step

MAX_PENDING = 128
"""Per lease. More than an autoscaler adds at once, and each one that is placed makes room."""


@dataclass(frozen=True)
class PlacementRequest:
    members: int
    selector: tuple[tuple[str, str], ...]
    signal_only: bool = False
    """It shows the autoscaler a demand, but what Ray places for it might not be one slice."""


def requests(
    scale: Scale,
    held: Sequence[str],
    size: int,
    nodes: Sequence[NodeResources],
    unhealthy: Collection[str],
    reserved: Collection[str],
) -> list[PlacementRequest]:
    """What takes a lease from members on the `held` nodes to `size` members.

    `reserved` are the nodes on which any lease holds TPU chips.
    """
    missing = size - len(held)
    if missing <= 0:
        return []
    labels = dict(scale.labels or {})
    if scale.tpu is not None:
        idle = [
            PlacementRequest(size_step(scale), tuple((labels | {key: value}).items()))
            for (key, value), hosts in intact_slices(scale.tpu, nodes).items()
            if not any(host.id in reserved for host in hosts)
        ]
        labels = _excluding(labels | {TOPOLOGY: scale.tpu.topology}, NODE_ID, unhealthy)
        known = {node.labels[SLICE_NAME] for node in nodes if SLICE_NAME in node.labels}
        signal = PlacementRequest(
            size_step(scale), tuple(_excluding(labels, SLICE_NAME, known).items()), True
        )
        signals = [signal] * (missing // size_step(scale) - len(idle))
        if len(held) + len(idle) * size_step(scale) < scale.min:
            return signals[:MAX_PENDING]
        # Every idle slice is asked for, since somebody else's actors may be on any of them.
        return (idle + signals)[:MAX_PENDING]
    avoided = {*unhealthy, *held} if scale.placement == "strict_spread" else unhealthy
    selector = tuple(_excluding(labels, NODE_ID, avoided).items())
    if not held:  # Extras would compete with the minimum, which has to come in one piece.
        return [PlacementRequest(scale.min, selector)]
    return [PlacementRequest(1, selector)] * min(missing, MAX_PENDING)


def _excluding(labels: dict[str, str], key: str, values: Collection[str]) -> dict[str, str]:
    if not values:
        return labels
    rule = labels.get(key)
    if rule is None or rule.startswith("!"):
        barred = sorted({*values, *(rule_values(rule) if rule else ())})
        return labels | {key: f"!in({','.join(barred)})"}
    allowed = [value for value in rule_values(rule) if value not in values]
    return labels | {key: f"in({','.join(allowed) or 'none'})"}
